"""Aggregate calls by period, in sums that can be merged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tooling.core import ids, receipt_states

LATENCY_RATIO = 1.1  # between the edges of a latency bin


class Range(NamedTuple):
    """A chart's time range: the current period, and the whole periods before it."""

    title: str
    step: int  # seconds
    periods: int

    def starts(self, now: float) -> range:
        """Return the Unix time at which each period starts, oldest first."""
        current = int(now) // self.step * self.step
        return range(current - (self.periods - 1) * self.step, current + 1, self.step)


RANGES = {
    "2m": Range("2 min", 2, 60),
    "15m": Range("15 min", 15, 60),
    "1h": Range("1 h", 60, 60),
    "24h": Range("24 h", 1800, 48),
    "7d": Range("7 d", 3 * 3600, 56),
    "30d": Range("30 d", 12 * 3600, 60),
}


class Call(NamedTuple):
    """The fields of a receipt that are aggregated."""

    id: str
    agent: str
    tool: str
    state: str
    error: str
    ms: float | None
    tool_key: str = ""


class Key(NamedTuple):
    """What a sum counts: one value of one facet, in one period.

    States, agents and latencies are summed for each upstream, and for all together under an empty `upstream`. A tool is
    summed once, under its own upstream.
    """

    facet: str  # state, agent, tool, latency or cache
    start: int
    name: str = ""
    state: str = ""
    error: str = ""
    upstream: str = ""


@dataclass(slots=True)
class Sum:
    """The count and timings of some calls, with the ids of the first and the last."""

    count: int = 0
    timed: int = 0
    ms: float = 0.0
    longest: float = 0.0
    earliest: str = ""
    latest: str = ""

    def add(self, other: "Sum") -> None:
        """Merge another sum into this one."""
        self.earliest = min(self.earliest or other.earliest, other.earliest)
        self.latest = max(self.latest, other.latest)
        self.longest = max(self.longest, other.longest)
        self.count += other.count
        self.timed += other.timed
        self.ms += other.ms

    @property
    def mean(self) -> float:
        return self.ms / self.timed


Sums = defaultdict[Key, Sum]


def seconds(id: str) -> int:
    """Return the Unix time at which an id was made."""
    return ids.microseconds(id) // 1_000_000


def fold(calls: Iterable[Call], step: int) -> Sums:
    """Sum calls in periods of `step` seconds. A call belongs to the period in which it was made."""
    alike: defaultdict[tuple[int, str, str, str, str, str, int | None], list[Call]] = defaultdict(list)
    for call in calls:
        timed = call.ms is not None and call.state not in receipt_states.OPEN
        bin = math.floor(math.log(max(call.ms or 0, 0.01), LATENCY_RATIO)) if timed else None
        # Callers choose the names of tools that do not exist, so those all count as one.
        tool = "" if call.error == "unknown_tool" else call.tool
        upstream = call.tool_key.partition("/")[0]
        alike[seconds(call.id) // step * step, call.agent, upstream, tool, call.state, call.error, bin].append(call)
    sums = Sums(Sum)
    for (start, agent, upstream, tool, state, error, bin), same in alike.items():
        times = [] if bin is None else [call.ms or 0 for call in same]
        call_ids = [call.id for call in same]
        total = Sum(len(same), len(times), sum(times), max(times, default=0), min(call_ids), max(call_ids))
        sums[Key("tool", start, tool, state, error, upstream)].add(total)
        for scope in {"", upstream}:
            sums[Key("state", start, "", state, "", scope)].add(total)
            sums[Key("agent", start, agent, state, "", scope)].add(total)
            if times:
                sums[Key("latency", start, str(bin), "", "", scope)].add(total)
    return sums


def widen(sums: Sums, step: int, since: int) -> Sums:
    """Merge sums into longer periods, leaving out those before `since`."""
    wider = Sums(Sum)
    for (facet, start, name, state, error, upstream), total in sums.items():
        if start >= since:
            wider[Key(facet, start // step * step, name, state, error, upstream)].add(total)
    return wider


def percentiles(bins: Iterable[Sum], shares: Sequence[float]) -> list[float | None]:
    """Return the latency at each share, by nearest rank, to within a bin's width.

    A bin's mean stands for its calls, so the time of a call that is alone in its bin is exact.
    """
    ordered = sorted((bin for bin in bins if bin.timed), key=lambda bin: bin.mean)
    count = sum(bin.timed for bin in ordered)
    return [_mean_at_rank(ordered, math.ceil(share * count)) for share in shares]


def _mean_at_rank(ordered: Iterable[Sum], rank: int) -> float | None:
    """Return the mean of the bin that holds the call of this rank."""
    seen = 0
    for bin in ordered:
        seen += bin.timed
        if seen >= rank:
            return bin.mean
    return None

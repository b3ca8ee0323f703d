"""Pre-aggregated counts for the overview page. They are updated off the call path, and read back exact.

Every receipt has exactly one event that ends it for good. The stored counts cover the receipts whose ending event is at
or before a mark. The rest are few, and are counted at each read: the open, the unknown, and those that have just ended.
"""

import time
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

from django.db import connection, transaction

from tooling.core import ids, receipt_states, time_buckets
from tooling.core.time_buckets import RANGES, Call, Key, Range, Sum, Sums
from tooling.models import Rollup, RollupMark
from tooling.operations import metrics_store
from tooling.runtime import concurrency, sql
from tooling.telemetry import metrics

BATCH = 20_000  # events
UNCOUNTED = 50_000  # the most events past the mark that one read will count
# The caches whose misses cost an agent time. Maintenance jobs use the others too, even in an idle process.
CACHES = {"catalog": "catalogs", "tool_list": "tool lists", "validator": "validators"}

_ENDINGS = tuple(
    f"call.{end}"
    for end in ("succeeded", "failed", "refused", "denied", "expired", "cancelled", "reconciled", "unreported")
)
_UNSETTLED = tuple(state.value for state in receipt_states.UNSETTLED)
_CALL = "r.id, r.agent, r.tool, r.state, r.error_code, r.upstream_ms, r.tool_key"
_ENDED = (
    f"SELECT {_CALL} FROM tooling_event e CROSS JOIN tooling_receipt r"
    f" WHERE r.id = e.receipt_id AND e.kind IN {_ENDINGS}"
)
_ADD = """
    INSERT INTO tooling_rollup AS r
        (step, facet, start, name, state, error, upstream, count, timed, ms, longest, earliest, latest)
    VALUES {values}
    ON CONFLICT (step, facet, start, upstream, name, state, error) DO UPDATE SET
        count = r.count + excluded.count, timed = r.timed + excluded.timed, ms = r.ms + excluded.ms,
        longest = CASE WHEN r.longest > excluded.longest THEN r.longest ELSE excluded.longest END,
        earliest = CASE WHEN r.earliest < excluded.earliest THEN r.earliest ELSE excluded.earliest END,
        latest = CASE WHEN r.latest > excluded.latest THEN r.latest ELSE excluded.latest END
"""
# One statement, so that the mark and the counts are from the same moment. Tools and agents are summed over the range.
_STORED = """
    SELECT 'mark', through, '', '', '', '', 0, 0, 0, 0, '', '' FROM tooling_rollupmark
    UNION ALL
    SELECT facet, start, name, state, error, upstream, count, timed, ms, longest, earliest, latest FROM tooling_rollup
    WHERE step = %s AND start >= %s AND facet IN ('state', 'latency', 'cache') AND upstream = %s
    UNION ALL
    SELECT facet, 0, name, state, error, upstream, CAST(SUM(count) AS BIGINT), CAST(SUM(timed) AS BIGINT), SUM(ms),
        MAX(longest), MIN(earliest), MAX(latest) FROM tooling_rollup
    WHERE step = %s AND start >= %s AND facet IN ('tool', 'agent') AND (upstream = %s OR (facet = 'tool' AND %s))
    GROUP BY facet, name, state, error, upstream
"""
_FACETS = ("state", "latency", "cache", "tool", "agent")


class _Checkpoint(NamedTuple):
    """An event's id, and the id of a PostgreSQL transaction that began after that event was written."""

    event_id: int
    transaction_id: int


class CommitHorizon:
    """Finds, on PostgreSQL, the event id at or below which no ending event can still appear.

    PostgreSQL commits ids out of order. A transaction that holds a lower id has already written its receipt, so it is
    older than any transaction that begins now. Once every such older transaction has ended, no event is missing.
    """

    def __init__(self) -> None:
        self._pending = _Checkpoint(0, 0)

    def advance(self, counted: int, last_event: int, new_transaction: int, oldest_running: int) -> int:
        """Return the highest event id that is known to be safe, or `counted` if there is none yet."""
        latest = _Checkpoint(last_event, new_transaction)
        safe = [point.event_id for point in (self._pending, latest) if point.transaction_id < oldest_running]
        # Keep an unsafe checkpoint until it becomes safe. Under constant load, the latest one never is.
        if self._pending.transaction_id < oldest_running:
            self._pending = latest
        return max(safe, default=counted)


_horizon = CommitHorizon()


def update() -> None:
    """Add the calls that have ended since the mark to the stored counts, and move the mark.

    Any number of processes may run this at once, and may be killed at any point.
    """
    mark = RollupMark.objects.get_or_create(pk=1)[0]
    last = max(_last_safe_event(mark.through), mark.through)
    lookups = _lookups()
    while (mark.through < last or lookups != mark.lookups) and not concurrency.stopping.is_set():
        batch_end = sql.rows(
            "SELECT id FROM tooling_event WHERE id > %s ORDER BY id LIMIT 1 OFFSET %s", mark.through, BATCH
        )
        through = min(batch_end[0][0], last) if batch_end else last
        ended = sql.rows(f"{_ENDED} AND e.id > %s AND e.id <= %s", mark.through, through)
        sums = time_buckets.fold(map(Call._make, ended), 1)
        for name, count in (Counter(lookups) - Counter(mark.lookups)).items():
            cache, _, result = name.partition("/")
            sums[Key("cache", int(time.time()), cache, result)] = Sum(count)
        rows = _rows(sums)
        unchanged = RollupMark.objects.filter(version=mark.version)
        mark.through = through
        mark.lookups = lookups
        mark.version += 1
        with transaction.atomic():
            if not unchanged.update(through=through, lookups=lookups, version=mark.version):
                return  # Another process has counted these, or has pruned some of them.
            _add(rows)


def _last_event() -> int:
    return sql.rows("SELECT MAX(id) FROM tooling_event")[0][0] or 0


def _last_safe_event(counted: int) -> int:
    """Return an event id at or below which no ending event can still appear."""
    last = _last_event()
    if connection.vendor == "sqlite" or last <= counted:
        return last
    new_transaction = sql.rows("SELECT txid_current()")[0][0]
    oldest_running = sql.rows("SELECT txid_snapshot_xmin(txid_current_snapshot())")[0][0]
    return _horizon.advance(counted, last, new_transaction, oldest_running)


def _rows(by_second: Sums) -> list[tuple[object, ...]]:
    """Turn sums by second into table rows, once for each range's bucket size."""
    now = time.time()
    return [
        (step, *key, total.count, total.timed, total.ms, total.longest, total.earliest, total.latest)
        for step, since in _kept(now)
        for key, total in sorted(time_buckets.widen(by_second, step, since).items())
    ]


def _kept(now: float) -> list[tuple[int, int]]:
    """Return each range's bucket size and oldest start. One extra bucket is kept, for a clock that runs behind."""
    return [(span.step, span.starts(now)[0] - span.step) for span in RANGES.values()]


def _add(rows: list[tuple[object, ...]]) -> None:
    """Add rows to the stored counts, and delete the buckets that have left their range."""
    if rows:
        sql.upsert(_ADD, rows)
        for kept in _kept(time.time()):
            sql.execute(f"DELETE FROM tooling_rollup WHERE step = %s AND facet IN {_FACETS} AND start < %s", *kept)


def _lookups() -> dict[str, int]:
    """Return the total hits and misses of each cache in `CACHES`, keyed as `cache/result`."""
    totals = metrics_store.totals(metrics.cache_requests)
    return {f"{cache}/{result}": int(count) for (cache, result), count in totals.items() if cache in CACHES}


def subtract(receipt_ids: Collection[str]) -> None:
    """Take receipts out of the counts. Call this in the transaction that removes them, before their events go."""
    if not receipt_ids or not sql.execute("UPDATE tooling_rollupmark SET version = version + 1"):
        return
    among = ", ".join(["%s"] * len(receipt_ids))
    # The `+ 0` stops the planner from scanning by event id, when the index on receipt ids is far narrower.
    counted = f"{_ENDED} AND e.receipt_id IN ({among}) AND e.id + 0 <= %s"
    gone = time_buckets.fold(map(Call._make, sql.rows(counted, *receipt_ids, RollupMark.objects.get().through)), 1)
    for total in gone.values():
        total.count, total.timed, total.ms = -total.count, -total.timed, -total.ms
    if rows := _rows(gone):
        _add(rows)
        Rollup.objects.filter(count__lte=0).delete()


class Figures(NamedTuple):
    """The overview's counts for one range of time."""

    starts: range
    sums: Sums  # Those of tools and agents are for the whole range, and their `start` is 0.
    behind: bool  # The counts lack some calls, because a long backlog is still being counted.
    upstream: str  # Empty if the counts are of all calls.


def read(span: Range, upstream: str = "") -> Figures:
    """Return a range's counts, of one upstream or of all: the stored ones, plus the calls that are past the mark."""
    starts = span.starts(time.time())
    found = Sums(Sum)
    through = 0
    selected = (span.step, starts[0], upstream)
    for row in sql.rows(_STORED, *selected, *selected, not upstream):
        if row[0] == "mark":
            through = row[1]
        else:
            found[Key(*row[:6])] = Sum(*row[6:])
    # One statement again, so that a call which ends meanwhile is in one half or the other.
    rest = sql.rows(
        f"{_ENDED} AND e.id > %s AND e.id <= %s UNION ALL"
        f" SELECT {_CALL} FROM tooling_receipt r WHERE r.state IN {_UNSETTLED} AND r.id >= %s",
        through,
        through + UNCOUNTED,
        ids.floor("rcp", datetime.fromtimestamp(starts[0], UTC)),
    )
    for key, total in time_buckets.fold(map(Call._make, rest), span.step).items():
        if key.start >= starts[0] and (key.upstream == upstream or (key.facet == "tool" and not upstream)):
            found[key._replace(start=0) if key.facet in ("tool", "agent") else key].add(total)
    return Figures(starts, found, _last_event() > through + UNCOUNTED, upstream)

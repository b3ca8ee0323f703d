"""Authorize recorded calls under two configurations, and count those that would be decided differently."""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tooling.core import cel, jsontext
from tooling.core.authorization import Assumptions
from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.redaction import MASK, masked_paths
from tooling.core.replay_simulation import Case, History, Judgement, Outcome, OutcomeKind, Recorded, Simulation
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot

EXAMPLES = 500  # the newest, of each kind of change
MAX_UNKNOWN_CONDITIONS = 3  # conditions that read redacted values of one call; each triples the cases to try
TRUNCATION_KEYS = ("[start]", "[not kept]")  # the only key of arguments that were not stored whole
CHANGES = {
    "held": "be held",
    "refused": "be refused",
    "limited": "be refused by a rate",
    "runs": "run unasked",
    "other_approvers": "need other approvals",
    "masked_more": "be masked more",
    "masked_less": "be masked less",
}
UNKNOWN = "unknown"
DENIED = "denied"  # Of the calls that would run unasked, those that a person denied.
_ONE_CASE = [(Case(Assumptions()), Case(Assumptions()))]
_TITLES = {
    DENIED: "that a person denied would run unasked",
    **{change: f"would {words}" for change, words in CHANGES.items()},
    UNKNOWN: "cannot be judged",
}


def is_truncated(arguments: Json) -> bool:
    """Return whether the ledger did not keep these arguments whole."""
    return len(arguments) == 1 and next(iter(arguments)) in TRUNCATION_KEYS


class Example(NamedTuple):
    """A call that would be decided differently, as it is shown to a person."""

    id: str
    tool: str
    arguments: str  # their start


@dataclass
class Replay:
    """The result of a replay: how many calls would change in each way, with examples."""

    period: str = ""  # in words, with {} for the number of calls
    calls: int = 0
    matched: int = 0  # by a rule that is new or changed
    counts: Counter[str] = field(default_factory=Counter)  # by the keys of CHANGES, DENIED and UNKNOWN
    examples: dict[str, deque[Example]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=EXAMPLES)))
    hidden: set[str] = field(default_factory=set)  # what conditions needed and the ledger lacks
    approvals: int = 0  # the calls that really were held, apart from those that a person denied
    spared: int = 0  # those of them that would now run unasked

    @property
    def summary(self) -> str:
        """The counts, as one sentence."""
        if not self.calls:
            return "There are no calls from the last week to replay."
        start = f"Of {self.period.format('1 call' if self.calls == 1 else f'{self.calls:,} calls')}, "
        changes = [(self.counts[change], words) for change, words in CHANGES.items() if self.counts[change]]
        if not changes:
            return start + ("none is known to change." if self.counts[UNKNOWN] else "none would change.")
        (count, words), *others = changes
        # "37 would now be held and 2 refused"
        parts = [f"{count:,} would now {words}"]
        for count, words in others:
            shortened = words.removeprefix("be ") if words.startswith("be ") else f"would {words}"
            parts.append(f"{count:,} {shortened}")
        return start + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]])) + "."

    def approvals_spared(self, cause: str = "With this rule") -> str:
        """Return a sentence about the approvals that would not have been needed, or "" if there are none."""
        if not self.spared:
            return ""
        approvals = "1 approval" if self.approvals == 1 else f"{self.approvals:,} approvals"
        among = f"last week's {approvals}" if self.period.startswith("last week") else f"the last {approvals}"
        return f"{cause}, {self.spared:,} of {among} would not have been needed."

    @property
    def denials_lost(self) -> str:
        """A sentence about the calls that a person denied and that would run unasked, or "" if there are none."""
        count = self.counts[DENIED]
        calls = "1 call" if count == 1 else f"{count:,} calls"
        return f"This would let through {calls} that a person denied." if count else ""

    @property
    def groups(self) -> list[tuple[str, int, list[Example]]]:
        """Each kind of change that came up: its title, its count and its calls, newest first."""
        return [(title, self.counts[c], list(self.examples[c])[::-1]) for c, title in _TITLES.items() if self.counts[c]]

    @property
    def caveat(self) -> str:
        """A sentence about the calls that cannot be judged, or "" if there are none."""
        if not self.counts[UNKNOWN]:
            return ""
        hidden = ", ".join(sorted(self.hidden)[:5])
        return f"{self.counts[UNKNOWN]:,} cannot be judged: a rule needs {hidden}, which was redacted or not kept."


class _Reads(NamedTuple):
    """What the rules that cover one agent and tool read, under either configuration."""

    conditions: set[str]
    amounts: set[str]
    traced: bool
    labels: bool


def _reads_to_replay(snapshots: Sequence[ConfigSnapshot], agent: str, key: str) -> _Reads | None:
    """Return what the rules read for this agent and tool, or None if no call of theirs can change."""
    terms = []
    covering: list[Rule] = []
    for snapshot in snapshots:
        tool = snapshot.tools.get(key)
        if agent not in snapshot.agents or tool is None or tool.manifest is None:
            return None
        rules = snapshot.rules_for(agent, tool)
        covering += rules
        spec = snapshot.agents[agent]
        terms.append(
            (
                tool.manifest.effect,
                spec.project,
                spec.attended,
                spec.approvers,
                [(rule.name, rule.spec) for rule in rules],
            )
        )
    traced, labels = (any(rule.mentions(word) for rule in covering) for word in ("traced", "labels"))
    # A rule that stays the same still counts if it depends on other calls, since those may change.
    if terms[0] == terms[1] and not (traced or labels or any(rule.spec.rate or rule.spec.budget for rule in covering)):
        return None
    conditions = {rule.spec.when for rule in covering if rule.spec.when}
    return _Reads(conditions, {rule.spec.amount for rule in covering if rule.spec.amount}, traced, labels)


def _lacks_arguments(call: Recorded, arguments: Json) -> bool:
    return MASK in call.arguments or is_truncated(arguments)


def _unknowable(call: Recorded, arguments: Json, conditions: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each condition that reads something the ledger lacks, with what it reads."""
    masked: list[tuple[str | int, ...]] = masked_paths(arguments) if MASK in call.arguments else []
    if is_truncated(arguments):
        masked = [()]
    if not masked:
        return
    for when in conditions:
        for path in cel.compiled(when).paths:
            # A key that holds the mask might have been any key.
            if any(all(a == b or MASK in str(b) for a, b in zip(path, mask, strict=False)) for mask in masked):
                yield when, ".".join(("args", *path))


def _possible_results(conditions: Sequence[str], amounts: Mapping[str, Any]) -> list[Assumptions]:
    """Return every way in which these conditions might have come out."""
    results = itertools.product((True, False, None), repeat=len(conditions))
    return [Assumptions({**amounts, **dict(zip(conditions, result, strict=True))}) for result in results]


def _change(old: Outcome, new: Outcome) -> str | None:
    """Return the kind of change between two outcomes, or None if it makes no difference to the agent."""
    if old == new or {old.kind, new.kind} == {OutcomeKind.REFUSED, OutcomeKind.LIMITED}:
        return None
    return "other_approvers" if old.kind == new.kind else new.kind.value


def _changes(old: Judgement, new: Judgement) -> Iterable[str | None]:
    """Return each change that is possible. A budget with equal figures has the same outcome in both."""
    if len(old.outcomes) == 1 == len(new.outcomes):
        return [_change(old.outcomes[0], new.outcomes[0])]
    is_alike = old.budget_state == new.budget_state
    pairs = zip(old.outcomes, new.outcomes, strict=True) if is_alike else itertools.product(old.outcomes, new.outcomes)
    return itertools.starmap(_change, pairs)


def _mask_changes(old: Judgement, new: Judgement) -> set[str]:
    """Return whether a call that both configurations admit gains kinds of mask, loses some, or both."""
    if not (old.may_be_admitted and new.may_be_admitted):
        return set()
    before, after = old.decision.masks, new.decision.masks
    return {change for change, kinds in (("masked_more", after - before), ("masked_less", before - after)) if kinds}


class _Comparison:
    """Judges calls under both configurations, and adds them to one result."""

    def __init__(self, before: ConfigSnapshot, after: ConfigSnapshot, history: History | None) -> None:
        self.found = Replay()
        self._old, self._new = Simulation(before), Simulation(after)
        self._history = history
        old_specs = {rule.name: rule.spec for rule in before.rules}
        self._edited = {rule for rule in after.rules if old_specs.get(rule.name) != rule.spec}
        self._reads = functools.cache(functools.partial(_reads_to_replay, (before, after)))

    @functools.cached_property
    def _reads_history_alike(self) -> bool:
        """Whether both configurations have the same targets, trust and labels."""
        old, new = (
            [(key, one.targets_of(key), trust.for_tool(one, key), one.labels_of(key)) for key in sorted(one.tools)]
            for one in (self._old.snapshot, self._new.snapshot)
        )
        return old == new

    def _cases(
        self, call: Recorded, arguments: Json, reads: _Reads, results: list[Assumptions], hidden: set[str]
    ) -> list[tuple[Case, Case]]:
        """Return each possible case under the old configuration with the same under the new, and add to `hidden`."""
        if not (self._history and (reads.traced or reads.labels)):
            return [(case, case) for case in map(Case, results)]
        sides = []
        for side in (self._old, self._new):
            traced = self._history.traced(side.snapshot, call, arguments, side.refused) if reads.traced else [False]
            labels = self._history.labels(side.snapshot, call, side.refused) if reads.labels else [()]
            hidden.update(["a value or a source for call.traced"] if len(traced) > 1 else ())
            hidden.update(["an earlier call for session.labels"] if len(labels) > 1 else ())
            sides.append(list(itertools.product(traced, labels)))
        is_alike = sides[0] == sides[1] and (len(sides[0]) == 1 or self._reads_history_alike)
        pairs = [(one, one) for one in sides[0]] if is_alike else list(itertools.product(*sides))
        return [(Case(result, *old), Case(result, *new)) for result in results for old, new in pairs]

    def add(self, call: Recorded) -> None:
        found = self.found
        found.calls += 1
        found.approvals += call.was_held and not call.was_denied
        if (reads := self._reads(call.agent, call.tool_key)) is None:
            return
        arguments = jsontext.loads(call.arguments)
        if not (reads.traced or reads.labels or _lacks_arguments(call, arguments)):  # as for most calls
            self._note(call, self._compare(call, arguments, _ONE_CASE), ())
            return
        unknowable = list(_unknowable(call, arguments, itertools.chain(reads.conditions, reads.amounts)))
        hidden = {path for _, path in unknowable}
        conditions = list({source for source, _ in unknowable if source in reads.conditions})
        change: str | None = UNKNOWN
        if len(conditions) <= MAX_UNKNOWN_CONDITIONS:
            amounts = {source: 0 for source, _ in unknowable if source in reads.amounts}
            cases = self._cases(call, arguments, reads, _possible_results(conditions, amounts), hidden)
            change = self._compare(call, arguments, cases)
        self._note(call, change, hidden)

    def _count(self, call: Recorded, change: str) -> None:
        self.found.counts[change] += 1
        tool = self._new.snapshot.tools[call.tool_key]
        self.found.examples[change].append(Example(call.id, tool.full_name, call.arguments[:120]))

    def _note(self, call: Recorded, change: str | None, hidden: Collection[str]) -> None:
        found = self.found
        if change:
            self._count(call, change)
        if change == OutcomeKind.RUNS and call.was_denied:
            self._count(call, DENIED)
        elif change == OutcomeKind.RUNS:
            found.spared += call.was_held
        if change == UNKNOWN:
            found.hidden.update(hidden or ["an earlier call's amount"])

    def _compare(self, call: Recorded, arguments: Json, cases: Sequence[tuple[Case, Case]]) -> str | None:
        """Count the call under both configurations, and return its change if that is the same in every case."""
        old = [self._old.judge(call, arguments, case) for case, _ in cases]
        new = [self._new.judge(call, arguments, case) for _, case in cases]
        self._old.count(call, old, cases[0][0])
        self._new.count(call, new, cases[0][1])
        if all(one.decision.ruling and self._edited.intersection(one.decision.ruling.matching) for one in new):
            self.found.matched += 1
        if any(one.decision.masks for one in (*old, *new)):
            for change in set.intersection(*map(_mask_changes, old, new)):
                self._count(call, change)
        changes = set(itertools.chain.from_iterable(map(_changes, old, new)))
        return changes.pop() if len(changes) == 1 else UNKNOWN


def replay(
    before: ConfigSnapshot,
    after: ConfigSnapshot,
    calls: Iterable[Recorded],
    history: History | None = None,
    earlier: Iterable[Recorded] = (),
) -> Replay:
    """Compare the two configurations on `calls`, oldest first. The `earlier` calls only fill the budgets."""
    comparison = _Comparison(before, after, history)
    for call in earlier:
        comparison.add(call)
    comparison.found = Replay()
    for call in calls:
        comparison.add(call)
    return comparison.found

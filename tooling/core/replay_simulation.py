"""Decide recorded calls, oldest first, under one configuration."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from tooling.core import authorization, budgets, jsontext
from tooling.core.authorization import Assumptions, CallFacts, Decision, SessionFacts
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.redaction import MASK
from tooling.core.replay_counters import ANY_AMOUNT, Counters, Range, Standing, possible_overruns
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot


class Recorded(NamedTuple):
    """A past call, as the ledger holds it."""

    id: str
    at: float
    agent: str
    tool_key: str  # empty if the call was refused before the rules
    arguments: str  # as stored: redacted JSON
    sessions: Sequence[SessionFacts]  # its own, then its ancestors
    person: PersonFacts = NOBODY  # with today's groups
    key_id: str = ""
    was_held: bool = False
    was_denied: bool = False  # by a person
    failed_at: float = math.inf  # when it failed or was cancelled, and so gave its amounts back
    denied_at: float = math.inf  # when its approval was denied or expired
    edit: tuple[float, str] | None = None  # when an approver's arguments replaced the agent's, and those arguments

    def counter(self, rule: Rule) -> str:
        return budgets.counter(rule, self.agent, self.person.name, self.key_id, self.sessions[-1].id)


class History(Protocol):
    """What sessions had read before each call. Each method returns every answer that the ledger leaves possible.

    `refused` has the calls that the configuration would have refused. Those bring no result and no label.
    """

    def traced(
        self, snapshot: ConfigSnapshot, call: Recorded, arguments: Json, refused: Collection[str]
    ) -> list[bool]: ...

    def labels(self, snapshot: ConfigSnapshot, call: Recorded, refused: Collection[str]) -> list[tuple[str, ...]]: ...


class Case(NamedTuple):
    """One way in which the facts that the ledger does not hold may have been."""

    assumptions: Assumptions
    traced: bool = False
    labels: Sequence[str] = ()


class OutcomeKind(StrEnum):
    """What happens to a call. Each value is also a key of `rule_replay.CHANGES`."""

    RUNS = "runs"
    HELD = "held"
    REFUSED = "refused"
    LIMITED = "limited"  # refused by a rate


class Outcome(NamedTuple):
    """What happens to a call under one configuration, and the approvals that it needs."""

    kind: OutcomeKind
    needs: frozenset[tuple[int, frozenset[str]]] = frozenset()


def outcome_of(decision: Decision) -> Outcome:
    """Reduce a decision to what replay compares."""
    if decision.refusal:
        return Outcome(OutcomeKind.REFUSED)
    needs = frozenset((rule.spec.quorum, frozenset(rule.spec.approvers)) for rule in decision.asks)
    anyone = {(1, frozenset[str]())}  # Any other approval meets this one too.
    return Outcome(OutcomeKind.HELD if needs else OutcomeKind.RUNS, needs - anyone)


class Judgement(NamedTuple):
    """What happens to a call in one case."""

    decision: Decision  # before rates and budgets are counted
    outcomes: list[Outcome]  # several, if it is not known whether a budget had enough left
    standings: Sequence[Standing] = ()

    @property
    def may_be_admitted(self) -> bool:
        return any(outcome.kind in _ADMITTED for outcome in self.outcomes)

    @property
    def budget_state(self) -> list[object]:
        """A value that is equal under two configurations if their budgets treat the call alike."""
        return [(one.rule.spec, one.spent, one.amount) for one in self.standings if len(one.overruns) > 1]


_ADMITTED = (OutcomeKind.RUNS, OutcomeKind.HELD)


class Simulation:
    """One configuration, with the rates and budgets as they would have filled under it."""

    def __init__(self, snapshot: ConfigSnapshot) -> None:
        self.snapshot = snapshot
        self.refused: set[str] = set()
        self._counters = Counters()

    def _decide(self, call: Recorded, arguments: Json, case: Case, over_budget: Collection[str] = ()) -> Decision:
        manifest = self.snapshot.tools[call.tool_key].manifest
        assert manifest
        facts = CallFacts(
            *(call.agent, call.tool_key, manifest, arguments, call.sessions),
            person=call.person,
            traced=case.traced,
            labels=case.labels,
            over_budget=over_budget,
        )
        return authorization.authorize(self.snapshot, facts, call.at, case.assumptions)

    def judge(self, call: Recorded, arguments: Json, case: Case) -> Judgement:
        """Authorize a recorded call, and compare it with the rates and budgets without counting it."""
        decision = self._decide(call, arguments, case)
        if not decision.charges:
            return Judgement(decision, [self._outcome(call, decision)])
        standings = [
            Standing(
                rule,
                self._counters.budgets[call.counter(rule)].spent(call.at),
                ANY_AMOUNT if rule.spec.amount in case.assumptions.conditions else Range(amount or 0, amount or 0),
            )
            for rule, amount in decision.charges
        ]
        decisions = [
            self._decide(call, arguments, case, over) if over else decision for over in possible_overruns(standings)
        ]
        return Judgement(decision, [self._outcome(call, one) for one in decisions], standings)

    def _outcome(self, call: Recorded, decision: Decision) -> Outcome:
        for rule in () if decision.refusal else decision.rates:
            if self._counters.is_full(rule, call.counter(rule), call.at):
                return Outcome(OutcomeKind.LIMITED)
        return outcome_of(decision)

    def count(self, call: Recorded, judgements: Sequence[Judgement], case: Case) -> None:
        """Count a call that was judged in each possible case. It uses up a rate only if it does so in all of them."""
        kinds = {outcome.kind for one in judgements for outcome in one.outcomes}
        if kinds.isdisjoint(_ADMITTED):
            self.refused.add(call.id)
            return
        is_admitted = kinds.issubset(_ADMITTED)
        for rule in judgements[0].decision.rates if is_admitted else ():
            if len(judgements) == 1 or all(rule in one.decision.rates for one in judgements):
                self._counters.count_call(rule, call.counter(rule), call.at)
        for rule in {standing.rule for one in judgements for standing in one.standings}:
            amounts = [next((s.amount for s in one.standings if s.rule is rule), Range(0, 0)) for one in judgements]
            least = min(amount.least for amount in amounts) if is_admitted else 0
            self._charge(call, rule, Range(least, max(amount.most for amount in amounts)), kinds, case)

    def _charge(self, call: Recorded, rule: Rule, amount: Range, kinds: set[OutcomeKind], case: Case) -> None:
        """Count an amount until it leaves the window or is given back. Only a held call can be edited or denied."""
        budget = self._counters.budgets[call.counter(rule)]
        window = budgets.limit(rule)[1]
        end = min(call.at + window, call.failed_at)
        if OutcomeKind.HELD not in kinds:
            budget.count_between(amount, call.at, end)
            return
        decided_at = min(call.edit[0] if call.edit else math.inf, call.denied_at, end)
        budget.count_between(amount, call.at, decided_at)
        if OutcomeKind.RUNS in kinds:
            budget.count_between(Range(0, amount.most), decided_at, end)
        if call.edit:
            at, text = call.edit
            edited = dict(self._decide(call, jsontext.loads(text), case).charges).get(rule, 0)
            is_hidden = MASK in text and (edited is None or amount == ANY_AMOUNT)
            least = (edited or 0) if kinds == {OutcomeKind.HELD} else 0
            budget.count_between(
                ANY_AMOUNT if is_hidden else Range(least, edited or 0),
                at,
                min(at + window, call.failed_at, call.denied_at),
            )

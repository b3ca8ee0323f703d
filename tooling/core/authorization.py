"""Decide whether a call may run.

`authorize` is the only place where that is decided. Admission, approval, an edit, a claim, a poll, the last check
before a request leaves, replay and the rule preview all call it.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tooling.core import budgets, cel, cel_cost, jsontext, rules, visibility
from tooling.core.budgets import Charge
from tooling.core.config_schema import RuleSpec
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.reasons import Reason
from tooling.core.rules import Need, Rule, Ruling, Voters
from tooling.core.snapshot import ConfigSnapshot, Manifest

MESSAGE_CHARACTERS = 4000
_PLAINLY = "Spell out each program's name, with no variable, no eval and no pipe into a shell."
_BAD_AMOUNT = "this call's amount is missing, negative or not a number in range"
KEY_HAS_ENDED = (
    "The key that opened this session, or its parent, has expired or was revoked, or its person is deactivated."
)


class SessionFacts(NamedTuple):
    """What permission depends on in one session."""

    id: str = ""
    label: str = ""
    user: str = ""
    groups: Collection[str] | None = None  # the groups that it was opened with, if it named any
    withdrawn: bool = False  # Its agent or an operator has ended it, so its waiting calls must not run.


class CallFacts(NamedTuple):
    """Everything about a call that permission depends on, apart from the configuration."""

    agent: str
    tool_key: str
    manifest: Manifest
    arguments: Json
    sessions: Sequence[SessionFacts] = (SessionFacts(),)  # its own session first, then that session's ancestors
    key_is_valid: bool = True  # the keys that opened those sessions
    grants: Collection[tuple[str, int]] = ()  # the name and version of each rule that was waived for the session
    votes: Voters = {}  # those who approved these arguments
    person: PersonFacts = NOBODY
    traced: bool = False
    labels: Sequence[str] = ()  # its session's
    over_budget: Collection[str] = ()  # the rules whose budgets it is known to pass


class Assumptions(NamedTuple):
    """Makes a call hypothetical: its tool counts as granted and available, so that only the rules decide."""

    conditions: Mapping[str, bool | None] = {}  # results to use in place of evaluating these conditions or amounts


class Refusal(NamedTuple):
    """Why the gateway will not run a call."""

    code: str
    message: str
    rule: Rule | None = None
    data: Json | None = None  # for the event, which only people read

    @property
    def changes(self) -> Json:
        """The fields that this refusal sets on a receipt."""
        changes: Json = {"error_code": self.code, "error_message": jsontext.storable(self.message, MESSAGE_CHARACTERS)}
        if self.rule:
            changes |= {"rule": self.rule.name, "rule_version": self.rule.version}
        return changes


class Outcome(StrEnum):
    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"


class Decision(NamedTuple):
    outcome: Outcome
    ruling: Ruling | None = None  # None if the call was refused before the rules were read
    refusal: Refusal | None = None  # set exactly when the outcome is DENY
    asks: tuple[Rule, ...] = ()  # the approvals that the call needs, whether or not they have been given
    waived: tuple[Rule, ...] = ()  # the asks that a grant covers
    person: str = ""  # whose call it is
    charges: tuple[Charge, ...] = ()
    masks: frozenset[str] = frozenset()  # the kinds of value to mask in what the agent receives

    @property
    def rates(self) -> tuple[Rule, ...]:
        return self.ruling.rates if self.ruling else ()

    @property
    def needs(self) -> list[Need]:
        return [rule.need(self.person) for rule in self.asks]

    @property
    def expires(self) -> float:
        """The seconds for which the call may wait for its approvals."""
        return min(rule.spec.expires for rule in self.asks)


def authorize(snapshot: ConfigSnapshot, call: CallFacts, now: float, assume: Assumptions | None = None) -> Decision:
    """Return whether the call may run now, must wait for approval, or is refused."""
    if assume is None and (refusal := check_access(snapshot, call, now)):
        return Decision(Outcome.DENY, refusal=refusal)

    assumed = assume.conditions if assume else {}
    covering = snapshot.rules_for(call.agent, snapshot.tools[call.tool_key])
    sessions = call.sessions
    if len(sessions) > 1 and not any(rule.reads_session for rule in covering):
        sessions = sessions[:1]
    facts = [variables(snapshot, call, session, now) for session in sessions]
    ruling = _evaluate_rules(snapshot, call, covering, facts, assumed)
    if ruling.action == Outcome.DENY:
        return Decision(Outcome.DENY, ruling, _denial(ruling.rule, facts[0] if assume is None else None))

    applying = [
        rule
        for rule in covering
        if (rule.spec.budget or rule.spec.mask) and any(rule.may_match(f, assumed) for f in facts)
    ]
    if not applying:
        return _decide_approvals(snapshot, call, ruling)
    charges = budgets.charges((rule for rule in applying if rule.spec.budget), facts, assumed)
    passed = [rule for rule, amount in charges if amount is None or rule.name in call.over_budget]
    for rule in passed:
        if rule.spec.over == "deny":
            cause = "it has too little left" if rule.name in call.over_budget else _BAD_AMOUNT
            refusal = Refusal(
                "over_budget", f"The rule {rule.name} allows {rule.spec.budget_in_words}, and {cause}.", rule
            )
            return Decision(Outcome.DENY, ruling, refusal)
    decision = _decide_approvals(snapshot, call, rules.with_asks(ruling, [rule.over_budget_ask for rule in passed]))
    return decision._replace(charges=charges, masks=frozenset(kind for rule in applying for kind in rule.spec.mask))


def _decide_approvals(snapshot: ConfigSnapshot, call: CallFacts, ruling: Ruling) -> Decision:
    """Decide a call that no rule denies, by the approvals that it needs and has."""
    if not ruling.asks:
        return Decision(Outcome.ALLOW, ruling)
    person = call.person.name
    waived = tuple(rule for rule in ruling.asks if _is_waived(rule, call))
    asks = tuple(rule for rule in ruling.asks if rule not in waived)
    missing = [rule for rule in asks if rules.unmet([rule.need(person)], call.votes)]
    if evidence := rules.unreachable(missing, snapshot.agents[call.agent], snapshot.approvers, person):
        refusal = refusal_for(snapshot, Reason("approval_unreachable", evidence))
        return Decision(Outcome.DENY, ruling, refusal, asks, person=person)
    return Decision(Outcome.ASK if missing else Outcome.ALLOW, ruling, None, asks, waived, person)


def _denial(rule: Rule, facts: Json | None) -> Refusal:
    """Word a rule's denial. With the call's `facts`, what the rule could not read is named as the cause."""
    message = f"The rule {rule.name} denies this call. {rule.spec.description}".strip()
    when = rule.spec.when or ""
    try:
        has_failed = facts and when and not isinstance(cel.compiled(when).evaluate(facts), bool)
    except cel_cost.TooCostly:
        message = f"The rule {rule.name} denies this call, because its arguments are too large to judge. Send less."
    else:
        if has_failed and "shell(" in when:
            message = f"The rule {rule.name} denies this call, because it cannot tell what would run. {_PLAINLY}"
    return Refusal("denied_by_rule", message, rule)


def check_access(snapshot: ConfigSnapshot, call: CallFacts, now: float) -> Refusal | None:
    """Return why this session may not use this tool at all, whatever the arguments."""
    if not call.key_is_valid:
        return Refusal("not_granted", KEY_HAS_ENDED)
    groups: set[str] | None = None
    for session in call.sessions:
        if session.withdrawn:
            return Refusal("cancelled", "This call's session was ended.")
        if session.groups is not None:
            groups = set(session.groups) if groups is None else groups.intersection(session.groups)
    reason = visibility.check_live(snapshot, call.agent, call.tool_key, call.manifest, now, groups, call.person)
    return refusal_for(snapshot, reason) if reason else None


def _evaluate_rules(
    snapshot: ConfigSnapshot,
    call: CallFacts,
    covering: Sequence[Rule],
    facts: Sequence[Json],
    assumed: Mapping[str, bool | None],
) -> Ruling:
    """Apply the rules as if the session and each of its ancestors had made the call, and keep the strictest result."""
    always_ask = visibility.always_asks(call.manifest)
    default = rules.default_ask(snapshot.agents[call.agent], always_ask=always_ask)
    writes_ask = visibility.asks_by_default(call.manifest)
    rulings = [
        rules.evaluate_rules(
            covering, one, always_ask=always_ask, writes_ask=writes_ask, default=default, assumed=assumed
        )
        for one in facts
    ]
    return rules.strictest(rulings)


def variables(snapshot: ConfigSnapshot, call: CallFacts, session: SessionFacts, now: float = 0) -> Json:
    """Return the variables that a rule's condition sees."""
    tool = snapshot.tools[call.tool_key]
    return rules.facts(
        call.arguments,
        tool=tool.full_name,
        upstream=tool.upstream,
        effect=call.manifest.effect,
        agent=call.agent,
        project=snapshot.agents[call.agent].project,
        session={"id": session.id, "label": session.label, "user": session.user, "labels": list(call.labels)},
        person=call.person,
        traced=call.traced,
        now=now,
    )


def can_be_waived(need: Need, manifest: Manifest) -> bool:
    """Return whether one person's "allow for this session" can stand in for this approval."""
    return need["quorum"] == 1 and not need.get("over_budget") and not visibility.always_asks(manifest)


def _is_waived(rule: Rule, call: CallFacts) -> bool:
    return (rule.name, rule.version) in call.grants and can_be_waived(rule.need(), call.manifest)


def refusal_for(snapshot: ConfigSnapshot, reason: Reason) -> Refusal:
    """Turn the reason that a tool cannot be used into the refusal of a call to it."""
    rule = next((rule for rule in snapshot.rules if rule.name == reason.evidence.get("rule")), None)
    if reason.code == "denied_by_rule":  # A catalog may have frozen a version that has since been replaced or removed.
        rule = Rule(reason.evidence["rule"], reason.evidence["version"], RuleSpec(action="deny"))
    message = f"This tool cannot be used. {reason.text} {reason.remedy}"
    return Refusal(reason.code, message, rule, {"reason": reason.code, "evidence": reason.evidence})

"""Find the rules that match a call, and what they decide together."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, NotRequired, TypedDict

from tooling.core import cel, globs, receipt_states
from tooling.core.config_schema import PERIODS, AgentSpec, RuleSpec
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY, SELF, PersonFacts

# Each voter's groups. None marks someone whose role cannot approve, so their vote counts only as `@self`.
Voters = Mapping[str, Collection[str] | None]


class Need(TypedDict):
    """What one `ask` requires, in the form that a receipt keeps."""

    rule: str  # empty where no rule matched and the default asked
    version: int
    quorum: int
    approvers: list[str]  # groups, people or `@self`; empty means any approver
    person: NotRequired[str]  # whose call it is, if it has a person
    over_budget: NotRequired[bool]  # It is asked because the call passes the rule's budget.


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    version: int
    spec: RuleSpec
    is_over_budget: bool = False  # See `over_budget_ask`.

    def covers(self, agent: str) -> bool:
        return globs.any_match(agent, self.spec.agents)

    def matches(self, facts: Json, assumed: Mapping[str, bool | None] = {}) -> bool:
        """Return whether the rule's condition holds. One that fails to evaluate holds for all rules but an `allow`."""
        when = self.spec.when
        if not when:
            return True
        holds = assumed[when] if when in assumed else cel.compiled(when).holds(facts)
        return self.spec.action != "allow" if holds is None else holds

    def may_match(self, facts: Json, assumed: Mapping[str, bool | None] = {}) -> bool:
        """Return whether its condition holds or fails. Budgets and masks go by this, even in an `allow`."""
        when = self.spec.when
        return not when or (assumed[when] if when in assumed else cel.compiled(when).holds(facts)) is not False

    def mentions(self, word: str) -> bool:
        """Return whether its condition or its amount may read a variable or a field of this name."""
        return word in (self.spec.when or "") or word in (self.spec.amount or "")

    @functools.cached_property
    def over_budget_ask(self) -> "Rule":
        """The ask that stands for this rule when a call passes its budget."""
        return Rule(self.name, self.version, self.spec.model_copy(update={"action": "ask"}), is_over_budget=True)

    @property
    def reads_session(self) -> bool:
        """Whether its condition may give another answer for another session."""
        return self.mentions("session")

    @property
    def rate(self) -> tuple[int, int]:
        """The number of calls that it allows, and the seconds of their window."""
        count, _, period = str(self.spec.rate).partition("/")
        return int(count), PERIODS[period]

    def need(self, person: str = "") -> Need:
        """Return what this ask requires of a call by this person, or by nobody."""
        need = Need(rule=self.name, version=self.version, quorum=self.spec.quorum, approvers=self.spec.approvers)
        if person:
            need["person"] = person
        if self.is_over_budget:
            need["over_budget"] = True
        return need


# With no match, a read runs and anything else asks. These stand in for a rule, and have no name.
DEFAULT_ALLOW = Rule("", 0, RuleSpec(action="allow"))
DEFAULT_ASK = Rule("", 0, RuleSpec(action="ask"))


def default_ask(agent: AgentSpec, *, always_ask: bool = False) -> Rule:
    """Return the ask for an agent's calls that no rule covers.

    `@self` does not cover a tool that always asks, because a dynamic tool's code can reach other people's sessions.
    """
    return _default_ask(tuple(name for name in agent.approvers if not (always_ask and name == SELF)))


@functools.lru_cache(maxsize=1024)
def _default_ask(approvers: tuple[str, ...]) -> Rule:
    return Rule("", 0, RuleSpec(action="ask", approvers=list(approvers))) if approvers else DEFAULT_ASK


class Ruling(NamedTuple):
    """What the matching rules decide together."""

    rule: Rule  # the one that decided
    asks: tuple[Rule, ...] = ()
    rates: tuple[Rule, ...] = ()
    matching: tuple[Rule, ...] = ()

    @property
    def action(self) -> str:
        return str(self.rule.spec.action)


def facts(
    args: Json,
    *,
    tool: str,
    upstream: str,
    effect: str,
    agent: str,
    project: str,
    session: Json,
    person: PersonFacts = NOBODY,
    traced: bool = False,
    now: float = 0,
) -> Json:
    """Arrange a call's facts as the variables of a condition."""
    return {
        "args": args,
        "call": {"traced": traced},
        "now": datetime.fromtimestamp(now, UTC),
        "tool": {"name": tool, "upstream": upstream, "effect": effect},
        "agent": {"name": agent, "project": project},
        "session": session,
        "person": {"name": person.name, "groups": list(person.groups)},
    }


def evaluate_rules(
    rules: Iterable[Rule],
    call: Json,
    *,
    always_ask: bool = False,
    writes_ask: bool = True,
    default: Rule = DEFAULT_ASK,
    assumed: Mapping[str, bool | None] = {},
) -> Ruling:
    """Decide a call by the rules that cover its tool and agent: a deny beats an ask, and an ask beats an allow."""
    matching = tuple(rule for rule in rules if rule.matches(call, assumed))
    if denies := _with_action(matching, "deny"):
        return Ruling(denies[0], matching=matching)
    rates = tuple(rule for rule in matching if rule.spec.rate)
    asks = _with_action(matching, "ask")
    allows = _with_action(matching, "allow")
    if not asks and (always_ask or (writes_ask and not allows and call["tool"]["effect"] in receipt_states.WRITES)):
        asks = (default,)
    if asks:
        return Ruling(_largest_quorum(asks), asks, rates, matching)
    return Ruling(allows[0] if allows else DEFAULT_ALLOW, (), rates, matching)


def _with_action(rules: Sequence[Rule], action: str) -> tuple[Rule, ...]:
    return tuple(rule for rule in rules if rule.spec.action == action)


def _largest_quorum(asks: Sequence[Rule]) -> Rule:
    return max(asks, key=lambda rule: rule.spec.quorum)


def strictest(rulings: Sequence[Ruling]) -> Ruling:
    """Combine rulings so that every deny, ask and rate of each applies."""
    if len(rulings) == 1:
        return rulings[0]
    matching = tuple(dict.fromkeys(rule for ruling in rulings for rule in ruling.matching))
    for ruling in rulings:
        if ruling.action == "deny":
            return ruling._replace(matching=matching)
    asks = tuple(dict.fromkeys(rule for ruling in rulings for rule in ruling.asks))
    rates = tuple(rule for rule in matching if rule.spec.rate)
    return Ruling(_largest_quorum(asks) if asks else rulings[0].rule, asks, rates, matching)


def with_asks(ruling: Ruling, more: Sequence[Rule]) -> Ruling:
    """Return the ruling with these asks too."""
    asks = (*ruling.asks, *more)
    return ruling._replace(rule=_largest_quorum(asks[::-1]), asks=asks) if more else ruling


def certain_asks(rules: Sequence[Rule], by_default: bool, agent: AgentSpec, *, always_ask: bool = False) -> list[Rule]:
    """Return the approvals that every call needs, whatever its arguments. `by_default` is what applies with no rule."""
    if asks := [rule for rule in rules if rule.spec.action == "ask" and not rule.spec.when]:
        return asks
    may_run = not by_default or any(rule.spec.action == "allow" for rule in rules)
    return [] if may_run and not always_ask else [default_ask(agent, always_ask=always_ask)]


def may_vote(need: Need, name: str, groups: Collection[str] | None) -> bool:
    """Return whether this person's vote counts towards a need. `groups` is None if their role cannot approve."""
    wanted = need["approvers"]
    if wanted and name == need.get("person"):  # Naming approvers leaves out the call's own person, unless as `@self`.
        return SELF in wanted
    return groups is not None and (not wanted or any(one == name or one in groups for one in wanted))


def unmet(needs: Iterable[Need], people: Voters) -> list[Need]:
    """Return the needs that these people's votes would leave short of their quorum."""
    return [need for need in needs if sum(may_vote(need, *person) for person in people.items()) < need["quorum"]]


def unreachable(asks: Sequence[Rule], agent: AgentSpec, approvers: Voters, person: str = "") -> Json | None:
    """Return the evidence that nobody could give these approvals to this person's call, or None if somebody could."""
    if asks and not agent.attended:
        return {"rule": asks[0].name, "why": "the agent is unattended"}
    voters = {person: None, **approvers} if person and asks else approvers
    for need in unmet((rule.need(person) for rule in asks), voters):
        if need["approvers"] == [SELF] and not person:
            return {"rule": need["rule"], "why": "it is for the call's own person, and a shared key has none"}
        why = f"it takes {need['quorum']} and there are too few approvers"
        if person in approvers and need["approvers"] and SELF not in need["approvers"]:
            why += " besides the call's own person"
        return {"rule": need["rule"], "why": why}
    return None

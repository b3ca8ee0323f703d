"""Run a file's policy tests through `authorize()`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from tooling.core import authorization, budget_trial, cel, jsontext, policy_test_history, policy_test_schema
from tooling.core.authorization import CallFacts, Decision, SessionFacts
from tooling.core.config_validation import BadConfiguration, nearest
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY, SELF, PersonFacts
from tooling.core.policy_test_history import SessionHistory
from tooling.core.policy_test_schema import PolicyTestSpec
from tooling.core.policy_test_tools import TestedTool, ToolFinder
from tooling.core.reasons import Reason
from tooling.core.receipt_states import Effect
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Tool, Verdict, upstream_check

_APPROVERS = 100  # how many stand in for the real ones; a larger quorum counts as this
_DEFAULT_NOW = datetime(2026, 1, 5, 12, tzinfo=UTC)  # fixed, so that no test depends on the clock
_NOW = re.compile(r"(?<![\w.])now\b")
_VERBS = {"allow": "allows", "ask": "asks about", "deny": "denies"}


class Result(NamedTuple):
    """How one test came out."""

    title: str
    passed: bool
    text: str  # the outcome and what decided it, or what is wrong with the test
    outcome: str = ""  # empty if the test could not be run
    warnings: tuple[str, ...] = ()  # why a test that passed may not test what its author meant

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


def require_passing(snapshot: ConfigSnapshot, tests: Sequence[Json]) -> int:
    """Return how many tests passed, or raise BadConfiguration with one fault for each that did not."""
    results = run(snapshot, tests)
    if faults := [str(result) for result in results if not result.passed]:
        raise BadConfiguration(faults)
    return len(results)


def run(snapshot: ConfigSnapshot, tests: Sequence[Json]) -> list[Result]:
    """Validate and run the tables of `[[tests]]`, and return their results in order."""
    if not tests:
        return []
    finder = ToolFinder(snapshot)
    titles = [_title(number, table) for number, table in enumerate(tests, 1)]
    results: dict[str, Result] = {}
    valid: dict[str, tuple[PolicyTestSpec, TestedTool, list[TestedTool]]] = {}
    for title, table in zip(titles, tests, strict=True):
        try:
            test = policy_test_schema.parse(table)
            if test.agent not in snapshot.agents:
                fix = nearest(test.agent, snapshot.agents, f"add [agents.{test.agent}]")
                raise BadConfiguration([f"there is no agent {test.agent}; {fix}"])
            _check_spent(snapshot, test)
            earlier = [
                finder.find(test.model_copy(update={"tool": call.tool, "upstream": call.upstream, "effect": None}))
                for call in test.earlier
            ]
            valid[title] = test, finder.find(test), earlier
        except BadConfiguration as error:
            results[title] = Result(title, False, "; also, ".join(error.faults))
    policy = _policy_only(snapshot, (one for _, tool, earlier in valid.values() for one in (tool, *earlier)))
    return [results.get(title) or _judge(policy, title, *valid[title]) for title in titles]


def _check_spent(snapshot: ConfigSnapshot, test: PolicyTestSpec) -> None:
    for name in test.spent:
        with_budget = [rule.name for rule in snapshot.rules if rule.spec.budget]
        if name not in with_budget:
            fix = nearest(name, with_budget, "name a rule that has one")
            raise BadConfiguration([f"spent: there is no rule {name} with a budget; {fix}"])


def _title(number: int, table: Json) -> str:
    name = table.get("name")
    return f"test {number} {jsontext.dumps(name)}" if name and isinstance(name, str) else f"test {number}"


def _as_read(tool: TestedTool) -> TestedTool:
    return tool._replace(effect=Effect.READ)


def _policy_only(snapshot: ConfigSnapshot, tested: Iterable[TestedTool]) -> ConfigSnapshot:
    """Return the configuration with just these tools, nothing paused or failing, and enough approvers for any rule."""
    tools = (variant.as_tool() for tool in tested for variant in (tool, _as_read(tool)))
    checks = [
        *map(upstream_check, snapshot.upstreams),
        *(c for group in snapshot.groups.values() for c in group.checks),
    ]
    rules = tuple(
        replace(
            rule,
            spec=rule.spec.model_copy(
                update={"quorum": min(rule.spec.quorum, _APPROVERS), "approvers": _anyone(rule.spec.approvers)}
            ),
        )
        for rule in snapshot.rules
    )
    agents = {name: a.model_copy(update={"approvers": _anyone(a.approvers)}) for name, a in snapshot.agents.items()}
    return replace(
        snapshot,
        rules=rules,
        agents=agents,
        tools={tool.key: tool for tool in tools},
        verdicts=dict.fromkeys(checks, Verdict(ok=True)),
        pauses=(),
        approvers={str(number): frozenset() for number in range(_APPROVERS)},
    )


def _anyone(approvers: list[str]) -> list[str]:
    """Let any approver stand in for the named ones. `@self` alone stays, since a shared key can never meet it."""
    return approvers if approvers == [SELF] else []


def _call(test: PolicyTestSpec, tested: TestedTool, history: SessionHistory) -> CallFacts:
    tool = tested.as_tool()
    assert tool.manifest
    person = PersonFacts(test.person.name, tuple(test.person.groups)) if test.person else NOBODY
    sessions = [SessionFacts(label=test.session.label, user=test.session.user)]
    return CallFacts(
        test.agent,
        tool.key,
        tool.manifest,
        test.arguments,
        sessions,
        person=person,
        traced=history.traced,
        labels=history.labels,
    )


def _decide(policy: ConfigSnapshot, test: PolicyTestSpec, tool: TestedTool, history: SessionHistory) -> tuple[str, str]:
    """Return the outcome of the test's call, and what decided it."""
    if tool.left_out_by:  # The registry never stores such a tool, so no call to it reaches `authorize`.
        return "deny", f"{tool.left_out_by} of [upstreams.{tool.upstream}] leaves {tool.full_name} out"
    call, now = _call(test, tool, history), (test.now or _DEFAULT_NOW).timestamp()
    decision = budget_trial.authorize(policy, call, now, test.spent)
    return decision.outcome, _explain(policy, call, tool, decision, now)


def _remarks_on_facts(
    policy: ConfigSnapshot, test: PolicyTestSpec, tool: Tool, earlier: list[TestedTool]
) -> Iterator[str]:
    """Yield what may be wrong with the time and the history that the test gives."""
    sources = (source for rule in policy.rules_for(test.agent, tool) for source in (rule.spec.when, rule.spec.amount))
    if test.now is None and any(source and _NOW.search(cel.blank_literals(source)) for source in sources):
        yield f"A rule reads now, and the test gives none, so now = {_DEFAULT_NOW:%Y-%m-%dT%H:%M:%SZ} was assumed"
    if test.traced and policy.targets_of(tool.key) is None:
        yield f"The test says traced = true, but [tools.{tool.full_name}] has no targets, so no real call is traced"
    for one in earlier:
        if one.resembles:
            yield f"The configuration names {one.resembles}, but not {one.full_name}: check the spelling"


def _judge(
    policy: ConfigSnapshot, title: str, test: PolicyTestSpec, tool: TestedTool, earlier: list[TestedTool]
) -> Result:
    """Run one valid test."""
    history = policy_test_history.of(policy, test, tool.as_tool(), [one.as_tool() for one in earlier])
    outcome, why = _decide(policy, test, tool, history)
    if history.why_untraced and any(rule.mentions("traced") for rule in policy.rules_for(test.agent, tool.as_tool())):
        why += f"; call.traced is false, as {history.why_untraced}"
    remarks = list(_remarks_on_facts(policy, test, tool.as_tool(), earlier))
    if test.effect and test.effect != tool.effect:
        remarks.append(f"Its effect is {tool.effect}, and not {test.effect} as the test says: {tool.effect_reason}")
    if tool.resembles and (outcome != test.expect or outcome == "deny"):
        remarks.append(f"The configuration names {tool.resembles}, but not {tool.full_name}: check the spelling")
    if outcome == test.expect:
        return Result(title, True, f"{outcome}: {why}", outcome, tuple(remarks))
    if (
        not test.effect
        and tool.effect == Effect.WRITE
        and _decide(policy, test, _as_read(tool), history)[0] == test.expect
    ):
        remarks.append(
            f"It would pass as a read, but its effect is write: {tool.effect_reason}"
            if tool.effect_reason
            else 'Its effect is not known yet, so write was assumed. If it only reads, give the test effect = "read"'
        )
    if tool.rival:
        remarks.append(f'It was taken as a tool of {tool.upstream}. If it is not, add upstream = "{tool.rival}"')
    return Result(title, False, ". ".join([f"expected {test.expect}, got {outcome}: {why}", *remarks]), outcome)


def _explain(policy: ConfigSnapshot, call: CallFacts, tool: TestedTool, decision: Decision, now: float) -> str:
    """Name the rule, the default or the setting that decided a call."""
    refusal = decision.refusal
    if refusal and refusal.code == "not_granted":
        return _why_not_granted(policy, call)
    if refusal and refusal.code == "disabled" and refusal.data:
        return f"{tool.full_name} is disabled in [{refusal.data['evidence']['entry']}]"
    if refusal and refusal.code in ("withheld", "person_not_allowed") and refusal.data:
        return (
            Reason(refusal.code, refusal.data["evidence"]).text.removesuffix(".").replace("The group", "the group", 1)
        )
    if refusal and refusal.code == "over_budget":
        return refusal.message.removesuffix(".").replace("The rule", "the rule", 1)
    rule = decision.ruling.rule if decision.ruling else refusal and refusal.rule
    if rule and rule.is_over_budget:
        why = f"the rule {rule.name} asks about it, as it does not fit the budget of {rule.spec.budget_in_words}"
    elif rule and rule.name:
        why = f"the rule {rule.name} {_VERBS[str(rule.spec.action)]} it"
    elif tool.always_ask:
        why = f"{tool.full_name} always asks"
    elif tool.is_hook:
        why = "no rule decides it, and the default leaves a coding agent's own tool to its application"
    else:
        default = "allows" if decision.outcome == "allow" else "asks about"
        why = f"no rule decides it, and the default {default} a tool whose effect is {tool.effect}"
    if refusal and refusal.code == "approval_unreachable" and not policy.agents[call.agent].attended:
        why += f", but [agents.{call.agent}] has attended = false"
    elif refusal and refusal.code == "approval_unreachable" and refusal.data:
        why += f", but {refusal.data['evidence']['why']}"
    return "; ".join([why, *_failed_conditions(policy, call, rule, now)])


def _why_not_granted(policy: ConfigSnapshot, call: CallFacts) -> str:
    tool = policy.tools[call.tool_key]
    excluding = [name for name in policy.groups_matching(tool) if name in policy.agents[call.agent].groups]
    why = f"exclude of [groups.{excluding[0]}] leaves it out" if excluding else "none of the agent's groups holds it"
    return f"{tool.full_name} is not granted to {call.agent}, since {why}"


def _failed_conditions(policy: ConfigSnapshot, call: CallFacts, deciding: Rule | None, now: float) -> Iterator[str]:
    """Yield a clause for each rule that decided the call, or might have allowed it, whose condition failed."""
    variables = authorization.variables(policy, call, call.sessions[0], now)
    for rule in policy.rules_for(call.agent, policy.tools[call.tool_key]):
        matters = rule is deciding or (rule.spec.action == "allow" and not (deciding and deciding.name))
        if matters and rule.spec.when and (condition := cel.compiled(rule.spec.when)).holds(variables) is None:
            absent = sorted({f"args.{path[0]}" for path in condition.paths if path and path[0] not in call.arguments})
            yield f"the condition of {rule.name} failed" + (
                f", as the call has no {', '.join(absent)}" if absent else ""
            )

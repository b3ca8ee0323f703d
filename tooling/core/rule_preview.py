"""Show what a draft rule would do. It works on a copy of the snapshot, so nothing is locked or written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tooling.core import authorization, budget_trial, budgets, cel, config_validation, globs, replay_simulation
from tooling.core.argument_reads import ArgumentIndex
from tooling.core.authorization import Assumptions, CallFacts, SessionFacts
from tooling.core.config_schema import RuleSpec
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.rules import Rule, Ruling
from tooling.core.snapshot import ConfigSnapshot, Tool


class RuleResult(NamedTuple):
    rule: Rule
    matches: bool
    condition_failed: bool


class Trial(NamedTuple):
    outcome: str  # runs, held or refused
    ruling: Ruling
    rules: list[RuleResult]  # each rule that covers the call
    refusal_code: str
    charges: list[tuple[Rule, str]]  # each budget that counts the call, with its amount in words if it has a valid one
    masks: list[str]


def with_rule(snapshot: ConfigSnapshot, name: str, spec: RuleSpec | None) -> ConfigSnapshot:
    """Return a copy of the snapshot with this rule added or replaced or, for None, removed."""
    rules = [rule for rule in snapshot.rules if rule.name != name]
    if spec:
        rules.append(Rule(name, 0, spec))
    return replace(snapshot, rules=tuple(sorted(rules, key=lambda rule: rule.name)))


def covered(snapshot: ConfigSnapshot, spec: RuleSpec) -> list[Tool]:
    """Return the tools that the rule's patterns match."""
    index = globs.Globs([(True, spec.tools)])
    tools = (
        tool for tool in snapshot.tools.values() if tool.upstream != "capabilities" and index.matches(tool.full_name)
    )
    return sorted(tools, key=lambda tool: tool.full_name)


def argument_names(tools: list[Tool]) -> set[str]:
    """Return every argument that one of these tools declares."""
    schemas = (tool.manifest.served["inputSchema"] for tool in tools if tool.manifest and not tool.manifest.fault)
    return {name for schema in schemas for name in schema.get("properties", ())}


def warnings(snapshot: ConfigSnapshot, name: str, spec: RuleSpec) -> list[str]:
    """Return what looks like a mistake in the rule."""
    rule = Rule(name, 0, spec)
    relevant = {tool: setting for tool, setting in snapshot.settings.items() if setting.redact or not setting.enabled}
    alone = replace(snapshot, rules=(rule,), groups={}, settings=relevant)
    found = config_validation.warnings(alone).get(f"rules.{name}", [])
    # A guard against an argument that no tool has yet may be meant, so this hint is not among those that fail `apply`.
    return [*found, *ArgumentIndex(snapshot, [rule]).misspelt_guards(rule)]


def try_call(
    snapshot: ConfigSnapshot,
    agent: str,
    tool_name: str,
    arguments: Json,
    session: Json,
    person: PersonFacts = NOBODY,
    *,
    traced: bool = False,
    labels: Sequence[str] = (),
    now: float = 0,
) -> Trial:
    """Return what the rules would decide for a sample call, if nothing had been spent of any budget."""
    tool = next((tool for tool in snapshot.tools.values() if tool_name in (tool.full_name, tool.name)), None)
    if tool is None or tool.manifest is None:
        raise RequestError(f"There is no tool {tool_name}, or it waits in quarantine.")
    if agent not in snapshot.agents:
        raise RequestError(f"There is no agent {agent}.")
    call = CallFacts(
        agent,
        tool.key,
        tool.manifest,
        arguments,
        [SessionFacts(**session)],
        person=person,
        traced=traced,
        labels=labels,
    )
    covering = snapshot.rules_for(agent, tool)
    variables = authorization.variables(snapshot, call, call.sessions[0], now)
    conditions = {rule.spec.when: cel.compiled(rule.spec.when).holds(variables) for rule in covering if rule.spec.when}
    decision = budget_trial.authorize(snapshot, call, now, {}, Assumptions(conditions))
    assert decision.ruling
    results = [
        RuleResult(rule, rule in decision.ruling.matching, conditions.get(rule.spec.when or "", True) is None)
        for rule in covering
    ]
    charges = [(rule, "" if amount is None else budgets.in_words(amount)) for rule, amount in decision.charges]
    outcome, code = replay_simulation.outcome_of(decision).kind, decision.refusal.code if decision.refusal else ""
    ruling = decision.ruling
    if decision.refusal and decision.refusal.rule and code == "over_budget":
        ruling = ruling._replace(rule=decision.refusal.rule)
    return Trial(outcome, ruling, results, code, charges, sorted(decision.masks))

"""Write a recorded call as a policy test."""

from typing import NamedTuple

from django.db.models import FloatField, Sum
from django.db.models.functions import Cast

from tooling.core import budgets, inline_toml, jsontext, policy_tests, redaction, tool_names, validation
from tooling.core.builtin_tools import BUILTINS
from tooling.core.jsontext import Json
from tooling.core.policy_test_tools import DYNAMIC
from tooling.core.receipt_states import Effect, State
from tooling.core.rule_replay import is_truncated
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import counters
from tooling.models import BudgetUse, Event, Person, Receipt
from tooling.models.ledger import Via
from tooling.provenance import labels, origins

ARGUMENT_CHARACTERS = 20_000
_DENIALS = ("denied_by_rule", "disabled", "not_granted", "withheld", "person_not_allowed", "over_budget")


class Draft(NamedTuple):
    """A test to copy."""

    toml: str  # Comments in it say where its arguments differ from those that were sent.
    notes: list[str]  # about its `expect`


def draft(snapshot: ConfigSnapshot, receipt: Receipt) -> Draft | None:
    """Return what the agent sent and the configuration decided, or None if a test cannot say that."""
    table = _tool_keys(snapshot, receipt)
    if table is None:
        return None
    arguments, comments = _arguments(receipt)
    session: Json = {key: value for key, value in (("user", receipt.user), ("label", receipt.session.label)) if value}
    if names := labels.names_for_call(receipt.session, receipt.id, receipt.created_at):
        session["labels"] = list(names)
    table |= {key: value for key, value in (("arguments", arguments), ("session", session)) if value}
    table |= _facts_read(snapshot, receipt, comments)
    if person := receipt.person and Person.objects.filter(username=receipt.person).first():
        table["person"] = {"name": person.username, "groups": person.groups}
        comments.append("These are the person's groups today.")
    decided = _decided(receipt)
    (today,) = policy_tests.run(snapshot, [table | {"expect": decided or "allow"}])
    if not (expect := decided or today.outcome):
        return None
    notes = []
    if not decided:
        notes.append(f"This call was refused as {receipt.error_code}, so expect is what the rules decide for it today.")
    elif not today.passed:
        notes.append(f"This test fails today: {today.text}")
        if receipt.session.parent_id:
            notes.append("The call was also judged as each ancestor of its session, and a test has only one session.")
    name = f"{receipt.agent} calls {table['tool']}, as in {receipt.id}"
    lines = ["[[tests]]"]
    for key, value in {"name": name, **table, "expect": expect}.items():
        lines += _lines(key, value)
    lines[-1:-1] = [f"# {comment}" for comment in comments]
    return Draft("\n".join(lines) + "\n", notes)


def _facts_read(snapshot: ConfigSnapshot, receipt: Receipt, comments: list[str]) -> Json:
    """Return the call's provenance, time and budgets as of its arrival, as far as they matter. Add to `comments`."""
    covering = snapshot.rules_for_key(receipt.agent, receipt.tool_key)
    facts: Json = {}
    if receipt.provenance:
        facts["traced"] = receipt.provenance["traced"]
    if edit := receipt.provenance and (receipt.approval or {}).get("edit"):  # The stored answer is about the edit.
        targets = snapshot.targets_of(receipt.tool_key)
        facts["traced"] = origins.trace(
            snapshot, receipt.session, targets, edit["original"], receipt.created_at
        ).is_traced
    if any(rule.mentions("now") for rule in covering):
        facts["now"] = receipt.created_at.isoformat(timespec="seconds")
    redacted = [rule for rule in covering if budgets.is_amount_redacted(rule, receipt.arguments)]
    comments += [f"What was spent of {rule.name} is left out, since its amounts are redacted." for rule in redacted]
    shown = [rule for rule in covering if rule.spec.budget and rule not in redacted]
    if spent := {rule.name: amount for rule in shown if (amount := _spent(rule, receipt))}:
        facts["spent"] = spent
        comments.append("spent leaves out amounts that have since been given back or have left the budget's window.")
    return facts


def _spent(rule: Rule, receipt: Receipt) -> float:
    """Return what was spent of a budget when the call arrived. It is exact for a call that the budget refused."""
    limit, seconds = budgets.limit(rule)
    if receipt.error_code == "over_budget" and receipt.rule == rule.name:
        for data in Event.objects.filter(receipt_id=receipt.id, kind="call.refused").values_list("data", flat=True):
            if "left" in data:
                return round(limit / budgets.UNIT - float(data["left"]), 6)
    at = receipt.created_at.timestamp()
    uses = BudgetUse.objects.filter(key=counters.name_of(rule, receipt, receipt.session), at__range=(at - seconds, at))
    total = uses.exclude(receipt_id=receipt.id).aggregate(sum=Sum(Cast("amount", FloatField())))["sum"]
    return float(total or 0) / budgets.UNIT


def _lines(key: str, value: object) -> list[str]:
    try:
        return [f"{key} = {inline_toml.dumps(value)}"]
    except inline_toml.Unwritable:
        comment = "# TOML has no null and no integer past 64 bits, so these are written as JSON."
        return [comment, f"{key} = {inline_toml.as_json_text(value)}"]


def _tool_keys(snapshot: ConfigSnapshot, receipt: Receipt) -> Json | None:
    """Return the keys that name the agent and the tool, with what `toolcrib test` could not know of the tool."""
    # A call to a tool that was not granted is recorded by name alone.
    listed = (tool.key for tool in snapshot.tools.values() if tool.name == receipt.tool and not tool.scope)
    key = receipt.tool_key or next(listed, "")
    upstream, name = key.partition("/")[0], tool_names.full_name(key)
    if upstream in ("", "capabilities"):
        return None
    table = {"agent": receipt.agent, "tool": name}
    if name in BUILTINS and BUILTINS[name].group == upstream:
        return table
    rivals = [other for other in snapshot.upstreams if other != upstream and name.startswith(f"{other}_")]
    if rivals or name in BUILTINS or upstream == DYNAMIC:
        table["upstream"] = upstream
    setting = snapshot.settings.get(name)
    if receipt.effect in (Effect.READ, Effect.IDEMPOTENT) and not (setting and setting.effect):
        table["effect"] = receipt.effect
    return table


def _arguments(receipt: Receipt) -> tuple[Json, list[str]]:
    """Return the arguments that the agent sent, as far as they are known, and a sentence for what is not."""
    edit = (receipt.approval or {}).get("edit")
    arguments = edit["original"] if edit else receipt.arguments
    if is_truncated(arguments):
        return {}, ["The ledger did not keep the arguments whole. Add those that the rules read."]
    if validation.unsendable(arguments):
        return {}, ["The arguments were not valid JSON text. Add those that the rules read."]
    comments = ["These are the agent's arguments, from before an approver edited them."] if edit else []
    if len(jsontext.dumps(arguments)) > ARGUMENT_CHARACTERS:
        share = ARGUMENT_CHARACTERS // len(arguments)
        arguments = {key: value for key, value in arguments.items() if len(jsontext.dumps({key: value})) <= share}
        comments.append("The longest arguments are left out. Add any that a rule reads.")
    if redaction.masked_paths(arguments):
        comments.append(f"{redaction.MASK} stands for a value that the ledger lacks. Replace it if a rule reads it.")
    return arguments, comments


def _decided(receipt: Receipt) -> str | None:
    """Return what the configuration decided when the call arrived, or None if the receipt does not show that."""
    if receipt.via == Via.HOOK and receipt.idempotency_key and receipt.attempt:  # It ran unjudged, during an outage.
        started = Event.objects.filter(receipt_id=receipt.id, kind="call.running").values_list("data", flat=True)
        return next((str(data["would_have"]) for data in started), None)
    if receipt.state != State.REFUSED or receipt.step:
        return "ask" if "needs" in (receipt.approval or {}) else "allow"
    if receipt.error_code == "approval_unreachable":  # A test has as many approvers as it needs.
        return "deny" if "too few approvers" not in receipt.error_message else "ask"
    if receipt.error_code == "denied":  # It would have been held, but a person had just denied the same call.
        return "ask"
    if receipt.error_code == "unknown_tool":  # The session may only have been older than the tool.
        refusals = Event.objects.filter(receipt_id=receipt.id, kind="call.refused").values_list("data", flat=True)
        return "deny" if any(data.get("reason") == "not_granted" for data in refusals) else None
    return "deny" if receipt.error_code in _DENIALS else None

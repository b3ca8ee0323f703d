"""The rule editor. It checks a rule as it is typed, tries it on a sample call, and replays recorded calls."""

import contextlib
import re
from datetime import UTC, datetime
from typing import Any, get_args

from django import forms
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse

from console.templatetags.links import entry_url
from console.views import config_edit
from console.views.base import PageRequest, page, redirect_back
from tooling import models
from tooling.config import apply, snapshot_store
from tooling.core import cel, cel_lint, config_validation, globs, jsontext, rule_preview, validation
from tooling.core.config_schema import MaskKind, RuleSpec
from tooling.core.errors import NotFound, RequestError
from tooling.core.jsontext import Json
from tooling.core.people import NOBODY
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot
from tooling.operations import replay

_LIST_KEYS = ("tools", "agents", "approvers", "mask")
_ASK_ONLY_KEYS = ("quorum", "approvers", "expires")
_FRAGMENTS = {"check": "rules/checked.html", "replay": "rules/replay.html", "replay-removal": "rules/replay.html"}


def _text_field(label: str, help: str = "", rows: int = 0, code: bool = True, **attributes: str) -> forms.CharField:
    attributes |= {"class": "code", "spellcheck": "false", "autocapitalize": "none"} if code else {}
    widget = forms.Textarea({"rows": rows, **attributes}) if rows else forms.TextInput(attributes)
    return forms.CharField(label=label, help_text=help, widget=widget, required=False)


class _RuleForm(forms.Form):
    """Draws the editor's fields. `config_validation` checks them, so that the editor and `apply` agree."""

    name = _text_field("Name", placeholder="big-refunds")
    description = _text_field("Description", "An agent reads this when the rule denies its call.", code=False)
    tools = _text_field("Tools", "With commas between, as in shop_refund, files_*", placeholder="*")
    agents = _text_field("Agents", "Names or globs. Empty means all.", placeholder="*")
    when = _text_field("Condition", "CEL. Empty means every call.", 4, placeholder="args.amount > 100")
    action = forms.ChoiceField(
        choices=[("allow", "Allow"), ("ask", "Ask a person"), ("deny", "Deny"), ("", "Only limit or mask")],
        widget=forms.RadioSelect,
        required=False,
    )
    quorum = _text_field("Quorum", "Distinct people.", placeholder="1", inputmode="numeric")
    approvers = _text_field("Approvers", "Groups or people.", placeholder="any approver")
    expires = _text_field("Expires", "Seconds to decide.", placeholder="900", inputmode="numeric")
    rate = _text_field("Rate", "Calls per second, minute, hour or day.", placeholder="10/minute")
    budget = _text_field("Budget", "The most that the amounts may add up to.", placeholder="1000/day")
    amount = _text_field("Amount", "CEL. Empty means 1 for each call.", 1, placeholder="args.amount")
    per = forms.ChoiceField(
        label="Count for each",
        help_text="For the rate and the budget.",
        choices=[("", "Agent"), ("person", "Person"), ("session", "Session")],
        required=False,
    )
    over = forms.ChoiceField(label="Over the budget", choices=[("", "Deny"), ("ask", "Ask a person")], required=False)
    mask = _text_field("Mask in results", f"Any of {', '.join(get_args(MaskKind))}.", placeholder="nothing")
    sample_tool = _text_field("Tool", list="covered-tools")
    sample_agent = _text_field("Agent", list="known-agents")
    sample_user = _text_field("End user")
    sample_person = _text_field("Person, or empty for a shared key")
    sample_label = _text_field("Session's label")
    sample_labels = _text_field("Labels that the session has gained", placeholder="private, untrusted")
    sample_now = _text_field(
        "Time", "In UTC, unless it has an offset. Empty means now.", placeholder="2026-01-05 14:30"
    )
    sample_traced = forms.BooleanField(label="Every target and link has a trusted source", required=False)
    sample_arguments = _text_field("Arguments", rows=3, placeholder='{"amount": 250}')


def _split_list(key: str, text: str) -> list[str]:
    """Split a typed list. A tool's name may contain a space, and a glob may have a comma in its brackets."""
    items = re.findall(r"(?:\[[^\[\]]*\]|[^,])+" if key == "tools" else r"[^,\s]+", text)
    return [item.strip() for item in items if item.strip()]


def _entry(typed: dict[str, str]) -> Json:
    """Convert what was typed to the entry that a configuration file would hold."""
    entry: Json = {}
    for key in RuleSpec.model_fields:
        text = typed.get(key, "")
        if not text or (key in _ASK_ONLY_KEYS and "ask" not in (typed.get("action"), typed.get("over"))):
            continue
        entry[key] = _split_list(key, text) if key in _LIST_KEYS else text
        if key in ("quorum", "expires"):
            with contextlib.suppress(ValueError):  # It stays text, which validation then reports.
                entry[key] = int(text) if text.isdecimal() else float(text)
    return entry


def _errors(snapshot: ConfigSnapshot, name: str, entry: Json, new: bool) -> list[str]:
    """Return the reasons why the entry cannot be saved under this name."""
    faults = [
        fault.removeprefix(f"[rules.{name}]").lstrip(": ")
        for fault in config_validation.shape_faults("rules", name, entry)
    ]
    if new and any(rule.name == name for rule in snapshot.rules):
        faults.append(f"there is already a rule {name}; choose another name")
    return faults


def _error_position(when: str) -> tuple[str, str, str] | None:
    """Split the line with a condition's syntax error into the text before, the character, and the text after."""
    try:
        cel_lint.check(when)
    except cel.BadCondition as fault:
        line = "".join(when.split("\n")[fault.line - 1 : fault.line])
        at = fault.column - 1
        return line[:at][-60:], line[at : at + 1] or " ", line[at + 1 :][:60]
    return None


def _try_sample(snapshot: ConfigSnapshot, typed: dict[str, str]) -> dict[str, Any]:
    """Evaluate the sample call against the rules, and return the outcome or the error."""
    try:
        sample = jsontext.loads(typed.get("sample_arguments") or "{}")
    except ValueError as error:
        return {"trial_fault": f"The arguments are not JSON: {error}."}
    if not isinstance(sample, dict) or validation.too_deep(sample):
        return {"trial_fault": "The arguments must be a JSON object, within the limit of depth."}
    session = {"id": "ses_sample", "label": typed.get("sample_label", ""), "user": typed.get("sample_user", "")}
    name = typed.get("sample_person", "")
    person = models.Person.objects.filter(username=name).first() if name else None
    if name and person is None:
        return {"trial_fault": f"There is no user {name}."}
    try:
        now = datetime.fromisoformat(typed["sample_now"]) if typed.get("sample_now") else datetime.now(UTC)
        now = now.replace(tzinfo=now.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return {"trial_fault": "Write the time as in 2026-01-05 14:30, or 2026-01-05T14:30+01:00."}
    try:
        return {
            "trial": rule_preview.try_call(
                snapshot,
                typed.get("sample_agent", ""),
                typed["sample_tool"],
                sample,
                session,
                person.facts if person else NOBODY,
                traced=bool(typed.get("sample_traced")),
                labels=_split_list("labels", typed.get("sample_labels", "")),
                now=now.timestamp(),
            )
        }
    except RequestError as problem:
        return {"trial_fault": str(problem)}


def _check_context(snapshot: ConfigSnapshot, name: str, typed: dict[str, str], new: bool) -> dict[str, Any]:
    """Check what was typed, and return its errors, or else its warnings, its tools and the sample's outcome."""
    entry = _entry(typed)
    if faults := _errors(snapshot, name, entry, new):
        return {"faults": faults, "place": _error_position(entry.get("when", "true"))}
    spec = RuleSpec.model_validate(entry)
    tools = rule_preview.covered(snapshot, spec)
    return {
        "warnings": rule_preview.warnings(snapshot, name, spec),
        "tools": tools,
        "argument_names": sorted(rule_preview.argument_names(tools[:50]))[:30],
        **(_try_sample(rule_preview.with_rule(snapshot, name, spec), typed) if typed.get("sample_tool") else {}),
    }


def _valid_spec(snapshot: ConfigSnapshot, name: str, typed: dict[str, str], new: bool) -> RuleSpec:
    """Return the typed rule, or raise with its errors."""
    if faults := _errors(snapshot, name, _entry(typed), new):
        raise RequestError("\n".join(["Fix the rule first:", *faults]))
    return RuleSpec.model_validate(_entry(typed))


def _save(request: PageRequest, name: str, spec: RuleSpec, entry: Json, row: models.Rule | None) -> HttpResponse:
    """Save the rule, unless it is unchanged or someone else has changed it since the form was shown."""
    if row and RuleSpec.model_validate(row.spec) == spec:  # A new version would void the sessions' grants.
        return redirect_back(request, "Nothing was changed.", entry_url("rules", name))
    versions = {("rules", name): config_edit.shown_version(request) if row else 0}
    config_edit.warn_of_files(
        request, apply.apply_edits({("rules", name): entry}, request.user.username, versions=versions)
    )
    return config_edit.redirect_with_drift(request, "Saved. It applies from the next call.", entry_url("rules", name))


def _initial_values(request: PageRequest, snapshot: ConfigSnapshot, row: models.Rule | None) -> dict[str, str]:
    """Fill the form from the stored rule or, for a new one, from the `tool` and `agent` parameters."""
    asked = {key: [request.GET[one]] for key, one in (("tools", "tool"), ("agents", "agent")) if request.GET.get(one)}
    entry: Json = row.spec if row else {"action": "ask", **asked}
    typed = {key: ", ".join(value) if key in _LIST_KEYS else str(value) for key, value in entry.items()}
    spec = RuleSpec.model_validate(entry)
    tools = rule_preview.covered(snapshot, spec) if "tools" in entry else []
    agents = (agent for agent in snapshot.agents if globs.any_match(agent, spec.agents))
    return typed | {"sample_tool": tools[0].full_name if tools else "", "sample_agent": next(agents, "")}


@page(Right.ADMINISTER, "GET", "POST")
def edit(request: PageRequest, name: str = "") -> HttpResponse:
    """Show the editor, or do what `?do=` asks with the posted rule: check, replay, replay-removal or save."""
    snapshot = snapshot_store.get_fresh()
    found = config_edit.editable_entry(snapshot, "rules", name) if name else {}
    row = found.get("entry")
    if request.method == "POST":
        typed = {
            key: text.replace("\r\n", "\n").strip()
            for key, text in request.POST.dict().items()
            if isinstance(text, str)
        }
        step = request.GET.get("do", "save")
    else:
        typed = _initial_values(request, snapshot, row)
        step = "check"
    name = name or typed.get("name", "")
    if not name and step != "save":
        name = "this-draft"  # A rule can be checked and replayed before it has a name.
    context: dict[str, Any] = {"name": name, "row": row, "declared": found.get("declared")}
    if step == "save":
        return _save(request, name, _valid_spec(snapshot, name, typed, not row), _entry(typed), row)
    if step in ("replay", "replay-removal"):
        proposed = _valid_spec(snapshot, name, typed, not row) if step == "replay" else None
        replayed = replay.of_recent_calls(snapshot, rule_preview.with_rule(snapshot, name, proposed))
        spared = replayed.approvals_spared("With this rule" if proposed else "Without this rule")
        context |= {"replay": replayed, "removal": not proposed, "spared": spared}
    context |= _check_context(snapshot, name, typed, not row)
    if request.method == "POST" and request.htmx and step in _FRAGMENTS:
        return render(request, _FRAGMENTS[step], context)
    version = typed.get("version", row.version if row else 0)
    return render(
        request,
        "rules/edit.html",
        context | {"form": _RuleForm(initial=typed), "version": version, "agents": snapshot.agents},
    )


@page(Right.ADMINISTER, "POST")
def remove(request: PageRequest, name: str) -> HttpResponse:
    """Remove a rule, unless it has changed since the form was shown."""
    if not models.Rule.objects.filter(name=name).exists():
        raise NotFound(f"There is no rule {name}.")
    entry = ("rules", name)
    versions = {entry: config_edit.shown_version(request)}
    config_edit.warn_of_files(request, apply.apply_edits({entry: None}, request.user.username, versions=versions))
    return config_edit.redirect_with_drift(request, f"Removed the rule {name}.", reverse("rules-list"))

"""The forms for configuration entries, and how any form's errors are reported.

A field is named after its configuration key, and the entry's schema checks the values.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django import forms
from django.utils.dateparse import parse_datetime

from console import local_time
from tooling.core.config_schema import BUILTIN_GROUPS, HOOK_DEADLINE_SECONDS, AgentSpec
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.provenance.values import suggested_targets
from tooling.core.receipt_states import Effect
from tooling.core.snapshot import ConfigSnapshot

EFFECTS = [
    (Effect.READ, "read: runs unasked, and may be retried"),
    (Effect.IDEMPOTENT, "idempotent: a write that is safe to repeat"),
    (Effect.WRITE, "write: asks first, and is never repeated"),
]
_NO_AUTOFILL = {"autocomplete": "off", "spellcheck": "false"}
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_TRUST_WARNING = "Never trust what an outsider can choose, such as a message's sender or an event's invitees."
_LABELS_HELP = "A session that uses it gains these for good, and rules can read them. One a line, such as private"


def validated(form: forms.Form) -> dict[str, Any]:
    """Return a form's cleaned data, or raise a `RequestError` with a line for each field that is wrong."""
    if form.is_valid():
        return form.cleaned_data
    lines = [str(error) for error in form.non_field_errors()]
    lines += [f"{field.label}: {field.errors[0]!s}" for field in form if field.errors]
    raise RequestError("\n".join(lines))


class MomentField(forms.DateTimeField):
    """A time, in the user's zone unless it names its own. `is_end` says that it ends a range."""

    def __init__(self, *, is_end: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._is_end = is_end

    def to_python(self, value: Any) -> datetime | None:
        """Parse an ISO 8601 time. Django's own field refuses the hours that a change of clocks repeats or skips."""
        if not (text := str(value or "").strip()):
            return None
        try:
            moment = parse_datetime(text)
        except ValueError:
            moment = None
        if moment is None:
            raise forms.ValidationError("Give a time such as 2026-01-31T18:00.")
        if not 1970 <= moment.year <= 2999:  # Near the calendar's ends, a change of zone overflows.
            raise forms.ValidationError("Give a time from 1970 to 2999.")
        return moment if moment.tzinfo else local_time.instant(moment, is_end=self._is_end)


class LinesField(forms.CharField):
    """A list of strings, typed one to a line."""

    def __init__(self, help_text: str, label: str | None = None) -> None:
        widget = forms.Textarea({"rows": 3, "class": "code", **_NO_AUTOFILL})
        super().__init__(required=False, widget=widget, help_text=help_text, label=label)

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def clean(self, value: Any) -> Any:
        return [line.strip() for line in super().clean(value).splitlines() if line.strip()]


class SecondsField(forms.FloatField):
    """A number of seconds, shown and stored as an integer if it is whole."""

    def prepare_value(self, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def clean(self, value: Any) -> Any:
        return self.prepare_value(super().clean(value))


def _text(help_text: str = "", label: str | None = None) -> forms.CharField:
    return forms.CharField(required=False, help_text=help_text, label=label, widget=forms.TextInput(_NO_AUTOFILL))


def _flag(label: str, help_text: str = "") -> forms.BooleanField:
    return forms.BooleanField(required=False, label=label, help_text=help_text)


def _choice(label: str, **choices: str) -> forms.ChoiceField:
    return forms.ChoiceField(label=label, choices=list(choices.items()))


def _checkboxes(help_text: str) -> forms.MultipleChoiceField:
    return forms.MultipleChoiceField(required=False, help_text=help_text, widget=forms.CheckboxSelectMultiple)


class EntryForm(forms.Form):
    """The base of the entry forms. `version` detects a concurrent edit."""

    version = forms.IntegerField(widget=forms.HiddenInput, min_value=0)
    name = forms.CharField(help_text="Letters, digits, _ and -. It cannot be changed later.")

    empty_if_unset: tuple[str, ...] = ()  # the keys for which no value means something other than their default

    def __init__(self, data: Any, snapshot: ConfigSnapshot, name: str, spec: Json, version: int) -> None:
        """Build the form for an entry. `name` is empty for a new one, and `spec` has its defaults filled in."""
        super().__init__(data, initial=self.initial_values(spec) | {"version": version})
        if name:
            del self.fields["name"]
        self.adapt(snapshot, name)

    def initial_values(self, spec: Json) -> Json:
        """Convert the stored entry to the values of the fields."""
        return spec

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        """Set the choices, and remove the fields that do not apply to this entry."""

    def values(self) -> Json:
        """Validate the form, and convert its fields to configuration keys."""
        values = {key: value for key, value in validated(self).items() if key not in ("name", "version")}
        for key, field in self.fields.items():
            if isinstance(field, forms.MultipleChoiceField):  # Their order shows in tool lists, so it is kept.
                kept = [item for item in self.initial[key] if item in values[key]]
                values[key] = list(dict.fromkeys([*kept, *values[key]]))
        return values

    def _set_choices(self, key: str, names: Iterable[str]) -> None:
        field = self.fields[key]
        assert isinstance(field, forms.ChoiceField)
        field.choices = [(name, name) for name in names]


class AgentForm(EntryForm):
    """An `[agents.NAME]` entry."""

    description = _text()
    groups = _checkboxes("It gets the tools of these groups, and no others.")
    people = LinesField("Users or groups who may act as this agent, one a line. With none, only shared keys can.")
    approvers = LinesField(
        "Who decides calls that no rule covers, one a line: users, groups, or @self for the call's own person."
        " With none, any approver."
    )
    disclosure = _choice(
        "Disclosure", full="full: list every granted tool", progressive="progressive: list a group once it is needed"
    )
    refresh = _choice(
        "When its tools drift", manual="manual: keep the list until a refresh", auto="auto: refresh at once"
    )
    on_unknown = _choice(
        "After a write with an unknown outcome",
        **{"block": "block: refuse the session's writes", "continue": "continue: refuse only the identical call"},
    )
    attended = _flag("Attended", "Somebody is there to approve its calls. If not, tools that always ask are hidden.")
    project = forms.CharField(help_text="Agents of one project share promoted dynamic tools.")
    hold = SecondsField(
        required=False,
        label="Hold, in seconds",
        help_text="How long an MCP request or a hook waits for a held or long call. If it is empty, an MCP request"
        f" waits {AgentSpec().hold:g} s, and a hook as long as its application allows.",
    )

    empty_if_unset = ("hold",)

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        self._set_choices("groups", (group for group in snapshot.group_names if group != "capabilities"))


class GroupForm(EntryForm):
    """A `[groups.NAME]` entry."""

    description = _text("A model reads this when it searches for tools.")
    tools = LinesField("One pattern a line, such as billing_get_*")
    exclude = LinesField("Tools to leave out. One pattern a line, such as billing_refund")
    keywords = LinesField("One word or phrase a line. In a message, it activates the group.")
    people = LinesField(
        "Grant it only to these users or groups, one a line. With none, it is for everyone, shared keys too."
    )
    always = _flag("Always on", "Listed from the start, even under progressive disclosure.")
    checks = _checkboxes("Its tools are usable only while all of these pass.")

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        self._set_choices("checks", snapshot.checks)
        if not snapshot.checks:
            del self.fields["checks"]
        if name in snapshot.upstreams:
            del self.fields["tools"]


class ToolForm(EntryForm):
    """A `[tools.NAME]` entry."""

    effect = forms.TypedChoiceField(required=False, empty_value=None, choices=[("", "As its upstream says"), *EFFECTS])
    deadline = SecondsField(required=False, label="Deadline, in seconds", help_text="Empty for its upstream's.")
    enabled = _flag("Enabled")
    keywords = LinesField("More words and phrases by which a search finds it, one a line.")
    redact = LinesField("Paths to mask in stored arguments and results, one a line, such as card.number")
    targets = LinesField("The arguments that say to whom or on what it acts, one path a line.")
    no_targets = _flag("It has no targets", "Then only its links need a source. With neither, no call is traced.")
    trusted = forms.TypedChoiceField(
        required=False,
        label="Its results",
        choices=[
            ("", "As its upstream says"),
            ("True", "trusted: any value in them has a source"),
            ("False", "not trusted"),
        ],
        coerce=lambda choice: choice == "True",
        empty_value=None,
        help_text=_TRUST_WARNING,
    )
    trusted_fields = LinesField(
        "If there are any, these fields of its results are trusted, and no others. One path a line."
    )
    labels = LinesField(_LABELS_HELP)

    def initial_values(self, spec: Json) -> Json:
        return spec | {"no_targets": spec["targets"] == []}

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        if any(tool.full_name == name and tool.upstream in BUILTIN_GROUPS for tool in snapshot.tools.values()):
            del self.fields["effect"], self.fields["deadline"]
        if tool := next((tool for tool in snapshot.tools.values() if tool.full_name == name), None):
            if suggested := suggested_targets(tool.manifest and tool.manifest.definition.get("inputSchema")):
                self.fields["targets"].help_text += f" Its schema suggests: {', '.join(suggested)}"
            if not trust.can_be_trusted(tool):
                del self.fields["trusted"], self.fields["trusted_fields"]

    def values(self) -> Json:
        """Tell `targets = []`, with which a call can be traced, from no key."""
        values = super().values()
        has_none = values.pop("no_targets")
        if has_none and values["targets"]:
            raise RequestError("Targets: remove them, or untick “It has no targets”.")
        return values | {"targets": [] if has_none else values["targets"] or None}


class CheckForm(EntryForm):
    """A `[checks.NAME]` entry that tests over HTTP or TCP."""

    target = forms.CharField(
        help_text="An http:// or https:// address that must answer well, or a HOST:PORT that must take a connection.",
        widget=forms.TextInput(_NO_AUTOFILL),
    )
    interval = SecondsField(label="Interval, in seconds")
    grace = SecondsField(label="Grace, in seconds", help_text="A passing check flips only after failing for this long.")
    timeout = SecondsField(label="Time-out, in seconds")

    def initial_values(self, spec: Json) -> Json:
        return spec | {"target": spec["http"] or spec["tcp"]}

    def values(self) -> Json:
        values = super().values()
        target = values.pop("target")
        return {"http": None, "tcp": None, "http" if "://" in target else "tcp": target} | values


class UpstreamForm(EntryForm):
    """An `[upstreams.NAME]` entry for an MCP server over HTTP, or for a REST API."""

    url = _text(
        "An MCP server's, such as https://billing.example.com/mcp. For a REST API, its server: if this is empty, the"
        " first that its description names.",
        "Address",
    )
    openapi = _text("Only for a REST API, such as https://shop.example.com/openapi.json", "OpenAPI description")
    headers = LinesField(
        "One a line, such as Authorization: Bearer TOKEN. A value is stored encrypted, and from then on shows as a"
        " ${secret:…}. Leave that as it is to keep the value."
    )
    auth = _choice("OAuth", none="None", browser="Sign in with a browser", client_credentials="Client credentials")
    issuer = _text("The provider's address. A browser sign-in needs it only with a client id.")
    client_id = _text()
    client_secret = forms.CharField(required=False, widget=forms.PasswordInput({"autocomplete": "new-password"}))
    scopes = _text("Separated by spaces.")
    per_person = _flag("Each person connects their own account", "By OAuth, or by pasting each ${person:NAME}.")
    include = LinesField("The tools to take, one pattern a line, such as get_* or an API's tag:orders. Empty for all.")
    exclude = LinesField("The tools to leave out, written in the same way.")
    trust_annotations = _flag(
        "Trust its read-only marks", "Tools that it marks as read-only, or an API's GET and HEAD, then run unasked."
    )
    trusted = _flag("Trust its results", f"Any value in them then has a source. {_TRUST_WARNING}")
    labels = LinesField(_LABELS_HELP)
    on_change = _choice(
        "When a tool is new or changes",
        quarantine="quarantine: hide it until accepted",
        accept="accept: use it at once",
    )
    deadline = SecondsField(label="Deadline, in seconds")
    enabled = _flag("Enabled")

    def initial_values(self, spec: Json) -> Json:
        """Flatten the headers and the OAuth table into fields."""
        oauth = {} if spec["oauth"] is None else {"grant": "browser"} | spec["oauth"]
        headers = [f"{name}: {value}" for name, value in spec["headers"].items()]
        self._takes_no_tools = not spec["include"]
        return (
            spec
            | oauth
            | {"include": [] if spec["include"] == ["*"] else spec["include"]}  # A line added under * would do nothing.
            | {"headers": headers, "auth": oauth.get("grant"), "scopes": " ".join(oauth.get("scopes") or ())}
        )

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        if not name:
            del self.fields["enabled"], self.fields["deadline"], self.fields["on_change"]
        if self.initial["per_person"]:
            for key in ("url", "openapi"):
                self.fields[key].help_text = "Changing it deletes everyone's credentials, and they must connect again."
            self.fields["per_person"].help_text += " Turning it off deletes everyone's credentials."
        if self._takes_no_tools:
            self.fields["include"].help_text = "It takes no tools now. Write one pattern a line, or * for all."
        if self.initial.get("client_secret"):
            self.fields["client_secret"].help_text = "Leave it empty to keep the stored one."

    def values(self) -> Json:
        """Rebuild the headers and the OAuth table. An empty client secret keeps the stored one."""
        values = super().values()
        if not (values["url"] or values["openapi"]):
            raise RequestError("Give an MCP server's address, or a REST API's OpenAPI description.")
        if values["openapi"] and "://" not in values["openapi"]:
            raise RequestError(
                "OpenAPI description: write a whole address that starts with http:// or https://. "
                "A file is set on the host, with `toolcrib apply`."
            )
        given = {key: values.pop(key) for key in ("issuer", "client_id", "client_secret")}
        given["scopes"] = values.pop("scopes").split()
        if given["client_id"] and not given["client_secret"]:
            given["client_secret"] = self.initial.get("client_secret")
        oauth = {"grant": values.pop("auth"), **{key: value for key, value in given.items() if value}}
        return values | {
            "url": values["url"] or None,
            "openapi": values["openapi"] or None,
            "include": values["include"] or ([] if self._takes_no_tools else ["*"]),
            "headers": _parse_headers(values["headers"]),
            "oauth": None if oauth["grant"] == "none" else oauth,
        }


class HooksUpstreamForm(EntryForm):
    """An `[upstreams.NAME]` entry for coding agents' hooks."""

    hooks = forms.BooleanField(widget=forms.HiddenInput)
    keep_results = _flag("Keep results", "They are developers' files and commands' output. Any viewer can read them.")
    keep_prompts = _flag("Keep prompts", "Otherwise a timeline has only the time and length of each.")
    labels = LinesField(_LABELS_HELP)
    on_outage = _choice(
        "While the gateway cannot be reached",
        deny="deny: no call runs",
        allow="allow: calls run with no rule, and are recorded afterwards",
    )
    deadline = SecondsField(
        required=False,
        label="Deadline, in seconds",
        help_text=f"A call with no report by then ends as unreported. Empty for {HOOK_DEADLINE_SECONDS}.",
    )
    enabled = _flag("Enabled")

    empty_if_unset = ("deadline",)

    def initial_values(self, spec: Json) -> Json:
        return spec | {"hooks": True}

    def adapt(self, snapshot: ConfigSnapshot, name: str) -> None:
        if not name:
            del self.fields["enabled"]


def _parse_headers(lines: list[str]) -> dict[str, str]:
    """Parse lines of the form `Name: value`."""
    headers = {}
    for number, line in enumerate(lines, 1):
        name, _, value = (part.strip() for part in line.partition(":"))
        if not (_HEADER_NAME.fullmatch(name) and value):  # The line may be a bare secret, so it is not quoted.
            raise RequestError(f"Headers: write line {number} as Name: value")
        headers[name] = value
    return headers


FORMS: dict[str, type[EntryForm]] = {
    "agents": AgentForm,
    "groups": GroupForm,
    "tools": ToolForm,
    "checks": CheckForm,
    "upstreams": UpstreamForm,
}

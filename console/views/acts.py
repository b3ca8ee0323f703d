"""An event in a plain sentence, for the audit page, the overview, a timeline and "why not?"."""

import difflib
from collections import defaultdict
from datetime import date
from functools import cached_property
from urllib.parse import quote, urlencode

import tomli_w
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from console.templatetags.console import entry_link, id_link, one_line
from tooling.configuration import COMMAND_LINE
from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.models import Event

# A field is one of the event's data, or else `who`, `subject`, `call`, `session` or `verb`.
SENTENCES = {
    "config.changed": "{who} {verb} {subject}.",
    "pause.set": "{who} paused {subject}.",
    "pause.lifted": "{who} resumed {subject}.",
    "check.flipped": "{subject} {verb}.",
    "check.probed": "{who} had {subject} probed.",
    "tool.quarantined": "{subject} {verb}, and was quarantined.",
    "tool.accepted": "{who} accepted the new definition of {subject}.",
    "call.approved": "{who} approved {call}.",
    "call.voted": "{who} voted to approve {call}, which needed more votes.",
    "call.edited": "{who} edited the arguments of {call}.",
    "call.denied": "{who} denied {call}.",
    "call.cancelled": "{who} cancelled {call}.",
    "call.reconciled": "{who} found that {call} {verb}.",
    "call.expired": "Nobody decided on {call} in time.",
    "call.unknown": "The outcome of {call} became unknown.",
    "grant.made": "{who} allowed {tool} for the rest of {session}.",
    "grant.revoked": "{who} revoked the grant of {tool} to {session}.",
    "session.opened": "{who} opened {session}.",
    "session.revised": "{who} {verb} {session}, which made revision {revision}.",
    "session.unchanged": "{who} {verb} {session}, which left its list as it was.",
    "session.activated": "{who} activated {groups} in {session}.",
    "session.ended": "{who} {verb} {session}.",
    "key.issued": "{who} issued a key for {subject}.",
    "key.revoked": "{who} revoked a key of {subject}.",
    "user.added": "{who} added {subject}, with the role {role}.",
    "user.changed": "{who} changed {subject}: the role is {role}, and the account is {verb}.",
    "user.logged_in": "{who} logged in.",
    "user.logged_out": "{who} logged out.",
    "user.locked_out": "{subject} was locked out, after too many failed logins.",
    "user.unlocked": "{who} unlocked {subject}.",
    "user.password": "{who} set the password of {subject}.",
}
_TONES = {"call.denied": "bad", "call.unknown": "doubt", "pause.set": "wait", "tool.quarantined": "wait"}
_TONES |= dict.fromkeys(("call.approved", "pause.lifted", "tool.accepted"), "good")
_WITH_PAGES = ("upstreams", "tools", "checks", "groups", "agents", "rules")


def subject_link(subject: str) -> SafeString:
    kind, _, name = subject.partition(".")
    if kind == "checks" and name.startswith("upstream:"):
        kind, name = "upstreams", name.removeprefix("upstream:")
    if not name:
        return one_line({"writes": "all writes"}.get(subject, subject))
    url = f"/{kind}/{quote(name, safe='')}" if kind in _WITH_PAGES else f"/audit?{urlencode({'subject': subject})}"
    return format_html('the {} <a href="{}">{}</a>', kind.removesuffix("s"), url, one_line(name, 80))


def _toml(spec: Json | None) -> list[str]:
    """A stored entry came from TOML or a form, which may leave a key null."""
    return tomli_w.dumps(_without_nulls(spec or {})).splitlines()


def _without_nulls(table: Json) -> Json:
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}


def _members(value: Json | None) -> list[str]:
    return [f"{key} = {jsontext.dumps(member)}" for key, member in (value or {}).items()]


class Act:
    """`tool` names the tool of the event's call, where the page has looked that up."""

    def __init__(self, event: Event, tool: str = "", *, in_session: bool = False) -> None:
        self.event, self.data, self.at = event, event.data, event.at
        self._tool, self._in_session = tool, in_session

    @cached_property
    def sentence(self) -> SafeString:
        event, fields = self.event, defaultdict[str, str](str)
        for name, value in self.data.items():
            fields[name] = one_line(", ".join(map(str, value)) if isinstance(value, list) else value, 120)
        fields.update(who=self._who(), subject=subject_link(event.subject), verb=self._verb())
        if event.receipt_id:
            fields["call"] = format_html("the call {}", id_link(event.receipt_id))
            fields["call"] += format_html(" to {}", entry_link(self._tool, "tools")) if self._tool else ""
        if event.session_id:
            named = format_html("the session {}", id_link(event.session_id))
            fields["session"] = "this session" if self._in_session else named
        fields["kind"] = one_line(event.kind)
        fields["about"] = fields["subject"] or fields["call"] or fields["session"] or "the installation"
        text = SENTENCES.get(event.kind, "{who} caused <code>{kind}</code> on {about}.").format_map(fields)
        return mark_safe(text[0].upper() + text[1:])  # Every field was escaped above.

    def _who(self) -> str:
        if not self.event.actor:
            by_agent = self.event.kind.startswith(("session.", "call.cancelled")) and self.data.get("cause") != "idle"
            return "the agent" if by_agent else "the gateway"
        name = "The command line" if self.event.actor == COMMAND_LINE else one_line(self.event.actor, 80)
        return format_html("<strong>{}</strong>", name)

    def _verb(self) -> str:
        data = self.data
        refreshed = "refreshed" if "refresh" in str(data.get("cause")) else "added tools to"
        return {
            "config.changed": "added"
            if data.get("before") is None
            else "removed"
            if data.get("after") is None
            else "changed",
            "check.flipped": "began to pass" if data.get("ok") else "began to fail",
            "tool.quarantined": "appeared" if data.get("new") else "changed upstream",
            "call.reconciled": "was applied" if data.get("applied") else "was not applied",
            "session.revised": refreshed,
            "session.unchanged": "refreshed" if refreshed == "refreshed" else "activated a group in",
            "session.ended": "ended",
            "user.changed": "active" if data.get("active") else "deactivated",
        }.get(self.event.kind, "")

    @property
    def tone(self) -> str:
        if self.event.kind == "check.flipped":
            return "good" if self.data.get("ok") else "bad"
        return "busy" if self.event.kind == "config.changed" else _TONES.get(self.event.kind, "plain")

    @property
    def day(self) -> date:
        return timezone.localdate(self.at)

    @property
    def is_unfamiliar(self) -> bool:
        return self.event.kind not in SENTENCES

    @property
    def note(self) -> str:
        """What the person wrote, or what the probe said."""
        return str(self.data.get("note") or self.data.get("detail") or "")

    @property
    def entry(self) -> str:
        """The configuration entry as this change left it."""
        return "\n".join(_toml(self.data.get("after"))) if self.event.kind == "config.changed" else ""

    @cached_property
    def diff(self) -> list[tuple[str, str]]:
        """Each line with its sign, where the event holds a before and an after."""
        sides = [self.data.get("before"), self.data.get("after")]
        if not all(side is None or isinstance(side, dict) for side in sides):
            return []
        before, after = map(_toml if self.event.kind == "config.changed" else _members, sides)
        lines = [(line[0], line[1:]) for line in list(difflib.unified_diff(before, after, n=2))[2:] if line[0] != "@"]
        secrets = self.data.get("secrets", ()) if sides[0] is not None else ()
        return [*lines, *(("+", f"a new value for the secret {name}") for name in secrets)]

"""Turns an event into a sentence, for the audit log, the overview, a timeline and "Why not?"."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import date, datetime
from functools import cached_property

from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

from console.templatetags.console import exact, one_line
from console.templatetags.links import entry_link, entry_url, id_link
from tooling.config import snapshot_store
from tooling.core.jsontext import Json
from tooling.models import ConfigSource, Event

# A field is one of the event's data, or else `who`, `subject`, `call`, `session`, `file` or `verb`.
SENTENCES = {
    "config.changed": "{who} {verb} {subject}.",
    "config.applied": "{who} applied {file}{verb}.",
    "config.undone": "{who} applied {file}, which undid an edit of {subject} by {verb}.",
    "config.restored": "{who} restored an undone edit of {subject}.",
    "config.refused": "The gateway started without <code>{path}</code>, which could not be applied.",
    "pause.set": "{who} paused {subject}.",
    "pause.lifted": "{who} resumed {subject}.",
    "check.flipped": "{subject} {verb}.",
    "check.probed": "{who} had {subject} probed.",
    "tool.quarantined": "{subject} {verb}, and was quarantined.",
    "tool.accepted": "{who} accepted the new definition of {subject}.",
    "tool.rejected": "{who} rejected the new definition of {subject}.",
    "instructions.quarantined": "{subject} {verb} instructions, which were quarantined.",
    "instructions.accepted": "{who} accepted the new instructions of {subject}.",
    "instructions.rejected": "{who} rejected the new instructions of {subject}.",
    "call.approved": "{who} approved {call}.",
    "call.voted": "{who} voted to approve {call}, which needed more votes.",
    "call.edited": "{who} edited the arguments of {call}.",
    "call.denied": "{who} denied {call}.",
    "call.cancelled": "{who} cancelled {call}.",
    "call.reconciled": "{who} found that {call} {verb}.",
    "call.expired": "Nobody decided on {call} in time.",
    "call.unreported": "The application never reported on {call}.",
    "call.unknown": "The outcome of {call} became unknown.",
    "grant.made": "{who} allowed {tool}, with any arguments, in {session}.",
    "grant.revoked": "{who} revoked the grant of {tool} to {session}.",
    "session.opened": "{who} opened {session}.",
    "session.revised": "{who} {verb} {session}, which made revision {revision}.",
    "session.unchanged": "{who} {verb} {session}, which left its list as it was.",
    "session.activated": "{who} activated {groups} in {session}.",
    "session.labelled": "The session gained the label {label}, from {origin}.",
    "session.prompted": "{verb} a prompt of {characters} characters{outage}.",
    "session.ended": "{who} {verb} {session}.",
    "session.refused": "The gateway opened no session for {subject}, which was at its limit of {limit}.",
    "dynamic.defined": "{who} approved version {version} of {subject}, for {scope}.",
    "dynamic.promoted": "{who} promoted version {version} of {subject} to {scope}.",
    "dynamic.activated": "{who} activated version {version} of {subject} for {scope}.",
    "dynamic.rolled_back": "{who} rolled {subject} back to version {version} for {scope}.",
    "dynamic.withdrawn": "{who} withdrew version {version} of {subject} from {scope}.",
    "upstream.tested": "{who} tested a connection to {host}, for {subject}.",
    "upstream.sign_in_started": "{who} began to sign in to {subject}.",
    "upstream.signed_in": "{who} signed in to {subject}.",
    "upstream.list_kept": "{subject} keeps its last list of tools, since nobody's connection could sync it.",
    "notice.tested": "{who} sent a test of {subject}.",
    "ledger.pruned": "{who} pruned the ledger before {before}: {receipts} receipts and {sessions} sessions.",
    "database.backed_up": "{who} backed up the database to {file}.",
    "database.restored": "{who} restored the database, which cancelled {cancelled} waiting calls.",
    "database.copied": "{who} copied the database to {to}.",
    "database.key_rotated": "{who} rotated the secret key.",
    "resource.read": "The agent read <code>{uri}</code> from {upstream}.",
    "resource.subscribed": "The agent subscribed to <code>{uri}</code> at {upstream}.",
    "resource.refused": "The agent was refused <code>{uri}</code>: {error}",
    "prompt.read": "The agent read the prompt <code>{prompt}</code> from {upstream}.",
    "prompt.refused": "The agent was refused the prompt <code>{prompt}</code>: {error}",
    "key.issued": "{who} issued a key for {subject}.",
    "key.revoked": "{who} revoked a key of {subject}.",
    "sign_in.allowed": "{who} signed {client} in, as the agent {agent}.",
    "sign_in.ended": "The sign-in of {client} for {subject} ended: {verb}.",
    "connection.made": "{who} connected their own account to {subject}.",
    "connection.removed": "{who} disconnected their own account from {subject}.",
    "connection.rejected": "{subject} rejected the credentials of {person}.",
    "connection.cleared": "Everyone's connections to {subject} were deleted, since it was changed or removed.",
    "user.added": "{who} added {subject}, with the role {role}.",
    "user.changed": "{who} changed {subject}: the role is {role}, and the account is {verb}.",
    "user.logged_in": "{who} logged in.",
    "user.logged_out": "{who} logged out.",
    "user.locked_out": "{subject} was locked out, after too many failed logins.",
    "user.unlocked": "{who} unlocked {subject}.",
    "user.password": "{who} set the password of {subject}.",
}
_TONES = {"call.denied": "bad", "call.unknown": "doubt", "pause.set": "wait", "tool.quarantined": "wait"}
_TONES |= dict.fromkeys(("call.approved", "pause.lifted", "tool.accepted", "instructions.accepted"), "good")
_TONES["instructions.quarantined"] = "wait"


def _has_page(kind: str, name: str) -> bool:
    """Return whether an entry still exists, and so has a page."""
    snapshot = snapshot_store.get_cached()
    names: dict[str, Iterable[str]] = {
        "upstreams": snapshot.upstreams,
        "checks": [*snapshot.checks, *snapshot.function_checks],
        "groups": snapshot.group_names,
        "agents": snapshot.agents,
        "rules": (rule.name for rule in snapshot.rules),
        "notices": snapshot.notices,
        "tools": (tool.full_name for tool in snapshot.tools.values()),
    }
    return name in names.get(kind, ())


def subject_link(subject: str) -> SafeString:
    """Name an event's subject, linked to its page or, if it was removed, to its history."""
    kind, _, name = subject.partition(".")
    if kind == "checks" and name.startswith("upstream:"):
        kind, name = "upstreams", name.removeprefix("upstream:")
    if not name:
        return one_line({"writes": "all writes"}.get(subject, subject))
    url = entry_url(kind, name) if _has_page(kind, name) else reverse("audit", query={"subject": subject})
    noun = "notification" if kind == "notices" else kind.removesuffix("s")
    return format_html('the {} <a href="{}">{}</a>', noun, url, one_line(name, 80))


def _toml_lines(value: Json | None) -> list[str]:
    return [f"{key} = {json.dumps(member, ensure_ascii=False)}" for key, member in (value or {}).items()]


def _change_verb(data: Json) -> str:
    """Say what a change of configuration did to its entry."""
    if data.get("before") is None:
        return "added"
    return "removed" if data.get("after") is None else "changed"


def _authors(data: Json) -> str:
    return ", ".join(dict.fromkeys(author["by"] or "someone" for author in data["authors"]))


class EventSummary:
    """An event as a page shows it. `tool` names the tool of the event's call, if the page has looked it up."""

    def __init__(self, event: Event, tool: str = "", *, in_session: bool = False) -> None:
        self.event = event
        self.data = event.data
        self.at = event.at
        self._tool = tool
        self._in_session = in_session

    @cached_property
    def sentence(self) -> SafeString:
        """Describe the event in one sentence of HTML."""
        event = self.event
        fields = defaultdict[str, str](str)
        for name, value in self.data.items():
            fields[name] = one_line(", ".join(map(str, value)) if isinstance(value, list) else value, 120)
        fields.update(who=self._who(), subject=subject_link(event.subject), verb=self._verb())
        if scope := str(self.data.get("scope", "")):
            kind, _, name = scope.partition(":")
            fields["scope"] = one_line(
                {"global": "all projects", "session": "one session"}.get(kind, f"the {kind} {name}")
            )
        if event.kind.startswith("config."):
            fields["file"] = one_line(ConfigSource(origin=self.data.get("origin", "")).title, 200)
        if event.receipt_id:
            fields["call"] = format_html("the call {}", id_link(event.receipt_id))
            fields["call"] += format_html(" to {}", entry_link(self._tool, "tools")) if self._tool else ""
        if event.session_id:
            named = format_html("the session {}", id_link(event.session_id))
            fields["session"] = "this session" if self._in_session else named
        fields["kind"] = one_line(event.kind)
        fields["about"] = fields["subject"] or fields["call"] or fields["session"] or "the installation"
        if at := self.data.get("outage_at"):
            fields["outage"] = f", during an outage at {exact(datetime.fromisoformat(at))}"
        text = self._wording().format_map(fields)
        return mark_safe(text[0].upper() + text[1:])  # Every field was escaped above.

    def _wording(self) -> str:
        """Return the event's sentence, with its fields still to fill."""
        approvals = Event.objects.filter(receipt_id=self.event.receipt_id, kind="call.approved")
        if self.event.kind == "call.expired" and approvals.exists():
            return "The approval of {call} expired, because the agent did not make the call again in time."
        return SENTENCES.get(self.event.kind, "{who} caused <code>{kind}</code> on {about}.")

    def _who(self) -> str:
        """Name the actor: a person, the command line, the agent or the gateway."""
        if not self.event.actor:
            by_agent = self.event.kind.startswith(("session.", "call.cancelled")) and self.data.get("cause") != "idle"
            return "the agent" if by_agent else "the gateway"
        actor = self.event.actor  # An actor in brackets, such as "(command line)", is not a person.
        return format_html("<strong>{}</strong>", one_line(f"The {actor[1:-1]}" if actor[0] == "(" else actor, 80))

    def _verb(self) -> str:
        """Return the words that depend on the event's data, for the sentences that have a `{verb}`."""
        data = self.data
        refreshed = "refreshed" if "refresh" in str(data.get("cause")) else "added tools to"
        revised = "updated the tools of" if data.get("cause") in ("hook", "listed") else refreshed
        return {
            "config.changed": _change_verb(data),
            "config.applied": ", which is locked" if data.get("locked") else "",
            "config.undone": one_line(_authors(data)) if self.event.kind == "config.undone" else "",
            "check.flipped": "began to pass" if data.get("ok") else "began to fail",
            "tool.quarantined": "appeared" if data.get("new") else "changed upstream",
            "instructions.quarantined": "began to give" if data.get("new") else "changed its",
            "call.reconciled": "was applied" if data.get("applied") else "was not applied",
            "session.revised": revised,
            "session.unchanged": "refreshed" if refreshed == "refreshed" else "activated a group in",
            "session.prompted": "The user wrote" if data.get("from_person") else "The application sent",
            "session.ended": "ended",
            "sign_in.ended": one_line(str(data.get("cause")).replace("_", " ")),
            "user.changed": "active" if data.get("active") else "deactivated",
        }.get(self.event.kind, "")

    @property
    def tone(self) -> str:
        """Return the CSS class that colours the event."""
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
        """Return what the person wrote, or what the probe reported."""
        return str(self.data.get("note") or self.data.get("detail") or "")

    @property
    def prompt(self) -> str:
        """Return the text of a user's prompt, if it was kept."""
        return str(self.data.get("text", "")) if self.event.kind == "session.prompted" else ""

    @cached_property
    def diff(self) -> list[tuple[str, str]]:
        """Return the lines of a diff, each with its sign, if the event has a before and an after."""
        sides = [self.data.get("before"), self.data.get("after")]
        if not all(side is None or isinstance(side, dict) for side in sides):
            return []
        before, after = map(_toml_lines, sides)
        lines = [(line[0], line[1:]) for line in list(difflib.unified_diff(before, after, n=2))[2:] if line[0] != "@"]
        secrets = self.data.get("secrets", ()) if sides[0] is not None else ()
        return [*lines, *(("+", f"a new value for the secret {name}") for name in secrets)]

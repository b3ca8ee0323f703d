"""The search box, which takes any id or name."""

import itertools
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse

from console import pasted
from console.templatetags.hook_calls import application
from console.templatetags.links import entry_url, tool_url
from console.views.base import PageRequest, page
from tooling.accounts import credentials
from tooling.config import snapshot_store
from tooling.core import tool_names
from tooling.core.errors import RequestError
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Conversation, Credential, Manifest, Person, Receipt, Revision, Session

MATCHES = 10  # of each kind
CHARACTERS = 500
_TRACE = re.compile(r"(?:00-)?(?P<trace>[0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?")


class Match(NamedTuple):
    """One search result. `kind` is the heading that it appears under."""

    kind: str
    name: str
    link: str
    about: str = ""
    state: str = ""
    at: datetime | None = None


def _receipts(rows: QuerySet[Receipt]) -> Iterator[Match]:
    found = rows.values_list("id", "tool", "agent", "state", "created_at")[:MATCHES]
    for id, tool, agent, state, at in sorted(found, reverse=True):
        yield Match("Receipts", id, reverse("receipts-detail", args=[id]), f"{tool}, called by {agent}", state, at)


def _sessions(rows: QuerySet[Session]) -> Iterator[Match]:
    """Yield a result for each of the first sessions."""
    own = ("id", "label", "agent", "person", "user", "created_at")
    found = rows.values_list(*own, "conversation__client", "conversation__project")[:MATCHES]
    for id, label, agent, person, user, at, client, project in found:
        label = f"{application(client)} in {project}" if client else label
        about = f"{label} · {agent}" if label else agent
        if person:
            about += f", signed in as {person}"
        elif user:
            about += f" for {user}"
        yield Match("Sessions", id, reverse("sessions-detail", args=[id]), about, at=at)


def _keys(rows: QuerySet[Credential]) -> Iterator[Match]:
    """Yield a result for each of the first keys and tokens, linked to whoever holds it."""
    for key in rows.select_related("person")[:MATCHES]:
        subject = f"users.{key.person.username}" if key.person else "metrics"
        link = entry_url("agents", key.agent) if key.agent else reverse("audit", query={"subject": subject})
        about = f"{key.label or 'A key'} of {key.agent or subject.removeprefix('users.')}, ending in {key.hint}"
        yield Match("Keys", key.id, link, about, "active" if key.valid else "ended", key.created_at)


def _by_id(prefix: str, end: str, snapshot: ConfigSnapshot) -> Iterator[Match]:
    """Find the receipts, sessions, keys, manifests and catalogs whose id is, or ends with, the given digits."""

    def ending(kind: str, length: int) -> Q:
        if prefix not in ("", kind) or len(end) > length:
            return Q(id__in=[])
        return Q(id=f"{kind}_{end}") if len(end) == length else Q(id__endswith=end)

    # The subqueries select only ids, so that the scan reads only the index.
    yield from _receipts(Receipt.objects.filter(id__in=Receipt.objects.filter(ending("rcp", 25)).values("id")))
    yield from _sessions(Session.objects.filter(id__in=Session.objects.filter(ending("ses", 25)).values("id")))
    yield from _keys(Credential.objects.filter(ending("key", 25)))
    manifests = Manifest.objects.filter(ending("man", 32) | Q(id__startswith=f"{prefix or 'man'}_{end}"))
    for id, key, at in manifests.values_list("id", "tool_key", "created_at")[:MATCHES]:
        tool = snapshot.tools.get(key)
        link = f"{tool_url(tool)}#{id}" if tool else entry_url("tools", tool_names.full_name(key))
        yield Match("Manifests", id, link, f"A version of {tool.name if tool else key}", at=at)
    if prefix == "cat":
        revisions = Revision.objects.filter(catalog_id=f"cat_{end}").order_by("-id")
        for session, number, at in revisions.values_list("session_id", "number", "at")[:MATCHES]:
            yield Match(
                "Sessions",
                session,
                reverse("sessions-detail", args=[session], query={"revision": number}),
                f"Revision {number} is this catalog",
                at=at,
            )


def _shortest_matches(names: Iterable[str], text: str) -> list[str]:
    """Return the shortest names that contain the text, ignoring case."""
    lower = text.lower()
    return sorted((name for name in names if lower in name.lower()), key=lambda name: (len(name), name))[:MATCHES]


def _tools(text: str, snapshot: ConfigSnapshot) -> Iterator[Match]:
    """Find the tools whose name contains the text, or is the text without a client application's prefix."""
    tools = {name: tool for tool in snapshot.tools.values() for name in (tool.full_name, tool.name)}
    recorded = Manifest.objects.values_list("tool_key", flat=True).distinct()
    removed = set(map(tool_names.full_name, recorded)) - tools.keys()
    names = [*_shortest_matches(tools, text), *_shortest_matches(removed, text)]
    if not names:
        known = (name for name in pasted.tool_names(text) if name in tools or _last_call(name))
        names = list(itertools.islice(known, 1))
    for tool in {tools[name].key: tools[name] for name in names if name in tools}.values():
        described = tool.manifest and tool.manifest.definition.get("description")
        yield Match("Tools", tool.name, tool_url(tool), described if isinstance(described, str) else "")
    for name in names:
        if name not in tools and (at := _last_call(name)):
            link = reverse("receipts-list", query={"tool": name})
            yield Match("Tools that were removed", name, link, "Its receipts remain.", at=at)


def _last_call(tool: str) -> datetime | None:
    """Return when a tool of this name was last called. Calls to a name that no tool had do not count."""
    calls = Receipt.objects.filter(tool=tool).exclude(tool_key="")
    return calls.order_by("-id").values_list("created_at", flat=True).first()


def _by_name(text: str, snapshot: ConfigSnapshot) -> Iterator[Match]:
    """Find the tools, entries, people, end users, sessions and keys whose name or label contains the text."""
    yield from _tools(text, snapshot)
    for kind, names in (
        ("agents", list(snapshot.agents)),
        ("upstreams", list(snapshot.upstreams)),
        ("groups", list(snapshot.group_names)),
        ("rules", [rule.name for rule in snapshot.rules]),
        ("checks", list({*snapshot.checks, *snapshot.function_checks})),
        ("notices", list(snapshot.notices)),
    ):
        for name in _shortest_matches(names, text.removeprefix(f"{kind}.")):
            yield Match("Notifications" if kind == "notices" else kind.title(), name, entry_url(kind, name))
    for name, role in Person.objects.filter(username__icontains=text).values_list("username", "role")[:MATCHES]:
        yield Match("People", name, reverse("audit", query={"actor": name}), role)
    verified = Session.objects.exclude(person="").filter(person__icontains=text).values_list("person", flat=True)
    for name in verified.distinct().order_by("person")[:MATCHES]:
        yield Match("Sessions by person", name, reverse("sessions-list", query={"person": name}), "verified")
    users = Session.objects.filter(user__gt="", user__icontains=text).values_list("user", flat=True).distinct()
    for user in users.order_by("user")[:MATCHES]:
        yield Match("End users", user, reverse("sessions-list", query={"user": user}))
    yield from _sessions(Session.objects.filter(label__icontains=text).order_by("-id"))
    conversations = Conversation.objects.filter(Q(client_id__icontains=text) | Q(project__icontains=text))
    yield from _sessions(Session.objects.filter(id__in=conversations.values("pk")).order_by("-id"))
    yield from _keys(Credential.objects.filter(Q(hint=text.lstrip("….")) | Q(label__icontains=text)))


def _by_callers_id(text: str) -> Iterator[Match]:
    """Find receipts by trace id, idempotency key or provider's call id.

    These columns have no index, because every call would pay for one, so this search is tried last.
    """
    word = pasted.unquoted(text) or text
    wanted = Q(idempotency_key__in=(text, word))
    if trace := _TRACE.fullmatch(word.lower()):
        wanted |= Q(traceparent__startswith=f"00-{trace['trace']}")
    else:
        wanted |= Q(call_id__in=(text, word))
    return _receipts(Receipt.objects.filter(wanted))


def _by_secret(token: str) -> list[Match]:
    """Find the owner of a pasted key or token, for example one that has leaked."""
    digest = credentials.digest(token)
    return [*_keys(Credential.objects.filter(digest=digest)), *_sessions(Session.objects.filter(token_digest=digest))]


@page(Right.READ)
def search(request: PageRequest) -> HttpResponse:
    """Show what matches `q`, or go straight to the page of an id that has one match."""
    text = request.GET.get("q", "").strip()
    snapshot = snapshot_store.get_fresh()
    if len(text) > CHARACTERS:
        raise RequestError(f"That is past the limit of {CHARACTERS} characters. Search for one id or name.")
    if secret := re.search(rf"(?:{'|'.join(credentials.PREFIXES.values())})[\w-]{{43}}", text):
        # Redirect to its id, so that the secret is neither shown nor left in the browser's history.
        owners = [match.name for match in _by_secret(secret[0])]
        return HttpResponseRedirect(reverse("search", query={"q": owners[0] if owners else f"{secret[0][:4]}…"}))
    named = pasted.read_id(text)
    matches = list(_by_id(named.prefix, named.digits, snapshot)) if named else []
    is_id = bool(matches and named and named.prefix)
    if is_id and len(matches) == 1 and matches[0].kind != "Keys":
        return HttpResponseRedirect(matches[0].link)
    if text and not is_id:
        matches += _by_name(pasted.unquoted(text) or text, snapshot)
    if text and not matches:
        matches += _by_callers_id(text)
    kinds = {match.kind: [other for other in matches if other.kind == match.kind] for match in matches}
    return render(request, "audit/search.html", {"q": text, "kinds": kinds.items(), "most": MATCHES})

"""What would happen to a call now, and what interrupted a tool on a given day."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

from django.utils import timezone

from console.presenters import reason_history
from console.presenters.events import EventSummary
from console.presenters.reason_history import Aspect, Topic
from tooling import models
from tooling.accounts import users
from tooling.core import receipt_states, visibility
from tooling.core.authorization import Assumptions, CallFacts, Outcome, SessionFacts, authorize
from tooling.core.catalog import REFRESH_TOOL, CatalogEntry
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.reasons import Reason
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Tool, upstream_check
from tooling.sessions import previews


class Outlook(NamedTuple):
    """How a call from a new session of one agent would be decided."""

    agent: str
    outcome: Outcome
    reason: Reason | None = None  # why it would be refused; None with DENY means that there is no such tool
    rule: Rule | None = None  # the one that would decide
    conditional: tuple[Rule, ...] = ()  # the rules that may decide otherwise, by its arguments or its session
    causes: tuple[EventSummary, ...] = ()
    is_hook: bool = False


def find_tool(snapshot: ConfigSnapshot, name: str) -> Tool | None:
    """Return the tool with this listed or full name. A session's own dynamic tools do not count."""
    shared = (tool for tool in snapshot.tools.values() if not tool.scope.startswith("session:"))
    return next((tool for tool in shared if name in (tool.name, tool.full_name)), None)


def tool_key(snapshot: ConfigSnapshot, name: str) -> str:
    """Return the key of the tool with this name, also if it or its upstream is gone. Return "" if it is unknown."""
    if tool := find_tool(snapshot, name):
        return tool.key
    called = models.Receipt.objects.filter(tool=name).order_by("-id").values_list("tool_key", flat=True)[:200]
    dropped = models.Tool.objects.filter(name=name).order_by("scope").values_list("key", flat=True)  # the widest first
    if key := next(filter(None, [*dropped, *called]), ""):
        return key
    starts = [name[:end] for end, character in enumerate(name[:64]) if character == "_"]
    subjects = [f"upstreams.{start}" for start in starts]
    once_configured = models.Event.objects.filter(notable=True, subject__in=["(none)", *subjects])
    upstream = max(once_configured.values_list("subject", flat=True).distinct(), key=len, default="").partition(".")[2]
    return f"{upstream}/{name[len(upstream) + 1 :]}" if upstream else ""


def person_named(name: str) -> PersonFacts:
    """Return the person that a preview is for, or NOBODY for a shared key. Raise NotFound if there is no such user."""
    return users.named(name).facts if name else NOBODY


def outlooks(
    snapshot: ConfigSnapshot, name: str, agents: Iterable[str], user: str, person: PersonFacts
) -> list[Outlook]:
    """Return, for each agent, how a call to this tool would be decided now, with the changes behind a refusal."""
    entries = {agent: _entry(snapshot, agent, name, person) for agent in agents}
    found = [_outlook(snapshot, entry, agent, user, person) for agent, entry in entries.items()]
    key_if_absent = tool_key(snapshot, name)
    topics = [
        reason_history.topics(o.reason, o.agent, entry.key if entry else key_if_absent, person.name)
        if o.outcome == Outcome.DENY
        else []
        for o, entry in zip(found, entries.values(), strict=True)
    ]
    now = timezone.now() + timedelta(seconds=1)
    history = reason_history.History((topic for each in topics for topic in each), now)
    return [
        outlook._replace(causes=tuple(map(EventSummary, history.around(wanted, now)[0])))
        for outlook, wanted in zip(found, topics, strict=True)
    ]


def _entry(snapshot: ConfigSnapshot, agent: str, name: str, person: PersonFacts) -> CatalogEntry | None:
    """Return the entry that a call by this listed or full name would find in a new session of the agent."""
    catalog = previews.new_session(snapshot, agent, person)
    tool = find_tool(snapshot, name)
    entry = catalog.by_name.get(name) or (catalog.by_key.get(tool.key) if tool else None)
    return entry or (visibility.refresh_entry(snapshot) if name == REFRESH_TOOL else None)


def _outlook(
    snapshot: ConfigSnapshot, entry: CatalogEntry | None, agent: str, user: str, person: PersonFacts
) -> Outlook:
    if reason := visibility.person_reason(snapshot, agent, person):
        return Outlook(agent, Outcome.DENY, reason)
    if entry is None:
        return Outlook(agent, Outcome.DENY)
    tool = snapshot.tools[entry.key]
    if not (entry.usable or entry.reason.code == "hook") or tool.manifest is None:
        return Outlook(agent, Outcome.DENY, entry.reason)
    if reason := visibility.check_live(snapshot, agent, tool.key, tool.manifest, time.time(), person=person):
        return Outlook(agent, Outcome.DENY, reason)
    conditional = tuple(rule for rule in snapshot.rules_for(agent, tool) if rule.spec.when)
    none_holds = Assumptions({str(rule.spec.when): False for rule in conditional})
    call = CallFacts(agent, tool.key, tool.manifest, {}, [SessionFacts(user=user)], person=person)
    decision = authorize(snapshot, call, time.time(), none_holds)
    data = (decision.refusal and decision.refusal.data) or {}
    reason = Reason(data["reason"], data["evidence"]) if data else None
    rule = decision.ruling.rule if decision.ruling else None
    return Outlook(agent, decision.outcome, reason, rule, conditional, is_hook=tool.manifest.is_hook)


def interruption_topics(snapshot: ConfigSnapshot, name: str, agents: Iterable[str]) -> Iterator[Topic]:
    """Yield the pauses and checks that stop calls to this tool while it stays in a session's list."""
    tool = find_tool(snapshot, name)
    if tool is None:
        return
    yield Topic(Aspect.PAUSE, f"tools.{tool.full_name}")
    yield Topic(Aspect.PAUSE, f"upstreams.{tool.upstream}")
    yield Topic(Aspect.FLIP, f"checks.{upstream_check(tool.upstream)}")
    if tool.manifest and tool.manifest.effect in receipt_states.WRITES:
        yield Topic(Aspect.PAUSE, "writes")
    for agent in agents:
        yield Topic(Aspect.PAUSE, f"agents.{agent}")
        if agent in snapshot.agents:
            for check in visibility.checks_of(snapshot, snapshot.agents[agent], tool):
                yield Topic(Aspect.FLIP, f"checks.{check}")

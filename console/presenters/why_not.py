"""Explain why a tool was hidden or refused on a given day, from the revisions and events stored then."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone

from console import pasted
from console.filters import ReceiptFilters
from console.presenters import call_outlook, paging, reason_history
from console.presenters.events import EventSummary
from tooling.config import snapshot_store
from tooling.core import ids, jsontext, tool_names
from tooling.core.catalog import CatalogEntry
from tooling.core.errors import RequestError
from tooling.core.reasons import Reason
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Event, Receipt, Revision, Session
from tooling.sessions import catalogs

SESSIONS = 2000  # on one page
REFUSALS = 500
INTERRUPTIONS = 20
AGENTS = 10  # for which the page says how a call would be decided now
_DECIDING_CAUSES = ("opened", "refresh", "auto_refresh")  # Other revisions only disclose tools.
_BY_RULE = ("denied_by_rule", "rate_limited", "over_budget", "denied", "expired")


class Day(NamedTuple):
    """The bounds of a calendar day in the user's time zone."""

    start: datetime
    end: datetime


class Period(NamedTuple):
    """The time during which one session had one reason for the tool."""

    session: str
    label: str
    user: str
    person: str
    revision: int
    since: datetime


class ToolStatus(NamedTuple):
    """A tool's place in a catalog. With no entry, `reason` may say why a group that might hold it was empty."""

    entry: CatalogEntry | None
    reason: Reason | None


@dataclass
class Finding:
    """Sessions or refused calls of one agent that have the same reason and the same causes."""

    agent: str
    reason: Reason | None
    causes: list[EventSummary]
    later_changes: list[EventSummary]
    entry: CatalogEntry | None = None
    periods: list[Period] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _tool_status(catalog_id: str, tool: str) -> ToolStatus:
    """Look a tool up in a catalog, by its listed name or its full name."""
    catalog = catalogs.load(catalog_id)
    by_full_name = (entry for entry in catalog.entries if tool_names.full_name(entry.key) == tool)
    if entry := catalog.by_name.get(tool) or next(by_full_name, None):
        return ToolStatus(entry, entry.reason)
    empty = (
        why for group, why in catalog.groups.items() if why and tool.startswith(why.evidence.get("upstream", group))
    )
    return ToolStatus(None, next(empty, None))


def _periods(sessions: QuerySet[Session], tool: str, day: Day) -> Iterator[tuple[str, ToolStatus, datetime, Period]]:
    """Yield, for each revision in force that day: the agent, the tool's status, when it was decided, the period."""
    revisions = Revision.objects.filter(session__in=sessions.values("id"), at__lt=day.end).order_by(
        "-session_id", "number"
    )
    columns = (
        "session_id",
        "number",
        "at",
        "cause",
        "catalog_id",
        "session__agent",
        "session__label",
        "session__user",
        "session__person",
    )
    rows = list(revisions.values_list(*columns))
    decided = day.start
    for place, (session, number, at, cause, catalog_id, agent, label, user, person) in enumerate(rows):
        decided = at if cause in _DECIDING_CAUSES else decided
        following = rows[place + 1] if place + 1 < len(rows) else None
        replaced_before_the_day = following and following[0] == session and following[2] <= day.start
        if not replaced_before_the_day:
            yield agent, _tool_status(catalog_id, tool), decided, Period(session, label, user, person, number, at)


def _catalog_findings(sessions: QuerySet[Session], tool: str, tool_key: str, day: Day) -> list[Finding]:
    """Group the day's sessions by their reason for the tool and the events behind it, hidden ones first."""
    periods = list(_periods(sessions, tool, day))
    topics: dict[tuple[str, int, str], list[reason_history.Topic]] = {}
    for agent, status, _, period in periods:
        if (agent, id(status), period.person) not in topics:
            key = status.entry.key if status.entry else tool_key
            topics[agent, id(status), period.person] = reason_history.topics(status.reason, agent, key, period.person)
    history = reason_history.History((topic for each in topics.values() for topic in each), day.end)
    findings: dict[object, Finding] = {}
    previous = None
    for agent, status, decided, period in periods:
        causes, after = history.around(topics[agent, id(status), period.person], decided)
        identity = (agent, jsontext.canonical(status.reason), *(event.id for event in causes))
        if identity not in findings:
            findings[identity] = Finding(
                agent, status.reason, [*map(EventSummary, causes)], [*map(EventSummary, after)], status.entry
            )
        if previous != (period.session, identity):
            findings[identity].periods.append(period)
        previous = period.session, identity
    return sorted(findings.values(), key=lambda finding: bool(finding.entry and finding.entry.visible))


def _reason_for(receipt: Receipt, recorded: dict[str, Any]) -> Reason:
    """Return why a call was refused: the reason recorded with its event, or else its error code and rule."""
    evidence = {"rule": receipt.rule} if receipt.error_code in _BY_RULE else {}
    return Reason(recorded.get("reason", receipt.error_code), recorded.get("evidence", evidence))


def _refusal_findings(calls: QuerySet[Receipt], tool_key: str, day: Day) -> list[Finding]:
    """Group the day's refused, denied and expired calls by their reason and the events behind it."""
    stopped = calls.filter(state__in=(State.REFUSED, State.DENIED, State.EXPIRED)).order_by("-id")
    shown = (
        "agent",
        "state",
        "tool_key",
        "rule",
        "error_code",
        "error_message",
        "approver",
        "person",
        "session_id",
        "created_at",
    )
    receipts = list(stopped.only(*shown)[:REFUSALS])
    ends = Event.objects.filter(receipt_id__in=["", *(receipt.id for receipt in receipts)], kind="call.refused")
    recorded = defaultdict(dict, ends.values_list("receipt_id", "data"))
    reasons = [_reason_for(receipt, recorded[receipt.id]) for receipt in receipts]
    topics = [
        reason_history.topics(why, r.agent, r.tool_key or tool_key, r.person or "")
        for r, why in zip(receipts, reasons, strict=True)
    ]
    history = reason_history.History((topic for each in topics for topic in each), day.end)
    findings: dict[object, Finding] = {}
    for receipt, why, wanted in zip(receipts, reasons, topics, strict=True):
        causes, after = history.around(wanted, receipt.created_at)
        identity = (receipt.agent, receipt.state, why.code, *(event.id for event in causes))
        if identity not in findings:
            never_granted = Reason("not_granted", {"agent": receipt.agent}) if why.code == "not_granted" else None
            findings[identity] = Finding(
                receipt.agent, never_granted, [*map(EventSummary, causes)], [*map(EventSummary, after)]
            )
        findings[identity].receipts.append(receipt)
    return list(findings.values())


def answer(tool: str, agent: str, user: str, person: str, on: date, cursor: str) -> dict[str, Any]:
    """Collect the findings for one tool and one day, from one page of sessions."""
    who = {name: value for name, value in (("agent", agent), ("user", user), ("person", person)) if value}
    zone = timezone.get_current_timezone()
    day = Day(*(datetime.combine(on + timedelta(days), time(), zone) for days in (0, 1)))
    in_use = Session.objects.filter(**who, id__lt=min(cursor or "~", ids.floor("ses", day.end)), seen_at__gte=day.start)
    session_ids = paging.by_cursor(in_use.order_by("-id").values_list("id", flat=True), SESSIONS, str)
    on_page = in_use.filter(id__gte=session_ids.rows[-1]) if session_ids else in_use.none()
    snapshot = snapshot_store.get_fresh()
    tool_key = call_outlook.tool_key(snapshot, tool)
    findings = _catalog_findings(on_page, tool, tool_key, day)
    # Receipts record the name under which the tool was listed at the time.
    known = (other.name for other in snapshot.tools.values() if other.full_name == tool)
    listed = next((finding.entry.name for finding in findings if finding.entry), next(known, tool))
    filters = ReceiptFilters.model_validate({"tool": listed, "since": day.start, "until": day.end, **who})
    refusals = _refusal_findings(filters.receipts(), tool_key, day)
    hooked = [f for f in findings if f.entry and f.entry.reason.code == "hook"]
    hidden = {s.session for f in findings if f not in hooked and not (f.entry and f.entry.visible) for s in f.periods}
    agents = {who["agent"]} if "agent" in who else {finding.agent for finding in findings}
    interrupting = set(call_outlook.interruption_topics(snapshot, tool, agents))
    if person:
        interrupting.add(reason_history.Topic(reason_history.Aspect.PAUSE, f"users.{person}"))
    interruptions = reason_history.History(interrupting, day.end).interruptions(interrupting, day.start)
    return {
        "interruptions": [EventSummary(event) for event in interruptions[-INTERRUPTIONS:]],
        "findings": findings,
        "sessions": len(session_ids),
        "hidden": len(hidden),
        "hooked": len({s.session for f in hooked for s in f.periods}),
        "page": session_ids,
        "refusals": refusals,
        "refused": sum(len(finding.receipts) for finding in refusals),
        "most_refusals": REFUSALS,
        "receipts": reverse("receipts-list", query=filters.model_dump(mode="json", exclude_defaults=True)),
        "days": [on - timedelta(1), on + timedelta(1)],
    }


def tool_name(snapshot: ConfigSnapshot, typed: str) -> str:
    """Return the tool that was meant. A name may be pasted with quotes, or with a client application's prefix."""
    return next((name for name in pasted.tool_names(typed) if call_outlook.find_tool(snapshot, name)), typed)


def day_asked(given: date | None) -> date:
    """Return the day to explain, which is today by default."""
    on = given or timezone.localdate()
    if not 1971 <= on.year < 3000:
        raise RequestError("Choose a date between 1971 and 2999.")
    return on


def agents_asked(snapshot: ConfigSnapshot, tool: str, only: str) -> list[str]:
    """Return the one agent that was named, or else all. Those that are granted the tool come first."""
    agents = [agent for agent in snapshot.agents if only in ("", agent)]
    if found := call_outlook.find_tool(snapshot, tool):
        agents.sort(key=lambda agent: set(snapshot.agents[agent].groups).isdisjoint(snapshot.groups_of(found)))
    return agents

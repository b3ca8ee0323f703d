"""One session from its start: revisions, calls, decisions, children and flips, in the order in which they happened."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from django import forms
from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from console import filters
from console.forms import validated
from console.presenters import outages, paging
from console.presenters.events import EventSummary
from console.views.base import PageRequest, page
from tooling import sessions
from tooling.core import ids
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.models import Event, Receipt, Revision, Session
from tooling.sessions import catalogs

ROWS = 100
EPOCH = datetime.fromtimestamp(0, UTC)
MICROSECOND = timedelta(microseconds=1)
OUTSIDE_KINDS = ("check.flipped", "pause.set", "pause.lifted")  # events outside a session that affect its calls
_TONES: dict[str, str] = {
    State.SUCCEEDED: "good",
    State.HELD: "wait",
    State.QUEUED: "busy",
    State.RUNNING: "busy",
    State.UNKNOWN: "doubt",
    State.UNREPORTED: "plain",
}


class TimelineQuery(forms.Form):
    """Where a page starts, in microseconds since the epoch."""

    cursor = forms.IntegerField(required=False, min_value=0, max_value=2**52)


class ItemKind(StrEnum):
    """What a line of the timeline shows."""

    REVISION = "revision"
    CALL = "call"
    EVENT = "event"
    CHILD = "child"


class Item(NamedTuple):
    """A line of the timeline, and the database row behind it."""

    at: datetime
    kind: ItemKind
    row: Any


def _timed_by_id(rows: Iterable[Receipt | Session], kind: ItemKind) -> Iterator[Item]:
    """Time each row by its id. Rows are fetched by id too, so no page can skip or repeat one."""
    return (Item(EPOCH + ids.microseconds(row.id) * MICROSECOND, kind, row) for row in rows)


def _items(session: Session, since: datetime) -> list[Item]:
    """Merge the first `ROWS` + 1 items of each kind, which must include the first `ROWS` + 1 overall."""
    first = slice(ROWS + 1)
    receipts = filters.brief(session.receipts.filter(id__gte=ids.floor("rcp", since))).order_by("id").defer("approval")
    calls = list(receipts[first])
    children = session.children.filter(id__gte=ids.floor("ses", since)).order_by("id")
    revisions = session.revisions.filter(at__gte=since).order_by("number")
    items = [
        *(Item(revision.at, ItemKind.REVISION, revision) for revision in revisions[first]),
        *_timed_by_id(calls, ItemKind.CALL),
        *_timed_by_id(children[first], ItemKind.CHILD),
    ]
    decided = session.receipts.filter(
        Q(approval__isnull=False) | Q(state__in=(State.CANCELLED, State.EXPIRED, State.UNKNOWN))
    )
    if len(calls) > ROWS:
        decided = decided.filter(id__lte=calls[-1].id)
    outside = Event.objects.filter(notable=True, subject__gt="", kind__in=OUTSIDE_KINDS).values("id")
    for condition in (
        Q(session_id=session.id) & ~Q(kind__in=("session.opened", "session.revised")),
        Q(receipt_id__in=decided.values("id")) & (~Q(actor="") | Q(kind__in=("call.expired", "call.unknown"))),
        Q(id__in=outside, at__range=(session.created_at, session.ended_at or timezone.now())),
    ):
        events = Event.objects.filter(condition, at__gte=since).order_by("at", "id")
        items += [Item(event.at, ItemKind.EVENT, event) for event in events[first]]
    return sorted(items, key=lambda item: item.at)


def _described(session: Session, items: list[Item]) -> Iterator[dict[str, Any]]:
    """Yield each item's template context, with the catalog that the session had at the time."""
    numbers = {item.row.revision for item in items if item.kind == ItemKind.CALL}
    numbers |= {item.row.number - offset for item in items if item.kind == ItemKind.REVISION for offset in (0, 1)}
    stored = Revision.objects.filter(session=session, number__in=[0, *numbers]).values_list("number", "catalog_id")
    catalog_of = {number: catalogs.load(id) for number, id in stored}
    decided = [item.row.receipt_id or "" for item in items if item.kind == ItemKind.EVENT]
    tools = dict(Receipt.objects.filter(id__in=["", *decided]).values_list("id", "tool"))
    outage_of = outages.of(item.row for item in items if item.kind == ItemKind.CALL)
    for at, kind, row in items:
        more: dict[str, Any] = {}
        if kind == ItemKind.EVENT:
            more = {"summary": EventSummary(row, tools.get(row.receipt_id, ""), in_session=True)}
        elif kind == ItemKind.CALL:
            catalog = catalog_of[row.revision]
            more = {
                "listed": len(catalog.listed),
                "entry": catalog.by_name.get(row.tool),
                "tone": _TONES.get(row.state, "bad"),
                "outage": outage_of.get(row.id),
            }
        elif kind == ItemKind.REVISION:
            catalog = catalog_of[row.number]
            before = catalog_of.get(row.number - 1)
            more = {"listed": len(catalog.listed), "drift": before.drift_to(catalog)._asdict() if before else {}}
        yield {"at": at, "day": timezone.localdate(at), "kind": kind, "row": row, **more}


def _microseconds(item: Item) -> int:
    return (item.at - EPOCH) // MICROSECOND


@page(Right.READ)
def timeline(request: PageRequest, id: str) -> HttpResponse:
    """Show one page of a session's timeline, oldest first."""
    session = sessions.load(id)
    cursor = validated(TimelineQuery(request.GET))["cursor"] or 0
    rows = paging.by_cursor(_items(session, EPOCH + cursor * MICROSECOND), ROWS, _microseconds, inclusive=True)
    # Items from the same microsecond as the cursor belong to the next page.
    items = [item for item in rows if str(_microseconds(item)) != rows.next]
    context = {
        "session": session,
        "rows": rows,
        "items": list(_described(session, items)),
        "zone": timezone.get_current_timezone_name(),
    }
    return render(request, "audit/timeline.html", context)

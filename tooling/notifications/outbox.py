"""Turns the ledger's events into deliveries, exactly once each, however many processes do so at the same time.

Events can commit out of order. So a channel's cursor has a `floor`, up to which every event is done, and a list of the
later events that it has `seen`.
"""

from datetime import timedelta
from urllib.parse import quote

from django.conf import settings
from django.db import transaction
from django.db.models import BooleanField, ExpressionWrapper, Q

from tooling.config import snapshot_store
from tooling.core import ids, notifications
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Delivery, Event, Notice, NoticeCursor, Receipt
from tooling.models.ledger import Via
from tooling.notifications import digests
from tooling.runtime import clock, secret_values

TYPES = {
    "call.held": "held",
    "call.edited": "held",  # An edit voids the votes, and may be for other people to decide.
    "call.unknown": "unknown",
    "tool.quarantined": "quarantine",
    "instructions.quarantined": "quarantine",
    "check.flipped": "flip",
}
COMMIT_WINDOW = timedelta(minutes=2)  # This long after an event, every event with a lower id has committed.
BATCH = 1000
LOG_ROWS = 5000

_notable = Event.objects.filter(notable=True).order_by("id")


def collect(snapshot: ConfigSnapshot, name: str) -> None:
    """Create a channel's deliveries for the events that it has not seen, and advance its cursor."""
    cursor = NoticeCursor.objects.filter(notice=name).first()
    if cursor and cursor.through is not None and not snapshot.notices[name].kinds:
        _forget_place_in_feed(cursor)
    start = cursor or NoticeCursor(notice_id=name, floor=saved_at_event(name))
    fresh, floor = _next_unseen(start)
    if cursor and (fresh, floor) == ([], cursor.floor):
        return  # Nothing is new, so take no lock.
    spec = snapshot.notices[name]
    # A burst's messages take a while to build, so that happens before the transaction.
    messages = [message for message in _messages(snapshot, fresh) if notifications.wanted(spec, message)]
    with transaction.atomic():
        if not Notice.objects.select_for_update(no_key=True).filter(name=name).first():
            return
        stored = NoticeCursor.objects.filter(notice=name).values_list("floor", "seen").first()
        if stored != (cursor and (cursor.floor, cursor.seen)):
            return  # Another process has taken these events.
        seen = [id for id in (*start.seen, *fresh) if id > floor]
        NoticeCursor.objects.update_or_create(notice_id=name, defaults={"floor": floor, "seen": seen})
        if messages:
            _store(name, digests.fold(name, messages), keep_pending=bool(spec.kinds))


def _forget_place_in_feed(cursor: NoticeCursor) -> None:
    """Clear the feed cursor of a channel that takes no kinds, so that subscribing again sends no backlog."""
    spec = snapshot_store.get_fresh().notices.get(cursor.notice_id)  # Another process may know of a newer edit.
    if spec and not spec.kinds:
        NoticeCursor.objects.filter(pk=cursor.pk, through=cursor.through).update(through=None)


def saved_at_event(name: str) -> int:
    """Return the id of the event that last saved a channel. A new cursor starts there, so nothing older is sent."""
    written = _notable.filter(subject=f"notices.{name}", kind="config.changed")
    return written.values_list("id", flat=True).last() or _notable.values_list("id", flat=True).last() or 0


def _next_unseen(cursor: NoticeCursor) -> tuple[list[int], int]:
    """Return the ids of the next unseen events, and the cursor's floor once they are done."""
    seen = set(cursor.seen)
    is_old = ExpressionWrapper(Q(at__lt=clock.ago(COMMIT_WINDOW)), BooleanField())
    later = list(_notable.filter(id__gt=cursor.floor).values_list("id", is_old)[: len(seen) + BATCH])
    unseen = [id for id, _ in later if id not in seen]
    floor = max((id for id, old in later if old), default=cursor.floor)
    return unseen, floor


def _messages(snapshot: ConfigSnapshot, event_ids: list[int]) -> list[Json]:
    """Build a message for each of these events that is worth a notification."""
    events = list(Event.objects.filter(id__in=event_ids, kind__in=TYPES).order_by("id"))
    receipts = Receipt.objects.defer("arguments", "result").in_bulk([e.receipt_id for e in events if e.receipt_id])
    messages = []
    for event in events:
        if receipt := receipts.get(event.receipt_id):
            if event.kind == "call.edited" and receipt.state != State.HELD:
                continue
            data = _call_data(snapshot, receipt, held=TYPES[event.kind] == "held")
        elif event.kind == "tool.quarantined":
            data = {key: event.data[key] for key in ("tool", "upstream", "new")} | _link("tools", event.data["tool"])
        elif event.kind == "instructions.quarantined":
            upstream = event.data["upstream"]
            # `tool` stays a string, as it is for receivers that know only of tools.
            data = {"tool": "", "upstream": upstream, "new": event.data["new"], "instructions": True}
            data |= _link("upstreams", upstream)
        elif event.kind == "check.flipped":
            data = {key: event.data[key] for key in ("check", "ok")} | _link("checks", event.data["check"])
        else:
            continue  # Its receipt has been pruned.
        messages.append({"type": TYPES[event.kind], "timestamp": event.at.isoformat(), "data": data})
    return messages


def _link(page: str, name: str) -> Json:
    return {"link": f"{settings.PUBLIC_URL}/{page}/{quote(name, safe='', errors='replace')}"}


def _call_data(snapshot: ConfigSnapshot, receipt: Receipt, *, held: bool) -> Json:
    """Describe a call, with no argument, result or error text, because a notification's readers need no login."""
    data: Json = {
        "receipt": receipt.id,
        "tool": receipt.tool,
        "effect": receipt.effect,
        "agent": receipt.agent,
        "user": receipt.user and secret_values.redactor(snapshot).text(receipt.user),
        "person": receipt.person,
        "session": receipt.session_id,
        "link": receipt.link,
    }
    if receipt.via == Via.HOOK:
        data["hook_tool"] = receipt.tool_key.partition("/")[2]
    if held:
        data["rule"] = receipt.rule or None
        data["approvers"] = sorted({name for need in receipt.approval["needs"] for name in need["approvers"]})
        data["expires_at"] = receipt.due_at.isoformat() if receipt.state == State.HELD and receipt.due_at else None
    return data


def enqueue(name: str, messages: list[Json]) -> list[Delivery]:
    """Create a delivery for each message. None is folded into a digest."""
    deliveries = [Delivery(id=ids.new("dlv"), notice_id=name, message=message) for message in messages]
    return _store(name, deliveries, keep_pending=True)


def _store(name: str, deliveries: list[Delivery], keep_pending: bool) -> list[Delivery]:
    """Save the deliveries, and trim the channel's log to `LOG_ROWS`.

    `keep_pending` is for a channel that takes kinds of event, whose log can fill between two attempts at a delivery.
    """
    made = Delivery.objects.bulk_create(deliveries)
    log = Delivery.objects.filter(notice=name).order_by("-id")
    for first_too_old in log.values_list("id", flat=True)[LOG_ROWS : LOG_ROWS + 1]:
        too_old = log.filter(id__lte=first_too_old)
        (too_old.filter(due_at=None) if keep_pending else too_old).delete()
    return made

"""Sends the deliveries that are due, and retries with backoff. A receiver may get one twice, under the same id."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from tooling.accounts import users
from tooling.config import snapshot_store
from tooling.core import event_kinds, notifications
from tooling.core.errors import AttemptError, NotFound, NotSent
from tooling.core.jsontext import Json
from tooling.core.roles import Right
from tooling.ledger import events
from tooling.models import Delivery, Notice, Person, Receipt
from tooling.models.notifications import DeliveryState
from tooling.notifications import outbox, senders, subscriptions
from tooling.runtime import concurrency, secret_values, task_queue
from tooling.runtime.quota import Quota
from tooling.runtime.task_queue import Task

BACK_OFF = (2, 10, 60, 300, 1800, 7200)  # seconds before each further attempt
LEASE = timedelta(minutes=2)  # after which an attempt is assumed to have died with its process
ENQUEUE_LIMIT = 50  # deliveries of one channel at a time

_under_way: set[str] = set()
# Each channel has its own limit, so a receiver that hangs delays no other channel. One topic gets half of it, so a
# burst delays no other topic. A channel's events and tests, which have no topic, have a further limit of their own.
_concurrent_sends: defaultdict[tuple[str, bool], Quota] = defaultdict(lambda: Quota(2, topic=1))


class _Outcome(NamedTuple):
    """A delivery's columns after an attempt."""

    state: DeliveryState
    detail: str = ""
    due_at: datetime | None = None


def enqueue_due() -> None:
    """Create deliveries for new events, and enqueue a task for each delivery that is due."""
    snapshot = snapshot_store.get_fresh()
    for name, spec in snapshot.notices.items():
        outbox.collect(snapshot, name)
        if spec.kinds:
            subscriptions.collect(name, spec)
        due = Delivery.objects.filter(notice=name, due_at__lte=timezone.now()).order_by("due_at")
        for part in (due.exclude(topic=""), due.filter(topic="")) if spec.kinds else (due,):
            for id in part.values_list("id", flat=True)[:ENQUEUE_LIMIT]:
                if id not in _under_way:
                    task_queue.enqueue(Task.SEND_NOTIFICATION, id)


def shorten_waits() -> None:
    """Bring the pending deliveries forward, since after the clock is set back they could be hours away."""
    now = timezone.now()
    Delivery.objects.filter(due_at__gt=now, attempts=0).update(due_at=now)
    Delivery.objects.filter(due_at__gt=now + LEASE).update(due_at=now + LEASE)  # An attempt may be under way.


def send_test(name: str, person: Person) -> None:
    """Send a test notification to a channel."""
    users.require(person, Right.ADMINISTER)
    data = {"notice": name, "by": person.username, "link": f"{settings.PUBLIC_URL}/notices"}
    with transaction.atomic():
        if not Notice.objects.select_for_update(no_key=True).filter(name=name).first():
            raise NotFound("There is no such notification channel.")
        message = {"type": "test", "timestamp": timezone.now().isoformat(), "data": data}
        [delivery] = outbox.enqueue(name, [message])
        events.record("notice.tested", {"delivery": delivery.id}, actor=person.username, subject=f"notices.{name}")
    task_queue.enqueue(Task.SEND_NOTIFICATION, delivery.id)


async def deliver(delivery_id: str) -> None:
    """Make one attempt at a delivery, if one is due. Calling this twice does no harm."""
    if delivery_id in _under_way:
        return
    _under_way.add(delivery_id)
    try:
        row = Delivery.objects.filter(id=delivery_id)
        delivery = await concurrency.run_db(row.filter(state=DeliveryState.PENDING).first)
        if delivery:
            owners = {"topic": delivery.topic} if delivery.topic else {}
            async with _concurrent_sends[delivery.notice_id, bool(owners)].wait_and_hold(owners):
                if not concurrency.stopping.is_set() and await concurrency.run_db(_claim, delivery):
                    outcome = await _attempt(delivery)
                    await concurrency.run_db(row.update, **outcome._asdict())
    finally:
        _under_way.discard(delivery_id)


def _claim(delivery: Delivery) -> bool:
    """Take the lease on a delivery's next attempt. Return False if it is not due, or another process has it."""
    due = Delivery.objects.filter(id=delivery.id, attempts=delivery.attempts, due_at__lte=timezone.now())
    if not due.update(attempts=F("attempts") + 1, due_at=timezone.now() + LEASE):
        return False
    if delivery.topic:  # A digest may have grown since it was read.
        for message in Delivery.objects.filter(id=delivery.id).values_list("message", flat=True):
            delivery.message = message
    return True


async def _attempt(delivery: Delivery) -> _Outcome:
    """Send a delivery once, and return its outcome."""
    snapshot = await concurrency.run_db(snapshot_store.get_fresh)
    name = delivery.notice_id
    message = delivery.message
    try:
        if name not in snapshot.notices:
            raise NotSent("The notification channel has been removed.")
        spec = secret_values.resolve(snapshot, f"notices.{name}", snapshot.notices[name])
        if spec.webhook and spec.secret:  # A program gets every event, whereas a person is spared the settled ones.
            if message["type"] != "test" and await concurrency.run_db(_is_gone, name):
                return _Outcome(DeliveryState.FAILED, senders.GONE)
            await senders.post(spec.webhook, spec.secret, delivery.id, message)
        elif message["type"] in event_kinds.KINDS:
            return _Outcome(DeliveryState.SKIPPED, "The channel is no longer a webhook.")
        elif await concurrency.run_db(_is_settled, message):
            return _Outcome(DeliveryState.SKIPPED, "It was settled before this could be sent.")
        else:
            await senders.notify(str(spec.url), *notifications.title_and_body(message))
    except Exception as error:
        # The text of any other exception may quote the address.
        detail = str(error) if isinstance(error, AttemptError) else f"Sending failed ({type(error).__name__})."
        # A test is not retried, because whoever sent it is waiting to see how it went.
        if delivery.attempts >= len(BACK_OFF) or message["type"] == "test" or detail == senders.GONE:
            return _Outcome(DeliveryState.FAILED, detail)
        wait: float = BACK_OFF[delivery.attempts]
        if isinstance(error, senders.WebhookRefused):
            wait = max(wait, error.retry_after)
        return _Outcome(DeliveryState.PENDING, detail, timezone.now() + timedelta(seconds=wait))
    return _Outcome(DeliveryState.DELIVERED)


def _is_gone(name: str) -> bool:
    """Return whether the channel's receiver has answered 410 since it was last edited or reached."""
    since_edit = Delivery.objects.filter(notice=name, created_at__gt=F("notice__changed_at"))
    conclusive = since_edit.filter(Q(state=DeliveryState.DELIVERED) | Q(detail=senders.GONE))
    return conclusive.order_by("id").values_list("detail", flat=True).last() == senders.GONE


def _is_settled(message: Json) -> bool:
    """Return whether the message is only about calls that have since been decided or reconciled."""
    data = message["data"]
    if not data.get("receipt"):
        return False
    about = {"agent": data["agent"], "person": data["person"]} if "digest" in data else {"id": data["receipt"]}
    return not Receipt.objects.filter(state=message["type"], **about).exists()

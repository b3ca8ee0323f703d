"""Turns the event feed into deliveries, for the webhooks that subscribe to kinds of event."""

from django.db import transaction

from tooling import feed
from tooling.core import event_kinds
from tooling.core.config_schema import NotificationSpec
from tooling.models import Delivery, Notice, NoticeCursor
from tooling.notifications import outbox

# With this many deliveries pending, further events wait in the ledger until the receiver catches up.
MAX_PENDING = 500


def collect(name: str, spec: NotificationSpec) -> None:
    """Create a channel's deliveries for its next events, and move its place in the feed. Any process may do so."""
    cursor = NoticeCursor.objects.filter(notice=name).first()
    if cursor is None or Delivery.objects.filter(notice=name, due_at__isnull=False).count() >= MAX_PENDING:
        return
    start = outbox.saved_at_event(name) if cursor.through is None else cursor.through
    items, through = feed.read_after(start, feed.MAX_LIMIT, event_kinds.matching(spec.kinds))
    if through == cursor.through:
        return
    with transaction.atomic():
        exists = Notice.objects.select_for_update(no_key=True).filter(name=name).first()
        # If the cursor has moved, another process has taken these events.
        moved = exists and NoticeCursor.objects.filter(notice=name, through=cursor.through).update(through=through)
        if moved and items:
            messages = [{"type": item["kind"], "timestamp": item["at"], "data": item} for item in items]
            outbox.enqueue(name, messages)

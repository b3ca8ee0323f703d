"""How far each notification channel has read the ledger, and what it has sent. Both are deleted with it."""

from enum import StrEnum

from django.db import models
from django.db.models import Q
from django.utils import timezone

from tooling.models.config import Notice
from tooling.models.fields import JsonText


class NoticeCursor(models.Model):
    """A channel's position in the ledger. On PostgreSQL events commit out of order, so recent ids are listed."""

    notice = models.OneToOneField(Notice, models.CASCADE, primary_key=True)
    floor = models.BigIntegerField()  # Every event up to this one has been handled.
    seen = JsonText(default=list)  # So have these later ones.
    through = models.BigIntegerField(null=True)  # its place in the event feed, while it subscribes to kinds of event


class DeliveryState(StrEnum):
    """Where a delivery stands."""

    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
    SKIPPED = "skipped"


class Delivery(models.Model):
    """One notification to one channel, with its attempts."""

    id = models.TextField(primary_key=True)
    notice = models.ForeignKey(Notice, models.CASCADE, db_index=False)
    message = JsonText()  # as a webhook gets it
    topic = models.TextField(default="", db_default="")  # see `core.notifications.topic`; empty for events and tests
    state = models.TextField(default=DeliveryState.PENDING.value)
    attempts = models.PositiveIntegerField(default=0)
    detail = models.TextField(default="")  # of the last attempt
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(null=True, default=timezone.now)  # the next attempt, while it is pending

    class Meta:
        indexes = [
            models.Index(fields=["notice", "id"], name="delivery_by_notice"),
            models.Index(fields=["notice", "due_at"], condition=Q(due_at__isnull=False), name="delivery_due"),
            models.Index(fields=["notice", "topic", "created_at"], condition=Q(topic__gt=""), name="delivery_by_topic"),
        ]

"""What a session has read: the values that have a trusted source, and its labels."""

from django.db import models
from django.utils import timezone

from tooling.models.sessions import Session


class ValueSource(models.Model):
    """One user's message or one trusted result, as keyed hashes of the values that it vouches for."""

    session = models.ForeignKey(Session, models.CASCADE, db_index=False)
    name = models.TextField()  # a result's receipt, or a keyed hash of a message
    tool_key = models.TextField(default="")  # empty for a message
    trust_version = models.TextField(default="")  # of the tool's setting at that time
    size = models.PositiveIntegerField()  # what it counts towards the session's bound
    at = models.DateTimeField(default=timezone.now, db_index=True)
    hashes = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "name"], name="value_source_once")]


class SessionLabel(models.Model):
    """A label of a session, its ancestors and all their descendants. It is kept under the topmost of them."""

    root = models.ForeignKey(Session, models.CASCADE, db_index=False, related_name="labels")
    name = models.TextField()
    session_id = models.TextField()  # the one that gained it
    receipt_id = models.TextField(null=True)  # the call that brought it; null for a resource or a prompt
    origin = models.TextField()  # the tool's name, or the upstream's for a resource or a prompt
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["root", "name"], name="session_label_once")]

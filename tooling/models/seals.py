"""The chain over the events, and what pruning leaves behind."""

from django.db import models

from tooling.models.fields import JsonText
from tooling.models.sessions import Session


class Seal(models.Model):
    """Covers every event after those of the seal before it, up to `last`."""

    number = models.BigIntegerField(primary_key=True)
    last = models.BigIntegerField(unique=True)
    statement = JsonText()  # {number, at, previous, events, root, faults}
    signature = models.TextField()
    # What a prune took: {events, link}. `link` stands in for `number` and `previous` once earlier seals are gone.
    pruned = JsonText(null=True)
    pruned_signature = models.TextField(null=True)
    leaves = models.BinaryField()  # one hash an event


class SpentKey(models.Model):
    """The idempotency key of a pruned write, kept while its session lasts, so that a re-send cannot run it again."""

    session = models.ForeignKey(Session, models.CASCADE, db_index=False)
    key = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "key"], name="spent_key_once")]

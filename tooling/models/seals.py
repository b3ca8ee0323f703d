"""The chain over the events, and what pruning leaves behind."""

from django.db import models

from tooling.models.fields import JsonText
from tooling.models.sessions import Session


class Seal(models.Model):
    """A signed statement that covers the events after the previous seal's, up to `last`."""

    number = models.BigIntegerField(primary_key=True)
    last = models.BigIntegerField(unique=True)
    statement = JsonText()  # a `core.hash_chain.Statement`
    signature = models.TextField()
    # A `core.hash_chain.Pruned`, once some of its events or the seals before it have been pruned.
    pruned = JsonText(null=True)
    pruned_signature = models.TextField(null=True)
    leaves = models.BinaryField()  # one hash for each event


class SpentKey(models.Model):
    """The idempotency key of a pruned write, kept while its session lasts, so that a re-send cannot run it again."""

    session = models.ForeignKey(Session, models.CASCADE, db_index=False)
    key = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "key"], name="spent_key_once")]


class ChainHead(models.Model):
    """A single row, which whoever seals or prunes locks."""

    # Of the newest seal's hash. Without it, dropping the newest seals would leave a valid chain.
    mac = models.TextField()

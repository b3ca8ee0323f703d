"""State that belongs to the installation as a whole."""

from django.db import models
from django.utils import timezone


class Installation(models.Model):
    """The one row."""

    # Rises with every change of permission; each process watches it to know that its world is stale.
    generation = models.BigIntegerField(default=0)
    # Encrypted by the secret key, so that rotating the secret key rewrites this column alone.
    data_key = models.BinaryField()
    # The vault's stamp on the newest seal's hash. Without it, dropping the newest seals would leave a sound chain.
    chain_head = models.TextField(default="")


class Process(models.Model):
    """A live server or worker. Its heartbeat is the lease on every receipt that it owns."""

    id = models.TextField(primary_key=True)
    started_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)


class Pause(models.Model):
    kind = models.TextField()
    target = models.TextField(default="")
    by = models.TextField()
    note = models.TextField(default="")
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["kind", "target"], name="pause_once")]

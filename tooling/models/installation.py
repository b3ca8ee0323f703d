"""State that belongs to the installation as a whole."""

from django.db import models
from django.utils import timezone

from tooling.core import snapshot
from tooling.models.fields import JsonText


class Installation(models.Model):
    """The installation's single row."""

    # Rises with every change of permission; each process watches it to know that its snapshot is stale.
    generation = models.BigIntegerField(default=0)
    tools_generation = models.BigIntegerField(db_default=0)  # rises with those changes that may touch a tool
    # Encrypted by the secret key, so that rotating the secret key rewrites this column alone.
    data_key = models.BinaryField()
    config_version = models.BigIntegerField(db_default=1)  # Unlike `generation`, it rises only when an entry changes.
    config_fault = JsonText(null=True)  # why the file of `serve --config` could not be applied


class Process(models.Model):
    """A live server or worker. Its heartbeat is the lease on every receipt that it owns."""

    id = models.TextField(primary_key=True)
    started_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField(default=timezone.now)
    is_stopping = models.BooleanField(db_default=False)  # It only finishes its calls, so it cannot be the leader.


class Pause(models.Model):
    """A pause that is in force."""

    kind = models.TextField()  # a PauseKind
    target = models.TextField(default="")
    by = models.TextField()
    note = models.TextField(default="")
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["kind", "target"], name="pause_once")]

    @property
    def version(self) -> str:
        return snapshot.Pause(self.kind, self.target, self.by, self.note).version

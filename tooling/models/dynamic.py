"""The history of dynamic tools."""

from enum import StrEnum

from django.db import models
from django.utils import timezone

from tooling.models.registry import Manifest
from tooling.models.sessions import Session


class DynamicAction(StrEnum):
    """How a version of a dynamic tool became the active one, or stopped being so."""

    DEFINED = "defined"
    PROMOTED = "promoted"
    ACTIVATED = "activated"
    ROLLED_BACK = "rolled_back"
    WITHDRAWN = "withdrawn"


class DynamicChange(models.Model):
    """One step in the history of a dynamic tool's name in one scope. Rows are only added; the last is in force."""

    scope = models.TextField()  # session:ID, project:NAME or global
    name = models.TextField()
    action = models.TextField()  # a DynamicAction
    manifest = models.ForeignKey(Manifest, models.PROTECT, db_index=False)
    version = models.PositiveIntegerField()  # counts the distinct manifests of this scope and name
    origin = models.TextField()  # the session that defined the manifest
    # The step that a rollback from here returns to.
    earlier = models.BigIntegerField(null=True)
    by = models.TextField()  # the people who approved it, or the admin who made it in the console or the API
    receipt_id = models.TextField(default="")  # empty if an admin made it
    owner = models.ForeignKey(Session, models.CASCADE, null=True)  # A session's own definitions are pruned with it.
    at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(fields=["scope", "name", "id"], name="dynamic_history")]

    @property
    def is_withdrawal(self) -> bool:
        return self.action == DynamicAction.WITHDRAWN

    @property
    def key(self) -> str:
        return f"dynamic/{self.scope}/{self.name}"

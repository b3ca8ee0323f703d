"""Configuration: one table for each kind of entry, whose `spec` has the shape given in `core.config_schema`."""

from typing import ClassVar, Self

from django.db import models
from django.utils import timezone

from tooling.models.fields import JsonText


class ConfigEntry(models.Model):
    """One named entry of the configuration."""

    name = models.TextField(primary_key=True)
    spec = JsonText()
    origin = models.TextField(default="")  # the file that last wrote it, by `apply` or by `import`
    version = models.PositiveIntegerField(default=1)
    changed_by = models.TextField()
    changed_at = models.DateTimeField(default=timezone.now)

    objects: ClassVar[models.Manager[Self]]

    class Meta:
        abstract = True
        ordering = ["name"]


class Upstream(ConfigEntry):
    """An `[upstreams.NAME]` entry."""

    # What its last sync found.
    offer = JsonText(null=True)
    listing_digest = models.TextField(default="")
    synced_at = models.DateTimeField(null=True)
    stderr = models.TextField(default="")


class InstructionsPin(models.Model):
    """An upstream's accepted instructions, and any change of them that waits in quarantine."""

    upstream = models.TextField(primary_key=True)  # no foreign key, since a change outlasts its upstream's removal
    # Each is `{"instructions": TEXT}`. What agents get is copied to the upstream's `offer`.
    accepted = JsonText(null=True)
    quarantined = JsonText(null=True)
    rejection = JsonText(null=True)  # a `config.quarantine.Rejection`, if an admin rejected the quarantined text
    offered = models.BooleanField(default=True)  # false while the upstream gives none, or is removed


class ToolSetting(ConfigEntry):
    """A `[tools.NAME]` entry."""


class Check(ConfigEntry):
    """A `[checks.NAME]` entry."""


class Group(ConfigEntry):
    """A `[groups.NAME]` entry."""


class Agent(ConfigEntry):
    """An `[agents.NAME]` entry."""


class Rule(ConfigEntry):
    """A `[rules.NAME]` entry."""


class Notice(ConfigEntry):
    """A `[notices.NAME]` entry: a notification channel."""


ENTRIES: dict[str, type[ConfigEntry]] = {
    "upstreams": Upstream,
    "tools": ToolSetting,
    "checks": Check,
    "groups": Group,
    "agents": Agent,
    "rules": Rule,
    "notices": Notice,
}


class ConfigSource(models.Model):
    """A configuration file that has been applied."""

    NAMED = "source:"

    origin = models.TextField(primary_key=True)  # "source:NAME" or, for a file with no source, its path
    path = models.TextField(default="")  # where it was last applied from, which may be on another machine
    locked = models.BooleanField(default=False)
    digest = models.TextField(default="")  # of the file as it was last applied
    started_digest = models.TextField(default="")  # of the file as `serve --config` last found it
    started_path = models.TextField(default="")
    applied_by = models.TextField()
    applied_at = models.DateTimeField(default=timezone.now)

    @property
    def name(self) -> str:
        """The file's `source`, or "" if it has none."""
        return self.origin.removeprefix(self.NAMED) if self.origin.startswith(self.NAMED) else ""

    @property
    def title(self) -> str:
        return f"the source {self.name}" if self.name else f"the file {self.origin}"


class DeclaredEntry(models.Model):
    """An entry as its file last stated it. A person may have changed or removed the entry since."""

    kind = models.TextField()
    name = models.TextField()
    source = models.ForeignKey(ConfigSource, models.CASCADE, related_name="entries")
    spec = JsonText()
    version = models.PositiveIntegerField()  # that the entry had then
    folder = models.TextField(default="")  # on the host, where its relative paths start

    class Meta:
        ordering = ["kind", "name"]
        constraints = [models.UniqueConstraint(fields=["kind", "name"], name="declared_once")]


class Secret(models.Model):
    """An encrypted secret, named after its place, as in `upstreams.billing.headers.Authorization`."""

    name = models.TextField(primary_key=True)
    value = models.BinaryField()
    expires_at = models.DateTimeField(null=True)  # of an OAuth record, whose name starts with "oauth."

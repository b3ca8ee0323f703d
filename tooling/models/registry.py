"""Tools, their manifests, and the verdicts of checks."""

from django.db import models
from django.utils import timezone

from tooling.models.fields import JsonText


class Manifest(models.Model):
    """A stored `core.snapshot.Manifest`. It is immutable, and its id is the hash of its content."""

    id = models.TextField(primary_key=True)
    tool_key = models.TextField(db_index=True)
    definition = JsonText()
    effect = models.TextField()
    deadline = models.FloatField()
    binding = JsonText()  # a `core.snapshot.Binding`
    fault = models.TextField(default="")
    created_at = models.DateTimeField(default=timezone.now)


class Tool(models.Model):
    """A registered tool: its names, its current manifest, and any change that waits in quarantine."""

    key = models.TextField(primary_key=True)  # UPSTREAM/ITS_OWN_NAME
    upstream = models.TextField(db_index=True)
    name = models.TextField(db_index=True)  # as listed
    full_name = models.TextField()
    manifest = models.ForeignKey(Manifest, models.PROTECT, null=True, db_index=False)
    # What the upstream offered. Each is a `config.registry.OfferedTool`.
    accepted = JsonText(null=True)
    quarantined = JsonText(null=True)
    rejection = JsonText(null=True)  # a `config.quarantine.Rejection`, if an admin rejected the quarantined offer
    # A tool that its upstream drops keeps its pin, so that it cannot come back changed and unseen.
    # So does a quarantined tool whose upstream is removed. A withdrawn dynamic tool is not offered either.
    offered = models.BooleanField(default=True)
    check_name = models.TextField(default="")
    scope = models.TextField(default="")
    expires_at = models.DateTimeField(null=True)


class Verdict(models.Model):
    """A health check's current result, and the schedule of its probes."""

    name = models.TextField(primary_key=True)
    ok = models.BooleanField(null=True)  # null until the first probe ends
    detail = models.TextField(default="")  # as of the last flip
    flip = models.BigIntegerField(null=True)
    since = models.DateTimeField(null=True)
    # The last probe, which may be failing within the grace.
    last_error = models.TextField(default="")
    failing_since = models.DateTimeField(null=True)
    probed_at = models.DateTimeField(null=True)
    is_outdated = models.BooleanField(db_default=False)  # It passed too long ago to count, until the next probe.
    due_at = models.DateTimeField(default=timezone.now)
    prober = models.TextField(null=True)  # the process that is probing it


class Flip(models.Model):
    """A change of a check's verdict."""

    name = models.TextField(db_index=True)
    ok = models.BooleanField()
    detail = models.TextField()
    at = models.DateTimeField(default=timezone.now, db_index=True)

"""Counts for the overview. They are worked out from the ledger, and are no part of it."""

from django.db import models

from tooling.models.fields import JsonText


class Rollup(models.Model):
    """What one facet's value came to in the `step` seconds from `start`. `start` is a Unix time."""

    step = models.IntegerField()
    facet = models.TextField()
    start = models.BigIntegerField()
    name = models.TextField()
    state = models.TextField()
    error = models.TextField()
    count = models.BigIntegerField()
    timed = models.BigIntegerField()  # how many of them ran, and so have a time
    ms = models.FloatField()
    longest = models.FloatField()
    earliest = models.TextField()  # a receipt's id
    latest = models.TextField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["step", "facet", "start", "name", "state", "error"], name="rollup_once")
        ]


class RollupMark(models.Model):
    """The one row. It changes in the same transaction as the counts, and only if `version` is still as it was read."""

    through = models.BigIntegerField(default=0)  # the last event that was counted
    lookups = JsonText(default=dict)  # the caches' totals when they were last counted, by CACHE/RESULT
    version = models.BigIntegerField(default=0)

"""Stores counters and histograms in the database, so that every process reports the same lasting totals."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from django import db
from django.db import transaction

from tooling.core import jsontext
from tooling.models import Tally
from tooling.runtime import concurrency, sql
from tooling.telemetry import metrics
from tooling.telemetry.metrics import VALUE, Labels, Metric, Unsaved

IDLE_SECONDS = 30 * 86400
OTHER = "(other)"

_REPLACE = (
    "INSERT INTO tooling_tally (metric, labels, part, value, at) VALUES {values}"
    " ON CONFLICT (metric, labels, part) DO UPDATE SET at = excluded.at, value = excluded.value"
)
_ADD = f"{_REPLACE} + tooling_tally.value"
_saving_thread = ThreadPoolExecutor(1, "metrics")

_Key = tuple[str, str, int]  # metric, labels and part
_Row = tuple[str, str, int, float, float]  # the columns of the statements above


def save() -> None:
    """Add to the stored totals what this process has counted since it last saved."""
    unsaved = metrics.pop_unsaved()
    if not unsaved:
        return
    try:
        additions, replacements = _rows(unsaved)
        with transaction.atomic():
            sql.upsert(_ADD, additions)
            sql.upsert(_REPLACE, replacements)
            unsaved.clear()  # A commit that reports failure may still have happened, and nothing may count twice.
    finally:
        metrics.restore_unsaved(unsaved)


async def save_in_thread() -> None:
    """Save, after any save that is under way. If the database is unavailable, the counts wait for the next save."""
    with contextlib.suppress(db.Error):
        await asyncio.wrap_future(_saving_thread.submit(concurrency.with_database, save))


def _rows(unsaved: Unsaved) -> tuple[list[_Row], list[_Row]]:
    """Return the rows to add to, and the rows to replace. They are sorted, so that processes cannot deadlock."""
    known = {
        metric: set(Tally.objects.filter(metric=metric.name, part=VALUE).values_list("labels", flat=True))
        for metric in {metric for metric, labels, _ in unsaved if labels}
    }
    additions: dict[_Key, float] = defaultdict(float)  # Several series may be counted as the same `(other)`.
    replacements: dict[_Key, float] = defaultdict(float)
    for (metric, labels, part), amount in unsaved.items():
        key = metric.name, _series_for(metric, labels, known[metric]) if labels else "[]", part
        if isinstance(metric, metrics.Timestamp):
            replacements[key] = max(replacements[key], amount)
        else:
            additions[key] += amount
    return _sorted_rows(additions), _sorted_rows(replacements)


def _sorted_rows(values: dict[_Key, float]) -> list[_Row]:
    now = time.time()
    return [(*key, value, now) for key, value in sorted(values.items())]


def _series_for(metric: Metric, labels: Labels, known: set[str]) -> str:
    """Return the series to count in, and add it to `known`.

    Past a metric's limit, a new series has a label replaced by `(other)`. Calls lose their tool's name first, and
    their agent's only when a further quarter of the limit is used up.
    """
    if metric is metrics.calls:
        agent, _, state = labels
        choices = [labels, (agent, OTHER, state), (OTHER, OTHER, state)]
    else:
        choices = [labels, (OTHER, *labels[1:])]
    for choice, limit in zip(choices, (metric.max_series, metric.max_series * 1.25, 0), strict=False):
        series = jsontext.dumps(choice)
        if series in known or len(known) < limit:
            break
    known.add(series)
    return series


def read() -> dict[str, dict[Labels, dict[int, float]]]:
    """Return every stored value, by metric name, labels and part, as of one moment."""
    rows = Tally.objects.order_by("metric", "labels").values_list("metric", "labels", "part", "value")
    found: dict[str, dict[Labels, dict[int, float]]] = defaultdict(dict)
    for (name, labels), parts in itertools.groupby(rows, lambda row: row[:2]):
        found[name][tuple(jsontext.loads(labels))] = {part: value for _, _, part, value in parts}
    return found


def totals(metric: Metric) -> dict[Labels, float]:
    """Return a counter's values for the whole installation, as last saved."""
    rows = Tally.objects.filter(metric=metric.name, part=VALUE).values_list("labels", "value")
    return {tuple(jsontext.loads(labels)): value for labels, value in rows}


def forget_idle() -> None:
    """Delete the series of calls and flips that have not changed for 30 days, to make space for new ones."""
    names = [metrics.calls.name, metrics.check_flips.name]
    idle = Tally.objects.filter(metric__in=names, at__lt=time.time() - IDLE_SECONDS)
    if idle.exists():  # A read is enough, most of the time, and takes no write lock.
        idle.delete()

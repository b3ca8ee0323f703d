"""The installation's gauges, read from the database. No query's cost grows with the ledger."""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.db import OperationalError, connection
from django.db.models import Count, Max
from django.utils import timezone

from tooling import sessions
from tooling.config import snapshot_store, sources
from tooling.core import receipt_states
from tooling.core.errors import NotFound
from tooling.core.receipt_states import State
from tooling.feed import log_export
from tooling.ledger import sealing
from tooling.models import Process, Receipt, Session
from tooling.models.ledger import Via
from tooling.models.sessions import SessionKind, is_open
from tooling.operations import metrics_store
from tooling.runtime import concurrency, leases, sql
from tooling.telemetry import metrics, spans
from tooling.telemetry.metrics import VALUE, Labels, Metric

log = logging.getLogger(__name__)
IN_USE = timedelta(hours=1)
FIRST_DRIFT_WAIT_SECONDS = 8  # under the 10 s that Prometheus gives a scrape
DRIFT_WAIT_SECONDS = 0.05  # how long a scrape waits for a new count before it reports the last one
DRIFT_PAUSE_FACTOR = 50  # A count is followed by a pause this many times its CPU time, so it uses 2% of a core at most.


def read() -> dict[Metric, dict[Labels, dict[int, float]]]:
    """Return the values of every metric, stored or measured now, by labels and part."""
    stored = metrics_store.read()
    gauges = _gauges()
    found = {metric: stored.get(metric.name, {}) for metric in metrics.ALL}
    found |= {metric: {labels: {VALUE: n} for labels, n in series.items()} for metric, series in gauges.items()}
    # Prometheus sees no increase in a series that appears at 1, so those that alerts rely on start at 0.
    for metric, expected in (
        (metrics.check_flips, gauges[metrics.check_passing]),
        (metrics.turned_away, [("429",), ("503",)]),
        (metrics.refreshes, [("refresh",), ("auto_refresh",)]),
        (metrics.approval_wait, [("approved",), ("denied",), ("expired",)]),
        *((metric, [()]) for metric in metrics.ALL if not metric.labels),
    ):
        found[metric] = {labels: {VALUE: 0.0} for labels in expected} | found[metric]
    return found


def _gauges() -> dict[Metric, dict[Labels, float]]:
    """Measure every gauge."""
    snapshot = snapshot_store.get_fresh()
    now = timezone.now()
    # These wait for an application, and say nothing of the gateway's health.
    ours = Receipt.objects.exclude(via=Via.HOOK, state__in=(State.QUEUED, State.RUNNING))
    by_state = {(state.value,): ours.filter(state=state) for state in receipt_states.UNSETTLED}
    oldest = {key: rows.order_by("id").values_list("created_at", flat=True).first() for key, rows in by_state.items()}
    # Failing checks come first, in case there are more checks than the metric may have series.
    verdicts = sorted(snapshot.verdicts.items(), key=lambda item: item[1].ok)[: metrics.check_passing.max_series]
    unlabelled = {
        metrics.sessions_drifted: _drifted_sessions.read(),
        metrics.config_file_refused: snapshot.fault is not None,
        metrics.config_differences: _count_differences(snapshot.generation),
        metrics.tools_quarantined: sum(tool.quarantined for tool in snapshot.tools.values())
        + len(snapshot.quarantined_instructions),
        metrics.sealing_lag: sealing.lag(),
        metrics.export_lag: log_export.lag(),
        metrics.queue_depth: queue_depth(),
        metrics.processes: live_processes(),
        metrics.stored_bytes: stored_bytes(),
        metrics.free_bytes: free_bytes(),
    }
    return {
        metrics.receipts_open: {key: rows.count() for key, rows in by_state.items()},
        metrics.oldest_open: {key: (now - (created or now)).total_seconds() for key, created in oldest.items()},
        metrics.check_passing: {(check,): verdict.ok for check, verdict in verdicts},
        **{metric: {(): value} for metric, value in unlabelled.items()},
    }


@functools.lru_cache(maxsize=1)
def _count_differences(generation: int) -> int:
    """Count the entries that differ from their file. Only a new `generation` can change that."""
    return len(sources.differences())


def queue_depth() -> int:
    """Count the calls and polls that are due and that no worker has taken."""
    return Receipt.objects.filter(state__in=(State.QUEUED, State.RUNNING), due_at__lte=timezone.now()).count()


def live_processes() -> int:
    """Count the processes whose lease has not expired."""
    return Process.objects.filter(seen_at__gt=timezone.now() - leases.LEASE).count()


def stored_bytes() -> int:
    """Return the size of the database."""
    if connection.vendor != "sqlite":
        return int(sql.rows("SELECT pg_database_size(current_database())")[0][0])
    files = (Path(f"{connection.settings_dict['NAME']}{suffix}") for suffix in ("", "-wal"))
    return sum(file.stat().st_size for file in files if file.exists())


def free_bytes() -> int:
    """Return the free space on the SQLite file's disk or, with PostgreSQL, on the home's."""
    return shutil.disk_usage(connection.settings_dict["NAME"] if connection.vendor == "sqlite" else settings.HOME).free


class DriftGauge:
    """Counts drifted sessions on a thread of its own, because the count can take longer than a scrape may."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self._thread = ThreadPoolExecutor(1, "drift")
        self._counting: Future[None] | None = None
        self._value = 0
        self._next_count_at = 0.0

    def read(self) -> int:
        """Start a new count if one is due, wait briefly for it, and return the latest value."""
        idle = self._counting is None or self._counting.done()
        if idle and time.monotonic() >= self._next_count_at:
            # There is no earlier value to give at first, and 0 would be a wrong one.
            seconds = DRIFT_WAIT_SECONDS if self._counting else FIRST_DRIFT_WAIT_SECONDS
            self._counting = self._thread.submit(self._update)
            wait([self._counting], seconds)
        return self._value

    def _update(self) -> None:
        spans.unobserved.set(True)
        started = time.thread_time()
        try:
            self._value = concurrency.with_database(self._count)
        except OperationalError:
            pass  # A stale connection is reopened at the next scrape.
        except Exception:
            log.exception("The drifted sessions could not be counted")
        else:
            self._next_count_at = time.monotonic() + (time.thread_time() - started) * DRIFT_PAUSE_FACTOR


def _count_drifted() -> int:
    """Count the sessions in use that a refresh would change.

    Sessions that agree in everything that decides a catalog drift together, so only one of each such set is checked.
    """
    kinds = tuple(SessionKind)
    alike = (
        Session.objects.filter(is_open(), kind__in=kinds)
        .filter(seen_at__gt=timezone.now() - IN_USE)
        .values("agent", "person", "catalog", "activations", "delegated", "parent__catalog")
        .annotate(sessions=Count("id"), newest=Max("id"))
    )
    count = 0
    for size, session_id in alike.values_list("sessions", "newest"):
        if concurrency.stopping.is_set():
            break
        with contextlib.suppress(NotFound):
            if sessions.drift(sessions.load(session_id)):
                count += size
    return count


_drifted_sessions = DriftGauge(_count_drifted)

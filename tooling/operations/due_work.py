"""Find with one query which kinds of work may be due, and start only their jobs.

The query only saves time. The scheduler also runs each of these jobs, less often, whatever it says.
"""

import time

from django.utils import timezone

from tooling import notifications
from tooling.calls import recovery
from tooling.config import snapshot_store
from tooling.hooks import reports
from tooling.runtime import concurrency, leases, sql
from tooling.upstreams import health

BUSY_SECONDS = 30  # Notifications are looked for until this long after the last event, since a backlog goes in batches.

_UNDER_WAY = "tooling_receipt WHERE state IN ('queued', 'running')"
# Each job, and the rows that it may have work for. Every parameter is the present time.
JOBS = {
    recovery.recover: f"{_UNDER_WAY} AND owner NOT IN (SELECT id FROM tooling_process) AND owner IS NOT NULL",
    recovery.enqueue_overdue: f"{_UNDER_WAY} AND owner IS NULL AND due_at <= %s",
    recovery.expire_held: "tooling_receipt WHERE state = 'held' AND due_at <= %s",
    reports.end_overdue: f"{_UNDER_WAY} AND via = 'hook' AND COALESCE(due_at, deadline_at) <= %s",
    health.enqueue_due: "tooling_verdict WHERE due_at <= %s",
    notifications.enqueue_due: "tooling_delivery WHERE due_at <= %s",
}
_QUERY = "SELECT (SELECT MAX(id) FROM tooling_event), " + ", ".join(
    f"EXISTS (SELECT 1 FROM {rows})" for rows in JOBS.values()
)


class DueWork:
    """Remembers when the ledger last grew."""

    def __init__(self) -> None:
        self._last_event = None
        self._busy_until = 0.0

    async def poll(self) -> None:
        """Start the jobs that may have work, if this process is the leader."""
        if not leases.current.is_leader():
            return
        now = [timezone.now()] * _QUERY.count("%s")
        [(last_event, *found)] = await concurrency.run_db(lambda: sql.direct(_QUERY, *now).fetchall())
        if last_event != self._last_event:
            self._last_event = last_event
            self._busy_until = time.monotonic() + BUSY_SECONDS
        due = [job for job, has_rows in zip(JOBS, found, strict=True) if has_rows]
        if snapshot_store.get_cached().notices and time.monotonic() < self._busy_until:
            due.append(notifications.enqueue_due)
        for job in dict.fromkeys(due):
            concurrency.run_maintenance(job)

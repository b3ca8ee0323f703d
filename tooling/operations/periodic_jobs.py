"""Every periodic job of a serving process, with its interval in seconds.

Each process runs all of them by itself, so none needs the broker. Several processes may run the same job at once.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from django import db

from tooling import notifications, sessions
from tooling.accounts import credentials, oauth_clients, sign_ins
from tooling.builtins import dynamic_versions, workspace_storage
from tooling.calls import dispatch, execution, recovery
from tooling.config import snapshot_store
from tooling.hooks import mcp_calls, reports
from tooling.ledger import counters, sealing
from tooling.operations import clock_steps, metrics_store, retention, rollups
from tooling.provenance import sources
from tooling.runtime import concurrency, db_watchdog, leases, sql, task_queue, waiters
from tooling.runtime.scheduler import Job, LoopJob, MaintenanceJob
from tooling.sessions import search_log
from tooling.upstreams import connections, forwarding, health

SWEEP_SECONDS = 3

_heartbeat_thread = ThreadPoolExecutor(1, "lease")  # Its own, so that queued work cannot make the lease expire.


def jobs() -> list[Job]:
    """Return the table of jobs."""
    return [
        # Stay alive, and notice a database or a broker that has stopped answering.
        LoopJob(leases.current.heartbeat_seconds, _heartbeat, at_start=False),
        LoopJob(db_watchdog.TICK_SECONDS, _tick_watchdog, at_start=False),
        LoopJob(SWEEP_SECONDS, _send_sweep, at_start=False),
        LoopJob(1, clock_steps.StepFollower().poll),
        # Follow what other processes have done.
        LoopJob(_with_peers(0.05), forwarding.exchange_messages),
        LoopJob(_with_peers(0.05), _resume_handed_over_if_expected),
        LoopJob(_with_peers(0.1), waiters.receipts.poll),
        LoopJob(0.5, _ConfigFollower().poll),
        LoopJob(1, waiters.sessions.poll),
        LoopJob(1, connections.close_unused),
        LoopJob(1, _stop_cancelled),
        LoopJob(2, _resume_handed_over),
        # Store what this process has collected in memory.
        LoopJob(1, metrics_store.save_in_thread),
        LoopJob(10, flush_pending_writes),
        # Find work that is due.
        MaintenanceJob(1, recovery.recover),
        MaintenanceJob(1, recovery.expire_held),
        MaintenanceJob(1, recovery.enqueue_overdue),
        MaintenanceJob(1, reports.end_overdue),
        MaintenanceJob(1, health.enqueue_due),
        MaintenanceJob(1, notifications.enqueue_due),
        MaintenanceJob(5, health.mark_outdated, at_start=False),
        MaintenanceJob(10, recovery.recover_dropped, at_start=False),
        MaintenanceJob(3, sealing.seal, at_start=False),
        MaintenanceJob(3, rollups.update, at_start=False),
        # Clean up.
        MaintenanceJob(60, recovery.drop_expired_data, at_start=False),
        MaintenanceJob(60, sessions.end_idle, at_start=False),
        MaintenanceJob(60, retention.prune_by_setting, at_start=False),
        MaintenanceJob(60, workspace_storage.remove_ended, at_start=False),
        MaintenanceJob(60, dynamic_versions.remove_expired, at_start=False),
        MaintenanceJob(60, mcp_calls.forget_old, at_start=False),
        MaintenanceJob(60, sources.drop_old, at_start=False),
        MaintenanceJob(60, search_log.settle, at_start=False),
        MaintenanceJob(60, counters.drop_idle, at_start=False),
        MaintenanceJob(60, health.prune_flips, at_start=False),
        MaintenanceJob(60, sign_ins.prune, at_start=False),
        MaintenanceJob(60, oauth_clients.prune, at_start=False),
        MaintenanceJob(60, metrics_store.forget_idle, at_start=False),
    ]


def _with_peers(seconds: float) -> Callable[[], float]:
    """Return an interval that is this short only while other processes serve. A command's change can wait longer."""
    return lambda: seconds if leases.current.has_peers else 0.3


def maintenance_jobs(seconds: float) -> list[MaintenanceJob]:
    """Return the maintenance jobs that have this interval."""
    return [job for job in jobs() if isinstance(job, MaintenanceJob) and job.seconds == seconds]


async def _heartbeat() -> None:
    # The other jobs report an outage. Raising here would only delay the next heartbeat.
    with contextlib.suppress(db.Error):
        await asyncio.wrap_future(_heartbeat_thread.submit(concurrency.with_database, leases.heartbeat))


async def _tick_watchdog() -> None:
    if db.connection.vendor != "sqlite":  # SQLite has no network to hang on, and times out its own lock waits.
        await db_watchdog.watchdog.tick()


async def _send_sweep() -> None:
    """Send a task through the broker. The worker that gets it updates `toolcrib_last_sweep_timestamp_seconds`."""
    task_queue.enqueue(task_queue.Task.SWEEP, str(SWEEP_SECONDS))


class _ConfigFollower:
    """Keeps the configuration snapshot fresh, and wakes every session's listeners when it has changed."""

    def __init__(self) -> None:
        self._serial = -1

    async def poll(self) -> None:
        snapshot = await concurrency.run_db(snapshot_store.get_fresh)
        if snapshot.serial != self._serial:
            self._serial = snapshot.serial
            waiters.sessions.wake_all()  # A listener may have to refresh its session, or its key may have been revoked.


async def _resume_handed_over() -> None:
    """Start the calls that other processes have assigned to this one, because it owns the connection they need."""
    assigned = (
        "SELECT id, parent, agent, tool_key FROM tooling_receipt"
        " WHERE state IN ('queued', 'running') AND owner = %s AND due_at IS NOT NULL ORDER BY due_at"
    )
    for receipt_id, parent, agent, tool_key in await concurrency.run_db(sql.rows, assigned, concurrency.PROCESS):
        if parent or dispatch.has_capacity(agent, tool_key):
            concurrency.spawn(dispatch.resume(receipt_id))


async def _resume_handed_over_if_expected() -> None:
    """Look for assigned calls, but only while this process has both peers and connections."""
    if leases.current.has_peers and connections.holds_connections():
        await _resume_handed_over()


async def _stop_cancelled() -> None:
    """Stop the reads that run here and have been cancelled through another process."""
    if leases.current.has_peers and execution.active.executing:
        for receipt_id in await concurrency.run_db(recovery.cancelled_among, execution.active.executing):
            execution.active.stop(receipt_id)


async def flush_pending_writes() -> None:
    """Store when credentials and sessions were last used, and release the probes that this process left claimed."""
    for write in (credentials.save_uses, sessions.save_uses, health.release_stale_claims):
        await concurrency.run_db(write)

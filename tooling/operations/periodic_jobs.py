"""Every periodic job of a serving process, with its interval in seconds.

None needs the broker. Every process runs the loop jobs, and only the leader most of the maintenance jobs. Two
processes may both act as the leader for a moment, so every job must be safe to run twice at once.
"""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from django import db

from tooling import sessions
from tooling.accounts import credentials, oauth_clients, sign_ins
from tooling.builtins import dynamic_versions, workspace_storage
from tooling.calls import dispatch, execution, recovery
from tooling.config import snapshot_store
from tooling.hooks import mcp_calls
from tooling.ledger import counters, sealing
from tooling.operations import clock_steps, due_work, metrics_store, retention, rollups
from tooling.provenance import sources
from tooling.runtime import concurrency, db_watchdog, leases, sql, task_queue, waiters, wakeups
from tooling.runtime.scheduler import Job, LoopJob, MaintenanceJob
from tooling.sessions import search_log
from tooling.upstreams import connections, forwarding, health

SWEEP_SECONDS = 3
SLOW_POLL_SECONDS = 0.5

_heartbeat_thread = ThreadPoolExecutor(1, "lease")  # Its own, so that queued work cannot make the lease expire.


def jobs() -> list[Job]:
    """Return the table of jobs."""
    return [
        # Stay alive, and notice a database or a broker that has stopped answering.
        LoopJob(leases.current.heartbeat_seconds, _heartbeat, at_start=False),
        LoopJob(SWEEP_SECONDS, _send_sweep, at_start=False),
        LoopJob(1, clock_steps.StepFollower().poll),
        *(_postgresql_jobs() if db.connection.vendor == "postgresql" else ()),
        # Follow what other processes have done.
        LoopJob(_poll_seconds(0.05), forwarding.exchange_messages, wakeup=wakeups.letters),
        LoopJob(_poll_seconds(0.05), _resume_handed_over_if_expected, wakeup=wakeups.handed_over),
        LoopJob(_poll_seconds(0.1), waiters.receipts.poll, wakeup=wakeups.receipts),
        LoopJob(0.5, _ConfigFollower().poll),
        LoopJob(1, waiters.sessions.poll),
        LoopJob(1, connections.close_unused),
        LoopJob(1, _stop_cancelled),
        LoopJob(2, _resume_handed_over),
        # Store what this process has collected in memory.
        LoopJob(1, metrics_store.save_in_thread),
        LoopJob(10, flush_pending_writes),
        # Find work that is due.
        LoopJob(1, due_work.DueWork().poll),
        # Not only in the leader, which may have no capacity left when there is no broker to share the calls out.
        MaintenanceJob(5, recovery.enqueue_overdue, everywhere=True),
        *(MaintenanceJob(15, job) for job in due_work.JOBS if job is not recovery.enqueue_overdue),
        MaintenanceJob(5, health.mark_outdated, at_start=False),
        MaintenanceJob(10, recovery.recover_dropped, at_start=False, everywhere=True),
        MaintenanceJob(3, sealing.seal, at_start=False),
        MaintenanceJob(3, rollups.update, at_start=False),
        # Clean up.
        MaintenanceJob(60, recovery.drop_expired_data, at_start=False),
        MaintenanceJob(60, sessions.end_idle, at_start=False),
        MaintenanceJob(60, retention.prune_by_setting, at_start=False),
        MaintenanceJob(60, workspace_storage.remove_ended, at_start=False, everywhere=True),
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


def _postgresql_jobs() -> list[Job]:
    """Return the jobs that SQLite does without. It has no network to hang on, and cannot notify."""
    return [
        LoopJob(db_watchdog.TICK_SECONDS, db_watchdog.watchdog.tick, at_start=False),
        LoopJob(1, wakeups.peers.listen),
        LoopJob(60, wakeups.peers.send, wakeup=wakeups.peers.has_unsent),
    ]


def _poll_seconds(shortest: float) -> Callable[[], float]:
    """Return an interval that is short only while other processes serve and cannot wake this one."""
    return lambda: shortest if leases.current.has_peers and not wakeups.peers.is_listening else SLOW_POLL_SECONDS


def maintenance_jobs(seconds: float) -> list[MaintenanceJob]:
    """Return the maintenance jobs that have this interval."""
    return [job for job in jobs() if isinstance(job, MaintenanceJob) and job.seconds == seconds]


async def _heartbeat() -> None:
    # The other jobs report an outage. Raising here would only delay the next heartbeat.
    with contextlib.suppress(db.Error):
        await asyncio.wrap_future(_heartbeat_thread.submit(concurrency.with_database, _renew_and_check_peers))


def _renew_and_check_peers() -> None:
    """Renew the lease, and take over from any peer that has died. The leader may not share that peer's home."""
    leases.heartbeat()
    if leases.current.has_silent_peer() and leases.remove_expired():
        concurrency.run_maintenance(recovery.recover)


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

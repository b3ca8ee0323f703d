"""What every serving process does, web or worker: take a lease, run the periodic jobs, and shut down cleanly."""

import contextlib
import time
from collections.abc import AsyncIterator

from django import db
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from tooling.builtins import install
from tooling.calls import execution, recovery
from tooling.config import snapshot_store
from tooling.ledger import answer_tracking, sealing
from tooling.operations import clock_steps, metrics_store, periodic_jobs
from tooling.runtime import concurrency, encryption, leases, scheduler, task_queue, waiters
from tooling.sessions import embeddings
from tooling.telemetry import metrics
from tooling.upstreams import drivers, health


@contextlib.asynccontextmanager
async def serving() -> AsyncIterator[None]:
    """Serve for the length of the block. At its end, wait for the running calls and then give up the lease."""
    concurrency.attach()
    concurrency.stopping.clear()
    connection_created.connect(_set_lock_timeouts)
    await concurrency.run_db(_start)
    task_queue.current.enabled = True
    metrics.last_sweep.mark(time.time())  # Otherwise the metric would look stalled until the first sweep arrives.
    try:
        with scheduler.running(periodic_jobs.jobs()), embeddings.current.running():
            try:
                yield
            finally:
                begin_stopping()
                # No call is cancelled, so the heartbeat must go on until they have all ended.
                await execution.active.finish()
    finally:
        await _stop()


def begin_stopping() -> None:
    """Accept no more calls, and wake the callers that wait for something which this process is not running."""
    concurrency.stopping.set()
    waiters.receipts.wake_all()
    waiters.sessions.wake_all()


def _set_lock_timeouts(connection: BaseDatabaseWrapper, **_: object) -> None:
    """Have PostgreSQL end a frozen process's transaction before other processes time out waiting for its locks."""
    if connection.vendor == "postgresql":
        connection.connection.execute("SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s'")


def _start() -> None:
    """Load the data key, take the lease, and recover what dead processes left."""
    encryption.data_key()
    install.install_builtins()
    leases.join()
    recovery.recover()
    clock_steps.reschedule_at_start()
    health.mark_outdated()
    health.make_all_due()
    snapshot_store.get_fresh()


async def _stop() -> None:
    """Close the upstream connections, store what is still in memory, and give up the lease."""
    task_queue.current.enabled = False
    await drivers.close_all()
    with contextlib.suppress(db.Error):
        await concurrency.run_db(sealing.seal)
        await answer_tracking.unsaved.save()
        await periodic_jobs.flush_pending_writes()
        await concurrency.run_db(leases.leave)
    await metrics_store.save_in_thread()

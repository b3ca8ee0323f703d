"""What every serving process does, web or worker: join, keep its lease and its caches fresh, and leave cleanly."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from django import db

from tooling import (
    checks,
    dispatch,
    errands,
    hints,
    keys,
    processes,
    recovery,
    registry,
    runtime,
    sessions,
    upstreams,
    vault,
    watches,
    worlds,
)
from tooling.core.errors import Unavailable
from tooling.ledger import sealing, sql

log = logging.getLogger(__name__)


def _join() -> None:
    vault.data_key()
    registry.install_builtins()
    processes.join()
    recovery.recover()
    checks.make_all_due()
    worlds.latest()


def begin_stopping() -> None:
    """Accept no more calls, and answer those who wait for something that this process is not running."""
    runtime.stopping.set()
    watches.receipts.wake_all()
    watches.sessions.wake_all()


@contextlib.asynccontextmanager
async def serving() -> AsyncIterator[None]:
    runtime.attach()
    runtime.stopping.clear()
    await runtime.blocking(_join)
    hints.enabled = True
    duties = [
        asyncio.create_task(_every(seconds, duty))
        for seconds, duty in (
            (0.1, watches.receipts.poll),
            (0.05, _take_handed_over),
            (0.05, errands.collect),
            (0.5, _follow_world),
            (1, watches.sessions.poll),
            (1, upstreams.close_unused),
            (1, _stop_cancelled),
            (processes.HEARTBEAT_SECONDS, lambda: asyncio.to_thread(runtime.with_database, processes.heartbeat)),
            (10, lambda: runtime.blocking(_save_uses)),
        )
    ]
    try:
        yield
    finally:
        begin_stopping()
        while dispatch.running:  # Our own shutdown cancels nothing.
            await asyncio.wait(dispatch.running.values())
        for duty in duties:
            duty.cancel()
        hints.enabled = False
        await upstreams.pool().close()
        with contextlib.suppress(db.Error):
            await runtime.blocking(sealing.seal)
            await runtime.blocking(_save_uses)
            await runtime.blocking(processes.leave)


async def _every(seconds: float, duty: Callable[[], Awaitable[object]]) -> None:
    while True:
        started = time.monotonic()
        try:
            await duty()
        except (db.Error, Unavailable) as error:
            log.warning("The database is away: %s", str(error).partition("\n")[0])
            await asyncio.sleep(1)
        except Exception:
            log.exception("A duty failed")
        # A quick poll that has grown costly, with thousands waiting, gives way to the calls themselves.
        await asyncio.sleep(max(seconds, min((time.monotonic() - started) * 5, 0.5)))


async def _follow_world() -> None:
    global _followed
    serial = (await runtime.blocking(worlds.latest)).serial
    if serial != _followed:
        _followed = serial
        watches.sessions.wake_all()  # A listener may have a refresh to make, or a key that was revoked.


_followed = -1


async def _take_handed_over() -> None:
    """Other processes queue here the calls that need a connection which this one holds."""
    if processes.has_company and upstreams.holds_connections():
        mine = (
            "SELECT id FROM tooling_receipt WHERE state IN ('queued', 'running') AND owner = %s AND due_at IS NOT NULL"
        )
        for (receipt_id,) in await runtime.blocking(sql.rows, mine, runtime.PROCESS):
            runtime.spawn(dispatch.resume(receipt_id))


async def _stop_cancelled() -> None:
    """A read that runs here may have been cancelled through another process."""
    if processes.has_company and dispatch.running:
        for receipt_id in await runtime.blocking(recovery.cancelled_among, list(dispatch.running)):
            dispatch.stop(receipt_id)


def _save_uses() -> None:
    keys.save_uses()
    sessions.save_uses()
    checks.release_strays()

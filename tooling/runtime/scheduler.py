"""Runs a process's periodic jobs from its event loop. `operations/periodic_jobs.py` lists them."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django import db

from tooling.core.errors import Unavailable
from tooling.runtime import concurrency, leases
from tooling.runtime.wakeups import Wakeup

log = logging.getLogger(__name__)
OUTAGE_PAUSE_SECONDS = 1
NEGLIGIBLE_SECONDS = 0.005
_PHASE = random.uniform(0, 60)  # so that the processes of one host do not all wake at once


@dataclass(frozen=True)
class LoopJob:
    """A coroutine that runs on the event loop. A run never starts before the last has ended."""

    seconds: float | Callable[[], float]
    run: Callable[[], Awaitable[object]]
    at_start: bool = True  # If False, the first run comes after one interval.
    wakeup: Wakeup | None = None  # ends the interval early


@dataclass(frozen=True)
class MaintenanceJob:
    """A function that runs on a maintenance thread. A run is skipped if the last is still going, or at shutdown."""

    seconds: float
    function: Callable[[], object]
    at_start: bool = True
    everywhere: bool = False  # If False, only the leader runs it.

    async def run(self) -> None:
        if self.everywhere or leases.current.is_leader():
            concurrency.run_maintenance(self.function)


Job = LoopJob | MaintenanceJob


@contextmanager
def running(jobs: Iterable[Job]) -> Iterator[None]:
    """Run the jobs until the block ends. Each has its own task, so one that fails or hangs delays no other."""
    tasks = [asyncio.create_task(_repeat(job)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _repeat(job: Job) -> None:
    """Run one job at its interval, for ever, and log its failures."""
    if not job.at_start:
        await asyncio.sleep(_interval(job))
    while True:
        started = time.monotonic()
        try:
            await job.run()
        except (db.Error, Unavailable) as error:
            log.warning("The database is unavailable: %s", str(error).partition("\n")[0])
            await asyncio.sleep(OUTAGE_PAUSE_SECONDS)
        except Exception:
            log.exception("The periodic job %s failed", job.run.__qualname__)
        # A frequent poll can grow costly when thousands are waiting. It then slows down, to leave time for the calls.
        back_off = min((time.monotonic() - started) * 5, 0.5)
        if isinstance(job, LoopJob) and job.wakeup:
            if back_off > NEGLIGIBLE_SECONDS:
                await asyncio.sleep(back_off)
            await job.wakeup.wait(_until_next_run(job))
        else:
            await asyncio.sleep(max(_until_next_run(job), back_off))


def _until_next_run(job: Job) -> float:
    """Return the time to the next multiple of a job's interval. Jobs then wake together, which saves idle CPU."""
    interval = _interval(job)
    wait = interval - (time.monotonic() + _PHASE) % interval
    return wait + interval if wait < NEGLIGIBLE_SECONDS else wait  # A timer may fire a little early.


def _interval(job: Job) -> float:
    return job.seconds() if callable(job.seconds) else job.seconds

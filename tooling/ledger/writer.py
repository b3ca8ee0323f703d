"""Group commit: one thread runs the writes that are waiting in one transaction, for one sync of the disk."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from django import db
from django.db import transaction

from tooling import runtime
from tooling.core.errors import Unavailable
from tooling.telemetry import metrics

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)
BATCH = 128


class _Write(NamedTuple):
    run: Callable[[], Any]
    done: asyncio.Future[Any]


_waiting: queue.SimpleQueue[_Write] = queue.SimpleQueue()


async def commit(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Return once `function`'s writes are on disk. It may be rolled back and run again, so it must change no object."""
    _thread()
    done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    _waiting.put(_Write(functools.partial(function, *args, **kwargs), done))
    return await done


@functools.cache
def _thread() -> None:
    threading.Thread(target=_serve, daemon=True, name="ledger").start()


def _serve() -> None:
    while True:
        batch = [_waiting.get()]
        while len(batch) < BATCH and not _waiting.empty():
            batch.append(_waiting.get())
        outcomes = _outcomes(batch)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            batch[0].done.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)


def _transact(batch: list[_Write]) -> list[Any]:
    started = time.perf_counter()
    try:
        with transaction.atomic():
            return [write.run() for write in batch]
    finally:
        metrics.commit_time.observe(time.perf_counter() - started)


def _outcomes(batch: list[_Write], tries: int = 3) -> list[Any]:
    try:
        return runtime.with_database(_transact, batch)
    except Exception as error:
        if len(batch) > 1:  # One bad write must not fail the others.
            return [_outcomes([write])[0] for write in batch]
        if not isinstance(error, db.Error):
            return [error]
        # A lost race with another process, or a connection that had gone stale, passes at the next try.
        if tries > 1 and "locked" not in str(error):
            return _outcomes(batch, tries - 1)
        log.error("The ledger cannot be written: %s", str(error).partition("\n")[0])
        return [Unavailable("The ledger cannot be written, so nothing was run. Try again shortly.")]


def _deliver(batch: list[_Write], outcomes: list[Any]) -> None:
    for write, outcome in zip(batch, outcomes, strict=True):
        if write.done.cancelled():
            continue
        if isinstance(outcome, Exception):
            write.done.set_exception(outcome)
        else:
            write.done.set_result(outcome)

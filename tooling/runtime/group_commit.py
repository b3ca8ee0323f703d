"""Group commit: one thread runs all waiting writes in one transaction, so that they share one sync of the disk."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, ParamSpec, TypeVar

from django import db
from django.db import transaction

from tooling.core.errors import Unavailable
from tooling.runtime import concurrency, locks, sql
from tooling.runtime.db_watchdog import Watchdog, watchdog
from tooling.telemetry import metrics

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)
BATCH = 128
TRIES = 3
UNWRITABLE = "The ledger cannot be written, so nothing was run. Try again shortly."


class CommitOutcomeUnknown(Unavailable):
    """The commit was sent, or may still be, and the database has not answered. It may have happened."""


class _Write(NamedTuple):
    run: Callable[[], Any]
    done: asyncio.Future[Any]
    locks: Collection[str]


class GroupCommitWriter:
    """Queues writes from the event loop, and commits them in batches on one thread."""

    def __init__(self, watchdog: Watchdog) -> None:
        # A write may read this while it runs. It is True if an earlier run of the same write may have been committed.
        self.unconfirmed = False
        self._watchdog = watchdog
        self._waiting: queue.SimpleQueue[_Write] = queue.SimpleQueue()
        self._batch: list[_Write] = []
        self._thread: threading.Thread | None = None
        watchdog.on_outage(self._fail_pending)

    async def commit(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function` in a transaction, and return its result once its writes are on disk.

        The function may be run more than once, so it must not change any object in memory. If it is run again after a
        commit whose acknowledgement was lost, it will find its own writes.
        """
        return await self.commit_locked((), functools.partial(function, *args, **kwargs))

    async def commit_locked(self, names: Collection[str], function: Callable[[], T]) -> T:
        """Like `commit`, under these named locks. A batch takes all its locks first, to avoid deadlock."""
        if self._watchdog.db_unavailable:
            raise Unavailable(UNWRITABLE)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True, name="ledger")
            self._thread.start()
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.put(_Write(function, done, names))
        return await done

    async def commit_with_retry(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `commit`, but retry for as long as the database is unavailable, or until shutdown."""
        while True:
            try:
                return await self.commit(function, *args, **kwargs)
            except Unavailable:
                if concurrency.stopping.is_set():
                    raise
                await asyncio.sleep(0.5)

    def _serve(self) -> None:
        """Commit whatever is waiting, batch after batch, and hand the outcomes back to the event loop."""
        while True:
            batch = [self._waiting.get()]
            self._batch = batch
            with contextlib.suppress(queue.Empty):  # In an outage, the event loop empties the queue too.
                while len(batch) < BATCH and not self._waiting.empty():
                    batch.append(self._waiting.get_nowait())
            self.unconfirmed = False
            outcomes = self._outcomes(batch)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                batch[0].done.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)

    def _outcomes(self, batch: list[_Write], tries: int = TRIES) -> list[Any]:
        """Commit a batch, and return each write's result or exception."""
        try:
            return concurrency.with_database(self._transact, batch)
        except Exception as error:
            timed_out = _timed_out(error)
            if len(batch) > 1 and not timed_out and not concurrency.lost_connection(error):
                # One bad write must not fail the others, so commit each alone.
                return [self._outcomes([write])[0] for write in batch]
            if not isinstance(error, db.Error):
                return [error]
            # A race lost to another process, or a stale connection, succeeds at the next try.
            if tries > 1 and not timed_out:
                return self._outcomes(batch, tries - 1)
            log.error("The ledger cannot be written: %s", str(error).partition("\n")[0])
            failure = CommitOutcomeUnknown if self.unconfirmed else Unavailable
            return [failure(UNWRITABLE) for _ in batch]

    def _transact(self, batch: list[_Write]) -> list[Any]:
        """Run the writes in one transaction, and return their results."""
        started = time.perf_counter()
        results = None
        try:
            with transaction.atomic():
                locks.acquire({name for write in batch for name in write.locks})
                with sql.batching():
                    returned = [write.run() for write in batch]
                results = returned
        except db.Error:
            if results is not None:  # Every write ran, so it was the COMMIT that failed, or only its acknowledgement.
                self.unconfirmed = True
            raise
        finally:
            metrics.commit_time.observe(time.perf_counter() - started)
        return results

    def _fail_pending(self) -> None:
        """Fail every write when an outage begins. Those of the batch under way may still be committed."""
        with contextlib.suppress(queue.Empty):
            while True:
                _deliver([self._waiting.get_nowait()], [Unavailable(UNWRITABLE)])
        for write in self._batch:
            _deliver([write], [CommitOutcomeUnknown(UNWRITABLE)])


def _timed_out(error: Exception) -> bool:
    """Return whether the error came after a long wait for a lock or a connection, which a retry would repeat."""
    phrases = ("is locked", "lock timeout", "timeout expired")
    return isinstance(error, db.OperationalError) and any(phrase in str(error) for phrase in phrases)


def _deliver(batch: list[_Write], outcomes: list[Any]) -> None:
    """Give each write's result or exception to its caller, unless that caller has stopped waiting."""
    for write, outcome in zip(batch, outcomes, strict=True):
        if write.done.done():
            continue
        if isinstance(outcome, Exception):
            write.done.set_exception(outcome)
        else:
            write.done.set_result(outcome)


# This process's writer.
writer = GroupCommitWriter(watchdog)
commit = writer.commit
commit_locked = writer.commit_locked
commit_with_retry = writer.commit_with_retry

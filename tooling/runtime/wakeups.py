"""Wake a periodic job early: in this process or, through PostgreSQL's LISTEN and NOTIFY, in the others.

A wake-up carries no data and may be lost, as it is behind some poolers. Each job therefore also polls.
"""

import asyncio
import contextlib
import logging
from typing import Any

from django import db

from tooling.runtime import concurrency, leases, sql

log = logging.getLogger(__name__)
CHANNEL = "toolcrib"


class Wakeup:
    """Says that one job may have work. Any thread may set it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        """End the job's wait, or its next one if it is running."""
        if not self._is_set:
            self._is_set = True
            if waiter := self._waiter:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    waiter.get_loop().call_soon_threadsafe(_resolve, waiter)

    async def wait(self, seconds: float) -> None:
        """Wait until it is set, or for so many seconds, and then clear it."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(seconds, _resolve, self._waiter)
        try:
            if not self._is_set:
                await self._waiter
        finally:
            timer.cancel()
            self._waiter = None
            self._is_set = False


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


# Processes of other releases read these names.
letters = Wakeup("letters")  # The mailbox has messages to store or to fetch.
handed_over = Wakeup("handed_over")  # A call was assigned to the process that owns its connection.
receipts = Wakeup("receipts")  # A receipt changed, and its caller may be waiting in another process.


class Peers:
    """Sends wake-ups to the other processes, and receives theirs."""

    def __init__(self, *wakeups: Wakeup) -> None:
        self.is_listening = False
        self.has_unsent = Wakeup("unsent")
        self._by_name = {wakeup.name: wakeup for wakeup in wakeups}
        self._unsent: set[str] = set()

    def wake(self, wakeup: Wakeup) -> None:
        """Set a wake-up in the other processes, soon. Call this after the commit that they should find."""
        if self.is_listening and leases.current.has_peers:
            self._unsent.add(wakeup.name)
            self.has_unsent.set()

    async def send(self) -> None:
        """Send the waiting wake-ups as one notification.

        It has a transaction of its own, because NOTIFY holds a lock on the whole server until its commit is on disk.
        """
        if names := [self._unsent.pop() for _ in range(len(self._unsent))]:
            payload = " ".join([concurrency.PROCESS, *names])
            await concurrency.run_db(sql.execute, "SELECT pg_notify(%s, %s)", CHANNEL, payload)

    async def listen(self) -> None:
        """Receive wake-ups on a connection of their own, until it is lost."""
        import psycopg  # It is installed only for PostgreSQL.

        parameters: dict[str, Any] = db.connection.get_connection_params() | {"cursor_factory": None}
        try:
            async with await psycopg.AsyncConnection.connect(**parameters, autocommit=True) as connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                self.is_listening = True
                async for notification in connection.notifies():
                    self._receive(notification.payload)
        except psycopg.Error as error:
            log.debug("Not listening to other processes: %s", error)  # The other jobs report an outage.
        finally:
            self.is_listening = False

    def _receive(self, payload: str) -> None:
        sender, *names = payload.split(" ")
        if sender != concurrency.PROCESS:
            for name in self._by_name.keys() & names:
                self._by_name[name].set()


peers = Peers(letters, handed_over, receipts)

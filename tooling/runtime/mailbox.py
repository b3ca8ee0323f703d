"""Short-lived messages between the parts of one exchange, in whichever processes they run.

Each of a client's requests can reach a different process, while a stateful upstream's connection lives in only one.
A message goes to one subscriber of its topic, or waits a while for one. It may be lost, so anything that must last
belongs in the ledger.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tooling.core.jsontext import Json
from tooling.models import Letter
from tooling.runtime import clock, concurrency, encryption, group_commit, leases, sql, wakeups

Handler = Callable[[Json], object]
TTL_SECONDS = 60
IDLE_POLL_SECONDS = 0.5
MAX_WAITING = 100  # messages for each topic; the oldest are dropped
FETCH_ROWS = 500


class _Waiting(NamedTuple):
    """A message that has no subscriber in this process."""

    expires: float  # by the monotonic clock
    message: Json


class Mailbox:
    """One process's subscribers and undelivered messages. Use it only on the event loop."""

    def __init__(self, lease: leases.Lease) -> None:
        self._lease = lease
        self._handlers: dict[str, list[Handler]] = {}
        self._waiting: dict[str, deque[_Waiting]] = {}
        self._polled_at = 0.0
        self._stored_topics: set[str] = set()  # those that had rows at the last fetch

    @contextmanager
    def subscribe(self, topic: str, handler: Handler) -> Iterator[None]:
        """Receive a topic's messages, those waiting first. Of several subscribers, only the newest receives them."""
        self._handlers.setdefault(topic, []).append(handler)
        if topic in self._stored_topics:
            wakeups.letters.set()
        try:
            for expires, message in self._waiting.pop(topic, ()):
                if expires > time.monotonic():
                    handler(message)
            yield
        finally:
            self._handlers[topic].remove(handler)
            if not self._handlers[topic]:
                del self._handlers[topic]

    def publish(self, topic: str, message: Json, ttl: float = TTL_SECONDS) -> None:
        """Deliver a message to its topic's subscriber, or keep it for `ttl` seconds if this process has none."""
        if handlers := self._handlers.get(topic):
            handlers[-1](message)
        else:
            waiting = self._waiting.setdefault(topic, deque(maxlen=MAX_WAITING))
            waiting.append(_Waiting(time.monotonic() + ttl, message))
            if wakeups.peers.is_listening and self._lease.has_peers:
                wakeups.letters.set()

    async def exchange(self, *, expecting: bool) -> None:
        """Drop expired messages, and exchange the rest with other processes through the database."""
        now = time.monotonic()
        for topic in [topic for topic, waiting in self._waiting.items() if waiting[-1].expires < now]:
            del self._waiting[topic]
        if not self._lease.has_peers:
            return
        if self._waiting:
            outgoing = self._waiting
            self._waiting = {}
            await group_commit.commit(_store, outgoing)
            wakeups.peers.wake(wakeups.letters)
        # A process always subscribes to its own id. If that is all, little that can arrive is urgent.
        idle = not (expecting or wakeups.peers.is_listening) and len(self._handlers) < 2
        if idle and 0 < now - self._polled_at < IDLE_POLL_SECONDS:
            return
        self._polled_at = now
        await self._fetch()

    async def _fetch(self) -> None:
        """Deliver the stored messages that have a subscriber here, and delete those that have expired."""
        stored = await concurrency.run_db(sql.rows, "SELECT id, topic, expires FROM tooling_letter ORDER BY id")
        now = clock.lagging(TTL_SECONDS)
        wanted = [id for id, topic, expires in stored if topic in self._handlers or expires < now]
        self._stored_topics = {topic for _, topic, _ in stored if topic not in self._handlers}
        if len(wanted) > FETCH_ROWS:
            wakeups.letters.set()
        if not wanted:
            return
        for row in await group_commit.commit(_pop, wanted[:FETCH_ROWS]):
            if row.expires > now:
                self.publish(row.topic, encryption.decrypt_json(row.body, row.topic), row.expires - now)


def _store(outgoing: dict[str, deque[_Waiting]]) -> None:
    to_wall_clock = time.time() - time.monotonic()
    Letter.objects.bulk_create(
        Letter(topic=topic, body=encryption.encrypt_json(message, topic), expires=expires + to_wall_clock)
        for topic, waiting in outgoing.items()
        for expires, message in waiting
    )


def _pop(ids: list[int]) -> list[Letter]:
    """Delete these rows, and return those that no other process took first."""
    rows = list(Letter.objects.select_for_update().filter(id__in=ids).order_by("id"))
    Letter.objects.filter(id__in=ids).delete()
    return rows


# This process's mailbox.
current = Mailbox(leases.current)
subscribe = current.subscribe
publish = current.publish
exchange = current.exchange

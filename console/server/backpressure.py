"""Limit a web process's open requests by the memory that they and their bodies take."""

from collections.abc import Mapping
from typing import Any

from django import db
from django.conf import settings

from console import auth
from console.server.http import Receive, Scope
from console.server.request_body import RequestBody
from tooling.core.errors import Busy, RequestError, Unavailable
from tooling.runtime.quota import TOTAL, Quota
from tooling.telemetry import metrics

REQUEST_BYTES = 16 * 1024  # what a request counts for, besides its body
CAPACITY = max(settings.MAX_CALLS, 256) * 128 * 1024
ANONYMOUS = "no credential"  # Logins are not looked up here, so page requests count as this caller too.


class MemoryBudget(Quota):
    """The memory of a process's open requests."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, caller=capacity // 4)
        self.uploading: dict[Reservation, None] = {}  # the requests that wait for more of their body, oldest first


_memory = MemoryBudget(CAPACITY)


class Reservation:
    """One request's part of the memory budget, reserved as its body arrives.

    Once half of the budget is in use, one caller may take a further quarter. Then it gets 429. But first, unfinished
    requests with no credential are dropped to make room, since anyone can send those.
    """

    def __init__(self, scope: Scope, receive: Receive, memory: MemoryBudget = _memory) -> None:
        self._scope = scope
        self._body = RequestBody(scope, receive)
        self._memory = memory
        self._caller: dict[str, str] = {}  # looked up only when memory is short
        self._unattributed = 0
        self._attributed = 0

    async def receive(self) -> Mapping[str, Any]:
        if not self._body.has_arrived:
            self._memory.uploading[self] = None
        message = await self._body.receive()
        if not message.get("more_body"):
            self._memory.uploading.pop(self, None)
        if body := message.get("body"):
            await self.reserve(len(body))
        return message

    async def reserve(self, size: int = REQUEST_BYTES) -> None:
        """Reserve `size` more bytes, or raise Busy or Unavailable."""
        if self._memory.used + size <= self._memory.capacity // 2:
            self._memory.add({}, size)
            self._unattributed += size
            return
        self._caller = self._caller or {"caller": await self._identify()}
        while exceeded := self._memory.exceeded(self._caller, size):
            if not self._drop_oldest_upload(exceeded):
                cause = "has too many requests open, or too large ones. Nothing was run."
                error = Unavailable(f"The gateway {cause}") if exceeded == TOTAL else Busy(f"This caller {cause}")
                metrics.turned_away.add(str(error.status))
                raise error
        self._memory.add(self._caller, size)
        self._attributed += size

    def _drop_oldest_upload(self, exceeded: str) -> bool:
        """Drop an older unfinished request with no credential that counts against this limit. Return False if none."""
        if exceeded != TOTAL and not self._is_anonymous:
            return False
        for other in self._memory.uploading:
            if other is self and self._is_anonymous:
                break
            if (exceeded == TOTAL or other._attributed) and other._is_anonymous:
                other._body.abandon(Busy("Too many requests with no credential are unfinished. Nothing was run."))
                other.release()
                metrics.turned_away.add(str(Busy.status))
                return True
        return False

    @property
    def _authorization(self) -> str:
        return str(dict(self._scope["headers"]).get(b"authorization", b"").decode("latin-1"))

    @property
    def _is_anonymous(self) -> bool:
        return self._caller["caller"] == ANONYMOUS if self._caller else not self._authorization

    async def _identify(self) -> str:
        try:
            principal = await auth.identify(self._authorization)
        except (RequestError, db.Error):
            return ANONYMOUS
        return f"agent {principal.credential.agent}" if principal.credential.agent else "people"

    def release(self) -> None:
        """Give back all that is reserved."""
        self._memory.uploading.pop(self, None)
        self._memory.release({}, self._unattributed)
        if self._attributed:
            self._memory.release(self._caller, self._attributed)
        self._unattributed = self._attributed = 0

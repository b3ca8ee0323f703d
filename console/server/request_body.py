"""Receive a request's body within a time limit that a slow upload meets and a stalled one does not."""

import asyncio
from collections.abc import Mapping
from typing import Any

from console.server import connection
from console.server.http import Receive, Scope
from tooling.core import limits
from tooling.core.errors import RequestError, RequestTimeout, Unavailable

SHUTDOWN_SECONDS = 2  # how long a body may still take once the server is stopping
_TOO_SLOW = (
    f"The request's body stopped for {limits.READ_SECONDS} seconds, or came at under"
    f" {limits.READ_BYTES_A_SECOND} bytes a second. Nothing was run."
)


class RequestBody:
    """Wraps ASGI's `receive`. The client starts with `READ_SECONDS`, and earns that time back by sending."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._connection = connection.of(scope)
        self._is_complete = False
        self._seconds_left: float = limits.READ_SECONDS
        self._waiting: asyncio.Timeout | None = None
        self._cut_short: tuple[float, RequestError] | None = None  # when to give up, and with which error

    @property
    def has_arrived(self) -> bool:
        return self._is_complete or bool(self._connection and self._connection.has_whole_request)

    async def receive(self) -> Mapping[str, Any]:
        """Return the next ASGI message, or raise a RequestError if the body is overdue."""
        if self.has_arrived and not self._cut_short:  # This spares most requests a timer.
            message = await self._receive()
        else:
            message = await self._receive_in_time()
        self._is_complete = not message.get("more_body")
        return message

    async def _receive_in_time(self) -> Mapping[str, Any]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._seconds_left
        if self._connection:
            self._connection.call_at_shutdown(self._begin_shutdown)
        if self._cut_short and self._cut_short[0] <= loop.time():
            raise self._cut_short[1]
        try:
            async with asyncio.timeout_at(self._cut_short[0] if self._cut_short else deadline) as self._waiting:
                message = await self._receive()
        except TimeoutError:
            raise self._cut_short[1] if self._cut_short else RequestTimeout(_TOO_SLOW) from None
        finally:
            self._waiting = None
        earned = len(message.get("body", b"")) / limits.READ_BYTES_A_SECOND
        self._seconds_left = min(deadline - loop.time() + earned, limits.READ_SECONDS)
        return message

    def abandon(self, error: RequestError, seconds: float = 0) -> None:
        """Make `receive` raise this error, unless the body arrives within so many seconds."""
        deadline = asyncio.get_running_loop().time() + seconds
        if self._cut_short is None or deadline < self._cut_short[0]:
            self._cut_short = deadline, error
            if self._waiting and not self._waiting.expired():
                self._waiting.reschedule(deadline)

    def _begin_shutdown(self) -> None:
        error = Unavailable("The gateway is shutting down, so nothing was run. Try again shortly.")
        self.abandon(error, SHUTDOWN_SECONDS)

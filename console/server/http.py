"""Helpers for the routes that are served on bare ASGI, outside Django."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from console.server import connection
from tooling.core import jsontext, limits
from tooling.core.errors import RequestError, TooLarge
from tooling.core.jsontext import Json

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

PROBLEM_TYPE = "application/problem+json"


class HungUp(Exception):
    """The client closed its connection."""


def problem_document(status: int, detail: str) -> tuple[Json, dict[str, str]]:
    """Return an RFC 9457 problem document, and the headers that go with its status."""
    headers = {
        401: {"WWW-Authenticate": 'Bearer realm="toolcrib"'},
        408: {"Connection": "close"},
        429: {"Retry-After": "1"},
        503: {"Retry-After": "1"},
    }
    document = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return document, headers.get(status, {})


class Exchange:
    """One HTTP request and its response, which may be a stream of server-sent events."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self.headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in scope["headers"]}
        self.connection = connection.of(scope) if scope["method"] != "HEAD" else None  # HEAD has no second write.
        self.extra_headers: dict[str, str] = {}
        self.streaming = False
        self.ended = False
        self._sending = asyncio.Lock()

    async def body(self) -> bytes:
        """Read the whole body, and raise if it is past the limit or the client disconnects."""
        too_large = TooLarge("The request is past the limit of 4 MiB.")
        if int(self.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
            raise too_large
        body = bytearray()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise HungUp
            body += message.get("body", b"")
            if len(body) > limits.REQUEST_BYTES:
                raise too_large
            if not message.get("more_body"):
                return bytes(body)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.lower().encode(), value.encode()) for name, value in {**headers, **self.extra_headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def answer(self, status: int, body: bytes = b"", kind: str = "application/json") -> None:
        """Send the whole response or, if a stream has begun, its last event."""
        async with self._sending:
            if self.streaming:
                body = b"event: message\ndata: %b\n\n" % body if body else b""
            else:
                typed = {"content-type": kind} if body else {}
                if self.connection:
                    self.connection.join_next_two_writes()
                await self._start(status, {**typed, "content-length": str(len(body))})
            self.ended = True
            await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, problem: RequestError) -> None:
        """Send an error as a problem document."""
        document, headers = problem_document(problem.status, str(problem))
        self.extra_headers = headers | self.extra_headers
        await self.answer(problem.status, jsontext.encode(document), PROBLEM_TYPE)

    async def event(self, message: Json | None) -> None:
        """Send a server-sent event, or with None a comment that keeps the connection alive."""
        async with self._sending:
            if self.ended:
                return
            if not self.streaming:
                self.streaming = True
                await self._start(
                    200, {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
                )
            body = b": ping\n\n" if message is None else b"event: message\ndata: %b\n\n" % jsontext.encode(message)
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Interrupt the block with `HungUp` if the client disconnects."""
        limit = asyncio.timeout(None)
        gone = False

        def interrupt() -> None:
            nonlocal gone
            gone = True
            limit.reschedule(0)

        try:
            async with limit:
                stop_watching = self._watch_for_disconnect(interrupt)
                try:
                    yield
                finally:
                    stop_watching()
        except TimeoutError:
            if not limit.expired():
                raise
        if gone:
            raise HungUp

    def _watch_for_disconnect(self, callback: Callable[[], None]) -> Callable[[], object]:
        """Call back when the client disconnects, and return a function that stops watching."""
        if (client := self.connection) and not client.is_closing():  # This spares each call a task.
            client.on_lost = callback
            return lambda: setattr(client, "on_lost", None)

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            callback()

        return asyncio.create_task(watch()).cancel

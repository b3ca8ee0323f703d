"""Runs the SDK's two HTTP transports over an `Endpoint`.

Left to itself the SDK reads a reply of any size, and reports a 500 as if the server had sent a JSON-RPC error.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import aiohttp
import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tooling.core.errors import AttemptError, NoAnswer
from tooling.core.jsontext import Json
from tooling.runtime import large_values
from tooling.upstreams.mcp import framing
from tooling.upstreams.mcp.context import RequestContext
from tooling.upstreams.mcp.http import SESSION_HEADER, Endpoint, is_event_stream, read_message
from tooling.upstreams.mcp.target import Route

# The time limit for a notification, a reply or the closing DELETE. The SDK sends nothing else while one is under way.
ONE_WAY_SECONDS = 3.0
_SET_BY_AIOHTTP = ("host", "content-length")
_SURROGATE = re.compile("[\ud800-\udfff]")

# The request that the message being sent belongs to, or None for the connection's own traffic. The SDK sends from its
# own tasks, but runs each in a copy of the sender's context variables.
current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)
# The bytes that a transport must send in place of the SDK's own encoding of a request.
encoded_request: ContextVar[bytes | None] = ContextVar("encoded_request", default=None)


@contextmanager
def sending_instead(encoded: bytes | None) -> Iterator[None]:
    """Send these bytes, if there are any, for the request that is handed to the SDK inside the block."""
    token = encoded_request.set(encoded)
    try:
        yield
    finally:
        encoded_request.reset(token)


@contextmanager
def sending_for(context: RequestContext) -> Iterator[None]:
    """Attribute to this request every message that is handed to the SDK inside the block."""
    token = current_request.set(context)
    try:
        yield
    finally:
        current_request.reset(token)


@asynccontextmanager
async def open_streams(endpoint: Endpoint, own_route: Callable[[], Route], sse: bool) -> AsyncIterator[tuple[Any, Any]]:
    """Open an SDK transport, and yield its read and write streams. `own_route` serves the connection's own traffic."""
    url = own_route().spec.url or ""
    client = httpx2.AsyncClient(transport=_Bridge(endpoint, own_route, sse), trust_env=False)
    client.headers.clear()
    if sse:
        transport = sse_client(url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=None)
    else:
        transport = streamable_http_client(url, http_client=client, max_sse_event_size=None)
    async with transport as streams:
        yield streams


class _Bridge(httpx2.AsyncBaseTransport):
    """An httpx transport that sends the SDK's requests through an `Endpoint`."""

    def __init__(self, endpoint: Endpoint, own_route: Callable[[], Route], sse: bool) -> None:
        self._endpoint = endpoint
        self._own_route = own_route
        self._sse = sse

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = await request.aread()
        sent = json.loads(body or "{}")
        is_request = "id" in sent and "method" in sent
        context = current_request.get() or RequestContext(self._own_route())
        if is_request:
            body = encoded_request.get() or body
        else:
            context = context.follow_up()
        try:
            with self._endpoint.expecting(sent["id"]) if is_request and not self._sse else nullcontext() as later:
                async with asyncio.timeout(None if is_request or request.method == "GET" else ONE_WAY_SECONDS):
                    headers = {name: value for name, value in request.headers.items() if name not in _SET_BY_AIOHTTP}
                    url = str(request.url) if self._sse and body else None
                    response = await self._endpoint.send(context, request.method, headers, body or None, url)
                if later and self._endpoint.answers_later(response):
                    response.release()
                    return _json_response(await later, {})
            if request.method == "GET" or (is_request and not self._sse):
                return await self._reply(response, sent)
        except TimeoutError:
            raise framing.WrappedAttemptError(NoAnswer("The upstream did not take a message in time.")) from None
        except AttemptError as failure:
            raise framing.WrappedAttemptError(failure) from None
        response.release()
        return httpx2.Response(202)

    async def _reply(self, response: aiohttp.ClientResponse, sent: Json) -> httpx2.Response:
        """Convert a response for the SDK, and keep the session id that `initialize` returns."""
        headers = {"content-type": "text/event-stream"}
        if sent.get("method") == "initialize" and (issued := response.headers.get(SESSION_HEADER)):
            self._endpoint.session_id = headers[SESSION_HEADER] = issued
        if is_event_stream(response):
            return httpx2.Response(200, headers=headers, stream=_Events(response, self._endpoint, self._sse))
        message = await read_message(response)
        framing.result(message, sent.get("id"))
        return _json_response(message, headers)


def _json_response(message: Json, headers: dict[str, str]) -> httpx2.Response:
    return httpx2.Response(
        200, headers=headers | {"content-type": "application/json"}, content=_encode_for_sdk(message)
    )


class _Events(httpx2.AsyncByteStream):
    """An event stream, re-encoded for the SDK with each message checked against the size limit."""

    def __init__(self, response: aiohttp.ClientResponse, endpoint: Endpoint, sse: bool) -> None:
        self._response = response
        self._sse = sse
        self._endpoint = endpoint

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for event in framing.events(self._response.content.iter_any()):
            if message := await large_values.parse_result(event[b"data"], framing.message_in, event):
                if self._endpoint.deliver(message) and self._sse and "result" in message:
                    message = message | {"result": {}}  # The SDK need only learn that the request was answered.
                event |= {b"event": b"message", b"data": _encode_for_sdk(message)}
            elif event.get(b"event") != b"endpoint":
                event[b"data"] = b""  # The SDK would fail the request over it. Its id still counts.
            yield b"".join(b"%b: %b\n" % field for field in event.items()) + b"\n"

    async def aclose(self) -> None:
        self._response.release()


def _encode_for_sdk(message: Json) -> bytes:
    """Encode a message with its lone surrogates replaced, because one makes the SDK refuse the whole message."""
    return _SURROGATE.sub("\ufffd", json.dumps(message, ensure_ascii=False)).encode()

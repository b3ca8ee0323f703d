"""`toolcrib stdio`: carry a client's messages between its pipes and `/mcp`. It needs no Django and no home."""

import asyncio
import base64
import contextlib
import os
import re
import secrets
import signal
import sys
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import aiohttp

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.runtime import http_client
from tooling.runtime.proxies import Proxies, ProxyUnusable

VERSION = "io.modelcontextprotocol/protocolVersion"
NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
END_SESSION_SECONDS = 2
_PLAIN = re.compile(r"(?!=\?base64\?)[!-~]([ -~]*[!-~])?")


class Undelivered(Exception):
    """The gateway could not be reached, refused the request, or did not answer in MCP."""


class BadKey(Undelivered):
    """The gateway refused the key, so no later message can succeed either."""


async def serve(url: str, key: str) -> None:
    """Relay messages until the client closes standard input or a signal arrives, then end the session."""
    headers = {
        "authorization": f"Bearer {key}",
        "toolcrib-session": f"stdio-{secrets.token_hex(8)}",
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
    }
    # The gateway writes to a waiting request every 15 seconds.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=120)
    try:
        connector = aiohttp.TCPConnector(limit=0, ssl=http_client.tls_verification())
    except OSError:
        raise Undelivered("TOOLCRIB_CA_BUNDLE must name a readable file of PEM certificates.") from None
    async with aiohttp.ClientSession(
        headers=headers, timeout=timeout, connector=connector, middlewares=[Proxies().middleware]
    ) as http:
        bridge = Bridge(http, url)
        running = asyncio.create_task(bridge.run())
        for number in (signal.SIGTERM, signal.SIGINT):
            with contextlib.suppress(NotImplementedError):
                asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await running
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await bridge.end_session()


def _write(message: Json) -> None:
    with contextlib.suppress(BrokenPipeError):  # The client has gone, and the end of its input will say so.
        data = memoryview(jsontext.encode(message) + b"\n")
        while data:
            data = data[os.write(1, data) :]


def _error(id: object, code: int, text: str) -> None:
    _write({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text}})


async def _input() -> AsyncIterator[bytes]:
    """Yield the lines of standard input. A thread reads them, since it may be a pipe, a file or a terminal."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read() -> None:
        with contextlib.suppress(RuntimeError), open(0, "rb", closefd=False) as source:
            for line in source:
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        if line.strip():
            yield line


async def _messages(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    """Yield the JSON-RPC messages of a JSON response or an event stream."""
    if response.content_type == "application/json":
        yield jsontext.loads(await response.read())
    elif response.content_type == "text/event-stream":
        held = bytearray()
        async for chunk in response.content.iter_any():
            held += chunk
            if b"\n" in chunk:
                *lines, held = held.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):  # The gateway puts each message on one line.
                        yield jsontext.loads(bytes(line[5:]))


def _header(value: str) -> str:
    """Return a header's value, in MCP's base64 form unless it is plain ASCII."""
    return (
        value if _PLAIN.fullmatch(value) else f"=?base64?{base64.b64encode(value.encode(errors='replace')).decode()}?="
    )


class Bridge:
    """Relays the messages of one client, in either era of MCP."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url
        self._initialize: Json | None = None  # the client's `initialize`
        self._session: dict[str, str] = {}  # the headers of a handshake session
        self._renewing = asyncio.Lock()
        self._standing = False  # whether a modern request has opened the standing session
        self._schemas: dict[str, Json] | None = None  # of the tools whose arguments travel in headers too
        self._modern: dict[object, asyncio.Task[None]] = {}
        self._streams: list[asyncio.Task[None]] = []
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        # A wrong address or key shows at once, and not only in a client's log of some later request.
        await self._post({"jsonrpc": "2.0", "id": 0, "method": "ping"}, {}, quietly=True)
        async with self._tasks:
            async for line in _input():
                await self._dispatch(line)
            for stream in self._streams:  # Requests are left to finish.
                stream.cancel()

    async def _dispatch(self, line: bytes) -> None:
        """Parse one line from the client, and start sending it."""
        try:
            message = jsontext.loads(line)
        except ValueError:
            return _error(None, -32700, "The line is not JSON.")
        match message:
            case {"method": "initialize"}:
                self._initialize, self._session = message, {}
                await self._deliver(message, self._post(message, {}))  # What follows needs its session.
                self._streams.append(self._tasks.create_task(self._listen()))
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}} if (
                id in self._modern
            ):
                self._modern[id].cancel()  # Over HTTP, a modern client cancels by hanging up.
            case {"method": str(method), "id": str(id) | int(id), "params": {"_meta": dict(meta)}} if VERSION in meta:
                task = self._modern[id] = self._tasks.create_task(self._deliver(message, self._send_modern(message)))
                task.add_done_callback(lambda _: self._modern.pop(id, None))
                self._streams += [task] if method == "subscriptions/listen" else []
            case dict():
                self._tasks.create_task(self._deliver(message, self._send_handshake(message)))
            case _:
                _error(None, -32600, "Send one JSON-RPC message on each line.")
        return None

    async def _deliver(self, message: Json, sending: Coroutine[Any, Any, object]) -> None:
        """Await the sending of a message. If a request cannot be delivered, answer it with an error."""
        try:
            await sending
        except Undelivered as error:
            if "id" in message and "method" in message:
                _error(message["id"], -32603, str(error))
            if isinstance(error, BadKey):
                raise
            print(error, file=sys.stderr)

    async def _send_modern(self, message: Json) -> None:
        method, params = message["method"], message["params"]
        headers = {"mcp-protocol-version": _header(str(params["_meta"][VERSION])), "mcp-method": _header(method)}
        self._standing = True
        if method == "tools/call" and self._schemas is None:
            listing = {**message, "method": "tools/list", "params": {"_meta": params["_meta"]}}
            await self._post(listing, headers | {"mcp-method": "tools/list"}, quietly=True)
        if isinstance(name := params.get("taskId" if method.startswith("tasks/") else NAMED_BY.get(method)), str):
            headers["mcp-name"] = _header(name)
            schema = (self._schemas or {}).get(name) if method == "tools/call" else None
            if schema and isinstance(arguments := params.get("arguments"), dict):
                from mcp.shared import inbound  # The SDK takes a second to load, and few tools need this.

                with contextlib.suppress(ValueError):  # The gateway then says what is wrong.
                    headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), arguments)
        await self._post(message, headers)

    async def _send_handshake(self, message: Json) -> None:
        session = self._session
        if await self._post(message, session):
            return
        # The gateway has ended the session, and so took nothing. A client on stdio has no way to open another.
        async with self._renewing:
            if self._session is session and self._initialize:
                await self._post(self._initialize, {}, quietly=True)
                _write({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
        if not await self._post(message, self._session):
            raise Undelivered("The gateway has ended this session. Launch the command again.")

    async def _post(self, message: Json, headers: dict[str, str], *, quietly: bool = False) -> bool:
        """Send a message once, and pass on all that comes back. False if its handshake session has ended."""
        answered, body = not ("id" in message and "method" in message), jsontext.encode(message)
        try:
            async with self._http.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
                if response.status == 404 and "mcp-session-id" in headers:
                    return False
                await self._check(response)
                async for reply in _messages(response):
                    answered = answered or "method" not in reply
                    self._remember(message, reply.get("result") or {}, response)
                    if not quietly:
                        _write(reply)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ProxyUnusable) as error:
            raise Undelivered(
                f"Toolcrib is not answering at {self._url}. Is `toolcrib serve` running? ({error})"
            ) from None
        except (aiohttp.ClientError, ValueError):
            pass
        if not answered:
            raise Undelivered("The connection to Toolcrib was lost before it answered. The request may have run.")
        return True

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.content_type == "application/problem+json":
            detail = jsontext.loads(await response.read()).get("detail")
            if response.status == 401:
                raise BadKey(f"Toolcrib refused TOOLCRIB_KEY. {detail} `toolcrib agent key NAME` makes a new one.")
            raise Undelivered(f"Toolcrib refused the request. {detail}")
        if response.status != 202 and response.content_type not in ("application/json", "text/event-stream"):
            raise Undelivered(f"{self._url} answered with HTTP {response.status}, and not in MCP. Check the address.")

    def _remember(self, message: Json, result: Json, response: aiohttp.ClientResponse) -> None:
        """Keep what later requests need from a result: the session's headers, or the tools' schemas."""
        if message.get("method") == "initialize" and (issued := response.headers.get("mcp-session-id")):
            self._session = {"mcp-session-id": issued, "mcp-protocol-version": result["protocolVersion"]}
        elif message.get("method") == "tools/list" and "tools" in result:
            schemas = {tool["name"]: tool["inputSchema"] for tool in result["tools"]}
            self._schemas = {name: s for name, s in schemas.items() if b'"x-mcp-header"' in jsontext.encode(s)}

    async def _listen(self) -> None:
        """Relay a handshake session's GET stream, and open it again whenever it ends."""
        while self._session:
            with contextlib.suppress(aiohttp.ClientError, ValueError):
                async with self._http.get(self._url, headers=self._session, allow_redirects=False) as response:
                    if response.content_type == "text/event-stream":
                        async for message in _messages(response):
                            _write(message)
            await asyncio.sleep(2)

    async def end_session(self) -> None:
        """End the handshake session and the standing session, whichever were opened."""
        opened = [self._session] if self._session else []
        if self._standing:
            opened.append({})  # The headers that every request has name it.
        for headers in opened:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(END_SESSION_SECONDS), self._http.delete(self._url, headers=headers):
                    pass

"""A child process as a transport for the SDK.

The SDK's own stdio transport is not used. It buffers a line of any length, loses a result that has a lone surrogate,
and leaves a server's children running when the server exits by itself.
"""

import asyncio
import math
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCRequest, jsonrpc_message_adapter

from tooling.core import jsontext, limits
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import NotSent
from tooling.runtime import large_values
from tooling.upstreams.mcp import framing, process, reaper, sdk_adapter

GRACE_SECONDS = 1.0
UNREAD_BYTES = 8 * limits.REQUEST_BYTES


class Incoming:
    """The SDK's read stream: each line that the process wrote, parsed when its turn comes."""

    def __init__(self, lines: MemoryObjectReceiveStream[bytes]) -> None:
        self._lines = lines

    async def __aiter__(self) -> AsyncIterator[SessionMessage]:
        async for line in self._lines:
            if message := await large_values.parse_result(line, _message_in, line):
                yield message

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lines.close()


def _message_in(line: bytes) -> SessionMessage | None:
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_python(framing.parse(line)))
    return None


class _Pipe(asyncio.Protocol):
    """Our end of one of a child's standard streams."""

    def __init__(self, child: "Child", fd: int) -> None:
        self._child = child
        self._fd = fd

    def data_received(self, data: bytes) -> None:
        if self._fd:
            self._child.pipe_data_received(self._fd, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._child.pipe_connection_lost(self._fd)


class Child:
    """Puts what the process writes on `incoming`, and is itself the stream that writes to the process."""

    def __init__(self, on_stderr: Callable[[bytes], None]) -> None:
        self._arrived, lines = anyio.create_memory_object_stream[bytes](math.inf)
        self.incoming = Incoming(lines)
        self._on_stderr = on_stderr
        self._lines = framing.Lines()
        self._exited = asyncio.Event()
        self._pipes: list[asyncio.Transport] = []

    async def start(self, spec: UpstreamSpec) -> None:
        """Start the command, with a pair of sockets for each of its standard streams."""
        loop = asyncio.get_running_loop()
        with ExitStack() as on_failure:
            on_failure.callback(self._close)
            theirs = []
            for fd in range(3):
                ours, other = socket.socketpair()
                theirs.append(on_failure.enter_context(other))
                transport, _ = await loop.create_unix_connection(partial(_Pipe, self, fd), sock=ours)
                self._pipes.append(transport)
            on_failure.pop_all()  # From here on, the thread that starts the process closes its ends.
            on_failure.callback(self._close)
            self._stdin = self._pipes[0]
            self.group = await process.start(spec, theirs, self.process_exited)
            on_failure.pop_all()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._on_stderr(data)
            return
        for line in self._lines.feed(data):
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                self._arrived.send_nowait(line)

    def pipe_connection_lost(self, fd: int) -> None:
        if fd == 1:
            self._arrived.close()

    def process_exited(self) -> None:
        self._exited.set()
        # Its children may hold the pipe open. The pause gives time to read its last answer.
        asyncio.get_running_loop().call_later(0.25, self._arrived.close)

    async def send(self, item: SessionMessage) -> None:
        """Write a message. If the process has ended or stopped reading, a request fails with `NotSent`."""
        if self._exited.is_set() or self._stdin.is_closing() or self._stdin.get_write_buffer_size() > UNREAD_BYTES:
            if isinstance(item.message, JSONRPCRequest):
                self._arrived.close()
                raise framing.WrappedAttemptError(NotSent(framing.CLOSED))
            return
        encoded = sdk_adapter.encoded_request.get() if isinstance(item.message, JSONRPCRequest) else None
        encoded = encoded or jsontext.encode(item.message.model_dump(by_alias=True, exclude_unset=True))
        self._stdin.write(encoded + b"\n")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stdin.close()

    async def stop(self) -> None:
        """Close the process's input, then end its whole process group, with SIGTERM and then SIGKILL."""
        group = self.group
        self._stdin.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), GRACE_SECONDS)
            with suppress(OSError):
                os.killpg(group, signal.SIGTERM)
                for _ in range(50):
                    await asyncio.sleep(GRACE_SECONDS / 50)
                    os.killpg(group, 0)  # Raises once the group has gone.
        finally:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), GRACE_SECONDS)
        self._close()

    def _close(self) -> None:
        for pipe in self._pipes:
            pipe.abort()
        self._arrived.close()
        self.incoming.close()


@asynccontextmanager
async def spawn(spec: UpstreamSpec, on_stderr: Callable[[bytes], None]) -> AsyncIterator[tuple[Any, Any]]:
    """Start an upstream's command, yield its read and write streams, and end it afterwards."""
    child = Child(on_stderr)
    try:
        await child.start(spec)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "it holds a character that a command cannot"
        raise NotSent(f"The upstream could not be started; check its command and cwd ({cause}).") from None
    reaper.current.watch(child.group)
    try:
        yield child.incoming, child
    finally:
        try:
            await child.stop()
        finally:
            reaper.current.release(child.group)

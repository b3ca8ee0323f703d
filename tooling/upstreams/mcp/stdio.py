"""A child process as a transport for the SDK.

The SDK's own stdio transport is not used. It buffers a line of any length, loses a result that has a lone surrogate,
and leaves a server's children running when the server exits by itself.
"""

import asyncio
import math
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, cast

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCRequest, jsonrpc_message_adapter

from tooling.core import jsontext, limits
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import NotSent
from tooling.upstreams.mcp import framing, reaper

GRACE_SECONDS = 1.0
UNREAD_BYTES = 8 * limits.REQUEST_BYTES


class Incoming:
    """The SDK's read stream: each line that the process wrote, parsed when its turn comes."""

    def __init__(self, lines: MemoryObjectReceiveStream[bytes]) -> None:
        self._lines = lines

    async def __aiter__(self) -> AsyncIterator[SessionMessage]:
        async for line in self._lines:
            if message := await framing.off_loop_if_large(line, _message_in, line):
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


class Child(asyncio.SubprocessProtocol):
    """Puts what the process writes on `incoming`, and is itself the stream that writes to the process."""

    def __init__(self, on_stderr: Callable[[bytes], None]) -> None:
        self._arrived, lines = anyio.create_memory_object_stream[bytes](math.inf)
        self.incoming = Incoming(lines)
        self._on_stderr = on_stderr
        self._lines = framing.Lines()
        self._exited = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self.group = self._process.get_pid()
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._on_stderr(data)
            return
        for line in self._lines.feed(data):
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                self._arrived.send_nowait(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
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
        self._stdin.write(jsontext.encode(item.message.model_dump(by_alias=True, exclude_unset=True)) + b"\n")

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
        self._process.close()
        self._arrived.close()
        self.incoming.close()


@asynccontextmanager
async def spawn(spec: UpstreamSpec, on_stderr: Callable[[bytes], None]) -> AsyncIterator[tuple[Any, Any]]:
    """Start an upstream's command, yield its read and write streams, and end it afterwards."""
    try:
        _, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: Child(on_stderr),
            spec.command or "",
            *spec.args,
            env=get_default_environment() | spec.env,
            cwd=spec.cwd,
            start_new_session=True,
        )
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

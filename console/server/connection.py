"""uvicorn's HTTP/1.1 protocol, extended to find out whether a client received its response.

A write that succeeds proves nothing, since it only fills a buffer. The evidence comes later:

- the client sends its next request on the connection, or closes it cleanly: it was received;
- the connection is reset, as when a client closes it with data unread, or ends with data unacknowledged: it was not.

It also limits the time and the size of a request's headers, which uvicorn does not.
"""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tooling.core import limits  # A web worker imports this module before Django is set up, so it may use no model.

LINGER_SECONDS = limits.RESEND_SECONDS  # how long a client has to close its side, after we have closed ours
SHUTDOWN_LINGER_SECONDS = 0.2


class ClientConnection:
    """Stands between uvicorn and a client's transport."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.linger_seconds: float = LINGER_SECONDS
        self.on_lost: Callable[[], None] | None = None
        self.has_whole_request = False  # whether the last request that began has arrived to its end
        self._on_shutdown: Callable[[], None] | None = None
        self._is_stopping = False
        self._head: bytes | None = None
        self._joining = False
        self._watchers: list[Callable[[bool], None]] = []
        self._linger: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def watch_delivery(self, callback: Callable[[bool], None]) -> None:
        """Call back once it is known whether the client received the response that is about to be sent."""
        if self._transport.is_closing():
            callback(False)
        else:
            self._watchers.append(callback)

    def report(self, received: bool) -> None:
        """Tell the watchers whether the last response was received."""
        watchers = self._watchers
        self._watchers = []
        for callback in watchers:
            callback(received)

    def report_by_socket(self, response_complete: bool) -> None:
        """When the client closes its side, count the response as received if its host has acknowledged all of it."""
        if self._watchers:
            self.report(response_complete and self._is_acknowledged())

    def _is_acknowledged(self) -> bool:
        sock = self._transport.get_extra_info("socket")
        if self._transport.get_write_buffer_size() or sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return False
        unacknowledged = 0
        with contextlib.suppress(OSError):  # Only Linux says.
            unacknowledged = int.from_bytes(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unacknowledged <= (1 if self._linger else 0)  # Our own FIN counts as one byte.

    def join_next_two_writes(self) -> None:
        """Hold the next write back until the one after it, which saves a system call and a packet."""
        self._joining = True

    def write(self, data: bytes) -> None:
        if self._joining:
            self._joining = False
            self._head = data
        elif self._head is not None:
            self._transport.write(self._head + data)
            self._head = None
        else:
            self._transport.write(data)

    def is_closing(self) -> bool:
        return self._linger is not None or self._transport.is_closing()

    def close(self) -> None:
        """Close the connection. With a response unconfirmed, close only our side, and see how the client closes."""
        if not self._watchers or self._transport.is_closing():
            self._transport.close()
        elif self._linger is None:
            self._linger = asyncio.get_running_loop().call_later(self.linger_seconds, self._transport.close)
            self._transport.write_eof()
            self._transport.resume_reading()

    def call_at_shutdown(self, callback: Callable[[], None]) -> None:
        """Call back when the server begins to stop, or now if it has. This replaces any earlier callback."""
        self._on_shutdown = callback
        if self._is_stopping:
            callback()

    def begin_shutdown(self) -> None:
        """Wait only a moment for evidence, since the server is stopping. With none, the response counts as lost."""
        self._is_stopping = True
        if self._on_shutdown:
            self._on_shutdown()
        self.linger_seconds = SHUTDOWN_LINGER_SECONDS
        if self._linger:
            asyncio.get_running_loop().call_later(self.linger_seconds, self._transport.close)

    def lost(self) -> None:
        self._on_shutdown = None
        self.report(False)
        if self.on_lost:
            self.on_lost()
        if self._linger:
            self._linger.cancel()


class HttpProtocol(HttpToolsProtocol):
    """Puts the ClientConnection into each request's scope, and tells it what the client does next."""

    @property
    def _response_complete(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._connection = ClientConnection(transport)
        self._header_bytes: int | None = None  # None unless a request's headers are arriving
        self._read_timer: asyncio.TimerHandle | None = None
        super().connection_made(cast(asyncio.Transport, self._connection))
        self._close_when_idle()

    def data_received(self, data: bytes) -> None:
        if self._connection.is_closing():
            return
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes is not None and self._header_bytes > limits.HEADER_BYTES:
            self._give_up(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        elif self._response_complete:  # No handler is reading: these are headers, or the rest of a refused body.
            if self._connection.has_whole_request:
                self._close_when_idle()
            elif self._read_timer is None:
                self._read_timer = self.loop.call_later(limits.READ_SECONDS, self._give_up, HTTPStatus.REQUEST_TIMEOUT)

    def _close_when_idle(self) -> None:
        """Start the keep-alive timer, which uvicorn starts only at the end of a response."""
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _give_up(self, status: HTTPStatus) -> None:
        """Close the connection, first answering with this status if it is a request's headers that are unfinished."""
        if self._header_bytes is not None and self._response_complete and not self._connection.is_closing():
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            self._connection.write(head.encode())
        self._connection.close()

    def _stop_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def on_message_begin(self) -> None:
        if self._response_complete:  # A pipelined request says nothing of the response before it.
            self._connection.report(True)
        self._connection.has_whole_request = False
        self._header_bytes = 0
        super().on_message_begin()
        self.scope["state"][ClientConnection.__name__] = self._connection

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_read_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._connection.has_whole_request = True
        self._stop_read_timer()
        super().on_message_complete()

    def eof_received(self) -> None:
        self._connection.report_by_socket(self._response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_read_timer()
        self._connection.lost()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._connection.begin_shutdown()
        super().shutdown()


def of(scope: Any) -> ClientConnection | None:
    """Return a request's connection, or None under another ASGI server."""
    connection: ClientConnection | None = scope.get("state", {}).get(ClientConnection.__name__)
    return connection

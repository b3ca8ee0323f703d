"""The life of one connection: find a transport and a protocol version that work, stay open, and close cleanly."""

import asyncio
import contextvars
import copy
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError, NotSent, UpstreamError
from tooling.core.jsontext import Json
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.mcp import framing, inbound, sdk_adapter, stdio
from tooling.upstreams.mcp.http import Endpoint
from tooling.upstreams.mcp.oauth import Grants, NoAccessToken
from tooling.upstreams.mcp.process import StartLimit
from tooling.upstreams.mcp.protocol import Conversation
from tooling.upstreams.mcp.retry_after import HandshakePostponed, RetryLater
from tooling.upstreams.mcp.sender import UpstreamHTTPError
from tooling.upstreams.mcp.target import LatestRoutes, Listing, Route

STDERR_BYTES = 8192
# These statuses are about the caller or the load. Any other 4xx may mean that the server speaks only HTTP+SSE.
_NOT_ABOUT_TRANSPORT = (401, 403, 407, 408, 429)


class StillStarting(NotSent):
    """The request's time ran out before the connection's did. The connection goes on starting."""


class CopyRunning(NotSent):
    """A command did not start while another copy of it was running, and two have never run at once."""


class HandshakeRefused(NotSent):
    """The upstream answered the handshake with an HTTP 3xx or 4xx."""

    status = 0


def may_be_about_credentials(error: AttemptError) -> bool:
    """Return whether other credentials might not have met this failure. Some servers answer a bad token with 400."""
    if isinstance(error, UpstreamHTTPError | HandshakeRefused | HandshakePostponed) and error.status in (400, 429):
        return True
    return isinstance(error, NoAccessToken) or (isinstance(error, UpstreamError) and bool(error.rpc))


class ConnectMode(NamedTuple):
    """How to connect: whether by the old HTTP+SSE transport, and whether to try `server/discover` first."""

    sse: bool
    discover: bool

    @classmethod
    def configured(cls, spec: UpstreamSpec) -> "ConnectMode":
        sse = bool(spec.url) and spec.transport == "sse"
        return cls(sse, discover=spec.protocol == "auto" and not sse)


class FailedStart(NamedTuple):
    """A connection that did not open, and when, by the monotonic clock."""

    route: Route
    error: NotSent
    at: float


@dataclass
class UpstreamState:
    """What the connections to one upstream have in common."""

    grants: Grants
    on_list_changed: Callable[[str | None, str], None]  # called with the connection's session and the list's name
    stderr: bytes = b""
    stderr_principal: str = ""  # whose process wrote `stderr`
    failed_starts: int = 0  # in a row
    last_failure: FailedStart | None = None
    connections: set["McpConnection"] = field(default_factory=set)  # every one that has not yet closed
    listing: Listing | None = None  # the latest
    starts: StartLimit = field(default_factory=StartLimit)
    concurrent_server: object = None  # the `Route.server` of which two copies were seen running at once

    def may_be_exclusive(self, route: Route) -> bool:
        """Return whether this is a command that may hold a lock or a port, so that only one copy can run."""
        return bool(route.spec.command) and not route.spec.per_person and self.concurrent_server != route.server

    def stderr_sink(self, route: Route) -> Callable[[bytes], None]:
        """Return what takes a new process's error output. A person's is dropped, since admins read what is kept."""
        if route.person:
            return lambda data: None
        if route.principal != self.stderr_principal:  # The sync can mask only the secrets that it is using.
            self.stderr, self.stderr_principal = b"", route.principal
        return lambda data: self.add_stderr(data) if route.principal == self.stderr_principal else None

    def add_stderr(self, data: bytes) -> None:
        """Keep the tail of the process's error output."""
        self.stderr += data
        if len(self.stderr) > STDERR_BYTES:
            # Whole words only: part of a secret would not be recognised, and so not redacted.
            self.stderr = b"".join(self.stderr[-STDERR_BYTES:].split(None, 1)[1:])


class McpConnection:
    """One connection to an upstream, held open by a task of its own. It is shared if `session` is None.

    It starts once the futures in `after` are done.
    """

    def __init__(
        self,
        route: Route,
        upstream: UpstreamState,
        session: str | None,
        opener: ClientInfo | None,
        timeout: float,
        mode: ConnectMode | None,
        after: Sequence[asyncio.Future[Any]] = (),
    ) -> None:
        self.id = secrets.token_hex(8)
        self.routes = LatestRoutes(route)
        self.mode = mode or ConnectMode.configured(route.spec)
        self.conversation: Conversation | None = None
        self.session = session
        self.retired = False
        self.users = 0  # requests in flight
        self.last_used = time.monotonic()
        self._upstream = upstream
        self._shared = session is None
        self._relay = inbound.Relay(self._shared, opener, partial(upstream.on_list_changed, session))
        self._capabilities = _shared_capabilities(route.spec) if self._shared else inbound.capabilities(opener)
        self._started: asyncio.Future[Conversation | NotSent] = asyncio.get_running_loop().create_future()
        self._ending = asyncio.Event()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._start_timeout = route.spec.start_timeout or max(timeout, route.spec.start_seconds)
        self._deadline: asyncio.Timeout | None = None
        # The task outlives the request that opened it, so it must not inherit that request's trace.
        self.task = asyncio.create_task(self._run(after), context=contextvars.Context())

    @property
    def started(self) -> asyncio.Future[Any]:
        """A future that is done once the handshake has succeeded or failed."""
        return self._started

    @property
    def route(self) -> Route:
        """The route of the connection's own traffic."""
        return self.routes.own()

    async def ready(self, timeout: float) -> Conversation:
        """Wait for the handshake to finish, or raise `NotSent`."""
        if not self._started.done():
            await asyncio.wait([self._started], timeout=timeout)
        if not self._started.done():
            raise StillStarting("The upstream did not start or connect in time. Try again soon.", "timeout")
        if isinstance(outcome := self._started.result(), NotSent):
            raise copy.copy(outcome)
        return outcome

    def release(self) -> None:
        """Count a request as finished. A session's or a person's connection closes once it has long been idle."""
        self.users -= 1
        self.last_used = time.monotonic()
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.retired:
            self.retire()
        else:
            self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        if self.conversation and not self.users and (self.route.person or not self._shared):
            self._idle_timer = asyncio.get_running_loop().call_later(self.route.spec.idle, self._retire_if_idle)

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have finished."""
        self.retired = True
        if not self.users:
            self._ending.set()
            if self._deadline and not self._deadline.expired():
                self._deadline.reschedule(0)

    def _retire_if_idle(self) -> None:
        if not self.users:
            self.retire()

    def _lost(self) -> None:
        if self.conversation:
            self.retire()

    async def _run(self, after: Sequence[asyncio.Future[Any]]) -> None:
        """Connect, falling back once to an older transport or handshake, and stay open until retired."""
        if after:
            ending = asyncio.ensure_future(self._ending.wait())
            for earlier in after:
                await asyncio.wait([earlier, ending], return_when=asyncio.FIRST_COMPLETED)
            ending.cancel()
        if self.route.spec.command and self.session is not None:
            await self._upstream.starts.wait_for_turn(self._started, self._ending)
        error = await self._attempt()
        if error and not self._ending.is_set() and (fallback := self._fallback(error)):
            self.mode = fallback
            if (second := await self._attempt()) and str(second) != str(error):
                tried = "the older HTTP+SSE transport" if fallback.sse else "the older handshake"
                second.args = (f"{str(error).removesuffix('.')}. Falling back to {tried} failed too. {second}",)
            error = second
        self.retired = True
        if not self._started.done():
            failure = self._not_sent(error or NotSent(framing.CLOSED))
            if not self._ending.is_set():
                self._upstream.failed_starts += 1
                self._upstream.last_failure = FailedStart(self.route, failure, time.monotonic())
            self._started.set_result(failure)

    def _fallback(self, error: AttemptError) -> ConnectMode | None:
        """Return the mode to try after this failure, if another could help."""
        spec = self.route.spec
        status = error.status if isinstance(error, UpstreamHTTPError) else 0
        if spec.transport == "auto" and status >= 400 and status not in _NOT_ABOUT_TRANSPORT:
            return ConnectMode(sse=True, discover=False)
        if spec.command and self.mode.discover and error.code != "timeout":
            # Some handshake-era servers exit when their first request is not `initialize`.
            return ConnectMode(sse=False, discover=False)
        return None

    def _not_sent(self, error: AttemptError) -> NotSent:
        """Turn a failure to connect into the error of the requests that waited for the connection."""
        message = str(error) if isinstance(error, NotSent) else f"Connecting to the upstream failed. {error}"
        if isinstance(error, RetryLater):
            postponed = HandshakePostponed(message, error.code)
            postponed.wait = error.wait
            postponed.status = error.status if isinstance(error, UpstreamHTTPError) else 0
            return postponed
        if isinstance(error, UpstreamHTTPError):
            refused = HandshakeRefused(message, error.code)
            refused.status = error.status
            return refused
        if self._upstream.may_be_exclusive(self.route) and any(other.session for other in self._others_open()):
            advice = 'Another session has a copy of it running. If only one can run, set isolation = "shared".'
            return CopyRunning(f"{message} {advice}", error.code)
        return error if isinstance(error, NotSent) else NotSent(message, error.code)

    def _others_open(self) -> list["McpConnection"]:
        others = self._upstream.connections - {self}
        return [other for other in others if other.conversation and other.conversation.open]

    async def _attempt(self) -> AttemptError | None:
        """Connect in the current mode and wait until the connection is to close. Return the error if it failed."""
        try:
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(0 if self._ending.is_set() else self._start_timeout) as self._deadline:
                        conversation = await self._open(stack)
                except TimeoutError:
                    advice = f"If it needs more than {self._start_timeout:g} s, raise its start_timeout."
                    return NotSent(f"The upstream did not start or connect in time. {advice}", "timeout")
                finally:
                    self._deadline = None
                self.conversation = conversation
                self.mode = self.mode._replace(discover=conversation.modern)
                self._upstream.failed_starts = 0
                self._upstream.last_failure = None
                if self._others_open():
                    self._upstream.concurrent_server = self.route.server
                self._started.set_result(conversation)
                self._start_idle_timer()
                if not conversation.open:
                    self.retire()
                elif self._shared or conversation.stateful:
                    conversation.listen()
                await self._ending.wait()
        except Exception as error:
            return _start_error(error, process=bool(self.route.spec.command))
        return None

    async def _open(self, stack: AsyncExitStack) -> Conversation:
        """Open the transport and perform the handshake. `stack` closes both."""
        spec = self.route.spec
        endpoint = None
        if spec.url:
            endpoint = Endpoint(self._upstream.grants, self._lost, self._shared)
            await stack.enter_async_context(endpoint.http)
            streams = await stack.enter_async_context(
                sdk_adapter.open_streams(endpoint, self.routes.own, self.mode.sse)
            )
        else:
            streams = await stack.enter_async_context(stdio.spawn(spec, self._upstream.stderr_sink(self.route)))
        conversation = Conversation(streams, self._relay, self.routes, endpoint, self.mode.sse, self._lost)
        stack.push_async_callback(conversation.stop)
        await conversation.start()
        await conversation.negotiate(self.mode.discover, self._capabilities)
        return conversation


def _shared_capabilities(spec: UpstreamSpec) -> Json:
    """Declare everything that a client might answer, because some servers list a tool only to a client that can."""
    capabilities: Json = {"elicitation": {"form": {}, "url": {}}, "sampling": {}}
    if spec.roots:
        capabilities["roots"] = {}
    return capabilities


def _start_error(error: BaseException, process: bool) -> AttemptError:
    """Turn whatever was raised while connecting into an error that is safe to show."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, framing.WrappedAttemptError):
        error = error.failure
    if not isinstance(error, AttemptError):
        return NotSent(f"The upstream does not answer as an MCP server would ({type(error).__name__}).")
    if process and str(error) in (framing.LOST, framing.CLOSED):
        return NotSent("The upstream's process ended as it started. Its error output may say why.")
    return error

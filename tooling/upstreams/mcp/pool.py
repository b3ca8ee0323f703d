"""Every upstream connection of this process: one shared for each upstream, and one for each session that needs it."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from mcp.client.oauth import OAuthStore

from tooling.core.errors import AttemptError, NoAnswer, NotSent, SignInNeeded
from tooling.core.jsontext import Json
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.mcp import exclusive, requests
from tooling.upstreams.mcp.connection import CopyRunning, McpConnection, UpstreamState
from tooling.upstreams.mcp.context import CONNECT_SECONDS, BeforeSending, CheckFailed, RequestContext, SendGuard
from tooling.upstreams.mcp.http import SessionExpired
from tooling.upstreams.mcp.oauth import Grants
from tooling.upstreams.mcp.protocol import Conversation
from tooling.upstreams.mcp.target import Listing, Route

T = TypeVar("T")
BACK_OFF_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5)
DEBOUNCE_SECONDS = 1.0
MESSAGE_CHARACTERS = 2000


def _holder(session: str | None, person: str) -> str | None:
    """Return whose a connection is: a session's, a person's for all their sessions, or with None the upstream's."""
    return f"@{person}" if session is None and person else session


class Pool:
    """Opens, reuses and closes connections, on one event loop. `session=None` means an upstream's shared connection."""

    def __init__(
        self,
        on_tools_changed: Callable[[str], None],
        oauth_store: OAuthStore,
        redirect_uri: str,
        on_list_changed: Callable[[str, str | None, str], None] = lambda upstream, session, name: None,
    ) -> None:
        self._on_tools_changed = on_tools_changed
        self._on_list_changed = on_list_changed
        self._changed_again: dict[tuple[str, str | None, str], bool] = {}
        self.grants = Grants(oauth_store, redirect_uri)
        self._upstreams: dict[str, UpstreamState] = {}
        self._current: dict[tuple[str, str | None], McpConnection] = {}
        for name in ("mcp.client", "mcp.shared.jsonrpc_dispatcher", "httpx2"):  # They log payloads and addresses.
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)

    async def list_tools(self, route: Route, timeout: float, start_seconds: float = 0) -> Listing:
        """List an upstream's tools. Waiting for it to start may add `start_seconds` to the timeout."""

        async def list_or_retire(connection: McpConnection, conversation: Conversation) -> Listing:
            try:
                return await requests.list_tools(conversation, RequestContext(route))
            except (AttemptError, asyncio.CancelledError) as error:
                # Reconnect next time, unless that would lose the state of a server that still answers or is busy.
                hung_and_idle = not isinstance(error, AttemptError) and connection.users == 1
                if not conversation.stateful or hung_and_idle:
                    connection.retire()
                raise

        async def over_shared() -> Listing:
            upstream.last_failure = None  # Syncs and probes have their own schedule, so skip the backoff.
            return await self._use(route, None, timeout, None, list_or_retire, start_seconds)

        upstream = self._upstream(route.name)
        upstream.listing = await exclusive.list_tools(upstream, route, start_seconds, over_shared)
        return upstream.listing

    async def request(
        self,
        route: Route,
        session: str | None,
        method: str,
        params: Json,
        *,
        timeout: float,
        caller: ClientInfo | None = None,
        input_schema: Json | None = None,
        before_sending: BeforeSending | None = None,
        for_session: str = "",
    ) -> Json:
        """Send one request with the credentials of `route`, connecting first if necessary, and return its result.

        `before_sending` is awaited just before the request leaves: once there is a connection, an OAuth token and a
        socket, and again before each retry. If it raises, nothing is sent, and its exception is raised unchanged. It
        is not awaited for the later pages or input rounds of a request that the upstream has taken.

        On a shared connection, `for_session` says whose cookies the request sends and receives.
        """
        # Connecting gives up before the deadline, while it is still certain that nothing was sent.
        connect_timeout = min(CONNECT_SECONDS, timeout * 0.8)
        guard = SendGuard(before_sending) if before_sending else None
        context = RequestContext(route, caller, connect_timeout, guard, for_session)

        async def send(_: McpConnection, conversation: Conversation) -> Json:
            if caller and caller.log_level:
                await conversation.lower_log_level(context, caller.log_level)
            return await requests.complete(conversation, context, method, params, input_schema)

        try:
            return await self._use(route, session, timeout, caller, send)
        except CheckFailed as failed:
            raise failed.error from failed.error.__cause__
        except NoAnswer as failure:
            if guard and not guard.sent:
                raise NotSent(f"The request was not sent. {failure}", failure.code) from None
            raise

    async def connect(self, route: Route, session: str | None, timeout: float, caller: ClientInfo | None = None) -> str:
        """Open the connection if necessary, and return its id."""

        async def identify(connection: McpConnection, conversation: Conversation) -> str:
            if caller and caller.log_level:
                await conversation.lower_log_level(RequestContext(route, session=""), caller.log_level)
            return connection.id

        return await self._use(route, session, timeout, caller, identify)

    def connection_id(self, upstream: str, session: str | None, person: str = "") -> str | None:
        """Return the id of the open connection, or None if there is none."""
        connection = self._current.get((upstream, _holder(session, person)))
        return connection.id if connection and connection.conversation and not connection.retired else None

    def roots_changed(self, upstream: str, session: str) -> None:
        """Pass on a change of a client's roots, if its session has a connection open."""
        if (connection := self._current.get((upstream, session))) and connection.conversation:
            connection.conversation.roots_changed()

    def held(self) -> list[tuple[str, str | None]]:
        """Return the upstream and session of each open connection."""
        return [key for key in self._current if self.connection_id(*key)]

    def principals(self) -> set[str]:
        """Return the principals that have a connection, apart from the upstreams' own."""
        return {connection.route.principal for connection in self._current.values()} - {""}

    def retire_principals(self, principals: set[str]) -> None:
        for connection in self._current.values():
            if connection.route.principal in principals:
                connection.retire()

    def stderr(self, upstream: str) -> str:
        """Return the tail of what the upstream's processes wrote to stderr. It is not redacted."""
        return self._upstream(upstream).stderr.decode(errors="replace")

    def retire(self, keep: Callable[[str, str | None], bool]) -> None:
        """Begin to close the connections that `keep` rejects. A busy one closes after its requests."""
        for key, connection in self._current.items():
            if not keep(*key):
                connection.retire()

    async def close(self, keep: Callable[[str, str | None], bool] = lambda upstream, session: False) -> None:
        """Retire the connections that `keep` rejects, and wait until those that are not busy have closed."""
        self.retire(keep)
        running = (connection for upstream in self._upstreams.values() for connection in upstream.connections)
        if ending := [connection.task for connection in running if connection.retired and not connection.users]:
            await asyncio.wait(ending)

    async def start_sign_in(self, route: Route, login: str) -> str:
        return await self.grants.start(route, login)

    async def finish_sign_in(self, route: Route, callback_url: str, login: str) -> None:
        await self.grants.finish(route, callback_url, login)

    async def _use(
        self,
        route: Route,
        session: str | None,
        timeout: float,
        caller: ClientInfo | None,
        work: Callable[[McpConnection, Conversation], Awaitable[T]],
        start_seconds: float = 0,
    ) -> T:
        """Run `work` on a ready connection. If the MCP session has expired, run it once more on a new connection."""
        deadline = time.monotonic() + timeout + start_seconds
        renewed = False
        while True:
            connection = self._connection(route, session, timeout, caller)
            connection.users += 1
            try:
                conversation = await connection.ready(deadline - time.monotonic())
                async with asyncio.timeout(min(deadline - time.monotonic(), timeout)):
                    return await work(connection, conversation)
            except TimeoutError:
                raise NoAnswer(f"The upstream did not answer within {timeout:.3g} s.", "timeout") from None
            except AttemptError as failure:
                never_opened = connection.retired and not connection.conversation
                if never_opened and connection.route.principal != route.principal:
                    continue  # Another principal's credentials failed, which says nothing about these.
                if renewed or not isinstance(failure, SessionExpired):
                    failure.args = (route.mask(connection.route.mask(str(failure)))[:MESSAGE_CHARACTERS],)
                    raise
                renewed = True
            finally:
                connection.release()

    def _connection(
        self, route: Route, session: str | None, timeout: float, caller: ClientInfo | None
    ) -> McpConnection:
        """Return the current connection, or start a new one if there is none or the server's settings have changed."""
        key = route.name, _holder(session, route.person)
        if (connection := self._current.get(key)) and not connection.retired:
            if connection.route is route or connection.route.server == route.server:
                connection.routes.record(route)
                return connection
            connection.retire()
        upstream = self._upstream(route.name)
        _back_off(upstream, route)
        if key[1] is not None:
            # A person's shared connection over HTTP costs little, so many people at once are not refused.
            self._evict_idle(route, strict=session is not None or bool(route.spec.command))
        # Skip the fallbacks if the shared connection has already found a mode that works.
        shared = self._current.get((route.name, None))
        mode = shared.mode if shared and shared.conversation and not shared.retired and shared.route == route else None
        after = exclusive.prepare_start(upstream, route, session)
        connection = McpConnection(route, upstream, session, caller, timeout, mode, after)
        self._current[key] = connection
        upstream.connections.add(connection)
        connection.task.add_done_callback(lambda _: self._forget(key, connection))
        return connection

    def _evict_idle(self, route: Route, *, strict: bool) -> None:
        """Retire the longest-idle connections so that one more fits within `max_connections`, or raise `NotSent`."""
        limit = route.spec.max_connections
        live = [
            connection
            for (name, session), connection in self._current.items()
            if name == route.name and session is not None and not connection.retired
        ]
        idle = sorted((connection for connection in live if not connection.users), key=lambda each: each.last_used)
        excess = max(len(live) + 1 - limit, 0)
        if strict and excess > len(idle):
            raise NotSent(f"The upstream is at its limit of {limit} connections (max_connections).", "limit_exceeded")
        for connection in idle[:excess]:
            connection.retire()

    def _forget(self, key: tuple[str, str | None], connection: McpConnection) -> None:
        self._upstream(key[0]).connections.discard(connection)
        if self._current.get(key) is connection:
            del self._current[key]

    def _upstream(self, name: str) -> UpstreamState:
        if name not in self._upstreams:
            self._upstreams[name] = UpstreamState(self.grants, partial(self._list_changed, name))
        return self._upstreams[name]

    def _list_changed(self, upstream: str, session: str | None, name: str) -> None:
        """Report a changed list, debounced: the first change at once, and any further ones together after a pause."""
        key = upstream, None if name == "tools" else session, name
        if key in self._changed_again:
            self._changed_again[key] = True
            return

        def pause_over() -> None:
            if self._changed_again.pop(key):
                self._list_changed(*key)

        self._changed_again[key] = False
        asyncio.get_running_loop().call_later(DEBOUNCE_SECONDS, pause_over)
        if name == "tools":
            self._on_tools_changed(upstream)
        else:
            self._on_list_changed(*key)


def _back_off(upstream: UpstreamState, route: Route) -> None:
    """Raise the last failure to connect again while it is recent, unless a new route or a sign-in could fix it."""
    last = upstream.last_failure
    if last is None or last.route != route or isinstance(last.error, SignInNeeded):
        return
    if isinstance(last.error, CopyRunning) and all(other.retired for other in upstream.connections if other.session):
        return  # The copy that was in the way has ended, or is ending.
    delay = BACK_OFF_SECONDS[min(upstream.failed_starts, len(BACK_OFF_SECONDS)) - 1]
    if time.monotonic() < last.at + delay:
        error = copy.copy(last.error)
        error.args = (route.mask(str(error))[:MESSAGE_CHARACTERS],)
        raise error

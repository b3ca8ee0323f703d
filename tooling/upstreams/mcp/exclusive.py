"""Avoids running the sync's copy of a command beside a session's, because some servers lock a file or bind a port.

This holds until two copies of the command have been seen running at once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from tooling.core.errors import AttemptError
from tooling.upstreams.mcp import requests
from tooling.upstreams.mcp.connection import CopyRunning, McpConnection, UpstreamState
from tooling.upstreams.mcp.context import RequestContext
from tooling.upstreams.mcp.target import Listing, Route

LIST_SECONDS = 5.0  # A session's copy may be too busy with a call to answer.


def prepare_start(upstream: UpstreamState, route: Route, session: str | None) -> list[asyncio.Future[Any]]:
    """Retire the sync's copy if a session's is about to start. Return what the new copy must wait for."""
    if not upstream.may_be_exclusive(route):
        return []
    after: list[asyncio.Future[Any]] = []
    for other in upstream.connections:
        must_close = session is not None and other.session is None
        if must_close:
            other.retire()
        if must_close or (other.retired and not other.users):
            after.append(other.task)
        elif session is None:
            after.append(other.started)
    return after


async def list_tools(
    upstream: UpstreamState, route: Route, start_seconds: float, over_shared: Callable[[], Awaitable[Listing]]
) -> Listing:
    """List an upstream's tools, without starting a copy beside a session's unless the list seems to have changed.

    A session's list may depend on its client or its calls, so it is used only if no other copy can start.
    """
    connection = _session_copy(upstream, route)
    if connection is None:
        return await over_shared()
    seen = None
    with suppress(AttemptError, TimeoutError):
        conversation = await connection.ready(start_seconds)
        async with asyncio.timeout(LIST_SECONDS):  # This does not count as a use, so the connection still goes idle.
            seen = await requests.list_tools(conversation, RequestContext(route))
    if seen and upstream.listing and seen.tools == upstream.listing.tools:
        return upstream.listing
    try:
        return await over_shared()
    except CopyRunning:
        if known := seen or (upstream.listing if connection.users else None):
            return known
        raise


def _session_copy(upstream: UpstreamState, route: Route) -> McpConnection | None:
    """Return a session's connection whose process could be in the way of the sync's."""
    if not upstream.may_be_exclusive(route):
        return None
    live = (each for each in upstream.connections if each.session is not None and not each.retired)
    return next((each for each in live if each.route.server == route.server), None)

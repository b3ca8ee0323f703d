"""Reach an upstream with its live credentials, over the connection that belongs to the session."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from django.conf import settings
from django.utils import timezone

from tooling.config import snapshot_store
from tooling.core.errors import NotSent
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, route_digest, upstream_check
from tooling.models import Connection, Process, Verdict
from tooling.runtime import concurrency, group_commit, leases, mailbox, secret_values, task_queue
from tooling.upstreams import ownership, personal
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.mcp import BeforeSending, Pool, Route
from tooling.upstreams.oauth_store import TokenStore

SIGN_IN_PATH = "/oauth/{issuer_hash}/callback"
RECHECK_SECONDS = 0.5  # A request that waited longer than this looks again whether its person is still connected.
NOTE = "Note from Toolcrib: "
STATE_LOST = (
    NOTE + "this session's connection to {upstream} had ended, so this call ran on a new one. "
    "Whatever that server remembered for this session is gone."
)

_owned = ownership.OwnedConnections()
_route_digests: dict[str, str] = {}  # by upstream, as of the last `close_unused`
# Each is called with `{upstream, session, list}` when a list of resources or prompts changes. No session means any.
list_watchers: set[Callable[[Json], None]] = set()


@functools.cache
def pool() -> Pool:
    """Return this process's pool of MCP connections."""
    return Pool(
        lambda name: concurrency.spawn_threadsafe(sync_soon(name)),
        TokenStore(),
        settings.PUBLIC_URL + SIGN_IN_PATH,
        lambda upstream, session, name: concurrency.spawn_threadsafe(
            _announce({"upstream": upstream, "session": session, "list": name})
        ),
    )


async def _announce(change: Json) -> None:
    """Tell the watchers in every process that an upstream's list has changed."""
    notify_watchers(change)
    if leases.current.has_peers:
        others = Process.objects.exclude(id=concurrency.PROCESS).values_list("id", flat=True)
        for process in await concurrency.run_db(list, others):
            mailbox.publish(process, change)


def notify_watchers(change: Json) -> None:
    """Tell this process's watchers that an upstream's list has changed."""
    for watcher in list_watchers:
        watcher(change)


async def sync_soon(upstream: str) -> None:
    """Make the upstream's sync due now."""
    await group_commit.commit(
        lambda: Verdict.objects.filter(name=upstream_check(upstream)).update(due_at=timezone.now())
    )
    task_queue.enqueue(task_queue.Task.PROBE, upstream_check(upstream))


def route(snapshot: ConfigSnapshot, upstream: str) -> Route:
    """Return the upstream's settings with its own secrets filled in."""
    if snapshot.upstreams[upstream].per_person:
        raise NotSent(f"{upstream} has no credentials of its own. Each person connects on their Connections page.")
    return Route(upstream, secret_values.resolve(snapshot, f"upstreams.{upstream}", snapshot.upstreams[upstream]))


@contextlib.asynccontextmanager
async def session_route(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> AsyncIterator[Route]:
    """Yield the route for a session's request: its person's if the upstream is `per_person`, and never another's."""
    if not personal.is_per_person(snapshot, upstream):
        yield route(snapshot, upstream)
        return
    found = await personal.require(snapshot, upstream, await personal.person_of(session_id))
    async with personal.using(found.row):
        yield found.route


def while_connected(target: Route, before_sending: BeforeSending | None) -> BeforeSending | None:
    """Add to a request's last check that its person has not disconnected while it waited."""
    if not target.person:
        return before_sending
    began = time.monotonic()

    async def check() -> None:
        is_stale = time.monotonic() - began > RECHECK_SECONDS
        if is_stale and not await concurrency.run_db(personal.existing, {target.principal}):
            raise personal.NotConnected(target.name, target.person)
        if before_sending:
            await before_sending()

    return check


async def owner_process(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> str:
    """Return the process that must send this session's requests to the upstream."""
    if leases.current.epoch and not leases.lease_is_safe():  # Its peers may have expired it, without its knowing.
        await concurrency.run_db(leases.heartbeat)
    scope = ownership.scope_of(snapshot, upstream, session_id)
    return concurrency.PROCESS if scope is None else await _owned.owner_process(upstream, scope)


async def has_connection(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> bool:
    """Return whether the upstream may hold state that this session sees."""
    scope = ownership.scope_of(snapshot, upstream, session_id)
    if scope is None:
        return False
    if scope == ownership.SHARED:
        return True
    if not leases.current.has_peers:
        return pool().connection_id(upstream, scope) is not None
    return await concurrency.run_db(Connection.objects.filter(session_id=scope, upstream=upstream).exists)


def takes_roots(snapshot: ConfigSnapshot, upstream: str) -> bool:
    """Return whether the upstream is told a caller's roots, which some servers take as the folders to allow."""
    return upstream in snapshot.upstreams and snapshot.upstreams[upstream].roots


def holds_connections() -> bool:
    return len(_owned) > 0


async def is_open(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> bool:
    """Return whether this process has an open connection that serves the session."""
    person = await personal.person_of(session_id) if personal.is_per_person(snapshot, upstream) else ""
    return (
        pool().connection_id(upstream, ownership.scope_of(snapshot, upstream, session_id) or None, person) is not None
    )


async def _scope_here(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> str | None:
    """Return the pool's name for the session's connection, or raise `NotSent` if another process owns it."""
    if await owner_process(snapshot, upstream, session_id) != concurrency.PROCESS:
        raise NotSent(f"This session's connection to {upstream} is in another process.")
    scope = ownership.scope_of(snapshot, upstream, session_id) or None  # The pool's name for the shared one is None.
    if scope and snapshot.upstreams[upstream].command and pool().connection_id(upstream, scope) is None:
        await close_unused()  # The process of a session that has just ended may hold a lock that this one needs.
    return scope


async def connect(
    snapshot: ConfigSnapshot, upstream: str, session_id: str, timeout: float, caller: ClientInfo | None
) -> None:
    """Open the connection that serves a session."""
    scope = await _scope_here(snapshot, upstream, session_id)
    async with session_route(snapshot, upstream, session_id) as target:
        await pool().connect(target, scope, timeout, caller)


async def request(
    snapshot: ConfigSnapshot,
    upstream: str,
    session_id: str,
    method: str,
    params: Json,
    *,
    timeout: float,
    caller: ClientInfo | None = None,
    input_schema: Json | None = None,
    before_sending: BeforeSending | None = None,
) -> Json:
    """Send one request for a session. `before_sending` is awaited just before it leaves, and may raise to stop it."""
    scope = await _scope_here(snapshot, upstream, session_id)
    async with session_route(snapshot, upstream, session_id) as target:
        result = await pool().request(
            target,
            scope,
            method,
            params,
            timeout=timeout,
            caller=caller,
            input_schema=input_schema,
            before_sending=while_connected(target, before_sending),
            for_session=session_id,
        )
    is_tool_result = isinstance(result.get("content"), list)
    if scope and is_tool_result and await _owned.record_use(upstream, scope, pool().connection_id(upstream, scope)):
        note = {"type": "text", "text": STATE_LOST.format(upstream=upstream)}
        return result | {"content": [*result["content"], note]}
    return result


async def close_unused() -> None:
    """End the connections of ended sessions, disconnected people, and removed, disabled or moved upstreams."""
    await _unused_closer.run()


async def _close_unused() -> None:
    snapshot = await snapshot_store.get_recent()
    digests = {name: route_digest(spec) for name, spec in snapshot.upstreams.items() if spec.enabled}
    unchanged = {name for name, digest in digests.items() if _route_digests.get(name, digest) == digest}
    ended = await _owned.release_ended()
    if principals := pool().principals():
        pool().retire_principals(principals - await concurrency.run_db(personal.existing, principals))
    pool().retire(lambda upstream, session: upstream in unchanged and session not in ended)
    _route_digests.clear()
    _route_digests.update(digests)


class _SharedRuns:
    """Runs a function one at a time. Callers that arrive during one run share the next."""

    def __init__(self, function: Callable[[], Awaitable[None]]) -> None:
        self._function = function
        self._lock = asyncio.Lock()
        self._begun = 0
        self._finished = 0  # the number of the last run that succeeded

    async def run(self) -> None:
        """Return once a run that began after this call has finished."""
        begun_before = self._begun
        async with self._lock:
            if self._finished <= begun_before:
                self._begun += 1
                await self._function()
                self._finished = self._begun


_unused_closer = _SharedRuns(_close_unused)

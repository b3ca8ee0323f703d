"""Sends requests that are not calls, and have no receipt, through the process that owns the connection.

They are for resources, prompts and completions, or cancel a task, or say that a client's roots have changed.
"""

import asyncio
import dataclasses
import logging
from typing import NamedTuple

from django import db
from django.conf import settings
from mcp_types import INTERNAL_ERROR

from tooling.config import snapshot_store
from tooling.core import ids
from tooling.core.errors import AttemptError, NoAnswer, NotSent, Unavailable, UpstreamError
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot
from tooling.runtime import concurrency, mailbox, secret_values
from tooling.upstreams import connections, ownership
from tooling.upstreams.back_channel import BackChannel
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.mcp.inbound import ROOTS_CHANGED

log = logging.getLogger(__name__)
ONE_WAY_SECONDS = 5  # for a message whose answer nobody waits for
MAILBOX_SECONDS = 2  # the most that the trip to another process and back may add


class ForwardedRequest(NamedTuple):
    """A request for a resource, a prompt or a completion. It travels between processes as a list, in this order."""

    upstream: str
    session_id: str
    method: str
    params: Json
    seconds: float
    # True if it keeps no state upstream. A session with no connection of its own then uses the shared one.
    stateless: bool = False


class Forwarder:
    """Starts requests in the process that owns their connection, and runs those that arrive at this one."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._running: set[asyncio.Task[None]] = set()

    async def start(self, request: ForwardedRequest, caller: ClientInfo) -> str:
        """Start a request, and return its back channel's topic. The last message there is `{result}` or `{error}`."""
        if len(self._running) >= self._limit:
            raise Unavailable(f"The gateway is at its limit of {self._limit} reads at once.")
        snapshot = await snapshot_store.get_recent()
        topic = ids.new("req")
        upstream, session_id = request.upstream, request.session_id
        shared = request.stateless and not await connections.has_connection(snapshot, upstream, session_id)
        owner_process = (
            concurrency.PROCESS if shared else await connections.owner_process(snapshot, upstream, session_id)
        )
        # Processes of other releases read these keys.
        message = {"errand": request, "caller": dataclasses.astuple(caller), "topic": topic, "shared": shared}
        if owner_process == concurrency.PROCESS:
            self.handle(message)
        else:
            mailbox.publish(owner_process, message, request.seconds)
        return topic

    def handle(self, message: Json) -> None:
        """Handle a message to this process: a request to run, or a change of an upstream's resources or prompts."""
        if "errand" not in message:
            connections.notify_watchers(message)
            return
        request = ForwardedRequest(*message["errand"])
        task = concurrency.spawn(_run(request, ClientInfo(*message["caller"]), message["topic"], message["shared"]))
        self._running.add(task)
        task.add_done_callback(self._running.discard)


# This process's forwarder.
current = Forwarder(settings.MAX_CALLS)
start = current.start


def stop(topic: str) -> None:
    """Cancel the request that has this topic, in whichever process it runs."""
    mailbox.publish(f"{topic}/stop", {})


async def result(request: ForwardedRequest, caller: ClientInfo) -> Json:
    """Send a request and return its result. Progress and elicitation messages are ignored."""
    messages: asyncio.Queue[Json] = asyncio.Queue()
    try:
        with mailbox.subscribe(await start(request, caller), messages.put_nowait):
            async with asyncio.timeout(request.seconds + MAILBOX_SECONDS):
                message = await messages.get()
                while "result" not in message and "error" not in message:
                    message = await messages.get()
    except TimeoutError:
        raise NoAnswer(f"The upstream {request.upstream} did not answer in time.", "timeout") from None
    if "error" in message:
        raise UpstreamError(message["error"]["message"], rpc=message["error"])
    return dict(message["result"])


async def cancel_task(upstream: str, session_id: str, task_id: str) -> None:
    """Ask an upstream to cancel a task. Its answer is not waited for."""
    await _send_one_way(upstream, session_id, "tasks/cancel", {"taskId": task_id})


async def roots_changed(session_id: str) -> None:
    """Tell each upstream that takes roots, and has a connection for this session alone, that they have changed."""
    snapshot = await snapshot_store.get_recent()
    for upstream, spec in snapshot.upstreams.items():
        may_know_them = spec.roots and spec.isolation == "session"
        if may_know_them and await connections.has_connection(snapshot, upstream, session_id):
            await _send_one_way(upstream, session_id, ROOTS_CHANGED, {})


async def _send_one_way(upstream: str, session_id: str, method: str, params: Json) -> None:
    try:
        await start(ForwardedRequest(upstream, session_id, method, params, ONE_WAY_SECONDS), ClientInfo({}))
    except (Unavailable, db.Error) as error:
        log.warning("%s was not sent to the upstream %s: %s", method, upstream, error)


async def exchange_messages() -> None:
    """Exchange mailbox messages with other processes, and handle those addressed to this one."""
    with mailbox.subscribe(concurrency.PROCESS, current.handle):
        await mailbox.exchange(expecting=connections.holds_connections())


async def _run(request: ForwardedRequest, caller: ClientInfo, topic: str, shared: bool) -> None:
    """Run a request in this process, and publish its masked result or error to its topic."""
    snapshot = await snapshot_store.get_recent()
    secret_values.open_scope()
    task = asyncio.current_task()
    assert task
    try:
        with mailbox.subscribe(f"{topic}/stop", lambda _: task.cancel()):
            answer = await _send(snapshot, request, caller, topic, shared)
            masker = secret_values.masker(snapshot)
            outcome = {"result": await asyncio.to_thread(masker.message, answer) if masker else answer}
    except AttemptError as failure:
        rpc_error = failure.rpc if isinstance(failure, UpstreamError) else None
        error = {"code": INTERNAL_ERROR, **(rpc_error or {}), "message": str(failure)}
        outcome = {"error": secret_values.redactor(snapshot).value(secret_values.masker(snapshot).message(error))}
    except Exception:
        log.exception("A request to %s failed unexpectedly", request.upstream)
        outcome = {"error": {"code": INTERNAL_ERROR, "message": "The gateway failed. Its log has the cause."}}
    mailbox.publish(topic, outcome)


async def _send(
    snapshot: ConfigSnapshot, request: ForwardedRequest, caller: ClientInfo, topic: str, shared: bool
) -> Json:
    """Send a request over the shared connection, or over the session's with a back channel."""
    upstream, session_id, method, params, seconds, _ = request
    if upstream not in snapshot.upstreams:
        raise NotSent(f"The upstream {upstream} is no longer configured.")
    if shared:
        async with connections.session_route(snapshot, upstream, session_id) as route:
            return await connections.pool().request(
                route, None, method, params, timeout=seconds, for_session=session_id
            )
    if method == ROOTS_CHANGED:
        connections.pool().roots_changed(upstream, session_id)
        return {}
    if method == "tasks/cancel":
        is_stateful = ownership.scope_of(snapshot, upstream, session_id) is not None
        if is_stateful and not await connections.is_open(snapshot, upstream, session_id):
            return {}  # The task ended with its connection.
        return await connections.request(snapshot, upstream, session_id, method, params, timeout=seconds)
    with BackChannel(caller, topic, seconds, roots=connections.takes_roots(snapshot, upstream)) as channel:
        return await connections.request(
            snapshot, upstream, session_id, method, params, timeout=seconds, caller=channel
        )

"""`tools/call`, and how each kind of client waits for a call that is held or long."""

import asyncio
import contextlib
import dataclasses
import time

from django.db.models import Q
from mcp.shared import inbound
from mcp_types import URL_ELICITATION_REQUIRED

from console.mcp import back_channel_listener, connection_prompt, jsonrpc, tasks, tool_results
from console.mcp.back_channel_listener import BackChannelListener
from console.mcp.jsonrpc import Request, RpcError
from console.server.http import HungUp
from tooling import approvals
from tooling.calls import gateway, results
from tooling.calls.call import Accepted, Call
from tooling.config import snapshot_store
from tooling.core import jsontext, receipt_states
from tooling.core.config_schema import AgentSpec
from tooling.core.errors import Conflict
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.hooks import mcp_calls
from tooling.ledger import answer_tracking
from tooling.models import Receipt, Session
from tooling.models.ledger import UNDELIVERED, Via
from tooling.runtime import concurrency, mailbox, waiters
from tooling.sessions import catalogs
from tooling.telemetry import spans
from tooling.upstreams.client_info import ClientInfo

RETRIES = 9  # The official clients give up at their tenth `input_required`.
TASK_SECONDS = 2  # A call that runs longer is answered with a task, if the client takes one.
PROGRESS_SECONDS = 5
# An upstream's errors that a client acts on, by whether it is modern.
FOR_THE_CLIENT = {True: [jsonrpc.MISSING_CAPABILITY], False: [URL_ELICITATION_REQUIRED]}


async def call_tool(request: Request) -> Json:
    """Submit or resume a call, wait as long as this client can, and answer with its result or a way to get it."""
    session = await request.session()
    listener = BackChannelListener(request, session, await back_channel_listener.declared(request, session))
    accepted, retries, was_prompted = await _submit_or_resume(request, session, listener)
    receipt = accepted.receipt
    as_task = tasks.declared(request) and not accepted.is_await
    spans.answering(receipt, earlier=accepted.is_duplicate)
    if receipt.error_code == "unknown_tool" and not accepted.is_await and request.params["name"] != "call_tool":
        raise RpcError(jsonrpc.INVALID_PARAMS, receipt.error_message, tool_results.receipt_meta(receipt))
    if receipt.is_open:
        receipt = await _wait_for_result(request, listener, accepted, as_task)
    # A call that is made again under its idempotency key gets the same refusal, so a prompt would lead nowhere.
    may_prompt = not (was_prompted or accepted.is_await or receipt.idempotency_key)
    if may_prompt and connection_prompt.applies(receipt, listener.caller):
        await answer_tracking.record_answer(receipt, request.exchange.connection, is_duplicate=accepted.is_duplicate)
        return connection_prompt.ask(request, listener, receipt)
    error = listener.outcome.get("error")
    if error and receipt.state == State.FAILED and error["code"] in FOR_THE_CLIENT[request.modern]:
        await answer_tracking.record_answer(receipt, request.exchange.connection, is_duplicate=accepted.is_duplicate)
        raise RpcError(error["code"], receipt.error_message, error.get("data"))
    may_retry = (
        request.modern and retries < RETRIES and not (as_task or accepted.is_await or concurrency.stopping.is_set())
    )
    if receipt.is_open and (listener.question or may_retry):
        await answer_tracking.mark_undelivered(receipt)  # The retry may never come.
        return listener.pause(receipt.id, retries + 1, accepted.is_await) | {
            "_meta": tool_results.receipt_meta(receipt)
        }
    if receipt.is_open and as_task:
        await answer_tracking.mark_undelivered(receipt)
        return {"resultType": "task", **tasks.describe(receipt)}
    return await tool_results.tool_result(request, accepted._replace(receipt=receipt))


async def _submit_or_resume(
    request: Request, session: Session, listener: BackChannelListener
) -> tuple[Accepted, int, bool]:
    """Return the request's call, its count of retries, and whether the client was just asked to connect."""
    if not (state := listener.resume()):
        return await _submit(request, session, await _read_call(request, session, listener.caller)), 0, False
    receipt_id, retries, is_await = state
    earlier = Accepted(await concurrency.run_db(approvals.find, receipt_id), is_duplicate=True, is_await=is_await)
    if retries != connection_prompt.ASKED:
        return earlier, retries, False
    if not await connection_prompt.wait_until_connected(request, earlier.receipt):
        return earlier, 1, True
    call = await _read_call(request, session, listener.caller)
    if earlier.receipt.client_call_id:  # With the same id, it would be taken for a re-send of the refused call.
        call = dataclasses.replace(call, client_call_id=None)
    return await _submit(request, session, call), 1, True


async def _read_call(request: Request, session: Session, caller: ClientInfo) -> Call:
    """Build the call from the request, checking any headers that mirror its arguments."""
    name, arguments, meta = request.text("name"), request.params.get("arguments"), request.meta
    arguments, headers = {} if arguments is None else arguments, request.exchange.headers
    if not isinstance(key := meta.get("toolcrib/idempotency-key"), str | None):
        raise RpcError(jsonrpc.INVALID_PARAMS, "toolcrib/idempotency-key must be a string.")
    if request.modern and isinstance(arguments, dict):
        entry = (await catalogs.of(session)).by_name.get(name)
        manifest = await snapshot_store.manifest(entry.manifest) if entry and entry.usable else None
        schema = manifest.served["inputSchema"] if manifest and manifest.mirrors_headers else None
        if schema and (fault := inbound.validate_mcp_param_headers(schema, arguments, headers)):
            raise RpcError(fault.code, fault.message)
    return Call(
        name,
        arguments,
        Via.MCP,
        key,
        str(request.id),
        client=caller,
        client_call_id=tool_results.client_call_id(request),
        made_by=request.who.key,
    )


async def _submit(request: Request, session: Session, call: Call) -> Accepted:
    """Start the call, in its coding agent's conversation if a hook has tied it to one."""
    codex_session = request.meta.get("sessionId")
    ids = tool_results.model_call_id(request), codex_session if isinstance(codex_session, str) else None
    session = await mcp_calls.session_for(request.who.credential, session, call.tool, call.arguments, *ids)
    try:
        return await asyncio.shield(gateway.submit(session, call))
    except Conflict as conflict:
        raise RpcError(jsonrpc.INVALID_PARAMS, str(conflict)) from None


async def _wait_for_result(
    request: Request, listener: BackChannelListener, accepted: Accepted, as_task: bool
) -> Receipt:
    """Wait for the call while relaying its back channel. If the client hangs up, record that."""
    receipt = accepted.receipt
    hold = ((await snapshot_store.get_recent()).agents.get(receipt.agent) or AgentSpec()).hold
    try:
        with listener.listening(receipt.id, lambda: waiters.receipts.wake(receipt.id), late=accepted.is_duplicate):
            async with request.exchange.while_connected():
                return await _wait(request, listener, receipt, min(hold, TASK_SECONDS) if as_task else hold, as_task)
    except HungUp:
        # In the modern era that is how a client cancels. Hanging up on `await_call` ends only the waiting.
        if not accepted.is_await:
            await _abandon(receipt, cancel=request.modern and not concurrency.stopping.is_set())
        raise


async def _wait(
    request: Request, listener: BackChannelListener, receipt: Receipt, hold: float, as_task: bool
) -> Receipt:
    """Wait up to `hold` seconds for the call to end, sending progress or pings to keep the connection open."""
    deadline = time.monotonic() + hold
    wants_progress = listener.caller.wants_progress
    quiet = PROGRESS_SECONDS if wants_progress else jsonrpc.PING_SECONDS
    announced = False
    while results.worth_waiting_for(receipt) and not (as_task and (receipt.state == State.HELD or receipt.parked)):
        now = time.monotonic()
        if now >= deadline or listener.question:
            break
        if wants_progress and (now >= listener.last_sent_at + quiet or (receipt.state == State.HELD and not announced)):
            listener.notify("notifications/progress", {"message": results.progress_text(receipt)})
            announced = True
        elif now >= listener.last_sent_at + quiet:
            listener.last_sent_at = now
            concurrency.spawn(request.exchange.event(None))
        receipt = await results.next_transition(receipt, min(deadline, listener.last_sent_at + quiet) - now)
    return receipt


async def _abandon(receipt: Receipt, *, cancel: bool) -> None:
    """Record that the caller has gone and, with `cancel`, cancel the call if that is still possible."""
    await answer_tracking.mark_undelivered(receipt)
    if cancel:
        with contextlib.suppress(Conflict):
            await concurrency.run_db(approvals.cancel, receipt.id)


async def cancelled(request: Request) -> None:
    """Handle a handshake client's `notifications/cancelled`, which may reach another process than the call did."""
    session, request_id = await request.session(), jsontext.storable(str(request.params.get("requestId")))
    is_own = Q(session=session) | Q(session__conversation__listing_session_id=session.id)
    waiting = Receipt.objects.filter(
        is_own, state__in=receipt_states.OPEN, via=Via.MCP, call_id=request_id, parent=None
    )
    if receipt := await concurrency.run_db(waiting.exclude(caller=UNDELIVERED).order_by("id").last):
        await _abandon(receipt, cancel=True)
        mailbox.publish(receipt.id, {"cancelled": True}, 1)

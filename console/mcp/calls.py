"""`tools/list` and `tools/call`, and how each kind of client waits for a call that is held or long."""

import asyncio
import contextlib
import time

from django.core import signing
from mcp.shared import inbound

from console.exchange import HungUp
from console.mcp import results, rpc, tasks
from console.mcp.caller import McpCaller
from console.mcp.rpc import Request, RpcError
from tooling import answers, approvals, catalogs, gateway, runtime, worlds
from tooling.core import jsontext, lifecycle
from tooling.core.errors import Conflict
from tooling.core.jsontext import Json
from tooling.core.specs import AgentSpec
from tooling.gateway import Accepted, Call
from tooling.models import Receipt, Session
from tooling.models.ledger import LOST

RETRIES = 9  # The official clients give up at their tenth `input_required`.
TASK_SECONDS = 2  # A call that runs longer is answered with a task, if the client takes one.
PROGRESS_SECONDS = 5
PING_SECONDS = 15
_signer = signing.TimestampSigner(salt="requestState")


async def list_tools(request: Request) -> bytes:
    if request.params.get("cursor") is not None:
        raise RpcError(rpc.INVALID_PARAMS, "The list comes in one page, so there is no cursor.")
    served = await catalogs.served_to(await request.session(fresh=True))
    envelope = {"resultType": "complete", **request.cache_hints, "_meta": {rpc.META + "serverInfo": rpc.SERVER}}
    # The stored bytes go out as they are, with no parsing and no encoding.
    return b'{"tools":%b%b' % (served, b"," + jsontext.encode(envelope)[1:] if request.modern else b"}")


async def call_tool(request: Request) -> Json:
    session, caller = await request.session(), McpCaller(request)
    retries = 0
    if request.modern and request.params.get("requestState") is not None:
        submitted, retries = await _retried(request, session)
    else:
        submitted = gateway.submit(session, await _call(request, session, caller))
    agent = (await worlds.current()).agents.get(session.agent) or AgentSpec()
    try:
        async with request.exchange.while_connected():
            accepted = await _accepted(submitted)
            as_task = tasks.declared(request) and not accepted.fetched
            accepted = accepted._replace(receipt=await _wait(request, caller, accepted.receipt, agent.hold, as_task))
    except HungUp:
        await _hung_up(request, await _accepted(submitted))
        raise
    receipt = accepted.receipt
    if receipt.error_code == "unknown_tool" and not accepted.fetched and request.params["name"] != "call_tool":
        raise RpcError(
            rpc.INVALID_PARAMS, receipt.error_message, {"toolcrib/receipt": {"id": receipt.id, "state": receipt.state}}
        )
    if receipt.is_open and as_task:
        await answers.lost(receipt)
        return {"resultType": "task", **tasks.describe(receipt)}
    if receipt.is_open and request.modern and retries < RETRIES and not (accepted.fetched or runtime.stopping.is_set()):
        await answers.lost(receipt)  # The retry may never come.
        state = _signer.sign_object([session.id, receipt.id, retries + 1])
        return {
            "resultType": "input_required",
            "requestState": state,
            "_meta": {"toolcrib/receipt": {"id": receipt.id, "state": receipt.state}},
        }
    return await results.tool_result(accepted, modern=request.modern)


async def _call(request: Request, session: Session, caller: McpCaller) -> Call:
    name, arguments, meta = request.text("name"), request.params.get("arguments"), request.meta
    arguments, headers = {} if arguments is None else arguments, request.exchange.headers
    if not isinstance(key := meta.get("toolcrib/idempotency-key"), str | None):
        raise RpcError(rpc.INVALID_PARAMS, "toolcrib/idempotency-key must be a string.")
    if request.modern and isinstance(arguments, dict):
        entry = (await catalogs.of(session)).by_name.get(name)
        manifest = await worlds.manifest(entry.manifest) if entry and entry.usable else None
        schema = manifest.definition["inputSchema"] if manifest and manifest.mirrors_headers else None
        if schema and (fault := inbound.validate_mcp_param_headers(schema, arguments, headers)):
            raise RpcError(fault.code, fault.message)
    source = meta if "traceparent" in meta else headers
    trace = {name: source[name] for name in ("traceparent", "tracestate") if isinstance(source.get(name), str)}
    return Call(name, arguments, "mcp", key, str(request.id), trace=trace, caller=caller)


async def _accepted(submitted: asyncio.Future[Accepted]) -> Accepted:
    try:
        return await asyncio.shield(submitted)
    except Conflict as conflict:
        raise RpcError(rpc.INVALID_PARAMS, str(conflict)) from None


async def _retried(request: Request, session: Session) -> tuple[asyncio.Future[Accepted], int]:
    try:
        owner, receipt_id, retries = _signer.unsign_object(request.text("requestState"), max_age=24 * 3600)
    except (signing.BadSignature, UnicodeError):
        owner = None
    if owner != session.id:
        raise RpcError(rpc.INVALID_PARAMS, "The requestState is not one that this session was given, or has expired.")
    found: asyncio.Future[Accepted] = asyncio.Future()
    found.set_result(Accepted(await runtime.blocking(approvals.find, receipt_id), earlier=True))
    return found, retries


async def _wait(request: Request, caller: McpCaller, receipt: Receipt, hold: float, as_task: bool) -> Receipt:
    give_up = time.monotonic() + (min(hold, TASK_SECONDS) if as_task else hold)
    quiet = PROGRESS_SECONDS if caller.wants_progress else PING_SECONDS
    announced = False
    while answers.worth_waiting_for(receipt) and not (as_task and (receipt.state == "held" or receipt.parked)):
        now = time.monotonic()
        if now >= give_up:
            break
        if caller.wants_progress and (now >= caller.last_told + quiet or (receipt.state == "held" and not announced)):
            caller.notify("notifications/progress", {"message": answers.progress_text(receipt)})
            announced = True
        elif now >= caller.last_told + quiet:
            await request.exchange.event(None)
            caller.last_told = now
        receipt = await answers.next_move(receipt, min(give_up, caller.last_told + quiet) - now)
    return receipt


async def _hung_up(request: Request, accepted: Accepted) -> None:
    """In the modern era that is how a client cancels. Hanging up on `await_call` ends only the waiting."""
    if not accepted.fetched:
        await _give_up(accepted.receipt, cancel=request.modern and not runtime.stopping.is_set())


async def _give_up(receipt: Receipt, *, cancel: bool) -> None:
    await answers.lost(receipt)
    if cancel:
        with contextlib.suppress(Conflict):
            await runtime.blocking(approvals.cancel, receipt.id)


async def cancelled(request: Request) -> None:
    """A handshake client's `notifications/cancelled`. It may reach another process than the call did."""
    session, request_id = await request.session(), jsontext.storable(str(request.params.get("requestId")))
    waiting = Receipt.objects.filter(
        state__in=lifecycle.OPEN, session=session, via="mcp", call_id=request_id, parent=None
    )
    if receipt := await runtime.blocking(waiting.exclude(caller=LOST).order_by("id").last):
        await _give_up(receipt, cancel=True)

"""The `code` group: a script that chains its session's tools, each call authorized as any other.

A script is parked, as a snapshot, before its first call and whenever one must wait. After a crash it goes on from that
snapshot. Its Nth call always has the same idempotency key, so a call that was made is answered from its receipt.
"""

import asyncio
import base64
import contextlib
from typing import Annotated, Any

from pydantic import Field

from tooling import Pending, ToolContext, ToolError, approvals, sessions, tool
from tooling.calls import gateway, redacted_copies, results
from tooling.calls.call import Call, CallingKey
from tooling.config import snapshot_store
from tooling.core import limits, redaction
from tooling.core.authorization import Refusal
from tooling.core.errors import Conflict, Unavailable
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot
from tooling.core.validation import too_deep
from tooling.models import Receipt
from tooling.models.ledger import Via
from tooling.runtime import concurrency, sandbox, secret_values
from tooling.runtime.sandbox import Done, Owner, Paused, SandboxError
from tooling.upstreams import personal
from tooling.upstreams.connections import NOTE

TRAITS = {"execute_code": {"effect": "none"}}
CALLS = 50
WAIT_SECONDS = 2  # A script is parked while it waits for a call that runs longer.
POLL_SECONDS = 60  # The end of a call wakes its script, so this is only a backstop.

_BARRED = {
    "execute_code": "A script cannot run execute_code: scripts do not nest. Put that code in this script.",
    "await_call": "A script cannot run await_call. Its call_tool already waits for each call to end.",
}


def _park(ctx: ToolContext, paused: Paused, number: int, after: float) -> Pending:
    """Return the handle that continues the script at its call with this number."""
    snapshot, masked_values = base64.b64encode(paused.snapshot).decode(), list(ctx._masked_values)
    handle = [number, paused.tool, paused.arguments, snapshot, paused.printed, paused.seconds_left, masked_values]
    return Pending([*handle, *secret_values.scope()], after)


def _result(done: Done) -> Json:
    return {"result": done.value} | ({"printed": done.printed} if done.printed else {})


def _report(error: SandboxError) -> str:
    return f"{error}\nIt had printed:\n{error.printed[-2000:]}" if error.printed else str(error)


async def _continue_script(ctx: ToolContext, handle: list[Any]) -> Json | Pending:
    """Make the script's calls and run it on, until it ends or must wait."""
    number, tool, arguments, snapshot, printed, seconds_left, masked_values, *secrets = handle
    secret_values.scope().add_ordinary(secrets)
    ctx._masked_values.update(masked_values)
    step: Done | Paused = Paused(tool, arguments, base64.b64decode(snapshot), printed, seconds_left)
    receipt = await concurrency.run_db(
        Receipt.objects.filter(parent=ctx.receipt_id, idempotency_key=_key(ctx, number)).first
    )
    try:
        while isinstance(step, Paused):
            try:
                receipt = receipt or await _call(ctx, step, number)
            except Unavailable:
                return _park(ctx, step, number, 1)
            if receipt.is_open:
                return _park(ctx, step, number, POLL_SECONDS)
            step = await _resume_with_result(ctx, step, receipt)
            number += 1
            receipt = None
    except SandboxError as error:
        raise ToolError(_report(error) + await concurrency.run_db(_cancel_held_calls, ctx.receipt_id)) from None
    return _result(step)


def _key(ctx: ToolContext, number: int) -> str:
    return f"{ctx.receipt_id}/{number}"


async def _call(ctx: ToolContext, paused: Paused, number: int) -> Receipt:
    """Submit the script's call with this number, and return its receipt after a short wait."""
    if number > CALLS:
        raise SandboxError(f"The script passed the limit of {CALLS} calls, and was stopped. Split the work.")
    script = await concurrency.run_db(Receipt.objects.select_related("session__credential").get, id=ctx.receipt_id)
    # An inner call presents no credential, and the script may have waited for hours.
    if script.state != State.RUNNING or script.session.ended_at or not script.session.credential.valid:
        raise SandboxError("The script was stopped, because it was cancelled or its session or key has ended.")
    name, arguments = _target(paused.tool, paused.arguments)
    refusal = Refusal("limit_exceeded", _BARRED[name]) if name in _BARRED else None
    trace = {"traceparent": script.traceparent}
    made_by = CallingKey(script.key_id, script.key_label, script.by_session_token)
    call = Call(
        name,
        arguments,
        Via(script.via),
        _key(ctx, number),
        parent=script.id,
        refusal=refusal,
        trace=trace,
        made_by=made_by,
        secrets=frozenset(secret_values.scope()),
    )
    try:
        receipt = (await asyncio.shield(gateway.submit(script.session, call))).receipt
    except Conflict:
        raise SandboxError("After a restart the script made other calls than before, so it was stopped.") from None
    return receipt if receipt.state == State.HELD else await results.wait(receipt, WAIT_SECONDS)


def _target(name: str, arguments: Any) -> tuple[str, Any]:
    """Return the tool that would run, and its arguments, through any number of `call_tool`s."""
    while name == "call_tool" and isinstance(arguments, dict) and isinstance(arguments.get("name"), str):
        name, arguments = arguments["name"], arguments.get("arguments") or {}
    return name, arguments


async def _resume_with_result(ctx: ToolContext, paused: Paused, receipt: Receipt) -> Done | Paused:
    """Give an inner call's result to the script, and run it to its next call or its end."""
    result = await results.for_model(receipt, is_await=True)
    snapshot = await snapshot_store.get_recent()
    ctx._masked_values.update(await asyncio.to_thread(_masked, snapshot, receipt.tool_key, paused, result))
    await _mask_echoed_secrets(snapshot, receipt, result)
    blocks = list(result.get("content", ()))
    # The notes on an approver's edit and on a lost connection are for the model, not for the script to parse.
    notes = [blocks.pop()] if receipt.result_digest and (receipt.approval or {}).get("edit") else []
    if blocks and isinstance(blocks[-1], dict) and str(blocks[-1].get("text")).startswith(NOTE):
        notes.append(blocks.pop())
    paused = paused._replace(printed=paused.printed + "".join(f"[{receipt.tool}] {note['text']}\n" for note in notes))
    texts = [block["text"] for block in blocks if isinstance(block, dict) and isinstance(block.get("text"), str)]
    answer: Any = result.get("structuredContent")
    if receipt.state == State.UNKNOWN:
        error = SandboxError(f"The script was stopped at its call to {receipt.tool}. {' '.join(texts)}")
        error.printed = paused.printed
        raise error
    if receipt.state != State.SUCCEEDED:
        answer = RuntimeError(f"{receipt.tool} {receipt.state}: {' '.join(texts)}".encode(errors="replace").decode())
    elif answer is None:
        answer = "\n".join(texts) if len(texts) == len(blocks) else blocks
    return await sandbox.resume(Owner(receipt.agent, receipt.session_id), paused, answer)


async def _mask_echoed_secrets(snapshot: ConfigSnapshot, receipt: Receipt, result: Json) -> None:
    """Redact, in the script's receipt and its later calls', the person's values that an inner call's result repeats."""
    if not personal.is_per_person(snapshot, receipt.upstream):
        return
    for secret in await concurrency.run_db(personal.secrets_of, snapshot, receipt.upstream, receipt.person):
        if await asyncio.to_thread(redaction.Redactor([secret]).strings, result) != result:
            secret_values.scope().add_ordinary([secret])


def _masked(snapshot: ConfigSnapshot, tool_key: str, paused: Paused, result: Json) -> set[str]:
    """Return what the ledger masks of an inner call. The script has those values, and may print or return them."""
    _, given = _target(paused.tool, paused.arguments)
    readable = isinstance(given, dict) and not too_deep(given)
    masked_values = (
        redaction.masked_values(given, redacted_copies.arguments(snapshot, tool_key, given)) if readable else ()
    )
    return {*masked_values, *redaction.masked_in(result, redacted_copies.paths(snapshot, tool_key))}


def _cancel_held_calls(script: str) -> str:
    """Cancel the script's calls that still wait, and return a note of all that it made."""
    for waiting in Receipt.objects.filter(parent=script, state=State.HELD).values_list("id", flat=True):
        with contextlib.suppress(Conflict):
            approvals.cancel(waiting, why="Its script was stopped.")
    return results.describe_inner_calls(script)


@tool(deadline=limits.DEADLINE_SECONDS, poll=_continue_script)
@sandbox.described
async def execute_code(
    ctx: ToolContext, code: Annotated[str, Field(max_length=limits.SOURCE_CHARACTERS)]
) -> Json | Pending:
    """Run a Python script that chains this session's tools. Gives its last expression's value, and what it printed.

    In it, `call_tool(name, arguments)` (no await) returns a tool's structured content if it has any, and otherwise its
    text, which may need json.loads. A call that fails or is refused or denied raises RuntimeError, which you can catch.
    A call that needs approval pauses the script, and that wait is not timed. At most 50 calls, and no execute_code.
    """
    try:
        step = await sandbox.start(Owner((await sessions.get(ctx.session_id)).agent, ctx.session_id), code)
    except SandboxError as error:
        if error.code != "tool_error":
            raise
        raise ToolError(_report(error)) from None
    return _park(ctx, step, 1, 0) if isinstance(step, Paused) else _result(step)

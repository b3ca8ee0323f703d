"""Wait for a receipt, and build the tool result that its caller gets."""

import asyncio
import contextlib
import time

from tooling.calls import gateway, results_access
from tooling.calls.call import Accepted, Call
from tooling.config import snapshot_store
from tooling.core import jsontext
from tooling.core.approval_record import Edit
from tooling.core.jsontext import Json
from tooling.core.python_tools import text_result
from tooling.core.receipt_states import State
from tooling.ledger import answer_tracking, receipts
from tooling.models import Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency, large_values, waiters
from tooling.upstreams.connections import NOTE


async def next_transition(receipt: Receipt, seconds: float) -> Receipt:
    """Return the receipt after its next transition, or unchanged if none comes in time."""
    changed = await waiters.receipts.change(receipt.id, receipt.step, seconds)
    if changed is None:
        with contextlib.suppress(Exception):  # With the database unavailable, the last known state is the answer.
            return await concurrency.run_db(Receipt.objects.get, id=receipt.id)
    return changed if changed and changed.step > receipt.step else receipt


def worth_waiting_for(receipt: Receipt) -> bool:
    """Return whether the receipt is open. A process that is shutting down waits only for calls under way."""
    if concurrency.stopping.is_set():
        return receipt.state == State.RUNNING and not receipt.parked
    return receipt.is_open


async def wait(receipt: Receipt, seconds: float) -> Receipt:
    """Return the receipt once it has ended, or as it stands after `seconds`."""
    deadline = time.monotonic() + seconds
    while worth_waiting_for(receipt) and (left := deadline - time.monotonic()) > 0:
        receipt = await next_transition(receipt, left)
    return receipt


async def call_and_wait(session: Session, call: Call, seconds: float) -> Accepted:
    """Submit a call and wait for it. Cancelling this means that the caller has gone; the call itself goes on."""
    submitted = gateway.submit(session, call)
    try:
        accepted = await asyncio.shield(submitted)
        return accepted._replace(receipt=await wait(accepted.receipt, seconds))
    except asyncio.CancelledError:
        concurrency.spawn(_mark_abandoned(submitted))
        raise


async def _mark_abandoned(submitted: asyncio.Future[Accepted]) -> None:
    with contextlib.suppress(Exception):
        await answer_tracking.mark_undelivered((await submitted).receipt)


async def unredacted_result(receipt: Receipt) -> Json | None:
    """Return the tool's own result, if it gave one. After a day only the ledger's redacted copy is left."""
    if receipt.result_digest and await results_access.is_withdrawn(receipt):  # while its caller was waiting
        return text_result(f"The call {receipt.state}. {results_access.WITHDRAWN}", error=True)
    result = receipt.answer
    if result is None and receipt.result_digest:
        result = await _stored_result(receipt)
    edit = (receipt.approval or {}).get("edit")
    if result is None or not edit:
        return result
    return result | {"content": [*result.get("content", ()), {"type": "text", "text": _edit_note(receipt, edit)}]}


async def _stored_result(receipt: Receipt) -> Json | None:
    def read() -> Json | None:
        return receipts.decrypt_payload(receipt.id, "result") or receipt.stored_result

    is_large = receipt.result is None  # Only a small one is kept on the receipt itself.
    return await large_values.run_db(large_values.caller_behind(receipt), is_large, read)


def _edit_note(receipt: Receipt, edit: Edit) -> str:
    changes = []
    for name in edit["changed"]:
        if name in receipt.arguments:
            changes.append(f"{name} is now {jsontext.dumps(receipt.arguments[name])[:500]}")
        else:
            changes.append(f"{name} was removed")
    note = f" Their note: {edit['note']}" if edit["note"] else ""
    return (
        f"An approver edited the arguments before the call ran: {', '.join(changes)}.{note} "
        "Do not repeat the original call."
    )


def progress_text(receipt: Receipt) -> str:
    doing = "is waiting for a person's approval" if receipt.state == State.HELD else "is still running"
    return f"The call to {receipt.tool} {doing}: {receipt.link}"


def describe_inner_calls(script_id: str) -> str:
    """List the calls of a script that did not finish, so that the model does not repeat them."""
    calls = Receipt.objects.filter(parent=script_id).order_by("id").values_list("tool", "state")
    made = ", ".join(f"{tool} ({state})" for tool, state in calls)
    return f"\nIts calls, which are not undone: {made}." if made else ""


async def for_model(receipt: Receipt, *, is_await: bool = False) -> Json:
    """Return the MCP tool result for a receipt in any state: the tool's own, or what happened and what to do."""
    if result := await unredacted_result(receipt):
        return result
    if receipt.via == Via.HOOK:
        text = f"This is a call to one of the application's own tools, and it is {receipt.state}."
        return text_result(f"{text} {receipt.error_message}".strip())
    if receipt.is_open:
        text = (
            f"This call has not finished. {progress_text(receipt)} . Do not make it again. "
            f'To get its result, call await_call with {{"receipt": "{receipt.id}"}}.'
        )
        return text_result(text, error=not is_await)
    if receipt.state == State.SUCCEEDED:  # It was reconciled, so there is no result.
        # A client rejects a success that lacks the structured content which the tool promised.
        manifest = await snapshot_store.manifest(receipt.manifest_id)
        promised = not is_await and manifest is not None and "outputSchema" in manifest.served
        note = (receipt.approval or {}).get("verdict", {}).get("note", "")
        text = f"A person confirmed that this call was applied. Do not repeat it. Their note: {note}"
        return text_result(text, error=promised)
    return text_result(await _error_text(receipt), error=True)


async def answer(accepted: Accepted, connection: answer_tracking.Connection | None) -> Json:
    """Return the tool result for a call, and start to track whether it is delivered."""
    await answer_tracking.record_answer(accepted.receipt, connection, is_duplicate=accepted.is_duplicate)
    return mark_replay(accepted, await for_model(accepted.receipt, is_await=accepted.is_await))


def mark_replay(accepted: Accepted, result: Json) -> Json:
    """Add to a replayed result a note that says so. Without it the model would believe that the tool had just run."""
    receipt = accepted.receipt
    if not accepted.is_replay or receipt.finished_at is None:
        return result
    if receipt.started_at and receipt.attempt:
        earlier = f"ran at {receipt.started_at:%Y-%m-%d %H:%M:%S} UTC ({receipt.state})"
    else:
        earlier = f"ended at {receipt.finished_at:%Y-%m-%d %H:%M:%S} UTC without running"
    note = (
        f"{NOTE}nothing ran now. This is a replay of the answer to an identical call that {earlier}, because that "
        f"answer may not have been delivered: {receipt.link} ."
    )
    if receipt.state != State.UNKNOWN:
        note += " To run it again, make the same call once more."
    return result | {"content": [*result.get("content", ()), {"type": "text", "text": note}]}


async def _error_text(receipt: Receipt) -> str:
    text = receipt.error_message
    if receipt.state == State.UNKNOWN:
        text = (
            f"The outcome of this call is unknown: it may or may not have been applied. {text} Do not repeat it. "
            f'A person must reconcile it at {receipt.link} . Then await_call with {{"receipt": "{receipt.id}"}} '
            "gives their verdict."
        )
    elif receipt.tool_key == "code/execute_code" and receipt.parked:
        text += await concurrency.run_db(describe_inner_calls, receipt.id)
    elif receipt.state == State.FAILED and receipt.error_code in ("upstream_error", "timeout"):
        text = f"{text.rstrip('.')}. Tell the user, or try again later if the cause may pass."
    if edit := (receipt.approval or {}).get("edit"):
        text += f" {_edit_note(receipt, edit)}"
    return text

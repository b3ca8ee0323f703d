"""Settle an attempt: commit its result, schedule its retry or next poll, or record that its outcome is unknown."""

import asyncio
from datetime import timedelta

from django.utils import timezone

from tooling import sessions
from tooling.calls import result_processing
from tooling.calls.execution import Executed, PermissionWithdrawn
from tooling.core import receipt_states
from tooling.core.errors import AttemptError, NoAnswer, NotSent, UpstreamError
from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.python_tools import Pending
from tooling.core.receipt_states import State
from tooling.ledger import events, receipts
from tooling.models import Receipt, ValueSource
from tooling.provenance import sources
from tooling.runtime import clock, concurrency, encryption, group_commit, large_values, task_queue
from tooling.telemetry import spans
from tooling.upstreams import drivers
from tooling.upstreams.drivers import Attempt
from tooling.upstreams.mcp import RetryLater

SHORTEST_POLL_SECONDS = 0.05


async def settle(attempt: Attempt, executed: Executed) -> None:
    """Commit what came of an attempt."""
    receipt = attempt.receipt
    outcome = executed.outcome
    if outcome is None:
        return
    upstream_ms = round((receipt.upstream_ms or 0) + executed.seconds * 1000, 3)
    if _is_failed_poll(attempt, outcome):
        outcome = Pending(attempt.handle)
        if isinstance(executed.outcome, RetryLater):
            outcome = Pending(attempt.handle, max(executed.outcome.wait, outcome.after))
    if isinstance(outcome, Pending):
        await _park(attempt, outcome, upstream_ms)
    else:
        state, changes = await _next_state(attempt, outcome)
        source = await _value_source(attempt, changes["stored"].unredacted) if state == State.SUCCEEDED else None
        changes |= result_processing.masked_changes(attempt) | {"upstream_ms": upstream_ms}
        await _commit(receipt, state, changes, source, sent=not isinstance(outcome, NotSent))
        if receipt.parked and isinstance(outcome, AttemptError) and outcome.code != "tool_error":
            await drivers.for_manifest(attempt.manifest).cancel(receipt, attempt.handle)
    concurrency.fault_point("after_settle")


def _is_failed_poll(attempt: Attempt, outcome: object) -> bool:
    """Return whether only the poll failed. That says nothing of the work itself, so the polling goes on."""
    is_transient = isinstance(outcome, AttemptError) and outcome.code in ("upstream_error", "timeout")
    return attempt.receipt.parked and is_transient and attempt.seconds_left > 0


async def _next_state(attempt: Attempt, outcome: Json | AttemptError) -> tuple[State, Json]:
    if isinstance(outcome, PermissionWithdrawn):
        refusal = outcome.refusal
        return State.REFUSED, refusal.changes | {"data": refusal.data, "attempt": attempt.receipt.attempt - 1}
    if isinstance(outcome, AttemptError):
        return after_failure(attempt.receipt, outcome, result_processing.process_error(attempt, outcome))
    try:
        stored = await result_processing.process_result(attempt, outcome)
    except NoAnswer as error:
        return after_failure(attempt.receipt, error, str(error))
    if outcome.get("isError"):
        message = result_processing.error_message(stored.redacted)
        return State.FAILED, {"stored": stored, "error_code": "tool_error", "error_message": message}
    return State.SUCCEEDED, {"stored": stored, "error_code": "", "error_message": ""}


async def _value_source(attempt: Attempt, unredacted: Json) -> ValueSource | None:
    """Return the values that a successful call's result vouches for, unsaved."""
    if not trust.for_tool(attempt.snapshot, attempt.receipt.tool_key):
        return None
    session = await sessions.get(attempt.receipt.session_id)
    result = attempt.result_with_markers or unredacted
    found = attempt.snapshot, session, attempt.receipt, attempt.arguments, result
    return await asyncio.to_thread(sources.of_result, *found)


def after_failure(receipt: Receipt, error: AttemptError, message: str) -> tuple[State, Json]:
    """Return the next state of a running call whose attempt gave no result, and the fields that change with it."""
    # Being told to wait is no answer to the call: it may be repeated, and an earlier attempt stays in doubt.
    is_answer = isinstance(error, UpstreamError) and not isinstance(error, RetryLater)
    was_answered = is_answer and (not receipt.parked or error.code == "tool_error")
    in_doubt = not was_answered and (receipt.in_doubt or receipt.parked or isinstance(error, NoAnswer))
    changes: Json = {"error_code": error.code, "error_message": message, "in_doubt": in_doubt}
    wait = max(receipt_states.back_off(receipt.attempt), error.wait if isinstance(error, RetryLater) else 0)
    retry_at = timezone.now() + timedelta(seconds=wait)
    may_retry = (
        receipt.effect in receipt_states.REPEATABLE
        and receipt.attempt < receipt_states.ATTEMPTS
        and error.code == "upstream_error"
        and not (was_answered or receipt.parked)
        and receipt.deadline_at is not None
        and wait < clock.seconds_left(receipt.started_at or receipt.created_at, receipt.deadline_at)
    )
    if may_retry:
        data = {"attempt": receipt.attempt, "cause": message}
        return State.QUEUED, changes | {"owner": None, "due_at": retry_at, "data": data}
    return receipt_states.without_answer(receipt.effect) if in_doubt else State.FAILED, changes


async def _commit(receipt: Receipt, state: State, changes: Json, source: ValueSource | None, *, sent: bool) -> None:
    def store() -> Receipt | None:
        settled = receipts.transition_idempotently(receipt, state, "upstream_ms", **changes)
        if settled and source:  # In the same commit, so that the agent's next call finds it.
            sources.store([source])
        return settled

    settled = await group_commit.commit_with_retry(store)
    if settled is None:
        # Another process settled it meanwhile. Whoever must reconcile it will still want to know what came.
        data = {"outcome": state, "sent": sent}
        await group_commit.commit_with_retry(events.record, "call.late_outcome", data, receipt_id=receipt.id)
        return
    spans.describe(settled, changes.get("data"))
    if state == State.QUEUED:
        _enqueue_in((changes["due_at"] - timezone.now()).total_seconds(), receipt)


async def _park(attempt: Attempt, pending: Pending, upstream_ms: float) -> None:
    """Store the handle of a call that is still under way, and schedule its next poll."""
    receipt = attempt.receipt
    delay = min(max(pending.after, SHORTEST_POLL_SECONDS), attempt.seconds_left)
    handle = encryption.encrypt_json(pending.handle, receipt.id)
    payload = None
    if receipts.is_sent_once(receipt):  # Each poll is authorized by its arguments.
        payload = {"arguments": encryption.encrypt(await large_values.encode(attempt.arguments), receipt.id)}

    def park() -> bool | None:
        """Return whether the call is due at once, or None if it was cancelled as its handle arrived."""
        changes: Json = {"kind": "call.parked", "parked": True, "upstream_ms": upstream_ms, "payload": payload}
        if not receipt.parked and not receipts.transition(receipt, State.RUNNING, **changes):
            return None if Receipt.objects.filter(id=receipt.id, state=State.CANCELLED).exists() else False
        return receipts.release(receipt.id, handle, timezone.now() + timedelta(seconds=delay))

    is_due_now = await group_commit.commit_with_retry(park)
    if is_due_now is None:
        await drivers.for_manifest(attempt.manifest).cancel(receipt, pending.handle)
    else:
        _enqueue_in(0 if is_due_now else delay, receipt)


def _enqueue_in(seconds: float, receipt: Receipt) -> None:
    asyncio.get_running_loop().call_later(seconds, task_queue.enqueue, task_queue.Task.RUN_CALL, receipt.id)

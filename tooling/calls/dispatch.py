"""Resume a call that was admitted earlier: one that is queued, or parked and due for a poll."""

import logging
from datetime import timedelta

from django import db
from django.conf import settings
from django.utils import timezone

from tooling.calls import authorization, execution, log_context, settlement
from tooling.calls.execution import Executed
from tooling.config import snapshot_store
from tooling.core.authorization import Refusal
from tooling.core.errors import NoAnswer, Unavailable
from tooling.core.python_tools import Pending
from tooling.core.receipt_states import State
from tooling.core.visibility import OUTAGES
from tooling.ledger import admission, receipts
from tooling.models import Receipt
from tooling.models.ledger import Via
from tooling.runtime import concurrency, group_commit, large_values, leases, secret_values
from tooling.runtime.quota import Quota
from tooling.telemetry import spans
from tooling.upstreams import connections, health
from tooling.upstreams.drivers import Attempt

log = logging.getLogger(__name__)

# A parked call waits these refusals out. Any other ends its polling.
TEMPORARY_REFUSALS = ("paused", "upstream_down", "check_failed", "approval_unreachable")
TIMER_SLACK = timedelta(seconds=0.02)  # A timer may fire a little early.

_resumed_calls = Quota(settings.MAX_CALLS, agent=settings.MAX_SHARE, upstream=settings.MAX_SHARE)
_resuming: set[str] = set()


def has_capacity(agent: str, tool_key: str) -> bool:
    """Return whether this process may resume another such call. If not, the receipt waits for the next sweep."""
    return not _resumed_calls.exceeded({"agent": agent, "upstream": tool_key.partition("/")[0]})


async def resume(receipt_id: str, via: str = "database") -> None:
    """Authorize, claim, execute and settle the receipt, if it is due. Asking twice does no harm."""
    if receipt_id in _resuming or receipt_id in execution.active.executing or concurrency.stopping.is_set():
        return
    _resuming.add(receipt_id)
    try:
        with execution.active.track_task():
            attempt = await concurrency.run_db(_load, receipt_id)
            # A script's inner call is covered by the script that waits for it.
            if attempt and (attempt.receipt.parent or has_capacity(attempt.receipt.agent, attempt.receipt.tool_key)):
                await _claim_and_run(attempt, via)
    except (db.OperationalError, db.InterfaceError, Unavailable):
        log.debug("%s waits for the database", receipt_id)  # The next sweep enqueues it again.
    finally:
        _resuming.discard(receipt_id)


def _load(receipt_id: str) -> Attempt | None:
    due = Receipt.objects.filter(id=receipt_id, due_at__lte=timezone.now() + TIMER_SLACK)
    receipt = due.first()
    if receipt is None or receipt.via == Via.HOOK or receipt.owner not in (None, concurrency.PROCESS):
        return None
    if receipt.state != (State.RUNNING if receipt.parked else State.QUEUED):
        return None
    arguments = receipts.decrypt_payload(receipt_id, "arguments")
    if arguments is None:
        return None
    manifest = snapshot_store.manifests([receipt.manifest_id])[receipt.manifest_id]
    handle = receipts.decrypt_payload(receipt_id, "handle")
    return Attempt(receipt, manifest, arguments, snapshot_store.get_fresh(), handle, lease_epoch=leases.current.epoch)


async def _claim_and_run(attempt: Attempt, via: str) -> None:
    receipt = attempt.receipt
    with _resumed_calls.hold({"agent": receipt.agent, "upstream": receipt.upstream}):
        owner_process = await connections.owner_process(attempt.snapshot, receipt.upstream, receipt.session_id)
        secret_values.open_scope()
        log_context.working_on(receipt, attempt.arguments)
        claim = _claim_poll if receipt.parked else _claim_queued
        with spans.resumed(receipt, via):
            if await claim(attempt, owner_process):
                with spans.rerun(attempt.receipt), large_values.attempting(attempt.caller):
                    await settlement.settle(attempt, await execution.execute(attempt))


async def _claim_queued(attempt: Attempt, owner_process: str) -> bool:
    """Claim a queued call and return True, or else refuse it or assign it to the process that must send it."""
    receipt = attempt.receipt
    refusal = authorization.refusal_to_send(attempt, await authorization.decide(attempt, fresh=True))
    refusal = refusal or authorization.with_doubt(attempt, await concurrency.run_db(_check_other_receipts, attempt))
    if refusal and refusal.code in OUTAGES and health.awaits_probe(attempt.snapshot, receipt.agent, receipt.tool_key):
        return False  # As just after a start. The next sweep enqueues it again.
    if refusal:
        refused = await group_commit.commit(
            receipts.transition, receipt, State.REFUSED, data=refusal.data, **refusal.changes
        )
        spans.describe(refused or receipt, refusal.data)
        return False
    if owner_process != concurrency.PROCESS:
        await group_commit.commit(receipts.assign, receipt, owner_process)
        return False
    changes = execution.claim_changes(attempt)
    data = {"attempt": changes["attempt"]}
    try:
        claimed = await group_commit.commit(
            receipts.transition_idempotently, receipt, State.RUNNING, "owner", data=data, **changes
        )
    except group_commit.CommitOutcomeUnknown:  # If the claim was not stored, the next resume authorizes it afresh.
        claimed = await group_commit.commit_with_retry(_find_claimed, receipt.id, receipt.step + 1)
    concurrency.fault_point("after_claim")
    attempt.receipt = claimed or receipt
    return claimed is not None


def _check_other_receipts(attempt: Attempt) -> Refusal | None:
    """Refuse a queued call whose script has ended, or that a write with an unknown outcome now blocks."""
    receipt = attempt.receipt
    if receipt.parent and not Receipt.objects.filter(id=receipt.parent, state=State.RUNNING).exists():
        return Refusal("cancelled", "The script that made this call has ended.")
    blocks_session = attempt.snapshot.agents[receipt.agent].on_unknown == "block"
    return admission.check_unreconciled(receipt, receipt.session, blocks_session)


def _find_claimed(receipt_id: str, step: int) -> Receipt | None:
    return Receipt.objects.filter(id=receipt_id, step=step, state=State.RUNNING, owner=concurrency.PROCESS).first()


async def _claim_poll(attempt: Attempt, owner_process: str) -> bool:
    """Claim a parked call's poll and return True, or else postpone it, end it or assign it to another process."""
    receipt = attempt.receipt
    if owner_process != concurrency.PROCESS:
        await group_commit.commit(receipts.assign, receipt, owner_process)
        return False
    refusal = (await authorization.decide(attempt)).refusal  # It was sent, so a missing approval changes nothing.
    if not await group_commit.commit_with_retry(
        lambda: receipts.assign(receipt, owner_process, claimed=True) or _find_claimed(receipt.id, receipt.step)
    ):
        return False
    outcome: Pending | NoAnswer
    if not attempt.seconds_left:
        outcome = NoAnswer(f"It did not finish within {attempt.manifest.deadline:g} seconds.", "timeout")
    elif refusal is None:
        return True
    elif refusal.code in TEMPORARY_REFUSALS:
        outcome = Pending(attempt.handle)
    else:
        outcome = NoAnswer(f"It can no longer be polled. {refusal.message}", refusal.code)
    await settlement.settle(attempt, Executed(outcome))
    return False

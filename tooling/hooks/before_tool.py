"""Judge a call that an application is about to run, and wait for its approval if it needs one."""

import time
from datetime import timedelta
from typing import NamedTuple

from django.utils import timezone

from tooling.calls import admit, authorization, results
from tooling.calls.call import CallingKey
from tooling.calls.resolution import ResolvedCall
from tooling.config import snapshot_store
from tooling.core import receipt_states, validation
from tooling.core.authorization import Outcome, Refusal
from tooling.core.hooks import arguments, clients
from tooling.core.hooks.arguments import HookCall
from tooling.core.hooks.payloads import Hook
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.hooks import resolution
from tooling.ledger import admission, events, receipts
from tooling.ledger.admission import AdmissionRequest
from tooling.models import Conversation, Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency, encryption, group_commit, secret_values
from tooling.telemetry import spans
from tooling.upstreams.drivers import Attempt

TIMEOUT_MARGIN_SECONDS = 10
REQUEST_SECONDS = 25  # Proxies end a silent request, so `toolcrib hook` waits in several.


class Answer(NamedTuple):
    """What a hook is told."""

    denial: str = ""  # empty for "no objection"
    receipt: Receipt | None = None
    may_wait_longer: bool = False


async def judge(conversation: Conversation, hook: Hook, key: CallingKey) -> Answer:
    """Store the call's receipt, wait as long as the application allows if it is held, and return the answer."""
    started = time.monotonic()
    made = arguments.call_of(hook, conversation.project)
    resolved = await resolution.resolve(conversation.session, hook, made, key)
    spans.named(resolved.call.tool)
    limit = _seconds_to_wait(resolved.snapshot, resolved.session, hook)
    seconds = min(limit, REQUEST_SECONDS) if hook.additions else limit
    new = build_receipt(resolved, made)
    receipt = await _continued(hook, new)
    while True:
        if receipt is None:
            receipt = await group_commit.commit(_admit, await _authorize(resolved, new))
            spans.describe(receipt, None)
            if receipt.state == State.RUNNING:
                return Answer(receipt=receipt)
        while receipt.state == State.HELD and results.worth_waiting_for(receipt):
            if (left := started + seconds - time.monotonic()) <= 0:
                break
            receipt = await results.next_transition(receipt, left)
        if receipt.state == State.QUEUED:
            receipt, is_claimed = await _use_approval(resolved, receipt)
            if is_claimed:
                return Answer(receipt=receipt)
        if not receipt.attempt:
            return Answer(_denial(receipt), receipt, bool(hook.additions) and receipt.is_open and limit > seconds)
        if hook.call_id and receipt.client_call_id == hook.call_id:  # The application fired this hook twice.
            return Answer(receipt=receipt)
        receipt, new = None, build_receipt(resolved, made)  # An identical call used the approval.


def _seconds_to_wait(snapshot: ConfigSnapshot, session: Session, hook: Hook) -> float:
    """Return how much longer the hook may wait: until shortly before its time-out, or for a `hold` that was set."""
    timeout = (hook.additions and hook.additions.timeout) or clients.DEFAULT_TIMEOUTS[hook.client]
    seconds = max(timeout - TIMEOUT_MARGIN_SECONDS, timeout / 2)
    if (agent := snapshot.agents.get(session.agent)) and "hold" in agent.model_fields_set:
        seconds = min(seconds, agent.hold)
    return seconds - (hook.additions.waited if hook.additions else 0)


def build_receipt(resolved: ResolvedCall, made: HookCall) -> Receipt:
    """Return the call's unsaved receipt, with a fingerprint that its retry shares."""
    secret_values.open_scope()
    receipt = admit.build_receipt(resolved)
    if not validation.too_deep(made.arguments):
        receipt.fingerprint = encryption.fingerprint([resolved.tool_key, made.identity])
    return receipt


def start_changes(manifest: Manifest) -> Json:
    """Return what changes on a receipt when the application may run its call. No process owns such a call."""
    now = timezone.now()
    return {"attempt": 1, "due_at": None, "started_at": now, "deadline_at": now + timedelta(seconds=manifest.deadline)}


async def _continued(hook: Hook, new: Receipt) -> Receipt | None:
    """Return the receipt that an earlier request of this same hook was waiting for."""
    if not (hook.additions and hook.additions.receipt):
        return None
    earlier = await concurrency.run_db(receipts.find, hook.additions.receipt)
    is_same = (earlier.session_id, earlier.fingerprint) == (new.session_id, new.fingerprint)
    has_been_reported = earlier.attempt and not earlier.is_open
    return earlier if is_same and not has_been_reported else None


async def _authorize(resolved: ResolvedCall, receipt: Receipt) -> AdmissionRequest:
    session = resolved.session
    if resolved.refusal or resolved.manifest is None:
        return AdmissionRequest(receipt, session, refusal=resolved.refusal)
    attempt = Attempt(receipt, resolved.manifest, resolved.call.arguments, await snapshot_store.get_recent())
    decision = await admit.decide_with_span(attempt)
    admit.record_decision(attempt, decision, None)
    if decision.refusal:
        return AdmissionRequest(receipt, session, refusal=decision.refusal)
    if decision.outcome == Outcome.ALLOW:
        vars(receipt).update(start_changes(attempt.manifest), state=State.RUNNING)
    return admit.admission_request(attempt, session, decision)


def _admit(request: AdmissionRequest) -> Receipt:
    """Store the receipt, unless the call is a retry of one that waits, or its hook has fired twice."""
    receipt = request.receipt
    if not request.refusal:
        identical = Receipt.objects.filter(
            state__in=receipt_states.OPEN, session=request.session, via=Via.HOOK, fingerprint=receipt.fingerprint
        )
        for earlier in sorted(identical.exclude(id=receipt.id), key=lambda one: (one.state == State.HELD, one.id)):
            if earlier.state == State.RUNNING:  # An approval covers one answer.
                is_repeat = bool(receipt.call_id) and earlier.call_id == receipt.call_id and not earlier.approver
            else:
                is_repeat = earlier.state == State.QUEUED or receipt.state == State.HELD
            if is_repeat:
                events.record("call.resent", {"session": receipt.session_id}, receipt_id=earlier.id)
                return earlier
    admitted = admission.admit(request)
    assert admitted, "only a call whose answer is tracked may have to wait"
    return admitted


async def _use_approval(resolved: ResolvedCall, receipt: Receipt) -> tuple[Receipt, bool]:
    """Check permission again, and start the approved call. Return the receipt, and whether this hook started it."""
    manifest = await snapshot_store.manifest(receipt.manifest_id)
    assert manifest
    attempt = Attempt(receipt, manifest, resolved.call.arguments, await concurrency.run_db(snapshot_store.get_fresh))
    refusal = authorization.refusal_to_send(attempt, await authorization.decide(attempt, fresh=True))
    started = await group_commit.commit(_start_or_refuse, attempt, resolved, refusal)
    if started is None:
        return await concurrency.run_db(receipts.find, receipt.id), False
    return started, started.state == State.RUNNING


def _start_or_refuse(attempt: Attempt, resolved: ResolvedCall, refusal: Refusal | None) -> Receipt | None:
    receipt = attempt.receipt
    refusal = refusal or admission.check_unreconciled(
        receipt, resolved.session, attempt.snapshot.agents[receipt.agent].on_unknown == "block"
    )
    if refusal:
        return receipts.transition(receipt, State.REFUSED, data=refusal.data, **refusal.changes)
    changes: Json = start_changes(attempt.manifest) | {"client_call_id": resolved.call.client_call_id}
    return receipts.transition(receipt, State.RUNNING, data={"attempt": 1}, **changes)


def _denial(receipt: Receipt) -> str:
    if receipt.is_open:
        return (
            f"Toolcrib: this call has not run, because it waits for a person's approval at {receipt.link} . "
            "Tell the user. Once it is approved, make exactly the same call again, and do not work round it."
        )
    return f"Toolcrib: {receipt.error_message} Its receipt is {receipt.link} ."

"""Judge a call that an application is about to run, and wait for its approval if it needs one."""

import functools
import time
from datetime import timedelta
from typing import NamedTuple

from django.utils import timezone

from tooling.calls import admit, authorization, results
from tooling.calls.call import CallingKey
from tooling.calls.resolution import ResolvedCall
from tooling.config import snapshot_store
from tooling.core import limits, receipt_states, validation
from tooling.core.authorization import Outcome, Refusal
from tooling.core.hooks import clients
from tooling.core.hooks.arguments import HookCall
from tooling.core.hooks.payloads import Hook
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.hooks import resolution
from tooling.ledger import admission, events, receipts
from tooling.ledger.admission import AdmissionRequest, OverBudget
from tooling.models import Conversation, Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency, encryption, group_commit
from tooling.telemetry import spans
from tooling.upstreams.drivers import Attempt

TIMEOUT_MARGIN_SECONDS = 10
FIRES_TWICE_WITHIN = timedelta(seconds=5)
REQUEST_SECONDS = 25  # Proxies end a silent request, so `toolcrib hook` waits in several.


class Answer(NamedTuple):
    """What a hook is told."""

    denial: str = ""  # empty for "no objection"
    receipt: Receipt | None = None
    may_wait_longer: bool = False


async def judge(conversation: Conversation, hook: Hook, key: CallingKey) -> Answer:
    """Store the call's receipt, wait as long as the application allows if it is held, and return the answer."""
    started = time.monotonic()
    made = await resolution.call_of(conversation, hook)
    resolved = await resolution.resolve(conversation.session, hook, made, key)
    spans.named(resolved.call.tool)
    limit = _seconds_to_wait(resolved.snapshot, resolved.session, hook)
    seconds = limit
    if hook.additions:
        # The first request does not wait. Until the command knows that a call is held, an outage could let it run.
        seconds = min(limit, REQUEST_SECONDS if hook.additions.receipt else 0)
    async with resolved.call.admission_turn(resolved.session):
        unsaved = await resolved.call.off_loop_if_large(resolved.session, build_receipt, resolved, made)
    receipt = await _receipt_waited_for(hook, unsaved)
    while True:
        if receipt is None:
            receipt = await _authorize_and_admit(resolved, made)
            if receipt.state == State.RUNNING:
                return Answer(receipt=receipt)
        receipt, may_run = await _await_approval(resolved, receipt, started + seconds)
        if may_run:
            return Answer(receipt=receipt)
        if not receipt.attempt:
            return Answer(_denial(receipt), receipt, may_wait_longer=receipt.is_open and limit > seconds)
        receipt = None  # An identical call used the approval, so this one needs its own.


async def _await_approval(resolved: ResolvedCall, receipt: Receipt, deadline: float) -> tuple[Receipt, bool]:
    """Wait while the call is held. Return its receipt, and whether this hook's call may now run."""
    while receipt.state == State.HELD and results.worth_waiting_for(receipt) and time.monotonic() < deadline:
        receipt = await results.next_transition(receipt, deadline - time.monotonic())
    has_started_it = False
    if receipt.state == State.QUEUED:
        receipt, has_started_it = await _use_approval(resolved, receipt)
    has_fired_twice = receipt.attempt > 0 and receipt.client_call_id == resolved.call.call_id
    return receipt, has_started_it or has_fired_twice


def _seconds_to_wait(snapshot: ConfigSnapshot, session: Session, hook: Hook) -> float:
    """Return how much longer the hook may wait: until shortly before its time-out, or for a `hold` that was set."""
    timeout = (hook.additions and hook.additions.timeout) or clients.DEFAULT_TIMEOUTS[hook.client]
    seconds = max(timeout - TIMEOUT_MARGIN_SECONDS, timeout / 2)
    if (agent := snapshot.agents.get(session.agent)) and "hold" in agent.model_fields_set:
        seconds = min(seconds, agent.hold)
    return seconds - (hook.additions.waited if hook.additions else 0)


def build_receipt(resolved: ResolvedCall, made: HookCall) -> Receipt:
    """Return the call's unsaved receipt, with a fingerprint that its retry shares."""
    receipt = admit.build_receipt(resolved)
    if not validation.too_deep(made.arguments):
        receipt.fingerprint = encryption.fingerprint([resolved.tool_key, made.identity])
    return receipt


def start_changes(manifest: Manifest) -> Json:
    """Return what changes on a receipt when the application may run its call. No process owns such a call."""
    now = timezone.now()
    return {"attempt": 1, "due_at": None, "started_at": now, "deadline_at": now + timedelta(seconds=manifest.deadline)}


async def _receipt_waited_for(hook: Hook, new: Receipt) -> Receipt | None:
    """Return the receipt that an earlier request of this same hook was waiting for."""
    if not (hook.additions and hook.additions.receipt):
        return None
    earlier = await concurrency.run_db(receipts.find, hook.additions.receipt)
    is_same = (earlier.session_id, earlier.fingerprint) == (new.session_id, new.fingerprint)
    has_been_reported = earlier.attempt and not earlier.is_open
    return earlier if is_same and not has_been_reported else None


async def _authorize_and_admit(resolved: ResolvedCall, made: HookCall) -> Receipt:
    while True:
        async with resolved.call.admission_turn(resolved.session):
            receipt = await resolved.call.off_loop_if_large(resolved.session, build_receipt, resolved, made)
            request = await _authorize(resolved, receipt)
            admitted = await group_commit.commit_locked(request.locks, functools.partial(_admit, request))
        if isinstance(admitted, Receipt):
            spans.describe(admitted, None)
            return admitted
        resolved.over_budget = admitted.rules


async def _authorize(resolved: ResolvedCall, receipt: Receipt) -> AdmissionRequest:
    session = resolved.session
    if resolved.refusal or resolved.manifest is None:
        return AdmissionRequest(receipt, session, refusal=resolved.refusal)
    attempt = Attempt(receipt, resolved.manifest, resolved.call.arguments, await snapshot_store.get_recent())
    attempt.over_budget = resolved.over_budget
    decision = await admit.decide_with_span(attempt)
    await resolved.call.off_loop_if_large(session, admit.record_decision, attempt, decision, None)
    if decision.refusal:
        return AdmissionRequest(receipt, session, refusal=decision.refusal)
    if decision.outcome == Outcome.ALLOW:
        vars(receipt).update(start_changes(attempt.manifest), state=State.RUNNING)
    request = await resolved.call.off_loop_if_large(session, admit.admission_request, attempt, session, decision)
    # A hook's call has no later check, and a large one may have waited for its thread since it was decided.
    later = await authorization.decide_again(attempt) if receipt.state == State.RUNNING else None
    if later and (refusal := authorization.refusal_to_send(attempt, later)):
        return AdmissionRequest(receipt, session, refusal=refusal)
    return request


def _admit(request: AdmissionRequest) -> Receipt | OverBudget:
    """Store the receipt, unless the call is a retry of one that waits, or its hook has fired twice."""
    receipt = request.receipt
    if not request.refusal:
        identical = Receipt.objects.filter(
            state__in=receipt_states.OPEN, session=request.session, via=Via.HOOK, fingerprint=receipt.fingerprint
        )
        for earlier in sorted(identical.exclude(id=receipt.id), key=lambda one: (one.state == State.HELD, one.id)):
            if earlier.state == State.RUNNING:
                has_same_id = bool(receipt.call_id) and earlier.call_id == receipt.call_id
                # Some models reuse ids, so time counts too. An approved call is let through only once.
                is_repeat = has_same_id and receipt.created_at - earlier.created_at < FIRES_TWICE_WITHIN
                is_repeat = is_repeat and len(receipt.call_id) >= limits.SHORTEST_CALL_ID and not earlier.approver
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

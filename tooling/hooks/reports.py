"""Record what an application says has happened: a tool's outcome, a prompt, or a call made during an outage."""

from datetime import UTC, datetime, timedelta

from django.db.models import Q
from django.utils import timezone

from tooling.approvals.decisions import HOOK_APPROVAL_LIFE
from tooling.calls import authorization, result_processing
from tooling.calls.call import CallingKey
from tooling.config import snapshot_store
from tooling.core import jsontext, receipt_states
from tooling.core.authorization import Refusal
from tooling.core.config_schema import UpstreamSpec
from tooling.core.hooks.payloads import Hook, Outage
from tooling.core.jsontext import Json
from tooling.core.python_tools import text_result
from tooling.core.receipt_states import State
from tooling.hooks import before_tool, resolution
from tooling.ledger import admission, events, receipts
from tooling.ledger.admission import AdmissionRequest
from tooling.models import Conversation, Event, Receipt
from tooling.models.ledger import Via
from tooling.runtime import batches, clock, concurrency, group_commit, large_values, secret_values
from tooling.upstreams.drivers import Attempt

PROMPT_CHARACTERS = 20_000
BATCH = 500
_BY_CLIENT = {"reported_by": "client"}


def _outage_data(outage: Outage | None) -> Json:
    return {"outage_at": datetime.fromtimestamp(outage.at, UTC).isoformat(timespec="seconds")} if outage else {}


async def settle(conversation: Conversation, hook: Hook) -> Receipt | None:
    """Settle the receipt of the call that an after-hook reports on, and return it, if there is one."""
    receipt = await concurrency.run_db(
        _find_reported, conversation, await resolution.pairing_id(conversation.session, hook)
    )
    if receipt is None:
        return None
    state = State.FAILED if hook.has_failed else State.SUCCEEDED
    data = _BY_CLIENT | _outage_data(hook.outage)

    def store(changes: Json) -> Receipt:
        settled = receipts.transition(receipt, state, data=data, **changes) if receipt.is_open else None
        if settled is None and Receipt.objects.filter(id=receipt.id, state=State.UNREPORTED).exists():
            events.record("call.late_outcome", data | {"outcome": state, "sent": True}, receipt_id=receipt.id)
        return settled or receipt

    with large_values.attempting(large_values.caller_behind(receipt)):
        return await group_commit.commit(store, await _outcome_changes(receipt, conversation, hook))


def _find_reported(conversation: Conversation, pairing_id: str) -> Receipt | None:
    """Return the newest call that the hook can be about. An older identical one was probably declined locally."""
    calls = Receipt.objects.filter(client_call_id=pairing_id, session=conversation.pk, via=Via.HOOK)
    return calls.filter(state__in=(State.RUNNING, State.UNREPORTED)).order_by("state", "-id").first()


async def _outcome_changes(receipt: Receipt, conversation: Conversation, hook: Hook) -> Json:
    """Return the fields that the report sets. The result's text is among them only with `keep_results`."""
    changes: Json = {}
    if hook.has_failed:
        changes = {"error_code": "tool_error", "error_message": "The application reported that this call failed."}
    snapshot = await snapshot_store.get_recent()
    spec = snapshot.upstreams.get(receipt.upstream)
    manifest = await snapshot_store.manifest(receipt.manifest_id)
    if spec and spec.keep_results and manifest and hook.result is not None:
        text = hook.result if isinstance(hook.result, str) else (await large_values.encode(hook.result)).decode()
        attempt = Attempt(receipt, manifest, (await resolution.call_of(conversation, hook)).arguments, snapshot)
        attempt.masks = await _masks(attempt)
        changes["stored"] = await result_processing.process_result(attempt, text_result(text, error=hook.has_failed))
        changes |= result_processing.masked_changes(attempt)
    return changes


async def _masks(attempt: Attempt) -> frozenset[str]:
    """Return the kinds to mask in a reported result. If the call would now be refused, no condition narrows them."""
    rules = attempt.snapshot.rules_for_key(attempt.receipt.agent, attempt.receipt.tool_key)
    kinds: frozenset[str] = frozenset(kind for rule in rules for kind in rule.spec.mask)
    if not kinds:
        return kinds
    decision = await authorization.decide(attempt)
    return kinds if decision.refusal else decision.masks


async def record_prompt(conversation: Conversation, hook: Hook, spec: UpstreamSpec | None) -> None:
    """Put a prompt on the session's timeline. Its text is kept only with `keep_prompts`."""
    data = {"characters": len(hook.prompt), "from_person": hook.is_from_person, **_outage_data(hook.outage)}
    if spec and spec.keep_prompts:
        redact = secret_values.redactor(await snapshot_store.get_recent()).text
        caller = large_values.caller_behind(conversation.session)
        redacted = await large_values.run_if_large(caller, hook.prompt, redact, hook.prompt)
        data["text"] = jsontext.storable(redacted, PROMPT_CHARACTERS)
    if hook.outage:
        data["outage_id"] = hook.outage.id

    def store() -> None:
        earlier = Event.objects.filter(session_id=conversation.pk, kind="session.prompted")
        if not (hook.outage and data in earlier.values_list("data", flat=True)):
            events.record("session.prompted", data, session_id=conversation.pk)

    await group_commit.commit(store)


async def record_outage_call(conversation: Conversation, hook: Hook, key: CallingKey) -> Receipt:
    """Give a receipt to a call that `toolcrib hook` decided by itself, because it could not reach the gateway."""
    assert hook.outage
    made = await resolution.call_of(conversation, hook)
    resolved = await resolution.resolve(conversation.session, hook, made, key)
    receipt = await resolved.call.off_loop_if_large(resolved.session, before_tool.build_receipt, resolved, made)
    receipt.idempotency_key = f"outage:{hook.outage.id}"
    data = _outage_data(hook.outage)
    refusal = Refusal("gateway_unreachable", "The hook could not reach the gateway, and denied this call.", data=data)
    if not hook.outage.ran:
        return await group_commit.commit(_store_outage_call, AdmissionRequest(receipt, resolved.session, None, refusal))
    data["would_have"] = "deny"
    if resolved.manifest:
        vars(receipt).update(before_tool.start_changes(resolved.manifest))
    else:
        receipt.attempt, receipt.started_at, receipt.deadline_at = 1, receipt.created_at, receipt.created_at
    if resolved.manifest and not resolved.refusal:
        decision = await authorization.decide(Attempt(receipt, resolved.manifest, made.arguments, resolved.snapshot))
        data |= {"would_have": decision.outcome, "would_rule": decision.ruling.rule.name if decision.ruling else ""}
    receipt.state = State.RUNNING
    return await group_commit.commit(_store_outage_call, AdmissionRequest(receipt, resolved.session), data)


def _store_outage_call(request: AdmissionRequest, data: Json | None = None) -> Receipt:
    receipt = request.receipt
    own = Receipt.objects.filter(session=request.session, via=Via.HOOK)
    if recorded := own.filter(idempotency_key=receipt.idempotency_key).first():
        return recorded
    # The gateway may have taken the call, with an answer that never reached the hook.
    identical = own.filter(client_call_id=receipt.client_call_id, fingerprint=receipt.fingerprint, idempotency_key=None)
    taken = identical.filter(state__in=receipt_states.OPEN).order_by("id").last()
    if refusal := request.refusal:
        is_running = taken and taken.state == State.RUNNING
        ended = taken and is_running and receipts.transition(taken, State.REFUSED, data=refusal.data, **refusal.changes)
        return ended or admission.create_refused(receipt, refusal)
    if taken and taken.state == State.RUNNING:
        return taken
    if taken:
        message = f"It ran during an outage, so there is nothing left to decide. See {receipt.link} ."
        receipts.transition(taken, State.CANCELLED, error_code="cancelled", error_message=message)
    return receipts.create(receipt, None, data)


def end_overdue() -> None:
    """End the calls whose report has not come in time, and the approvals that no retry has used."""
    now = timezone.now()
    calls = Receipt.objects.filter(via=Via.HOOK)
    suspect = calls.filter(Q(deadline_at__lt=now) | Q(started_at__gt=now), state=State.RUNNING)
    overdue = [
        receipt
        for receipt in suspect.order_by("deadline_at")[:BATCH]
        if receipt.deadline_at and clock.seconds_left(receipt.started_at or now, receipt.deadline_at) < 0
    ]
    batches.run(overdue, lambda receipt: receipts.transition(receipt, State.UNREPORTED))
    message = "It was approved, but the agent did not make the call again in time, so it did not run."
    approved = calls.filter(state=State.QUEUED)
    outlasting = approved.filter(due_at__gt=now + HOOK_APPROVAL_LIFE + timedelta(seconds=clock.SKEW_SECONDS))
    if outlasting.exists():  # The clock was set back.
        outlasting.update(due_at=now + HOOK_APPROVAL_LIFE)
    batches.run(
        approved.filter(due_at__lt=clock.ago(HOOK_APPROVAL_LIFE) + HOOK_APPROVAL_LIFE)[:BATCH],
        lambda receipt: receipts.transition(receipt, State.EXPIRED, error_code="expired", error_message=message),
    )

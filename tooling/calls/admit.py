"""Authorize a new call, build its receipt, and commit it."""

import asyncio
import functools
from datetime import timedelta

from django.utils import timezone

from tooling.calls import authorization, execution, log_context, redacted_copies
from tooling.calls.call import Accepted, Call
from tooling.calls.resolution import CALL_TOOL, ResolvedCall
from tooling.core import ids, jsontext, limits, validation
from tooling.core.approval_record import Approval
from tooling.core.authorization import Decision, Outcome, Refusal
from tooling.core.errors import AttemptError, Conflict, Unavailable
from tooling.core.jsontext import Json
from tooling.core.receipt_states import Effect, State
from tooling.ledger import admission, answer_tracking, receipts
from tooling.ledger.admission import AdmissionRequest, OverBudget
from tooling.models import Receipt, Session
from tooling.runtime import concurrency, encryption, group_commit, secret_values
from tooling.telemetry import spans
from tooling.upstreams import connections, drivers, personal
from tooling.upstreams.drivers import Attempt

TOOL_NAME_CHARACTERS = 128


async def authorize_new_call(resolved: ResolvedCall) -> tuple[AdmissionRequest, Attempt | None]:
    """Decide the call and run its precheck. Return what to commit and, unless it is refused, what to run."""
    session = resolved.session
    secret_values.open_scope(resolved.call.secrets)
    connection = await _find_connection(resolved)  # This comes first, so that the receipt masks the person's secrets.
    receipt = await resolved.call.off_loop_if_large(session, build_receipt, resolved)
    log_context.working_on(receipt, {} if resolved.refusal else resolved.call.arguments)
    if resolved.refusal or resolved.manifest is None:
        return AdmissionRequest(receipt, session, refusal=resolved.refusal), None

    attempt = Attempt(
        receipt, resolved.manifest, resolved.call.arguments, resolved.snapshot, over_budget=resolved.over_budget
    )
    decision = await decide_with_span(attempt)
    if not decision.refusal and (refusal := _check_connection(attempt, connection, decision)):
        decision = decision._replace(refusal=refusal)
    evidence = None
    if not decision.refusal:
        # A plain read may simply be made again. Any other call may be a re-send, even one that its precheck refuses.
        if decision.asks or receipt.effect != Effect.READ:
            answer_tracking.start(receipt)
        try:
            evidence = await drivers.for_manifest(attempt.manifest).precheck(attempt)
        except AttemptError as error:
            decision = decision._replace(refusal=Refusal(error.code, redacted_copies.finding(attempt, str(error))))
        else:
            if not authorization.is_recent(attempt):  # The precheck was slow.
                decision = await authorization.decide_again(attempt) or decision

    await resolved.call.off_loop_if_large(session, record_decision, attempt, decision, evidence)
    if decision.refusal:
        return AdmissionRequest(receipt, session, refusal=decision.refusal), None
    if decision.outcome == Outcome.ASK:
        answer_tracking.start(receipt)
    else:
        await _assign_to_process(attempt)
    return await resolved.call.off_loop_if_large(session, admission_request, attempt, session, decision), attempt


async def decide_with_span(attempt: Attempt) -> Decision:
    with spans.rules() as span:
        decision = await authorization.decide(attempt)
        if decision.ruling:
            spans.ruled(span, decision.ruling)
    return decision


def admission_request(attempt: Attempt, session: Session, decision: Decision) -> AdmissionRequest:
    """Return what to commit for a call that was not refused."""
    receipt = attempt.receipt
    return AdmissionRequest(
        receipt,
        session,
        None if receipts.is_sent_once(receipt) else encryption.encrypt_json(attempt.arguments, receipt.id),
        rates=decision.rates,
        unknown_blocks=attempt.snapshot.agents[session.agent].on_unknown == "block",
        charges=decision.charges,
        over_budget=attempt.over_budget,
    )


async def _find_connection(resolved: ResolvedCall) -> personal.Found | AttemptError | None:
    """Return the person's connection or why there is none, or None if the tool's upstream is not `per_person`."""
    upstream = resolved.tool_key.partition("/")[0]
    if not personal.is_per_person(resolved.snapshot, upstream):
        return None
    try:
        return await personal.require(resolved.snapshot, upstream, resolved.session.person)
    except AttemptError as error:
        return error


def _check_connection(
    attempt: Attempt, found: personal.Found | AttemptError | None, decision: Decision
) -> Refusal | None:
    """Refuse a call that has no credentials. Rejected ones are tried again, but not at the cost of an approval."""
    if isinstance(found, personal.Found) and found.row.rejected_at and decision.outcome == Outcome.ASK:
        found = personal.NotConnected(attempt.receipt.upstream, found.route.person, rejected=True)
    return Refusal(found.code, str(found)) if isinstance(found, AttemptError) else None


def build_receipt(resolved: ResolvedCall) -> Receipt:
    """Return the unsaved receipt of a refused call. `record_decision` changes it for one that is not refused."""
    session = resolved.session
    call = resolved.call
    manifest = resolved.manifest
    name = jsontext.storable(call.tool, TOOL_NAME_CHARACTERS)
    if resolved.tool_key in ("", CALL_TOOL):
        redacted = redacted_copies.arguments_by_tool_name(resolved.snapshot, name, call.arguments)
    else:
        redacted = redacted_copies.arguments(resolved.snapshot, resolved.tool_key, call.arguments)
    is_readable = not resolved.refusal or not validation.too_deep(call.arguments)
    return receipts.build_receipt(
        id=ids.new("rcp"),
        session_id=session.id,
        revision=session.revision,
        parent=call.parent,
        agent=session.agent,
        user=session.user or None,
        person=session.person or None,
        via=call.via,
        tool=name if resolved.tool_key else secret_values.redactor(resolved.snapshot).text(name),
        tool_key=resolved.tool_key,
        manifest_id=manifest.id if manifest else "",
        effect=manifest.effect if manifest else "",
        idempotency_key=call.idempotency_key,
        call_id=jsontext.storable(call.call_id, limits.LABEL_CHARACTERS),
        fingerprint=encryption.fingerprint([resolved.tool_key or name, call.arguments if is_readable else None]),
        traceparent=spans.traceparent(),
        key_id=call.made_by.id,
        key_label=call.made_by.label,
        by_session_token=call.made_by.by_session_token,
        arguments=redacted,
        encoded_arguments=(redacted, jsontext.encode(redacted)) if call.is_large else None,
        client_call_id=call.client_call_id,
        resend_scope=session.resend_scope,
        state=State.REFUSED,
    )


def record_decision(attempt: Attempt, decision: Decision, evidence: Json | None) -> None:
    """Put the deciding rule on the unsaved receipt and, unless the call is refused, its approvals and any wait."""
    receipt = attempt.receipt
    if attempt.trace:
        receipt.provenance = attempt.trace.record(receipt.arguments)
    if decision.ruling:
        receipt.rule = decision.ruling.rule.name
        receipt.rule_version = decision.ruling.rule.version
    if decision.refusal:
        return
    if decision.asks or decision.waived:
        receipt.approval = Approval(
            needs=decision.needs,
            votes=[],
            waived=[rule.name for rule in decision.waived],
            evidence=redacted_copies.finding(attempt, evidence),
        )
    if decision.outcome == Outcome.ASK:
        receipt.state = State.HELD
        receipt.created_at = timezone.now()  # The wait starts after the rules and the precheck.
        receipt.due_at = receipt.created_at + timedelta(seconds=decision.expires)


async def _assign_to_process(attempt: Attempt) -> None:
    """Make the unsaved receipt running here, or queued for the process that owns its connection."""
    receipt = attempt.receipt
    owner_process = await connections.owner_process(attempt.snapshot, receipt.upstream, receipt.session_id)
    if owner_process == concurrency.PROCESS:
        vars(receipt).update(execution.claim_changes(attempt), state=State.RUNNING)
    else:
        vars(receipt).update(state=State.QUEUED, owner=owner_process, due_at=receipt.created_at)


async def commit(request: AdmissionRequest, call: Call) -> Accepted | OverBudget:
    """Store the receipt, or find the earlier one that the call re-sends. If this raises, the call will never run."""
    receipt = request.receipt
    execution.active.attach_client(receipt.id, call.client)
    concurrency.fault_point("before_accept")
    while (admitted := await _try_to_commit(request)) is None:
        await asyncio.sleep(0.1)
        refuse_if_stopping(call)  # During shutdown we no longer expire dead peers, so this wait could last for ever.
    if isinstance(admitted, OverBudget):
        return admitted
    concurrency.fault_point("after_accept")
    if admitted.id == receipt.id:
        spans.describe(admitted, request.refusal and request.refusal.data)
        return Accepted(admitted)
    if admitted.fingerprint != receipt.fingerprint and not _is_same_by_name(admitted, call):
        raise Conflict(f"That idempotency key was used for {admitted.id}, with another tool or other arguments.")
    execution.active.attach_client(admitted.id, call.client)
    spans.joined(admitted)
    return Accepted(admitted, is_duplicate=True, is_replay=call.idempotency_key is None and not admitted.is_open)


async def _try_to_commit(request: AdmissionRequest) -> Receipt | OverBudget | None:
    await answer_tracking.flush()
    try:
        with answer_tracking.admitting(request.receipt):
            return await group_commit.commit_locked(request.locks, functools.partial(admission.admit, request))
    except group_commit.CommitOutcomeUnknown:
        concurrency.spawn(group_commit.commit_with_retry(_withdraw, request.receipt.id))
        raise


def _withdraw(receipt_id: str) -> None:
    """End a receipt that may have been stored although its caller was told that nothing ran."""
    message = "The database became unavailable as this call was accepted, so it did not run."
    for receipt in Receipt.objects.filter(id=receipt_id).exclude(state=State.REFUSED):
        if receipt.step:  # Another process has gone on with it, so all that we can do is recognise a re-send.
            answer_tracking.set_undelivered(receipt_id)
        elif receipt.state == State.RUNNING:
            receipts.transition(receipt, State.FAILED, error_code="upstream_error", error_message=message)
        else:
            receipts.transition(receipt, State.CANCELLED, error_code="cancelled", error_message=message)


def _is_same_by_name(earlier: Receipt, call: Call) -> bool:
    """Return whether the call re-sends `earlier`, although after a refresh its name leads to another tool or none."""
    if earlier.tool != call.tool or validation.too_deep(call.arguments):
        return False
    return earlier.fingerprint == encryption.fingerprint([earlier.tool_key or earlier.tool, call.arguments])


def refuse_if_stopping(call: Call) -> None:
    """Raise Unavailable during shutdown, except for the inner call of a script that is being finished."""
    if concurrency.stopping.is_set() and not call.parent:
        raise Unavailable("The gateway is shutting down, so nothing was run. Try again shortly.")

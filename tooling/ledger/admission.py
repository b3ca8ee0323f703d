"""Admit a call: the checks that depend on other receipts, and so run in the transaction that writes this one."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from tooling.core import limits, receipt_states
from tooling.core.authorization import Refusal
from tooling.core.budgets import Charge
from tooling.core.errors import Conflict
from tooling.core.receipt_states import State
from tooling.core.rules import Rule
from tooling.ledger import answer_tracking, counters, events, receipts
from tooling.models import Receipt, Session
from tooling.runtime import group_commit, sql
from tooling.telemetry import metrics

DENIAL_WINDOW = timedelta(minutes=5)
REFUSED_ARGUMENT_CHARACTERS = 2000

_ANY_UNKNOWN = "SELECT 1 FROM tooling_receipt WHERE state = 'unknown' AND agent = %s LIMIT 1"


class AdmissionRequest(NamedTuple):
    receipt: Receipt  # unsaved, and filled in as it will be stored unless it is refused
    session: Session
    arguments: bytes | None = None  # unredacted and encrypted
    refusal: Refusal | None = None
    rates: Sequence[Rule] = ()
    unknown_blocks: bool = True  # whether an unknown outcome blocks the session's further writes
    charges: Sequence[Charge] = ()
    over_budget: frozenset[str] = frozenset()  # the rules whose budgets the receipt already asks about

    @property
    def locks(self) -> set[str]:
        names = counters.names_of(self.rates, self.charges, self.receipt, self.session)
        if self.receipt.state == State.HELD:
            names.add(f"held calls of {self.receipt.agent}/{self.session.person}")
        return names


class OverBudget(NamedTuple):
    """Nothing was stored: the call would pass these rules' budgets, and must be authorized again as such."""

    rules: frozenset[str]


def admit(request: AdmissionRequest) -> Receipt | OverBudget | None:
    """Store the new receipt and return it, or return the earlier one that this call re-sends.

    None means that an identical call's caller may still be waiting in another process. Try again shortly.
    """
    receipt = request.receipt
    if group_commit.writer.unconfirmed and (written := Receipt.objects.filter(id=receipt.id).first()):
        return written
    if receipt.idempotency_key is not None:
        if earlier := _find_by_key(receipt):
            return earlier
    elif receipt.waiting_process:
        duplicate_id = answer_tracking.find_by_client_call_id(receipt) if receipt.client_call_id else None
        if duplicate_id is None and (duplicates := answer_tracking.find_duplicates(receipt)):
            duplicate_id, may_be_delivered = duplicates[0]
            if may_be_delivered:  # That process's next heartbeat, or its death, will tell.
                return None
        if duplicate_id:
            events.record("call.resent", {"session": receipt.session_id}, receipt_id=duplicate_id)
            return Receipt.objects.get(id=duplicate_id)
    refusal = (
        request.refusal
        or check_unreconciled(receipt, request.session, request.unknown_blocks)
        or _check_recent_denial(receipt)
        or _check_held_limit(receipt)
    )
    return create_refused(receipt, refusal) if refusal else _count_and_create(request)


def _count_and_create(request: AdmissionRequest) -> Receipt | OverBudget:
    receipt = request.receipt
    if not (request.rates or request.charges):
        return receipts.create(receipt, request.arguments)
    count = counters.BudgetCount(request.charges, receipt, request.session)
    if refusal := count.refusal:
        return create_refused(receipt, refusal)
    if unasked := {overrun.rule.name for overrun in count.overruns} - request.over_budget:
        return OverBudget(request.over_budget | unasked)
    if refusal := counters.count_rates(request.rates, receipt, request.session):
        return create_refused(receipt, refusal)
    count.store()
    return receipts.create(receipt, request.arguments)


def _find_by_key(receipt: Receipt) -> Receipt | None:
    statement = (
        "SELECT id FROM tooling_receipt WHERE session_id = %s AND idempotency_key = %s"
        " UNION ALL SELECT NULL FROM tooling_spentkey WHERE session_id = %s AND key = %s"
    )
    key = receipt.session_id, receipt.idempotency_key
    for (earlier_id,) in sql.direct(statement, *key, *key).fetchall():
        if earlier_id is None:
            raise Conflict("That idempotency key was used for a call whose receipt was pruned. Nothing was run.")
        return Receipt.objects.get(id=earlier_id)
    return None


def create_refused(receipt: Receipt, refusal: Refusal) -> Receipt:
    """Store the unsaved receipt as refused."""
    arguments = receipt.arguments
    text = receipts.arguments_text(receipt)
    if len(text) > REFUSED_ARGUMENT_CHARACTERS:
        arguments = {"[start]": text[:REFUSED_ARGUMENT_CHARACTERS]}
    refused = receipts.changed(
        receipt,
        state=State.REFUSED,
        arguments=arguments,
        attempt=0,
        finished_at=timezone.now(),
        **dict.fromkeys(("approval", "owner", "due_at", "started_at", "deadline_at")),
        **answer_tracking.for_refusal(),
        **refusal.changes,
    )
    return receipts.create(refused, None, refusal.data)


def check_unreconciled(receipt: Receipt, session: Session, blocks_session: bool) -> Refusal | None:
    """Refuse a write if the same call, or with `blocks_session` any write of its session, has an unknown outcome."""
    if receipt.effect not in receipt_states.WRITES:
        return None
    fingerprint = receipt.edited_fingerprint or receipt.fingerprint
    owner = receipt.agent, session.person
    # The calls of a batch were all made before it began, so one look serves them all.
    if not sql.read_once((_ANY_UNKNOWN, receipt.agent), lambda: sql.rows_before_batch(_ANY_UNKNOWN, receipt.agent)):
        return None
    lineage = (session.id, *session.ancestors) if blocks_session else ()
    values = [part for value in (fingerprint, fingerprint, *lineage) for part in (*owner, value)]
    found = sql.rows_before_batch(_find_unknown(len(lineage)), *values)
    if not found:
        return None
    [(unknown_id, column)] = found
    subject = "An earlier write of this session" if column == "session_id" else "The same call"
    message = (
        f"{subject} has an unknown outcome, so this one was not sent. Reads still work. "
        f"Ask a person to reconcile it at {Receipt(id=unknown_id).link}"
    )
    return Refusal("unreconciled", message, data={"unknown": unknown_id})


@functools.cache
def _find_unknown(sessions: int) -> str:
    """Return a statement that looks up one value in one index at a time, and stops at the first match."""
    select = (
        "SELECT id, '{0}' FROM tooling_receipt"
        " WHERE state = 'unknown' AND agent = %s AND COALESCE(person, '') = %s AND {0} = %s"
    )
    columns = ("fingerprint", "edited_fingerprint", *["session_id"] * sessions)
    return " UNION ALL ".join(map(select.format, columns)) + " LIMIT 1"


def _check_recent_denial(receipt: Receipt) -> Refusal | None:
    """Refuse to hold a call that a person has just denied."""
    if receipt.state != State.HELD:
        return None
    denials = Receipt.objects.filter(state=State.DENIED, finished_at__gt=timezone.now() - DENIAL_WINDOW)
    for denied in denials.filter(fingerprint=receipt.fingerprint, resend_scope=receipt.resend_scope)[:1]:
        message = f"{denied.error_message.rstrip('.')}. Nobody is asked about the same call again for 5 minutes."
        return Refusal("denied", message, data={"denied": denied.id})
    return None


def _check_held_limit(receipt: Receipt) -> Refusal | None:
    """Refuse to hold a call if its agent, or its person's use of that agent, has too many held already."""
    if receipt.state != State.HELD:
        return None
    statement = "SELECT COUNT(*) FROM tooling_receipt WHERE state = 'held' AND agent = %s AND person "
    if receipt.person:
        [(held,)] = sql.direct(statement + "= %s", receipt.agent, receipt.person).fetchall()
    else:
        [(held,)] = sql.direct(statement + "IS NULL", receipt.agent).fetchall()
    if held < limits.HELD_CALLS:
        return None
    message = (
        f"{limits.holder(receipt.agent, receipt.person)} is at its limit of {limits.HELD_CALLS:,} calls that wait for"
        " approval, so this one was not held and did not run. Wait until some are decided, or cancel them."
    )
    transaction.on_commit(functools.partial(metrics.limit_refusals.add, receipt.agent, "held_calls"))
    return Refusal("limit_exceeded", message, data={"limit": "held_calls"})

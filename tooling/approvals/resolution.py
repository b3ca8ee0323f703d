"""End a call that gets no decision: cancel it, refuse it once its key has ended, or reconcile its unknown outcome."""

from collections.abc import Iterable
from contextlib import suppress

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from tooling.accounts import ownership
from tooling.approvals import eligibility, locking
from tooling.calls import execution
from tooling.core import receipt_states
from tooling.core.approval_record import Reconciliation
from tooling.core.authorization import KEY_HAS_ENDED
from tooling.core.errors import Conflict, Forbidden, NotFound, RequestError
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.ledger import receipts
from tooling.models import Credential, Person, Receipt, Session
from tooling.models.ledger import Via
from tooling.models.sessions import SessionKind
from tooling.runtime import batches, concurrency
from tooling.upstreams import drivers


def cancel(receipt_id: str, actor: str = "", why: str = "Its caller cancelled this call.") -> Receipt:
    """Cancel a waiting call, or stop a running read. With no `actor`, the agent itself cancels."""
    with locking.locked(receipt_id) as receipt:
        if not receipt.is_open:
            raise Conflict(f"This call is already {receipt.state}.")
        if receipt.via == Via.HOOK and not receipt.can_be_cancelled:
            raise Conflict("The application runs this call itself, so the gateway cannot stop it.")
        if not receipt.can_be_cancelled:
            raise Conflict("This write has been sent. It is left to finish, so that its outcome is known.")
        for inner_id, state in Receipt.objects.filter(parent=receipt_id).values_list("id", "state"):
            if state in receipt_states.WAITING:
                with suppress(Conflict):  # It has just been sent.
                    cancel(inner_id, actor, "Its script was cancelled.")
        transaction.on_commit(lambda: concurrency.loop().call_soon_threadsafe(execution.active.stop, receipt_id))
        if receipt.parked:
            driver = drivers.for_manifest(locking.manifest_of(receipt))
            handle = receipts.decrypt_payload(receipt_id, "handle")  # The transition deletes it.
            transaction.on_commit(lambda: concurrency.spawn_threadsafe(driver.cancel(receipt, handle)))
        why = locking.clean_note(why[: locking.NOTE_CHARACTERS])
        if receipt.in_doubt:
            why += " An earlier attempt may have run."
        cancelled = _mark_cancelled(receipt, actor, why)
        assert cancelled, "the row is locked"
        return cancelled


def cancel_waiting(receipt_ids: Iterable[str], actor: str, why: str) -> int:
    """Cancel these held and queued calls in batches, and return how many were cancelled."""
    note = locking.clean_note(why[: locking.NOTE_CHARACTERS])

    def cancel_one(receipt_id: str) -> bool:
        for receipt in Receipt.objects.raw("SELECT * FROM tooling_receipt WHERE id = %s", [receipt_id]):
            # A call that has never started has nothing to stop, and no inner calls.
            if (
                receipt.state in receipt_states.WAITING
                and not receipt.attempt
                and _mark_cancelled(receipt, actor, note)
            ):
                return True
        with suppress(Conflict, NotFound):
            return bool(cancel(receipt_id, actor, why))
        return False

    return batches.run(sorted(receipt_ids), cancel_one)


def _mark_cancelled(receipt: Receipt, actor: str, note: str) -> Receipt | None:
    return receipts.transition(
        receipt, State.CANCELLED, actor=actor, data={"note": note}, error_code="cancelled", error_message=note
    )


def refuse_held_without_key(actor: str = "") -> int:
    """Refuse the held calls whose session, or an ancestor of it, has a revoked or expired key. Return how many."""
    held = Receipt.objects.filter(state=State.HELD)
    key_has_ended = Q(credential__revoked_at__isnull=False) | Q(credential__expires_at__lte=timezone.now())
    key_has_ended |= Q(credential__person__is_active=False)
    holders = Session.objects.filter(id__in=held.values("session_id"))
    lineages = dict(holders.filter(key_has_ended | Q(parent__isnull=False)).values_list("id", "ancestors"))
    members = {member for session_id, ancestors in lineages.items() for member in (session_id, *ancestors)}
    ended = set(Session.objects.filter(key_has_ended, id__in=members).values_list("id", flat=True))
    affected = [session_id for session_id, ancestors in lineages.items() if ended & {session_id, *ancestors}]
    ended_keys = Credential.objects.filter(Q(revoked_at__isnull=False) | Q(expires_at__lte=timezone.now()))
    by_ended_key = Q(session__kind=SessionKind.CONVERSATION, key_id__in=ended_keys.values("id"))

    def refuse(receipt_id: str) -> Receipt | None:
        receipt = held.select_for_update(no_key=True).filter(id=receipt_id).first()
        return receipt and locking.transition(
            receipt, State.REFUSED, actor=actor, error_code="not_granted", error_message=KEY_HAS_ENDED
        )

    return batches.run(sorted(held.filter(Q(session__in=affected) | by_ended_key).values_list("id", flat=True)), refuse)


def reconcile(receipt_id: str, person: Person, applied: bool, note: str) -> Receipt:
    """Record a person's finding of whether a write with an unknown outcome was applied."""
    shown = receipts.find(receipt_id)
    ownership.require_receipt(person, Right.RECONCILE, shown)
    if not eligibility.may_reconcile(shown, person):
        raise Forbidden("This call is not for its own person to decide. Ask an approver or an operator to settle it.")
    if not (note := locking.clean_note(note)):
        raise RequestError("Add a note that says how you know.")
    with locking.locked(receipt_id) as receipt:
        if earlier := (receipt.approval or {}).get("verdict"):
            if earlier["applied"] == applied:
                return receipt
            finding = "applied" if earlier["applied"] else "not applied"
            raise Conflict(f"{earlier['by']} has already said that this was {finding}.")
        if receipt.state != State.UNKNOWN:
            raise Conflict(f"Only an unknown outcome is reconciled, and this call is {receipt.state}.")
        verdict = Reconciliation(by=person.username, applied=applied, note=note)
        message = f"A person found that this call was not applied, so it is safe to make again. Their note: {note}"
        return locking.transition(
            receipt,
            State.SUCCEEDED if applied else State.FAILED,
            kind="call.reconciled",
            actor=person.username,
            data=verdict,
            approval=(receipt.approval or {}) | {"verdict": verdict},
            in_doubt=False,
            error_code="" if applied else receipt.error_code,
            error_message="" if applied else message,
        )

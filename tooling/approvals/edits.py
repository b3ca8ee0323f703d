"""An approver's edit of a held call's arguments."""

from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from django.utils import timezone

from tooling.approvals import locking
from tooling.calls import authorization, redacted_copies, resolution
from tooling.core import jsontext, redaction, visibility
from tooling.core.approval_record import Edit
from tooling.core.authorization import Decision, Refusal
from tooling.core.errors import AttemptError, RequestError
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.rules import Rule
from tooling.ledger import counters, receipts
from tooling.models import Person, Receipt
from tooling.runtime import concurrency, encryption, locks, secret_values
from tooling.upstreams import drivers, personal
from tooling.upstreams.drivers import Attempt


class CheckedEdit(NamedTuple):
    attempt: Attempt  # with the edited arguments
    decision: Decision
    new_rates: list[Rule]  # those that match the edit, and did not count the call before
    edit: Edit
    evidence: Any


def check(original: Attempt, edited: Json, person: Person, note: str) -> CheckedEdit | None:
    """Check an edit of the redacted arguments as a new call would be checked. Return None if it changes nothing."""
    receipt = original.receipt
    refusal = resolution.check_arguments(original.manifest, edited)
    if refusal and refusal.code == "limit_exceeded":
        raise RequestError(refusal.message)
    arguments = redaction.restore(edited, receipt.arguments, original.arguments)
    if not (changed := _changed_names(original.arguments, arguments)):
        return None
    if visibility.always_asks(original.manifest):
        raise RequestError("A dynamic tool is approved as its agent wrote it. Deny it with a note instead.")
    if original.manifest.is_hook:
        raise RequestError("The application runs its own tool as its agent wrote it. Deny it with a note instead.")
    if refusal := resolution.check_arguments(original.manifest, arguments):
        _, _, problems = refusal.message.partition("\n")
        raise RequestError(f"The edit does not fit the tool's schema:\n{problems}")

    # Earlier votes were for other arguments.
    attempt = replace(original, arguments=arguments, receipt=receipts.changed(receipt, approval=None))
    decision = concurrency.run(authorization.decide(attempt, fresh=True))
    _raise_if_refused(decision.refusal)
    counted = concurrency.run(authorization.decide(original)).rates
    try:
        evidence = concurrency.run(drivers.for_manifest(attempt.manifest).precheck(attempt))
    except AttemptError as error:
        raise RequestError(f"The tool refuses the edit: {redacted_copies.finding(attempt, str(error))}") from None

    earlier = receipt.approval.get("edit", {"changed": [], "original": receipt.arguments})
    changed = sorted({*secret_values.redactor(attempt.snapshot).value(changed), *earlier["changed"]})
    edit = Edit(by=person.username, note=note, changed=changed, original=earlier["original"])
    new_rates = [rule for rule in decision.rates if rule not in counted]
    return CheckedEdit(attempt, decision, new_rates, edit, redacted_copies.finding(attempt, evidence))


def _changed_names(before: Json, after: Json) -> list[str]:
    return [
        name
        for name in before | after
        if name not in before
        or name not in after
        or jsontext.canonical(before[name]) != jsontext.canonical(after[name])
    ]


def _raise_if_refused(refusal: Refusal | None) -> None:
    if refusal:
        raise RequestError(f"The edit is refused, and the request still waits. {refusal.message}")


def _count_anew(receipt: Receipt, decision: Decision, new_rates: list[Rule]) -> list[Rule]:
    """Count the edit in place of the original, or raise. Return the asks of the budgets that it passes."""
    locks.acquire(counters.names_of(new_rates, decision.charges, receipt, receipt.session))
    _raise_if_refused(counters.count_rates(new_rates, receipt, receipt.session))
    refusal, asks = counters.count_anew(decision.charges, receipt)
    _raise_if_refused(refusal)
    return asks


def record(receipt: Receipt, checked: CheckedEdit) -> Receipt:
    """Replace the locked receipt's arguments, under the rates, budgets, approvals and expiry that apply to the edit."""
    attempt, decision, new_rates, edit, evidence = checked
    assert decision.ruling and receipt.due_at
    asks = [*decision.asks, *_count_anew(receipt, decision, new_rates)]
    due_at = min([receipt.due_at, *(timezone.now() + timedelta(seconds=rule.spec.expires) for rule in asks)])
    needs = [rule.need(receipt.person or "") for rule in asks]
    version = receipt.version + 1
    redacted = redacted_copies.arguments(attempt.snapshot, receipt.tool_key, attempt.arguments)
    if personal.is_per_person(attempt.snapshot, receipt.upstream):
        # No scope knows the person's secrets here, and they may since have replaced those that the receipt masks.
        masked = redaction.masked_values(receipts.decrypt_payload(receipt.id, "arguments"), receipt.arguments)
        secrets = personal.secrets_of(attempt.snapshot, receipt.upstream, receipt.person)
        redacted = redaction.Redactor([*masked, *secrets]).strings(redacted)
    return locking.transition(
        receipt,
        State.HELD,
        kind="call.edited",
        actor=edit["by"],
        data={"version": version, "before": receipt.arguments, "after": redacted, "note": edit["note"]},
        payload={"arguments": encryption.encrypt_json(attempt.arguments, receipt.id)},
        approval=receipt.approval | {"edit": edit, "votes": [], "evidence": evidence, "needs": needs},
        version=version,
        provenance=attempt.trace and attempt.trace.record(redacted),
        arguments=redacted,
        edited_fingerprint=encryption.fingerprint([receipt.tool_key, attempt.arguments]),
        rule=decision.ruling.rule.name,
        rule_version=decision.ruling.rule.version,
        due_at=due_at,
    )

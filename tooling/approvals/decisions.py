"""Decide a held call: approve it, once or for longer, or deny it."""

import functools
import glob
import re
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from tooling import models
from tooling.accounts import ownership, users
from tooling.approvals import edits, eligibility, locking
from tooling.calls import authorization
from tooling.config import apply, snapshot_store
from tooling.core import rules, visibility
from tooling.core.approval_record import Vote
from tooling.core.errors import Conflict, RequestError
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.roles import Right, Role
from tooling.core.rules import Need
from tooling.core.snapshot import Manifest
from tooling.ledger import counters, events, receipts
from tooling.models import Grant, Person, Receipt
from tooling.models.ledger import Via
from tooling.runtime import concurrency, locks, task_queue
from tooling.upstreams.drivers import Attempt

HOOK_APPROVAL_LIFE = timedelta(minutes=15)


def approve(
    receipt_id: str,
    person: Person,
    *,
    note: str = "",
    arguments: Json | None = None,
    version: int | None = None,
    for_session: bool = False,
) -> Receipt:
    """Vote for the arguments of `version`, or for `arguments`, which are an edit of the redacted copy."""
    shown = receipts.find(receipt_id)
    ownership.require_receipt(person, Right.APPROVE, shown)
    note = locking.clean_note(note)
    eligibility.must_be_held(shown, version)

    # A precheck or a condition may be slow, so both run before the lock is taken.
    unredacted = receipts.decrypt_payload(receipt_id, "arguments") or {}
    attempt = Attempt(shown, locking.manifest_of(shown), unredacted, snapshot_store.get_fresh())
    edit = None
    if arguments is not None:
        eligibility.must_be_asked(shown.approval["needs"], person)
        edit = edits.check(attempt, arguments, person, note)
    decision = edit.decision if edit else concurrency.run(authorization.decide(attempt, fresh=True))

    with locking.locked(receipt_id) as receipt:
        eligibility.must_be_held(receipt, shown.version)
        refusal, live_needs = decision.refusal, decision.needs
        if edit:
            receipt = edits.record(receipt, edit)
        elif decision.charges and not refusal:  # A budget may have been added or tightened while the call waited.
            locks.acquire(counters.names_of((), decision.charges, receipt, receipt.session))
            refusal, asks = counters.count_anew(decision.charges, receipt)
            live_needs = [*live_needs, *(rule.need(receipt.person or "") for rule in asks)]
        needs = _merge_needs(receipt.approval["needs"], live_needs)
        if not edit:
            eligibility.must_be_asked(needs, person)
        if refusal:
            return locking.transition(
                receipt, State.REFUSED, actor=person.username, data=refusal.data, **refusal.changes
            )
        if eligibility.has_voted(receipt.approval, person):
            raise Conflict("You have already approved this request. It waits for other people.")
        if for_session:
            _grant(receipt, attempt.manifest, needs, person)
        return _vote(receipt, needs, person, note)


def _merge_needs(asked: list[Need], live: list[Need]) -> list[Need]:
    """Return both, so that a rule tightened since applies, and one loosened since does not lower what was asked."""
    return list(
        {
            (need["rule"], need["quorum"], need.get("over_budget"), *need["approvers"]): need
            for need in (*asked, *live)
        }.values()
    )


def _vote(receipt: Receipt, needs: list[Need], person: Person, note: str) -> Receipt:
    # An earlier vote counts only for the role and the groups that its voter still has.
    approvers = snapshot_store.get_fresh().approvers
    votes = [
        vote | {"groups": sorted(approvers[vote["by"]]) if vote["by"] in approvers else None}
        for vote in receipt.approval["votes"]
        if vote["by"] in approvers or vote["by"] == receipt.person
    ]
    votes.append(
        Vote(by=person.username, groups=eligibility.voting_groups(person), note=note, at=timezone.now().isoformat())
    )
    is_approved = not rules.unmet(needs, {vote["by"]: vote["groups"] for vote in votes})
    due_at = timezone.now() if is_approved else receipt.due_at
    if is_approved and receipt.via == Via.HOOK:  # Its hook starts it, or else the hook of its retry.
        due_at = timezone.now() + HOOK_APPROVAL_LIFE
    elif is_approved:
        transaction.on_commit(functools.partial(task_queue.enqueue, task_queue.Task.RUN_CALL, receipt.id))
    return locking.transition(
        receipt,
        State.QUEUED if is_approved else State.HELD,
        kind="call.approved" if is_approved else "call.voted",
        actor=person.username,
        data={"note": note, "version": receipt.version},
        approval=receipt.approval | {"needs": needs, "votes": votes},
        approver=person.username,
        due_at=due_at,
    )


def _grant(receipt: Receipt, manifest: Manifest, needs: list[Need], person: Person) -> None:
    if not eligibility.may_waive(needs, manifest, person):
        raise RequestError(
            "This call needs other people too, or an approval each time. It cannot be allowed for a session."
        )
    for need in needs:
        covers = {"session_id": receipt.session_id, "manifest_id": receipt.manifest_id, "rule_version": need["version"]}
        # Giving it again restarts its time.
        grant = Grant.objects.in_force().filter(rule=need["rule"], **covers).first()
        grant = grant or Grant(rule=need["rule"], tool=receipt.tool, **covers)
        grant.by, grant.at = person.username, timezone.now()
        grant.save(update_fields=["by", "at"] if grant.pk else None)
        data = {"grant": grant.pk, "tool": receipt.tool, "rule": need["rule"], "receipt": receipt.id}
        events.record("grant.made", data, actor=person.username, session_id=receipt.session_id)


def revoke_grant(grant: Grant, person: Person) -> None:
    """Withdraw an "allow for this session"."""
    if grant.session.person != person.username:
        users.require(person, Right.RECONCILE)  # approvers and operators alike
    with transaction.atomic():
        if not Grant.objects.filter(pk=grant.pk, revoked_at=None).update(revoked_at=timezone.now()):
            raise Conflict("That grant is already revoked.")
        data = {"grant": grant.pk, "tool": grant.tool, "rule": grant.rule}
        events.record("grant.revoked", data, actor=person.username, session_id=grant.session_id)


def always_allow(receipt_id: str, person: Person, *, note: str = "", version: int | None = None) -> Receipt:
    """Approve the call, and write a rule that lets its agent use its tool without asking."""
    users.require(person, Right.ADMINISTER)
    receipt = receipts.find(receipt_id)
    eligibility.must_be_held(receipt)
    if visibility.always_asks(locking.manifest_of(receipt)):
        raise RequestError("This tool needs a person's approval every time.")
    if named := [need["rule"] for need in receipt.approval["needs"] if need["rule"]]:
        raise RequestError(
            f"The rule {named[0]} asks for this call, and an ask beats any allow. Edit that rule instead."
        )
    approved = approve(receipt_id, person, note=note, version=version)
    if approved.state == State.QUEUED:
        full_name = snapshot_store.get_fresh().tools[receipt.tool_key].full_name
        name = re.sub(r"[^\w-]", "_", f"allow-{receipt.agent}-{receipt.tool}"[:56], flags=re.ASCII)
        if models.Rule.objects.filter(name=name).exists():
            name += f"-{receipt.id[-6:]}"
        rule = {"tools": [glob.escape(full_name)], "agents": [receipt.agent], "action": "allow"}
        apply.apply_edits({("rules", name): rule}, person.username)
    return approved


def deny(receipt_id: str, person: Person, note: str = "") -> Receipt:
    """End the request: one denial is enough. An admin may deny what only others may approve."""
    ownership.require_receipt(person, Right.APPROVE, receipts.find(receipt_id))
    note = locking.clean_note(note)
    message = "A person denied this call, so it did not run."
    if note:
        message += f" Their note: {note}"
    with locking.locked(receipt_id) as receipt:
        eligibility.must_be_held(receipt)
        if person.role != Role.ADMIN:
            eligibility.must_be_asked(receipt.approval["needs"], person)
        return locking.transition(
            receipt,
            State.DENIED,
            actor=person.username,
            data={"note": note},
            approver=person.username,
            error_code="denied",
            error_message=message,
        )

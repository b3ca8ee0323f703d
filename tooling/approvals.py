"""What people do to receipts: approve, edit, deny, cancel and reconcile.

A receipt's `approval` holds:
    needs     one {rule, version, quorum, approvers} for each `ask` that must be satisfied
    votes     one {by, groups, note, at} for each approval of the current arguments
    waived    the rules that a grant covered
    evidence  what the tool's precheck found
    edit      {by, note, changed, original}, once the arguments were edited
    verdict   {by, applied, note}, once it was reconciled
"""

import functools
import glob
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from tooling import configuration, dispatch, gateway, hints, people, permission, runtime, secrets, vault, worlds
from tooling.bindings import python
from tooling.bindings.job import Job
from tooling.core import ids, jsontext, lifecycle, redaction, rules, visibility
from tooling.core.errors import Conflict, Failure, Forbidden, NotFound, Problem
from tooling.core.jsontext import Json
from tooling.ledger import events, receipts
from tooling.ledger.admission import Refusal
from tooling.models import Grant, Person, Receipt
from tooling.models import Rule as RuleRow

NOTE_CHARACTERS = 2000


def find(receipt_id: str) -> Receipt:
    receipt = Receipt.objects.filter(id=receipt_id).first() if ids.ID.fullmatch(receipt_id) else None
    if receipt is None:
        raise NotFound("There is no such receipt.")
    return receipt


@contextmanager
def _locked(receipt_id: str) -> Iterator[Receipt]:
    find(receipt_id)
    with transaction.atomic():
        yield Receipt.objects.select_for_update(no_key=True).get(id=receipt_id)


def _move(receipt: Receipt, state: str, **changes: object) -> Receipt:
    moved = receipts.move(receipt, state, **changes)  # type: ignore[arg-type]
    assert moved, "the row is locked"
    return moved


def _clean(note: str) -> str:
    if len(note) > NOTE_CHARACTERS:
        raise Problem(f"The note is past the limit of {NOTE_CHARACTERS:,} characters.")
    return secrets.redactor(worlds.latest()).text(jsontext.storable(note.strip()))


def _must_be_held(receipt: Receipt) -> None:
    if receipt.state == "held" and receipt.due_at and receipt.due_at <= timezone.now():
        raise Conflict("This request has expired, so nothing was changed.")
    if receipt.state == "denied":
        raise Conflict(f"{receipt.approver} has already denied this request.")
    if receipt.state != "held":
        votes = (receipt.approval or {}).get("votes") if receipt.state not in ("expired", "cancelled") else None
        by = f"{' and '.join(vote['by'] for vote in votes)} approved it, and it" if votes else "It"
        raise Conflict(f"This call no longer waits for a decision. {by} is now {receipt.state}.")


def may_decide(receipt: Receipt, person: Person) -> bool:
    needs = (receipt.approval or {}).get("needs", ())
    return "approve" in person.rights and any(rules.may_vote(need, person.username, person.groups) for need in needs)


def _must_be_asked(needs: list[Json], person: Person) -> None:
    if needs and not any(rules.may_vote(need, person.username, person.groups) for need in needs):
        groups = sorted({group for need in needs for group in need["approvers"]})
        raise Forbidden(f"This request is for {' or '.join(groups)} to decide, which {person.username} is not among.")


def approve(
    receipt_id: str,
    person: Person,
    *,
    note: str = "",
    arguments: Json | None = None,
    version: int | None = None,
    for_session: bool = False,
) -> Receipt:
    """Vote for the arguments of `version`, or for `arguments`: an edit of the redacted copy."""
    people.require(person, "approve")
    note, shown = _clean(note), find(receipt_id)
    _must_be_held(shown)
    job = _job(shown)
    edit = _edit(job, arguments, person, note) if arguments is not None else {}
    with _locked(receipt_id) as receipt:
        _must_be_held(receipt)
        if receipt.version != (shown.version if version is None else version) or receipt.version != shown.version:
            raise Conflict(
                f"{receipt.approval['edit']['by']} has edited the arguments. Look at them again."
                if receipt.version > 1
                else "There is no such version of the arguments."
            )
        if refusal := _live_needs(job, receipt, edit):
            return _move(receipt, "refused", data=refusal.data, **refusal.changes)
        approval = receipt.approval | edit.pop("approval")
        _must_be_asked(receipt.approval["needs"] if "version" in edit else approval["needs"], person)
        if any(vote["by"] == person.username for vote in approval["votes"]):
            raise Conflict("You have already approved this request. It waits for other people.")
        if "version" in edit:
            data = {"version": edit["version"], "before": receipt.arguments, "after": edit["arguments"], "note": note}
            true = {"arguments": vault.lock(job.arguments, receipt.id)}
            receipt = _move(
                receipt,
                "held",
                kind="call.edited",
                actor=person.username,
                data=data,
                payload=true,
                approval=approval,
                **edit,
            )
        if for_session:
            _grant(job, approval["needs"], person)
        return _vote(receipt, approval, person, note)


def _job(receipt: Receipt) -> Job:
    manifest = worlds.manifests([receipt.manifest_id])[receipt.manifest_id]
    return Job(receipt, manifest, receipts.true_payload(receipt.id, "arguments") or {}, worlds.latest())


def _edit(job: Job, edited: Json, person: Person, note: str) -> Json:
    """Put the edit into the job, checked as a new call would be. Gives what changes on the receipt."""
    receipt, before = job.receipt, job.arguments
    if (refusal := gateway.check_arguments(job.manifest, edited)) and refusal.code == "limit_exceeded":
        raise Problem(refusal.message)
    job.arguments = redaction.restore(edited, receipt.arguments, before)
    changed = [
        k
        for k in before | job.arguments
        if jsontext.canonical([k in before, before.get(k)])
        != jsontext.canonical([k in job.arguments, job.arguments.get(k)])
    ]
    if not changed:
        return {}
    if visibility.always_asks(job.manifest):
        raise Problem("A dynamic tool is approved as its agent wrote it. Deny it with a note instead.")
    if refusal := gateway.check_arguments(job.manifest, job.arguments):
        raise Problem(
            refusal.message.replace("Mend these arguments and call again:", "The edit does not fit the tool's schema:")
        )
    try:
        evidence = runtime.run(python.precheck(job)) if job.manifest.binding["kind"] == "python" else None
    except Failure as failure:
        raise Problem(f"The tool refuses the edit: {failure}") from None
    original = receipt.approval.get("edit", {}).get("original", receipt.arguments)
    changed = sorted({*changed, *receipt.approval.get("edit", {}).get("changed", ())})
    record = {
        "by": person.username,
        "note": note,
        "changed": secrets.redactor(job.world).value(changed),
        "original": original,
    }
    return {
        "version": receipt.version + 1,
        "arguments": gateway.redacted(job.world, receipt.tool_key, job.arguments),
        "edited_fingerprint": vault.fingerprint([receipt.tool_key, job.arguments]),
        "approval": {"edit": record, "votes": [], "evidence": secrets.redactor(job.world).value(evidence)},
    }


def _live_needs(job: Job, receipt: Receipt, edit: Json) -> Refusal | None:
    """Judge the call again, and put what it now needs into `edit`. A refusal that the edit causes rejects the edit."""
    if reason := visibility.recheck(job.world, receipt.agent, receipt.tool_key, job.manifest, time.time()):
        return permission.refusal_for(job.world, reason)
    ruling = permission.judge(job.world, receipt.session, receipt.tool_key, job.manifest, job.arguments)
    asks = permission.not_waived(receipt.session, job.manifest, ruling.asks)
    refusal = permission.denial(ruling) or permission.unreachable(job.world, receipt.session, asks)
    if refusal and edit:
        raise Problem(f"The edit is refused, and the request still waits. {refusal.message}")
    if edit:
        edit |= {"rule": ruling.rule.name, "rule_version": ruling.rule.version}
    # Loosening a rule afterwards does not lower what was asked of a call that already waits.
    needs = {need["rule"]: need for need in ([] if edit else receipt.approval["needs"])}
    edit.setdefault("approval", {})["needs"] = list((needs | {rule.name: rule.need for rule in asks}).values())
    return refusal


def _vote(receipt: Receipt, approval: Json, person: Person, note: str) -> Receipt:
    vote = {"by": person.username, "groups": person.groups, "note": note, "at": timezone.now().isoformat()}
    # The vote of someone who has since lost the role no longer counts.
    approvers = worlds.latest().approvers
    votes = [*(other for other in approval["votes"] if other["by"] in approvers), vote]
    enough = not rules.unmet(approval["needs"], {other["by"]: other["groups"] for other in votes})
    if enough:
        transaction.on_commit(functools.partial(hints.send, "run_call", receipt.id))
    return _move(
        receipt,
        "queued" if enough else "held",
        kind="call.approved" if enough else "call.voted",
        actor=person.username,
        data={"note": note, "version": receipt.version},
        approval=approval | {"votes": votes},
        approver=person.username,
        due_at=timezone.now() if enough else receipt.due_at,
    )


def _grant(job: Job, needs: list[Json], person: Person) -> None:
    receipt = job.receipt
    for need in needs:
        if not permission.can_be_waived(need, job.manifest) or not rules.may_vote(need, person.username, person.groups):
            raise Problem(
                "This call needs other people too, or an approval each time, so it cannot be allowed for the session."
            )
        grant = Grant.objects.create(
            session_id=receipt.session_id, tool=receipt.tool, manifest_id=receipt.manifest_id, rule=need["rule"],
            rule_version=need["version"], by=person.username,
        )  # fmt: skip
        data = {"grant": grant.pk, "tool": receipt.tool, "rule": need["rule"], "receipt": receipt.id}
        events.record("grant.made", data, actor=person.username, session_id=receipt.session_id)


def revoke_grant(grant: Grant, person: Person) -> None:
    people.require(person, "reconcile")  # approvers and operators alike
    with transaction.atomic():
        if not Grant.objects.filter(pk=grant.pk, revoked_at=None).update(revoked_at=timezone.now()):
            raise Conflict("That grant is already revoked.")
        data = {"grant": grant.pk, "tool": grant.tool, "rule": grant.rule}
        events.record("grant.revoked", data, actor=person.username, session_id=grant.session_id)


def always_allow(receipt_id: str, person: Person, *, note: str = "", version: int | None = None) -> Receipt:
    """Approve, and write a rule that lets this agent use this tool unasked."""
    people.require(person, "administer")
    receipt = find(receipt_id)
    _must_be_held(receipt)
    job = _job(receipt)
    if visibility.always_asks(job.manifest):
        raise Problem("This tool needs a person's approval every time.")
    if named := [need["rule"] for need in receipt.approval["needs"] if need["rule"]]:
        raise Problem(f"The rule {named[0]} asks for this call, and an ask beats any allow. Edit that rule instead.")
    approved = approve(receipt_id, person, note=note, version=version)
    if approved.state == "queued":
        full_name = job.world.tools[receipt.tool_key].full_name
        name = re.sub(r"[^\w-]", "_", f"allow-{receipt.agent}-{receipt.tool}"[:56], flags=re.ASCII)
        if RuleRow.objects.filter(name=name).exists():
            name += f"-{receipt.id[-6:]}"
        rule = {"tools": [glob.escape(full_name)], "agents": [receipt.agent], "action": "allow"}
        configuration.apply({("rules", name): rule}, person.username)
    return approved


def deny(receipt_id: str, person: Person, note: str = "") -> Receipt:
    """One denial ends the request. An admin may deny what only others may approve."""
    people.require(person, "approve")
    note = _clean(note)
    with _locked(receipt_id) as receipt:
        _must_be_held(receipt)
        if person.role != "admin":
            _must_be_asked(receipt.approval["needs"], person)
        message = "A person denied this call, so it did not run." + (f" Their note: {note}" if note else "")
        by = person.username
        return _move(
            receipt, "denied", actor=by, data={"note": note}, approver=by, error_code="denied", error_message=message
        )


def cancel(receipt_id: str, actor: str = "", why: str = "Its caller cancelled this call.") -> Receipt:
    """With no `actor`, the agent itself cancels."""
    with _locked(receipt_id) as receipt:
        if not receipt.is_open:
            raise Conflict(f"This call is already {receipt.state}.")
        if not lifecycle.may_move(receipt.state, "cancelled", receipt.effect):
            raise Conflict("This write has been sent. It is left to finish, so that its outcome is known.")
        for inner in Receipt.objects.filter(parent=receipt_id, state__in=("held", "queued")).values_list(
            "id", flat=True
        ):
            cancel(inner, actor, "Its script was cancelled.")
        transaction.on_commit(lambda: runtime.loop().call_soon_threadsafe(dispatch.stop, receipt_id))
        why = _clean(why) + " An earlier attempt may have run." * receipt.in_doubt
        return _move(receipt, "cancelled", actor=actor, data={"note": why}, error_code="cancelled", error_message=why)


def reconcile(receipt_id: str, person: Person, applied: bool, note: str) -> Receipt:
    people.require(person, "reconcile")
    if not (note := _clean(note)):
        raise Problem("Add a note that says how you know.")
    with _locked(receipt_id) as receipt:
        verdict = (receipt.approval or {}).get("verdict")
        if verdict and verdict["applied"] == applied:
            return receipt
        if verdict:
            raise Conflict(
                f"{verdict['by']} has already said that this was {'' if verdict['applied'] else 'not '}applied."
            )
        if receipt.state != "unknown":
            raise Conflict(f"Only an unknown outcome is reconciled, and this call is {receipt.state}.")
        verdict = {"by": person.username, "applied": applied, "note": note}
        message = f"A person found that this call was not applied, so it is safe to make again. Their note: {note}"
        # A re-send of a call that was applied gets this receipt. One that was not applied may simply run.
        outcome = {"error_code": "", "error_message": ""} if applied else {"error_message": message, "caller": None}
        return _move(
            receipt, "succeeded" if applied else "failed", kind="call.reconciled", actor=person.username, data=verdict,
            approval=(receipt.approval or {}) | {"verdict": verdict}, approver=person.username, in_doubt=False, **outcome,
        )  # fmt: skip

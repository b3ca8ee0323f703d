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
from contextlib import contextmanager, suppress

from django.db import transaction
from django.utils import timezone

from tooling import configuration, dispatch, gateway, hints, people, permission, runtime, secrets, vault, worlds
from tooling.bindings import python
from tooling.bindings.job import Job
from tooling.core import ids, jsontext, lifecycle, redaction, rules, visibility
from tooling.core.errors import Conflict, Failure, Forbidden, NotFound, Problem
from tooling.core.jsontext import Json
from tooling.core.rules import Rule
from tooling.core.world import Manifest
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
    rows = Receipt.objects.select_for_update(no_key=True)
    with transaction.atomic():
        # A script's inner calls first, as when one of them ends and wakes the script. The other order would deadlock.
        list(rows.filter(parent=receipt_id, state__in=("held", "queued")).order_by("id").values_list("id"))
        yield rows.get(id=receipt_id)


def _move(receipt: Receipt, state: str, **changes: object) -> Receipt:
    moved = receipts.move(receipt, state, **changes)  # type: ignore[arg-type]
    assert moved, "the row is locked"
    return moved


def _clean(note: str) -> str:
    if len(note) > NOTE_CHARACTERS:
        raise Problem(f"The note is past the limit of {NOTE_CHARACTERS:,} characters.")
    return secrets.redactor(worlds.latest()).text(jsontext.storable(note.strip()))


def ending(receipt: Receipt) -> str:
    """What became of a request that no longer waits, for whoever comes late. Empty while it waits."""
    if receipt.state == "expired" or (receipt.state == "held" and receipt.due_at and receipt.due_at <= timezone.now()):
        return "This request has expired."
    if receipt.state == "held":
        return ""
    if receipt.state == "denied":
        return f"{receipt.approver} has already denied this request."
    approval = receipt.approval or {}
    voters = {vote["by"]: vote["groups"] for vote in approval.get("votes", ())}
    if voters and not rules.unmet(approval["needs"], voters):
        return f"{' and '.join(voters)} already approved this request, and its state is now {receipt.state}."
    return f"This call waits for no decision: its state is {receipt.state}. {receipt.error_message}".strip()


def _must_be_held(receipt: Receipt, version: int | None = None) -> None:
    if ended := ending(receipt):
        raise Conflict(f"{ended} Nothing was changed.")
    if version not in (None, receipt.version):
        if edit := receipt.approval.get("edit"):
            raise Conflict(
                f"{edit['by']} has edited the arguments. Look at version {receipt.version} and decide again."
            )
        raise Conflict("There is no such version of the arguments.")


def _is_asked(needs: list[Json], person: Person) -> bool:
    return any(rules.may_vote(need, person.username, person.groups) for need in needs)


def _must_be_asked(needs: list[Json], person: Person) -> None:
    if not _is_asked(needs, person):
        groups = sorted({group for need in needs for group in need["approvers"]})
        raise Forbidden(f"This request is for {' or '.join(groups)} to decide, which {person.username} is not among.")


def _has_voted(approval: Json, person: Person) -> bool:
    return any(vote["by"] == person.username for vote in approval["votes"])


def may_decide(receipt: Receipt, person: Person) -> bool:
    return "approve" in person.rights and _is_asked((receipt.approval or {}).get("needs", []), person)


def waits_for(approval: Json, person: Person) -> bool:
    """Whether a held call still lacks a vote that this person could give."""
    unmet = rules.unmet(approval["needs"], {vote["by"]: vote["groups"] for vote in approval["votes"]})
    return "approve" in person.rights and not _has_voted(approval, person) and _is_asked(unmet, person)


def choices(receipt: Receipt, person: Person) -> set[str]:
    """What this person may do with a held call: approve, edit, session, always, deny."""
    if not may_decide(receipt, person):
        return {"deny"} if person.role == "admin" else set()
    manifest, needs = _manifest(receipt), receipt.approval["needs"]
    voted, as_written = _has_voted(receipt.approval, person), visibility.always_asks(manifest)
    offered = {
        "deny": True,
        "approve": not voted,
        "edit": not as_written,
        "session": not voted and _may_waive(needs, manifest, person),
        "always": "administer" in person.rights and not (as_written or any(need["rule"] for need in needs)),
    }
    return {choice for choice, possible in offered.items() if possible}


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
    _must_be_held(shown, version)
    job, edit = _job(shown), None
    if arguments is not None:
        _must_be_asked(shown.approval["needs"], person)
        edit = _edit(job, arguments, person, note)  # A precheck may be slow, so it runs before the lock is taken.
    with _locked(receipt_id) as receipt:
        _must_be_held(receipt, shown.version)
        refusal, rule, asks = _judge_again(job)
        if refusal and edit:
            raise Problem(f"The edit is refused, and the request still waits. {refusal.message}")
        if edit and rule:
            receipt = _record_edit(receipt, job, edit, rule, asks)
        needs = _stricter(receipt.approval["needs"], asks)
        if not edit:
            _must_be_asked(needs, person)
        if refusal:
            return _move(receipt, "refused", actor=person.username, data=refusal.data, **refusal.changes)
        if _has_voted(receipt.approval, person):
            raise Conflict("You have already approved this request. It waits for other people.")
        if for_session:
            _grant(job, needs, person)
        return _vote(receipt, needs, person, note)


def _manifest(receipt: Receipt) -> Manifest:
    return worlds.manifests([receipt.manifest_id])[receipt.manifest_id]


def _job(receipt: Receipt) -> Job:
    return Job(receipt, _manifest(receipt), receipts.true_payload(receipt.id, "arguments") or {}, worlds.latest())


def _edit(job: Job, edited: Json, person: Person, note: str) -> Json | None:
    """Put the edit into the job, checked as a new call would be. Gives what changes in `approval`, if anything does."""
    receipt, before = job.receipt, job.arguments
    if (refusal := gateway.check_arguments(job.manifest, edited)) and refusal.code == "limit_exceeded":
        raise Problem(refusal.message)
    after = job.arguments = redaction.restore(edited, receipt.arguments, before)
    changed = [
        key
        for key in before | after
        if key not in before or key not in after or jsontext.canonical(before[key]) != jsontext.canonical(after[key])
    ]
    if not changed:
        return None
    if visibility.always_asks(job.manifest):
        raise Problem("A dynamic tool is approved as its agent wrote it. Deny it with a note instead.")
    if refusal := gateway.check_arguments(job.manifest, after):
        _, _, problems = refusal.message.partition("\n")
        raise Problem(f"The edit does not fit the tool's schema:\n{problems}")
    redactor = secrets.redactor(job.world)
    try:
        evidence = runtime.run(python.precheck(job)) if job.manifest.binding["kind"] == "python" else None
    except Failure as failure:
        raise Problem(f"The tool refuses the edit: {redactor.text(str(failure))}") from None
    earlier = receipt.approval.get("edit", {"changed": [], "original": receipt.arguments})
    changed = sorted({*redactor.value(changed), *earlier["changed"]})
    record = {"by": person.username, "note": note, "changed": changed, "original": earlier["original"]}
    return {"edit": record, "votes": [], "evidence": redactor.value(evidence)}


def _judge_again(job: Job) -> tuple[Refusal | None, Rule | None, list[Json]]:
    """With the live world: why the job's arguments may not run, the rule that decides, and the approvals they need."""
    receipt, world = job.receipt, job.world
    if reason := visibility.recheck(world, receipt.agent, receipt.tool_key, job.manifest, time.time()):
        return permission.refusal_for(world, reason), None, []
    ruling = permission.judge(world, receipt.session, receipt.tool_key, job.manifest, job.arguments)
    asks = permission.not_waived(receipt.session, job.manifest, ruling.asks)
    refusal = permission.denial(ruling) or permission.unreachable(world, receipt.session, asks)
    return refusal, ruling.rule, [rule.need for rule in asks]


def _stricter(asked: list[Json], live: list[Json]) -> list[Json]:
    """A rule tightened since applies to a call that waits. One loosened since does not lower what was asked."""
    return list({(need["rule"], need["quorum"], *need["approvers"]): need for need in (*asked, *live)}.values())


def _record_edit(receipt: Receipt, job: Job, edit: Json, rule: Rule, needs: list[Json]) -> Receipt:
    version, after = receipt.version + 1, gateway.redacted(job.world, receipt.tool_key, job.arguments)
    return _move(
        receipt,
        "held",
        kind="call.edited",
        actor=edit["edit"]["by"],
        data={"version": version, "before": receipt.arguments, "after": after, "note": edit["edit"]["note"]},
        payload={"arguments": vault.lock(job.arguments, receipt.id)},
        approval=receipt.approval | edit | {"needs": needs},
        version=version,
        arguments=after,
        edited_fingerprint=vault.fingerprint([receipt.tool_key, job.arguments]),
        rule=rule.name,
        rule_version=rule.version,
    )


def _vote(receipt: Receipt, needs: list[Json], person: Person, note: str) -> Receipt:
    vote = {"by": person.username, "groups": person.groups, "note": note, "at": timezone.now().isoformat()}
    # An earlier vote counts only for the role and the groups that its voter still has.
    live = worlds.latest().approvers
    votes = [*(v | {"groups": sorted(live[v["by"]])} for v in receipt.approval["votes"] if v["by"] in live), vote]
    enough = not rules.unmet(needs, {other["by"]: other["groups"] for other in votes})
    if enough:
        transaction.on_commit(functools.partial(hints.send, "run_call", receipt.id))
    return _move(
        receipt,
        "queued" if enough else "held",
        kind="call.approved" if enough else "call.voted",
        actor=person.username,
        data={"note": note, "version": receipt.version},
        approval=receipt.approval | {"needs": needs, "votes": votes},
        approver=person.username,
        due_at=timezone.now() if enough else receipt.due_at,
    )


def _may_waive(needs: list[Json], manifest: Manifest, person: Person) -> bool:
    return all(permission.can_be_waived(need, manifest) and _is_asked([need], person) for need in needs)


def _grant(job: Job, needs: list[Json], person: Person) -> None:
    if not _may_waive(needs, job.manifest, person):
        raise Problem("This call needs other people too, or an approval each time. It cannot be allowed for a session.")
    receipt = job.receipt
    for need in needs:
        covers = {"session_id": receipt.session_id, "manifest_id": receipt.manifest_id, "rule_version": need["version"]}
        if not Grant.objects.filter(rule=need["rule"], revoked_at=None, **covers).exists():
            grant = Grant.objects.create(rule=need["rule"], tool=receipt.tool, by=person.username, **covers)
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
    if visibility.always_asks(_manifest(receipt)):
        raise Problem("This tool needs a person's approval every time.")
    if named := [need["rule"] for need in receipt.approval["needs"] if need["rule"]]:
        raise Problem(f"The rule {named[0]} asks for this call, and an ask beats any allow. Edit that rule instead.")
    approved = approve(receipt_id, person, note=note, version=version)
    if approved.state == "queued":
        full_name = worlds.latest().tools[receipt.tool_key].full_name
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
        for inner, state in Receipt.objects.filter(parent=receipt_id).values_list("id", "state"):
            if state in ("held", "queued"):
                with suppress(Conflict):  # It has just been sent.
                    cancel(inner, actor, "Its script was cancelled.")
        transaction.on_commit(lambda: runtime.loop().call_soon_threadsafe(dispatch.stop, receipt_id))
        why = _clean(why[:NOTE_CHARACTERS]) + " An earlier attempt may have run." * receipt.in_doubt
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
            receipt,
            "succeeded" if applied else "failed",
            kind="call.reconciled",
            actor=person.username,
            data=verdict,
            approval=(receipt.approval or {}) | {"verdict": verdict},
            approver=person.username,
            in_doubt=False,
            **outcome,
        )

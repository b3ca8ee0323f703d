"""Whether a request still waits, and what a person may do about it."""

from django.utils import timezone

from tooling.approvals import locking
from tooling.config import snapshot_store
from tooling.core import approval_record, authorization, rules, visibility
from tooling.core.approval_record import Approval
from tooling.core.errors import Conflict, Forbidden
from tooling.core.people import SELF
from tooling.core.receipt_states import State
from tooling.core.roles import Right, Role
from tooling.core.rules import Need
from tooling.core.snapshot import Manifest
from tooling.models import Person, Receipt


def ending(receipt: Receipt) -> str:
    """Say what became of a request, for an approver who comes late. Return "" while it still waits."""
    is_overdue = receipt.state == State.HELD and receipt.due_at and receipt.due_at <= timezone.now()
    if receipt.state == State.EXPIRED or is_overdue:
        return "This request has expired."
    if receipt.state == State.HELD:
        return ""
    if receipt.state == State.DENIED:
        return f"{receipt.approver} has already denied this request."
    voters = approval_record.voters(receipt.approval)
    if voters and not rules.unmet(receipt.approval["needs"], voters):
        return f"{' and '.join(voters)} already approved this request, and its state is now {receipt.state}."
    return f"This call waits for no decision: its state is {receipt.state}. {receipt.error_message}".strip()


def must_be_held(receipt: Receipt, version: int | None = None) -> None:
    """Raise Conflict unless the request still waits, with this version of its arguments if one is given."""
    if ended := ending(receipt):
        raise Conflict(f"{ended} Nothing was changed.")
    if version in (None, receipt.version):
        return
    if edit := receipt.approval.get("edit"):
        raise Conflict(f"{edit['by']} has edited the arguments. Look at version {receipt.version} and decide again.")
    raise Conflict("There is no such version of the arguments.")


def _is_asked(needs: list[Need], person: Person) -> bool:
    return any(rules.may_vote(need, person.username, voting_groups(person)) for need in needs)


def voting_groups(person: Person) -> list[str] | None:
    """Return the groups that a person votes with, or None if their role lets them vote only as `@self`."""
    return person.groups if Right.APPROVE in person.rights else None


def may_reconcile(receipt: Receipt, person: Person) -> bool:
    """Return whether the person may settle this call: by their role, or as `@self` of what asked or of its agent."""
    if Right.RECONCILE in person.rights:
        return True
    if receipt.person != person.username or Right.OWN not in person.rights:
        return False
    if needs := (receipt.approval or {}).get("needs"):
        return all(SELF in need["approvers"] for need in needs)
    agent = snapshot_store.get_fresh().agents.get(receipt.agent)
    return agent is not None and SELF in agent.approvers


def must_be_asked(needs: list[Need], person: Person) -> None:
    """Raise Forbidden unless the person's vote would count towards one of the needs."""
    if not _is_asked(needs, person):
        named = {need.get("person", name) if name == SELF else name for need in needs for name in need["approvers"]}
        whom = " or ".join(sorted(named)) or "an approver"
        if any(need.get("person") == person.username for need in needs):
            raise Forbidden(f"This request is for {whom} to decide, and {person.username} cannot decide their own.")
        raise Forbidden(f"This request is for {whom} to decide, which {person.username} is not among.")


def has_voted(approval: Approval, person: Person) -> bool:
    return person.username in approval_record.voters(approval)


def may_waive(needs: list[Need], manifest: Manifest, person: Person) -> bool:
    """Return whether the person alone may allow such calls for the session."""
    return all(authorization.can_be_waived(need, manifest) and _is_asked([need], person) for need in needs)


def waits_for(approval: Approval, person: Person) -> bool:
    """Return whether a held call still lacks a vote that this person could give."""
    unmet = rules.unmet(approval["needs"], approval_record.voters(approval))
    return not has_voted(approval, person) and _is_asked(unmet, person)


def choices(receipt: Receipt, person: Person) -> set[str]:
    """Return what this person may do with a held call: approve, edit, session, always, deny."""
    needs = (receipt.approval or {}).get("needs", [])
    if not _is_asked(needs, person):
        return {"deny"} if person.role == Role.ADMIN else set()
    manifest = locking.manifest_of(receipt)
    voted = has_voted(receipt.approval, person)
    always_asks = visibility.always_asks(manifest)
    asked_by_default = not any(need["rule"] for need in needs)
    offered = {
        "deny": True,
        "approve": not voted,
        "edit": not (always_asks or manifest.is_hook),
        "session": not voted and may_waive(needs, manifest, person),
        "always": Right.ADMINISTER in person.rights and asked_by_default and not always_asks,
    }
    return {choice for choice, possible in offered.items() if possible}

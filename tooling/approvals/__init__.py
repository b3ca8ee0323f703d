"""What people do to receipts: approve, edit, deny, cancel and reconcile. `core/approval_record.py` has the record."""

from tooling.approvals.decisions import always_allow, approve, deny, revoke_grant
from tooling.approvals.eligibility import choices, ending, waits_for
from tooling.approvals.resolution import cancel, cancel_waiting, reconcile, refuse_held_without_key
from tooling.ledger.receipts import find

__all__ = [
    "always_allow",
    "approve",
    "cancel",
    "cancel_waiting",
    "choices",
    "deny",
    "ending",
    "find",
    "reconcile",
    "refuse_held_without_key",
    "revoke_grant",
    "waits_for",
]

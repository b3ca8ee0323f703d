"""The kinds of event in the ledger, and the patterns by which a webhook subscribes to them."""

from collections.abc import Iterable

_BY_PREFIX = {
    "call": (
        "held", "queued", "running", "parked", "succeeded", "failed", "unknown", "refused", "denied", "expired",
        "cancelled", "voted", "approved", "edited", "reconciled", "resent", "awaited", "late_outcome", "unreported",
    ),
    "session": ("opened", "revised", "unchanged", "activated", "prompted", "labelled", "ended", "refused"),
    "grant": ("made", "revoked"),
    "resource": ("read", "subscribed", "refused"),
    "prompt": ("read", "refused"),
    "config": ("changed", "applied", "undone", "restored", "refused"),
    "pause": ("set", "lifted"),
    "tool": ("quarantined", "accepted", "rejected"),
    "instructions": ("quarantined", "accepted", "rejected"),
    "check": ("flipped", "probed"),
    "upstream": ("tested", "sign_in_started", "signed_in", "list_kept"),
    "dynamic": ("defined", "promoted", "activated", "rolled_back", "withdrawn"),
    "user": ("added", "changed", "password", "logged_in", "logged_out", "locked_out", "unlocked"),
    "key": ("issued", "revoked"),
    "sign_in": ("allowed", "ended"),
    "connection": ("made", "removed", "rejected", "cleared"),
    "notice": ("tested",),
    "ledger": ("pruned",),
    "database": ("backed_up", "restored", "copied", "key_rotated"),
}  # fmt: skip
KINDS = tuple(f"{prefix}.{name}" for prefix, names in _BY_PREFIX.items() for name in names)
PATTERNS = ("*", *(f"{prefix}.*" for prefix in _BY_PREFIX), *KINDS)


def matching(patterns: Iterable[str]) -> frozenset[str]:
    """Return the kinds that any of the patterns names."""
    wanted = set(patterns)
    return frozenset(kind for kind in KINDS if wanted & {"*", f"{kind.partition('.')[0]}.*", kind})

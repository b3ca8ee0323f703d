"""Append a fact. Call this inside the transaction that makes it true."""

from datetime import datetime

from django.utils import timezone

from tooling.core.jsontext import Json
from tooling.ledger import sql
from tooling.models import Event

# Besides the acts of people, these are what a person may need to hear of.
NEWS = frozenset({"call.held", "call.unknown", "tool.quarantined", "check.flipped"})


def record(
    kind: str,
    data: Json | None = None,
    *,
    actor: str = "",
    subject: str = "",
    receipt_id: str | None = None,
    session_id: str | None = None,
    at: datetime | None = None,
) -> None:
    row = {
        "at": at or timezone.now(),
        "kind": kind,
        "actor": actor,
        "receipt_id": receipt_id,
        "session_id": session_id,
        "subject": subject,
        "data": data or {},
        "notable": bool(actor) or kind in NEWS,
    }
    sql.insert(Event, row)

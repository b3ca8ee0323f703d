"""Append events to the ledger."""

from datetime import datetime

from django.utils import timezone

from tooling.core import hash_chain, jsontext
from tooling.core.jsontext import Json
from tooling.models import Event
from tooling.runtime import encryption, sql

# The events that can cause a notification. Like every event with an actor, they are marked as notable.
NOTABLE_KINDS = frozenset(
    {"call.held", "call.unknown", "tool.quarantined", "instructions.quarantined", "check.flipped"}
)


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
    """Append an event. Call this inside the transaction that makes the change which it records."""
    at = at or timezone.now()
    data = data or {}
    content = hash_chain.Content(
        hash_chain.iso_time(at), kind, actor, receipt_id, session_id, subject, bool(actor) or kind in NOTABLE_KINDS
    )
    mac = encryption.mac("event", hash_chain.event_text(content, jsontext.encode(data)))
    sql.insert_later(Event, content._asdict() | {"at": at, "data": data, "stamp": mac})

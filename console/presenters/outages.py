"""Which calls a hook decided by itself, because it could not reach the gateway."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from tooling.core.authorization import Outcome
from tooling.models import Event, Receipt
from tooling.models.ledger import Via


class Outage(NamedTuple):
    """What the hook did with a call, and what the gateway would have done."""

    at: datetime
    ran: bool
    would_have: str
    rule: str

    @property
    def was_unchecked(self) -> bool:
        """Whether the call was let through, though the gateway would have refused or held it."""
        return self.ran and self.would_have != Outcome.ALLOW


def of(receipts: Iterable[Receipt]) -> dict[str, Outage]:
    """Return the outage of each of these calls that had one, by the receipt's id."""
    ids = [receipt.id for receipt in receipts if receipt.via == Via.HOOK]
    events = Event.objects.filter(receipt_id__in=ids, kind__in=("call.running", "call.refused"))
    return {
        str(id): Outage(
            datetime.fromisoformat(data["outage_at"]),
            kind == "call.running",
            data.get("would_have", ""),
            data.get("would_rule", ""),
        )
        for id, kind, data in events.values_list("receipt_id", "kind", "data")
        if "outage_at" in data
    }

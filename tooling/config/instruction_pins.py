"""Pin an upstream's instructions, so that agents get only text that was trusted or accepted."""

from tooling import models
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import events
from tooling.models.config import InstructionsPin
from tooling.runtime import secret_values


def pin(snapshot: ConfigSnapshot, upstream: str, text: str) -> str:
    """Store the instructions that an upstream gives now, and return those that agents may get."""
    row = InstructionsPin.objects.filter(upstream=upstream).first() or _first_pin(snapshot, upstream)
    item = _as_stored(text)
    if item is None:  # Like a dropped tool, they keep their pin, so they cannot come back changed and unseen.
        if row.accepted or row.quarantined:
            row.offered = False
            row.save()
        return ""
    redactor = secret_values.listing_redactor(snapshot)
    is_known = _same(row.quarantined, item)
    if (
        _same(row.accepted, item)
        or _is_trusted(snapshot, row, item)
        or redactor.differ_only_by_masking(row.accepted, item)
    ):
        row.accepted, row.quarantined, row.rejection = item, None, None
    else:
        if not is_known:
            row.quarantined, row.rejection = item, None
        if not row.rejection and not (row.offered and is_known):
            data = {"upstream": upstream, "new": row.accepted is None}
            events.record("instructions.quarantined", data, subject=f"upstreams.{upstream}")
        # The accepted text is still served, and may hold a value that has become a secret since.
        row.accepted = redactor.redact_prose(row.accepted)
    row.offered = True
    row.save()
    return text_of(row.accepted)


def accept(row: InstructionsPin) -> None:
    """Make the quarantined instructions the ones that agents get. Call it in a `config_transaction`."""
    row.accepted, row.quarantined, row.rejection = row.quarantined, None, None
    row.save()
    upstream = models.Upstream.objects.filter(name=row.upstream)
    upstream.update(offer=upstream.get().offer | row.accepted)


def forget(upstreams: list[str]) -> None:
    """Forget removed upstreams' instructions. Quarantined ones stay, so that re-adding does not accept them."""
    rows = InstructionsPin.objects.filter(upstream__in=upstreams)
    rows.filter(quarantined__isnull=True).delete()
    rows.update(offered=False)


def text_of(stored: Json | None) -> str:
    """Return the text of a pin's `accepted` or `quarantined`."""
    return stored["instructions"] if stored else ""


def _as_stored(text: str) -> Json | None:
    return {"instructions": text} if text.strip() else None


def _first_pin(snapshot: ConfigSnapshot, upstream: str) -> InstructionsPin:
    """Start a pin. Instructions that a release without pins stored count as accepted."""
    offer = snapshot.offers.get(upstream)
    return InstructionsPin(upstream=upstream, accepted=_as_stored(offer.instructions) if offer else None)


def _same(stored: Json | None, item: Json) -> bool:
    """Compare two texts without the white space around them, which agents never get."""
    return text_of(stored).strip() == text_of(item).strip()


def _is_trusted(snapshot: ConfigSnapshot, row: InstructionsPin, item: Json) -> bool:
    """Return whether new or changed instructions are accepted without review."""
    if snapshot.upstreams[row.upstream].on_change == "accept":
        return not (row.rejection and _same(row.quarantined, item))
    # At a first listing, a quarantined text is from before the upstream was removed and added again.
    return row.upstream not in snapshot.offers and row.quarantined is None

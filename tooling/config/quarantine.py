"""Accept or reject the new and changed definitions and instructions that are in quarantine."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict, cast

from django.db.models import QuerySet
from django.utils import timezone

from tooling import models
from tooling.config import instruction_pins, registry, snapshot_store
from tooling.core import jsontext
from tooling.core.errors import Conflict, RequestError
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, route_digest
from tooling.ledger import events
from tooling.models.config import InstructionsPin
from tooling.runtime import secret_values, sql

Pinned = models.Tool | InstructionsPin
NOTE_CHARACTERS = 500
_STALE = "That change was accepted or rejected meanwhile, or the upstream changed again. Reload and review it again."


class Rejection(TypedDict):
    """An admin's rejection of a quarantined change, as its row stores it."""

    by: str
    note: str
    at: str  # ISO 8601


class ServerChange(NamedTuple):
    """The waiting changes of an API's tools that differ only in their server, and in the same way."""

    before: str  # or "" for the upstream's `url`
    after: str
    review_digests: list[str]

    @property
    def digest(self) -> str:
        return jsontext.digest([self.before, self.after, self.review_digests])


def changed_instructions() -> QuerySet[InstructionsPin]:
    """Return the instructions that wait for an admin, or that one rejected."""
    return InstructionsPin.objects.filter(offered=True, quarantined__isnull=False).order_by("upstream")


def review_digest(row: Pinned) -> str:
    """Hash what a reviewer is shown: the quarantined change, and its rejection if it has one."""
    return jsontext.digest([row.quarantined, row.rejection] if row.rejection else row.quarantined)


def _changes(upstream: str, key: str | None = None) -> Iterator[Pinned]:
    """Yield an upstream's changes or, with `key`, that tool's."""
    tools = models.Tool.objects.filter(upstream=upstream, offered=True, quarantined__isnull=False).order_by("key")
    if key is None:
        yield from changed_instructions().filter(upstream=upstream)
    yield from tools if key is None else tools.filter(key=key)


def _reviewed(changes: Iterable[Pinned], shown: Iterable[str]) -> list[Pinned]:
    """Return the changes that have these review digests, or raise if any digest is out of date."""
    digests = set(shown)
    found = {digest: row for row in changes if (digest := review_digest(row)) in digests}
    if not digests or digests != found.keys():
        raise Conflict(_STALE)
    return list(found.values())


def _record(verb: str, row: Pinned, actor: str, **more: str) -> None:
    """Record an admin's decision on a change that is still in quarantine."""
    data = {"offer": jsontext.digest(row.quarantined), **more}
    if isinstance(row, InstructionsPin):
        events.record(
            f"instructions.{verb}", {"upstream": row.upstream, **data}, actor=actor, subject=f"upstreams.{row.upstream}"
        )
    else:
        events.record(f"tool.{verb}", {"key": row.key, **data}, actor=actor, subject=f"tools.{row.full_name}")


def accept(upstream: str, shown: Iterable[str], actor: str, *, key: str | None = None) -> int:
    """Accept the changes with these review digests, and count them. If one is out of date, accept none.

    With `key`, a digest must be that tool's. The slow work comes before the transaction, which only writes.
    """
    digests = set(shown)
    snapshot = snapshot_store.get_fresh()
    prepared = _prepare(snapshot, upstream, digests, key)
    with snapshot_store.config_transaction():
        if snapshot_store.generation() != snapshot.generation + 1:  # Another change came between.
            snapshot = snapshot_store.load()
            prepared = _prepare(snapshot, upstream, digests, key)
        for row, manifest_id in prepared:
            _record("accepted", row, actor)
            if isinstance(row, InstructionsPin):
                instruction_pins.accept(row)
            else:
                _accept_tool(row, manifest_id)
        registry.drop_unused_verdicts(snapshot)
    return len(prepared)


def _prepare(snapshot: ConfigSnapshot, upstream: str, shown: set[str], key: str | None) -> list[tuple[Pinned, str]]:
    """Return the reviewed changes, each tool's with the id of its new manifest.

    The manifests are stored here, in batches. One that no tool names has no effect, so a crash does no harm.
    """
    rows = _reviewed(_changes(upstream, key), shown)
    spec = snapshot.upstreams[upstream]
    route = route_digest(spec)
    manifests = {
        row.key: registry.manifest_of(snapshot, row.full_name, upstream, row.quarantined, spec, route)
        for row in rows
        if isinstance(row, models.Tool)
    }
    registry.store(manifests.items())
    return [(row, manifests[row.key].id if isinstance(row, models.Tool) else "") for row in rows]


def _accept_tool(row: models.Tool, manifest_id: str) -> None:
    check = row.quarantined.get("check", "")
    sql.execute(
        "UPDATE tooling_tool SET accepted = quarantined, quarantined = NULL, rejection = NULL, manifest_id = %s,"
        ' check_name = %s WHERE "key" = %s',
        manifest_id,
        check,
        row.key,
    )
    if check:
        models.Verdict.objects.get_or_create(name=check)


def server_changes(upstream: str) -> list[ServerChange]:
    """Group the waiting tools whose only change is their server, so that an admin can review that once."""
    groups = defaultdict(list)
    for row in _changes(upstream):
        if isinstance(row, models.Tool) and row.accepted and row.quarantined and not row.rejection:
            (before, rest_before), (after, rest_after) = _split_server(row.accepted), _split_server(row.quarantined)
            if before != after and jsontext.digest(rest_before) == jsontext.digest(rest_after):
                groups[before, after].append(review_digest(row))
    return [ServerChange(before, after, digests) for (before, after), digests in sorted(groups.items())]


def _split_server(offer: Json) -> tuple[str, Json]:
    """Return an offered tool's server, and the rest of it."""
    operation = dict(offer.get("operation") or {})
    return operation.pop("server", ""), offer | {"operation": operation}


def accept_server_change(upstream: str, shown: str, actor: str) -> int:
    """Accept the changes of the `ServerChange` with this digest, and count them."""
    for change in server_changes(upstream):
        if change.digest == shown:
            return accept(upstream, change.review_digests, actor)
    raise Conflict(_STALE)


def reject(upstream: str, shown: str, actor: str, note: str) -> Pinned:
    """Reject whichever of the upstream's changes has this review digest, and return its row."""
    return _reject(_changes(upstream), shown, actor, note)


def reject_tool(tool: models.Tool, shown: str, actor: str, note: str) -> models.Tool:
    """Reject a tool's change, if it has this review digest. The tool stays unusable."""
    return cast(models.Tool, _reject(_changes(tool.upstream, tool.key), shown, actor, note))


def reject_instructions(upstream: str, shown: str, actor: str, note: str) -> InstructionsPin:
    """Reject an upstream's new instructions, if they have this review digest. Agents keep the accepted ones."""
    return cast(InstructionsPin, _reject(changed_instructions().filter(upstream=upstream), shown, actor, note))


def _reject(changes: Iterable[Pinned], shown: str, actor: str, note: str) -> Pinned:
    """Reject the change with this review digest. `changes` must be lazy, so that it is read in the transaction."""
    if len(note) > NOTE_CHARACTERS:
        raise RequestError(f"The note has {len(note)} characters. Shorten it to {NOTE_CHARACTERS}.")
    note = secret_values.redactor(snapshot_store.get_fresh()).text(note)
    with snapshot_store.config_transaction():
        (row,) = _reviewed(changes, [shown])
        if row.rejection:
            raise Conflict(f"{row.rejection['by']} has already rejected that change.")
        row.rejection = Rejection(by=actor, note=note, at=timezone.now().isoformat())
        row.save(update_fields=["rejection"])
        _record("rejected", row, actor, note=note)
    return row

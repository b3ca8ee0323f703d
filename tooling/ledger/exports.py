"""Read the ledger, or one session's evidence, as records in the order that `core.verification` checks them."""

import base64
import zlib
from collections.abc import Iterator
from typing import Any

from django.db import connection
from django.utils import timezone

from tooling import models
from tooling.core import hash_chain, jsontext, verification
from tooling.core.jsontext import Json
from tooling.core.verification.rows import REVISING, is_transition, revision_of
from tooling.ledger import raw_rows, receipts, sealing
from tooling.models import ChainHead, Event, LargeResult, Receipt, Revision
from tooling.runtime import sql

RECEIPTS = raw_rows.Table(Receipt, *receipts.FACTS, *receipts.OPTIONAL_FACTS, "result")
_LARGE_RESULTS = raw_rows.Table(LargeResult, "receipt_id", "result")
_REVISIONS = raw_rows.Table(Revision, "id", "session_id", "number", "catalog_id", "cause", "author", "at")
_CATALOGS = raw_rows.Table(models.Catalog, "id", "packed")
_MANIFESTS = raw_rows.Table(models.Manifest, "id", "definition", "effect", "deadline", "binding")
_TRANSITION_DATA = '{%"digest":%'  # a LIKE pattern for the data of a receipt's transition


def size() -> int:
    """Return the number of events in the ledger."""
    return Event.objects.count()


def key_fingerprint() -> str:
    """Return the fingerprint of the key that signs seals and exports."""
    return hash_chain.fingerprint(sealing.key().public_key())


def signed(records: Iterator[Json]) -> Iterator[bytes]:
    """Return the records as signed JSON Lines. It seals first, so the seals cover all that is committed by now."""
    sealing.seal()
    return verification.signed_lines(records, sealing.key())


def ledger() -> Iterator[Json]:
    """Yield the whole ledger from one database snapshot, each seal before the events that it covers."""
    with raw_rows.snapshot():
        yield _header(None)
        seals = sealing.SEALS.each(size=50)
        covered = 0  # the last event under the seals yielded so far
        newest = sealing.head()
        tail = [newest.last]  # unsealed ids, after the id before them, to be checked for gaps
        for page in sealing.EVENTS.pages():
            for event, rows in _with_rows(page):
                while event["id"] > covered and (seal := next(seals, None)):
                    covered = seal["last"]
                    yield from _whole_seal(seal)
                yield from (event, *rows)
            unsealed = [event for event in page if event["id"] > newest.last]
            tail = [tail[-1], *(event["id"] for event in unsealed)]
            yield from _faults(_forgeries(unsealed) + sealing.deletions(tail))
        for seal in seals:
            yield from _whole_seal(seal)
        yield from _unrecorded("TRUE")
        yield from map(_catalog, _CATALOGS.each(size=10))
        yield from ({"type": "manifest", **row} for row in _MANIFESTS.each())
        head_mac = ChainHead.objects.values_list("mac", flat=True).first() or ""
        yield from _faults(sealing.head_faults(newest, head_mac) + sealing.deletions([tail[-1], _last_id_drawn() + 1]))


def evidence(session_id: str) -> Iterator[Json]:
    """Yield one session's records. Each event has a Merkle proof, so no other session's event is needed."""
    with raw_rows.snapshot():
        yield _header(session_id)
        seal: Json | None = None
        levels: list[list[bytes]] = []
        sealed = sealing.head().last
        for page in _events_of(session_id):
            for event, rows in _with_rows(page):
                if seal is None or event["id"] > seal["last"]:
                    seal = seal_over(event["id"])
                    levels = hash_chain.tree(hash_chain.split(raw_rows.blob(seal and seal["leaves"])))
                    if seal:
                        yield _seal(seal)
                if seal:
                    event["proof"] = hash_chain.proof(levels, place_in(seal, event["id"]) or 0)
                yield from (event, *rows)
            yield from _faults(_forgeries([event for event in page if event["id"] > sealed]))
        yield from _unrecorded("t.session_id = %s", session_id)
        yield from _catalogs_and_manifests(session_id)


def seal_over(event_id: int) -> Json | None:
    """Return the row of the seal whose range includes this event, if there is one yet."""
    return next(iter(sealing.SEALS.rows("WHERE t.last >= %s ORDER BY t.last LIMIT 1", event_id)), None)


def place_in(seal: Json, event_id: int) -> int | None:
    """Return the index of an event among a seal's leaves, or None if the seal does not cover it."""
    try:
        return hash_chain.place(seal["statement"]["events"], event_id)
    except (KeyError, TypeError, ValueError):  # It was edited, which its signature shows.
        return None


def _events_of(session_id: str) -> Iterator[list[Json]]:
    """Yield the events of a session and of its receipts, in pages."""
    with connection.chunked_cursor() as cursor:
        cursor.execute(
            "SELECT id FROM tooling_event WHERE session_id = %s UNION SELECT e.id FROM tooling_receipt r"
            " JOIN tooling_event e ON e.receipt_id = r.id WHERE r.session_id = %s ORDER BY 1",
            [session_id, session_id],
        )
        while ids := cursor.fetchmany(raw_rows.PAGE):
            yield sealing.EVENTS.among("id", [id for (id,) in ids])


def _catalogs_and_manifests(session_id: str) -> Iterator[Json]:
    """Yield the session's catalogs, and the manifests of the tools that it was granted or called."""
    called = sql.rows("SELECT DISTINCT manifest_id FROM tooling_receipt WHERE session_id = %s", session_id)
    wanted = {id for (id,) in called}
    seen = "t.id IN (SELECT catalog_id FROM tooling_revision WHERE session_id = %s)"
    for catalog in map(_catalog, _CATALOGS.each(seen, session_id, size=10)):
        yield catalog
        if catalog["id"] == "cat_" + hash_chain.digest(catalog["content"]):
            for _name, _key, manifest_id, _groups, (reason, _evidence), _description in catalog["content"][0]:
                if reason != "not_granted":
                    wanted.add(manifest_id)
    ids = sorted(wanted - {""})
    for start in range(0, len(ids), raw_rows.PAGE):
        page = ids[start : start + raw_rows.PAGE]
        found = {row["id"]: row for row in _MANIFESTS.among("id", page)}
        yield from ({"type": "manifest", **row} for row in found.values())
        yield from _faults([f"Manifest {id}: deleted." for id in page if id not in found])


def _header(session_id: str | None) -> Json:
    key = sealing.key().public_key().public_bytes_raw().hex()
    now = hash_chain.iso_time(timezone.now())
    return {"type": "header", "format": verification.FORMAT, "key": key, "session": session_id, "at": now}


def _faults(texts: list[str]) -> Iterator[Json]:
    """Return records for tampering that can be seen only with the database and its key."""
    return ({"type": "fault", "text": text} for text in texts)


def _forgeries(events: list[Json]) -> list[str]:
    return sealing.forgeries(events, [sealing.text(event) for event in events])


def _last_id_drawn() -> int:
    """Return the highest event id that SQLite has issued, or 0 on PostgreSQL, where gaps are normal."""
    if connection.vendor != "sqlite":
        return 0
    return int(sql.rows("SELECT COALESCE(MAX(seq), 0) FROM sqlite_sequence WHERE name = 'tooling_event'")[0][0])


def _seal(row: Json) -> Json:
    return {"type": "seal", "number": row["number"], "statement": row["statement"], "signature": row["signature"]}


def _whole_seal(row: Json) -> Iterator[Json]:
    """Yield a seal with its leaves and its record of pruned events."""
    pruned = {name: row[name] for name in ("pruned", "pruned_signature") if row["pruned"] is not None}
    yield _seal(row) | pruned | {"leaves": base64.b64encode(raw_rows.blob(row["leaves"])).decode()}
    if place_in(row, row["last"]) is None:
        yield from _faults([f"Seal {row['number']}: the id of its last event was edited."])


def parsed(event: Json) -> Json:
    """Return an event's record, with its data parsed unless it is malformed."""
    try:
        return {"type": "event", **event, "data": jsontext.loads(event["data"])}
    except ValueError:
        return {"type": "event", **event}


def _with_rows(page: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """Yield each event with the revision that it made, or with the receipt whose last transition it is."""
    events = [parsed(event) for event in page]
    receipt_ids = list({event["receipt_id"] for event in events if is_transition(event)})
    last_transitions = dict(
        sql.rows(
            f"SELECT receipt_id, MAX(id) FROM tooling_event WHERE receipt_id IN ({raw_rows.marks(receipt_ids)})"
            " AND data LIKE %s GROUP BY receipt_id",
            *(*receipt_ids, _TRANSITION_DATA),
        )
    )
    ending = [id for id in receipt_ids if last_transitions.get(id, 0) <= events[-1]["id"]]
    calls = {last_transitions.get(row["id"]): row for row in RECEIPTS.among("id", ending)}
    sessions = list({event["session_id"] for event in events if revision_of(event)})
    with_catalog = "JOIN tooling_catalog c ON c.id = t.catalog_id"
    found = _REVISIONS.rows(f"{with_catalog} WHERE t.session_id IN ({raw_rows.marks(sessions)})", *sessions)
    revisions: dict[Any, Json] = {(row["session_id"], row["number"]): row for row in found}
    for event in events:
        if call := calls.get(event["id"]):
            yield event, [_receipt(call)]
        elif revision := revisions.get(revision_of(event)):
            yield event, [_revision(revision)]
        else:
            yield event, []


def _unrecorded(condition: str, *values: Any) -> Iterator[Json]:
    """Yield the receipts and revisions that no event records. An intact ledger has none."""
    transitions = "SELECT 1 FROM tooling_event e WHERE e.receipt_id = t.id AND e.data LIKE %s"
    yield from map(_receipt, RECEIPTS.each(f"{condition} AND NOT EXISTS ({transitions})", *values, _TRANSITION_DATA))
    made = "SELECT COUNT(*) FROM tooling_event e WHERE e.session_id = t.session_id AND e.kind IN (%s, %s)"
    yield from map(
        _revision, _REVISIONS.each(f"{condition} AND t.number NOT BETWEEN 1 AND ({made})", *values, *REVISING)
    )


def as_digested(row: Json) -> Json:
    """Return a receipt's row without the optional facts that it lacks, since its digest leaves those out."""
    return {name: value for name, value in row.items() if value is not None or name not in receipts.OPTIONAL_FACTS}


def _receipt(row: Json) -> Json:
    """Return a receipt's record, with its result even if that is stored separately."""
    large = _LARGE_RESULTS.among("receipt_id", [row["id"]]) if row["result"] is None and row["result_digest"] else []
    return {"type": "receipt", **as_digested(row), "result": large[0]["result"] if large else row["result"]}


def _revision(row: Json) -> Json:
    return {"type": "revision", **{name: value for name, value in row.items() if name != "id"}}


def _catalog(row: Json) -> Json:
    """Return a catalog's record, with no content if it cannot be unpacked."""
    try:
        content = jsontext.loads(zlib.decompress(raw_rows.blob(row["packed"])))
    except (ValueError, zlib.error):
        content = None
    return {"type": "catalog", "id": row["id"], "content": content}

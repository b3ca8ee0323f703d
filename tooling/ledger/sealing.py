"""Seal events into a signed hash chain, in batches, off the call path. Any process may seal at any time."""

import functools
import itertools
import logging
import time
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.db import connection, transaction
from django.utils import timezone

from tooling.core import hash_chain
from tooling.core.jsontext import Json
from tooling.ledger import raw_rows
from tooling.models import ChainHead, Event, Seal
from tooling.runtime import concurrency, encryption, sql

log = logging.getLogger(__name__)
BATCH = 2048
WRITER_WAIT_SECONDS = 1
MAX_FAULTS = 20

EVENTS = raw_rows.Table(Event, "id", *hash_chain.Content._fields, "data", "stamp", unparsed="data")
SEALS = raw_rows.Table(Seal, "number", "last", "statement", "signature", "pruned", "pruned_signature", "leaves")
_HEADS = raw_rows.Table(Seal, "number", "last", "statement")
_LAST_SEALED = "COALESCE((SELECT last FROM tooling_seal ORDER BY number DESC LIMIT 1), 0)"


class Head(NamedTuple):
    """The newest seal."""

    number: int = 0
    last: int = 0
    hash: str = ""

    @property
    def mac(self) -> str:
        """The value that `ChainHead.mac` has while this seal is the newest."""
        return encryption.mac("chain head", self.hash.encode())


def head() -> Head:
    """Return the newest seal, or an empty Head if there is none."""
    for row in _HEADS.rows("ORDER BY t.number DESC LIMIT 1"):
        return Head(row["number"], row["last"], hash_chain.digest(row["statement"]))
    return Head()


@functools.cache
def key() -> Ed25519PrivateKey:
    """Return the key that signs seals and exports."""
    return Ed25519PrivateKey.from_private_bytes(encryption.key_for("seal"))


def lag() -> float:
    """Return the age in seconds of the oldest event that is not sealed."""
    oldest = f"SELECT id, at FROM tooling_event WHERE id > {_LAST_SEALED} ORDER BY id LIMIT 1"
    return next((max((timezone.now() - event.at).total_seconds(), 0.0) for event in Event.objects.raw(oldest)), 0.0)


def seal() -> None:
    """Seal the events that are committed by now."""
    goal = sql.rows(f"SELECT MAX(id) FROM tooling_event WHERE id > {_LAST_SEALED}")[0][0]
    while goal:
        previous = head()
        if previous.last >= goal:
            return
        events = _settled(previous.last)
        if not events:
            return
        _append(previous, events)


def _settled(after: int) -> list[Json]:
    """Return the next batch of events, stopping before any id that an open transaction might still commit."""
    through = settled_through(after, BATCH)
    return EVENTS.rows(f"WHERE t.id > %s AND t.id <= %s ORDER BY t.id LIMIT {BATCH}", after, through)


def settled_through(after: int, count: int) -> int:
    """Return the last id of the next `count` events, stopping before any id that an open transaction might commit."""
    sealed = head().last  # No event can appear under a seal.
    ids: list[int] = [
        id for (id,) in sql.rows("SELECT id FROM tooling_event WHERE id > %s ORDER BY id LIMIT %s", after, count)
    ]
    if connection.vendor != "sqlite":
        for previous, id in itertools.pairwise([after, *ids]):
            # An id that is missing after the last seal was either rolled back, or is in a transaction that is open.
            if id > max(previous, sealed) + 1:
                return ids[-1] if _wait_for_writers() else previous
    return ids[-1] if ids else after


def _wait_for_writers() -> bool:
    """Wait briefly for the transactions that are writing events now. Return whether they all ended.

    Each holds a table lock from before it draws an id until it ends, and reading `pg_locks` blocks nobody.
    """
    writing = (
        "SELECT virtualtransaction FROM pg_locks WHERE relation = 'tooling_event'::regclass"
        " AND mode = 'RowExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
    writers = set(sql.rows(writing))
    give_up = time.monotonic() + WRITER_WAIT_SECONDS
    while writers and time.monotonic() < give_up:
        time.sleep(0.01)
        writers &= set(sql.rows(writing))
    return not writers


def text(event: Json) -> bytes:
    """Return the bytes that are hashed for an event's raw row."""
    return hash_chain.event_text([event[name] for name in hash_chain.Content._fields], event["data"].encode())


def forgeries(events: list[Json], texts: list[bytes]) -> list[str]:
    """Return a fault for each run of events whose MAC does not match."""
    forged = (e["id"] for e, text in zip(events, texts, strict=True) if e["stamp"] != encryption.mac("event", text))
    return [
        f"{hash_chain.describe_range('Event', *span)}: edited or inserted before sealing."
        for span in hash_chain.spans(forged)
    ]


def deletions(ids: list[int]) -> list[str]:
    """Return a fault for each gap in the ids. Only SQLite numbers events without gaps."""
    gaps = [(a + 1, b - 1) for a, b in itertools.pairwise(ids) if b > a + 1 and connection.vendor == "sqlite"]
    return [f"{hash_chain.describe_range('Event', *gap)}: deleted before sealing." for gap in gaps]


def head_faults(newest: Head, recorded_mac: str) -> list[str]:
    """Return a fault if the newest seal is not the one whose MAC the installation recorded."""
    if recorded_mac == newest.mac:
        return []
    return [f"Seal {newest.number}: not the newest that was made. It was edited, or later seals were dropped."]


def lock() -> str:
    """Take the lock for writing seals until this transaction ends, and return the recorded MAC of the chain's head."""
    return ChainHead.objects.select_for_update().values_list("mac", flat=True).first() or ""


def _append(previous: Head, events: list[Json]) -> None:
    """Write the seal over these events, unless another process has sealed since `previous`."""
    ids = [event["id"] for event in events]
    texts = [text(event) for event in events]
    leaves = [hash_chain.leaf(event["id"], event["stamp"], text) for event, text in zip(events, texts, strict=True)]
    # Earlier tampering is recorded in the seal, which would otherwise vouch for it.
    faults = (forgeries(events, texts) + deletions([previous.last, *ids]))[:MAX_FAULTS]
    root = hash_chain.root(leaves)
    with transaction.atomic():
        recorded_mac = lock()
        if head() != previous:
            return
        statement: hash_chain.Statement = {
            "number": previous.number + 1,
            "at": hash_chain.iso_time(timezone.now()),
            "previous": previous.hash,
            "events": hash_chain.spans(ids),
            "root": root,
            "faults": head_faults(previous, recorded_mac) + faults,
        }
        new = Head(statement["number"], ids[-1], hash_chain.digest(statement))
        signed = {"statement": statement, "signature": hash_chain.sign(key(), "seal", new.hash)}
        sql.insert(Seal, {"number": new.number, "last": new.last, "leaves": b"".join(leaves), **signed})
        concurrency.fault_point("in_seal")
        if not sql.update(ChainHead, {"mac": new.mac}, id=1):  # It was deleted, which this seal records as a fault.
            ChainHead.objects.create(id=1, mac=new.mac)
    for fault in statement["faults"]:
        log.error("The ledger was tampered with. %s", fault)

"""Removes old receipts and ended sessions with their related rows, in transactions small enough for a live server."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import OperationalError, connection, transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from tooling.core import ids, receipt_states
from tooling.hooks import conversations
from tooling.ledger import answer_tracking, events, pruning, sealing
from tooling.models import Catalog, Connection, Delivery, Event, Receipt, Revision, Search, Session
from tooling.operations import rollups
from tooling.provenance import labels
from tooling.runtime import concurrency, sql

log = logging.getLogger(__name__)
BATCH = 100
VACUUM_PAGES = 2000


@dataclass
class Pruned:
    """How many rows a prune removed, or would remove."""

    receipts: int = 0
    sessions: int = 0
    kept: int = 0  # old receipts and sessions that were kept because they disagree with the hash chain

    @property
    def total(self) -> int:
        return self.receipts + self.sessions


class RetentionPolicy:
    """Applies `TOOLCRIB_RETENTION_DAYS`, and remembers the cut-off that it last pruned to."""

    def __init__(self, prune: Callable[[datetime], Pruned], clock: Callable[[], float] = time.time) -> None:
        self._prune = prune
        self._clock = clock
        self._pruned_to = 0.0

    def apply(self) -> None:
        """Prune if the cut-off has moved. It moves in steps of up to an hour, as each prune leaves a lasting event."""
        if settings.RETENTION_DAYS <= 0:
            return
        now = self._clock()
        seconds = min(settings.RETENTION_DAYS * 86400, now)
        step = min(3600, seconds / 24)
        cut_off = (now - seconds) // step * step
        if cut_off > self._pruned_to:
            kept = self._prune(datetime.fromtimestamp(cut_off, UTC)).kept
            if kept:
                log.warning("%d old rows disagree with the chain, and were kept. Run `toolcrib ledger verify`.", kept)
            self._pruned_to = cut_off


def _receipts(before: datetime) -> QuerySet[Receipt]:
    """Select the receipts that finished before the cut-off and that nothing still depends on."""
    unsettled = Receipt.objects.filter(state__in=receipt_states.UNSETTLED)
    resendable = answer_tracking.may_be_resent(timezone.now())
    # A script and its inner calls stay together while any of them is unsettled.
    scripts = Q(parent__in=unsettled.values("id")) | Q(id__in=unsettled.exclude(parent=None).values("parent"))
    old = Receipt.objects.filter(id__lt=ids.floor("rcp", before), finished_at__lt=before)
    return old.exclude(Q(state__in=receipt_states.UNSETTLED) | resendable | scripts)


def _sessions(before: datetime) -> QuerySet[Session]:
    """Select the old sessions that will have no receipt left. One of them still stays if a descendant does."""
    made_before = Session.objects.filter(id__lt=ids.floor("ses", before))
    staying = Receipt.objects.filter(~Exists(_receipts(before).filter(id=OuterRef("id"))), session=OuterRef("id"))
    return made_before.filter(~Exists(staying), ended_at__lt=before)


def _prompts(before: datetime) -> QuerySet[Event]:
    """Select the old prompts. They can hold a person's words, so they do not wait for their session to end."""
    conversing = Session.objects.filter(conversation__isnull=False).values("id")
    return Event.objects.filter(session_id__in=conversing, kind="session.prompted", at__lt=before)


def due(before: datetime) -> Pruned:
    """Count what `prune` would remove."""
    sessions = _sessions(before)
    children = Session.objects.filter(parent__in=sessions).exclude(id__in=sessions)
    needed = {id for ancestors in children.values_list("ancestors", flat=True).iterator() for id in ancestors}
    count = sum(id not in needed for id in sessions.values_list("id", flat=True).iterator())
    return Pruned(_receipts(before).count(), count)


def prune(before: datetime, actor: str = "", advance: Callable[[int], object] = lambda count: None) -> Pruned:
    """Remove what ended before the cut-off, and report progress to `advance`.

    An empty `actor` stands for the retention setting. Stopping at any point leaves a ledger that verifies.
    """
    before = min(before, timezone.now())  # What ends from now on is not sealed yet, and would look tampered with.
    planned = due(before)
    pruned = Pruned()
    Search.objects.filter(at__lt=before).delete()  # Their queries can hold a person's words.
    if not (planned.total or _prompts(before).exists()):
        return pruned
    data = {"before": before.isoformat(), "receipts": planned.receipts, "sessions": planned.sessions}
    events.record("ledger.pruned", data, actor=actor, subject="ledger")
    sealing.seal()
    for batch in _batches(_receipts(before), "id"):
        count = _remove_receipts(batch)
        pruned.receipts += count
        pruned.kept += len(batch) - count
        advance(len(batch))
    for batch in _batches(_prompts(before), "id"):
        _remove_prompts(batch)
    for batch in _batches(_sessions(before), "-id"):  # A child is newer than its parent.
        count, kept = _remove_sessions(batch)
        pruned.sessions += count
        pruned.kept += kept
        advance(count + kept)
    Delivery.objects.filter(created_at__lt=before, due_at=None).delete()  # Their messages quote calls.
    _remove_catalogs()
    _free_space()
    return pruned


prune_by_setting = RetentionPolicy(prune).apply


def _batches(rows: QuerySet[Any], order: str, size: int = BATCH) -> Iterator[list[Any]]:
    """Yield the rows' ids in batches, with a pause after each, until none is left or the process is stopping."""
    found = rows.order_by(order).values_list("id", flat=True)
    past = "id__lt" if order == "-id" else "id__gt"
    batch = list(found[:size])
    while batch and not concurrency.stopping.is_set():
        started = time.monotonic()
        yield batch
        _pause_for_writers(started)
        batch = list(found.filter(**{past: batch[-1]})[:size])


def _pause_for_writers(started: float) -> None:
    """Sleep as long as the last step took. SQLite's write lock has no queue, so calls get it only in a pause."""
    if connection.vendor == "sqlite":
        time.sleep(min(time.monotonic() - started, 0.5))


def _remove_receipts(receipt_ids: list[str]) -> int:
    """Remove those of the receipts that agree with the hash chain, and return how many."""
    with pruning.batch() as batch:
        removable = batch.prune_receipts(receipt_ids)
        rollups.subtract(removable)
        pruning.remove_receipts(removable)
    return len(removable)


def _remove_prompts(event_ids: list[int]) -> None:
    with pruning.batch() as batch:
        for event in sealing.EVENTS.among("id", event_ids):
            batch.prune_events([event])


def _remove_sessions(session_ids: list[str]) -> tuple[int, int]:
    """Remove sessions. Return how many were removed, and how many were kept as evidence of tampering."""
    removable: list[str] = []
    kept = 0
    with pruning.batch() as batch:
        called = Exists(Receipt.objects.filter(session=OuterRef("id")))
        empty = Session.objects.filter(~called, id__in=session_ids).order_by("-id").values_list("id", flat=True)
        children = list(Session.objects.filter(parent__in=session_ids).values_list("parent", "id"))
        history = pruning.events_by("session_id", session_ids)
        for id in empty:
            if any(parent == id and child not in removable for parent, child in children):
                continue
            # An event with a subject, such as a promotion, changed the installation, and so outlives its session.
            own = [event for event in history[id] if not event["subject"]]
            if any(event["kind"] == "session.ended" for event in own) and batch.prune_events(own):
                removable.append(id)
            else:
                kept += 1
        conversations.remember_before_pruning(removable)
        labels.keep_for_linked_sessions(removable)
        Connection.objects.filter(session_id__in=removable).delete()
        Session.objects.filter(id__in=removable).only("id").delete()
    return len(removable), kept


def _remove_catalogs() -> None:
    """Remove the catalogs that no revision refers to."""
    unused = Catalog.objects.filter(~Exists(Revision.objects.filter(catalog=OuterRef("id"))))
    for batch in _batches(unused, "id", size=10):
        try:
            with transaction.atomic():
                if connection.vendor != "sqlite":
                    # Wait for any session that has found one of these catalogs and is about to refer to it.
                    sql.execute("SET LOCAL lock_timeout = 200")
                    sql.execute("LOCK TABLE tooling_catalog")
                unused.filter(id__in=batch).only("id").delete()
        except OperationalError as error:
            log.info("The unused catalogs are left for the next prune: %s", error)
            return


def _free_space() -> None:
    """Return SQLite's free pages to the file system. On PostgreSQL, autovacuum reclaims them."""
    if connection.vendor != "sqlite":
        return
    for _ in range(0, sql.rows("PRAGMA freelist_count")[0][0], VACUUM_PAGES):
        started = time.monotonic()
        # `execute` would run only this statement's first step, whereas `executescript` runs it to its end.
        connection.connection.executescript(f"PRAGMA incremental_vacuum({VACUUM_PAGES})")
        _pause_for_writers(started)
    sql.rows("PRAGMA wal_checkpoint(PASSIVE)")

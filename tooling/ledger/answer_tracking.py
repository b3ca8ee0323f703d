"""Track whether a call's answer reached its caller. No other module sets `Receipt.caller`.

MCP clients send a call again, with no idempotency key, when its answer does not arrive. An identical call is taken for
such a re-send only if the earlier answer is undelivered. The column holds one of:

    NULL          there is evidence that the answer was delivered, or the call may simply be made again
    a process id  the caller is waiting in that process, or that process has answered and awaits the evidence
    UNDELIVERED   the answer did not reach the caller

The id of a process that has died counts as UNDELIVERED.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Protocol

from django.db.models import Q
from django.utils import timezone

from tooling.core import limits, receipt_states
from tooling.core.errors import Unavailable
from tooling.core.receipt_states import Effect, State
from tooling.ledger import raw_rows
from tooling.models import Process, Receipt
from tooling.models.ledger import UNDELIVERED
from tooling.runtime import clock, concurrency, group_commit, leases, sql

RESEND_WINDOW = timedelta(seconds=limits.RESEND_SECONDS)
DELIVERED_BATCH_SECONDS = 0.2  # Deliveries are stored in batches, so that they cost a call no commit of its own.
BATCH = 500

# Which earlier receipts `r` a re-send can match. It takes one parameter: the start of the window.
_STILL_MATCHES = """
    (finished_at IS NULL OR finished_at > %s)
    AND (state <> 'cancelled' OR EXISTS (
        SELECT 1 FROM tooling_receipt i WHERE i.parent = r.id AND i.attempt > 0 AND i.effect IN ('write', 'idempotent')
    ))
    AND NOT EXISTS (
        SELECT 1 FROM tooling_session s WHERE s.id = r.session_id
        AND (s.end_cause IN ('agent', 'operator') OR (s.end_cause = 'closed' AND r.finished_at IS NOT NULL))
    )
"""


class Connection(Protocol):
    """The connection over which an answer is about to be sent."""

    def watch_delivery(self, callback: Callable[[bool], None]) -> None: ...


class UnsavedDeliveries:
    """What this process has learnt about its answers, and has not yet stored."""

    def __init__(self) -> None:
        self.undelivered: set[str] = set()
        self._delivered: list[str] = []

    def report(self, receipt_id: str, received: bool) -> None:
        """Note the evidence about one answer. Call this on the event loop."""
        if not received:
            self.undelivered.add(receipt_id)
            concurrency.spawn(self.save())
            return
        if not self._delivered:
            asyncio.get_running_loop().call_later(DELIVERED_BATCH_SECONDS, lambda: concurrency.spawn(self.save()))
        self._delivered.append(receipt_id)

    async def save(self) -> None:
        """Store all of it. If the database is unavailable, the next call or heartbeat stores the undelivered ones."""
        delivered = self._delivered
        self._delivered = []
        undelivered = list(self.undelivered)
        if delivered or undelivered:
            with contextlib.suppress(Unavailable):
                await group_commit.commit(_store_evidence, delivered, undelivered)
                self.undelivered.difference_update(undelivered)

    def save_undelivered(self) -> None:
        """Store the undelivered ones, from a thread."""
        undelivered = list(self.undelivered)
        _store_evidence([], undelivered)
        self.undelivered.difference_update(undelivered)


def _store_evidence(delivered: list[str], undelivered: list[str]) -> None:
    if undelivered:
        sql.forget_reads()
    for receipt_ids, caller in ((undelivered, UNDELIVERED), (delivered, None)):
        for start in range(0, len(receipt_ids), BATCH):
            batch = receipt_ids[start : start + BATCH]
            statement = f"UPDATE tooling_receipt SET caller = %s WHERE id IN ({raw_rows.marks(batch)})"
            sql.execute(f"{statement} AND caller = %s", caller, *batch, concurrency.PROCESS)


_admitting: dict[str, str] = {}  # fingerprints, by receipt
unsaved = UnsavedDeliveries()
# Other processes take a heartbeat to mean that this one's callers are still waiting, or have their answers.
leases.before_heartbeat(unsaved.save_undelivered)


def start(receipt: Receipt) -> None:
    """Note on an unsaved receipt that its caller is waiting in this process."""
    receipt.caller = concurrency.PROCESS


def for_refusal() -> dict[str, None]:
    """Return the change for a call that is refused at admission, which its caller may simply make again."""
    return {"caller": None}


def after_transition(receipt: Receipt, state: State) -> dict[str, str | None]:
    """Update the column in the transaction that takes the receipt to `state`, and return what changed."""
    if state == State.UNKNOWN:
        set_undelivered(receipt.id)
        return {"caller": UNDELIVERED}
    if receipt.state == State.UNKNOWN and state == State.FAILED:  # It was not applied, so the same call may run.
        _clear(receipt.id)
        return {"caller": None}
    if state not in receipt_states.OPEN and receipt.parent and receipt.caller:  # Its script reads it from the ledger.
        _clear(receipt.id)
        return {"caller": None}
    return {}


def set_undelivered(receipt_id: str) -> None:
    """Mark the answer as undelivered. Call this inside a transaction."""
    sql.update(Receipt, {"caller": UNDELIVERED}, id=receipt_id)
    sql.forget_reads()  # Its re-send may come later in this same batch.


def _clear(receipt_id: str) -> None:
    sql.update(Receipt, {"caller": None}, id=receipt_id)


def _is_tracked(receipt: Receipt) -> bool:
    return receipt.state != State.REFUSED and (receipt.effect != Effect.READ or bool(receipt.approval))


async def mark_undelivered(receipt: Receipt) -> None:
    """Record that the outcome will not reach the caller, so that an identical call counts as a re-send."""
    if _is_tracked(receipt):
        try:
            await group_commit.commit(set_undelivered, receipt.id)
        except Unavailable:
            unsaved.undelivered.add(receipt.id)


async def record_answer(receipt: Receipt, connection: Connection | None, *, is_duplicate: bool) -> None:
    """Record that the caller is about to be answered with the receipt as it stands.

    `is_duplicate` says that another request made the receipt. With no connection to watch, it counts as delivered.
    """
    if receipt.is_open:
        await mark_undelivered(receipt)
        return
    if receipt.state == State.UNKNOWN or not (receipt.caller or (is_duplicate and _is_tracked(receipt))):
        return
    if is_duplicate:  # From here on an identical call is a new one, unless this answer is lost too.
        with contextlib.suppress(Unavailable):
            await group_commit.commit(_take_over, receipt.id)
    if connection:
        connection.watch_delivery(functools.partial(unsaved.report, receipt.id))
    else:
        unsaved.report(receipt.id, True)


def _take_over(receipt_id: str) -> None:
    statement = "UPDATE tooling_receipt SET caller = %s WHERE id = %s AND caller IS NOT NULL"
    sql.execute(statement, concurrency.PROCESS, receipt_id)


async def flush() -> None:
    """Store the answers that are known to be undelivered, since the next call may be the re-send of one of them."""
    if unsaved.undelivered:
        await unsaved.save()


@contextlib.contextmanager
def admitting(receipt: Receipt) -> Iterator[None]:
    """Note that a call waits for the writer, so that one query can look for the duplicates of its whole batch."""
    _admitting[receipt.id] = receipt.fingerprint
    try:
        yield
    finally:
        del _admitting[receipt.id]


def _may_be_duplicates() -> dict[str, bool]:
    """Return, for the fingerprints that are being admitted, whether an identical call's answer may be undelivered."""
    waiting = list(_admitting.values())[: group_commit.BATCH]
    statement = (
        f"SELECT fingerprint FROM tooling_receipt WHERE fingerprint IN ({raw_rows.marks(waiting)})"
        " AND caller IS NOT NULL AND caller <> %s"
    )
    found = sql.rows_before_batch(statement, *waiting, concurrency.PROCESS) if waiting else []
    return dict.fromkeys(waiting, False) | {fingerprint: True for (fingerprint,) in found}


def find_duplicates(receipt: Receipt) -> list[tuple[str, bool]]:
    """Return the identical calls that this one may re-send, each with whether its answer may yet be delivered.

    The newest undelivered one comes first. A cancelled call counts only if it is a script that had written, since
    running that again would write again. A session that was ended on purpose counts only for its unfinished calls.
    """
    identical = "fingerprint = %s AND caller IS NOT NULL AND caller <> %s AND resend_scope = %s"
    values = receipt.fingerprint, concurrency.PROCESS, receipt.resend_scope
    if not sql.read_once(_may_be_duplicates, _may_be_duplicates).get(receipt.fingerprint, True):
        return []
    # Only a heartbeat since this call arrived shows that its process's answers were delivered. One that is dated in the
    # future came before the clock was set back.
    now = timezone.now()
    arrived_at = now - timedelta(seconds=max(clock.since(receipt.created_at), 0))
    return sql.rows(
        f"SELECT id, caller IN (SELECT id FROM tooling_process) AS awaited FROM tooling_receipt r WHERE {identical}"
        f" AND {_STILL_MATCHES}"
        " AND caller NOT IN (SELECT id FROM tooling_process WHERE seen_at > %s AND seen_at < %s)"
        " ORDER BY awaited, id DESC",
        *values,
        clock.ago(RESEND_WINDOW),
        arrived_at,
        now + timedelta(seconds=clock.SKEW_SECONDS),
    )


def find_by_client_call_id(receipt: Receipt) -> str | None:
    """Return the identical call that had the same id of the client's own. That is a re-send, delivered or not."""
    found = sql.rows(
        "SELECT id FROM tooling_receipt r WHERE client_call_id = %s AND fingerprint = %s AND resend_scope = %s"
        f" AND state <> 'refused' AND (state <> 'failed' OR result_digest <> '') AND {_STILL_MATCHES} ORDER BY id DESC",
        receipt.client_call_id,
        receipt.fingerprint,
        receipt.resend_scope,
        clock.ago(RESEND_WINDOW),
    )
    return found[0][0] if found else None


def may_be_resent(now: datetime) -> Q:
    """Return a filter for the finished receipts that a keyless re-send could still match."""
    return Q(caller__isnull=False, idempotency_key=None, finished_at__gt=now - RESEND_WINDOW)


def mark_callers_of_dead_processes() -> None:
    """Mark as undelivered the open calls whose callers were waiting in a process that has died."""
    waiting = Receipt.objects.filter(state__in=receipt_states.OPEN, caller__isnull=False).exclude(caller=UNDELIVERED)
    orphans = waiting.exclude(caller__in=Process.objects.values("id"))
    if orphans.exists():
        orphans.update(caller=UNDELIVERED)


def clear_expired() -> None:
    """Clear the marks that no re-send can match any more."""
    marked = Receipt.objects.filter(caller__isnull=False, finished_at__lt=clock.ago(RESEND_WINDOW))
    marked.exclude(state=State.UNKNOWN).update(caller=None)

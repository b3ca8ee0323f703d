"""Create and transition receipts. Each function runs inside a transaction, and writes its event there."""

import functools
import hashlib
import operator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models.base import ModelState
from django.utils import timezone

from tooling.core import ids, jsontext, receipt_states
from tooling.core.errors import NotFound
from tooling.core.jsontext import Json
from tooling.core.receipt_states import Effect, State
from tooling.ledger import answer_tracking, counters, events, instrumentation
from tooling.models import LargeResult, Payload, Receipt
from tooling.runtime import concurrency, encryption, sql, task_queue, waiters, wakeups

INLINE_RESULT_BYTES = 8192
UNREDACTED_RESULT_LIFE = timedelta(hours=24)

_COLUMNS = tuple(field.attname for field in Receipt._meta.fields)
_BLANK = Receipt()
# What a receipt says about its call. Each transition's event holds a digest of these, which ties the row to the chain.
FACTS = (
    "id", "session_id", "revision", "parent", "agent", "user", "via", "tool", "tool_key", "manifest_id", "effect",
    "idempotency_key", "call_id", "fingerprint", "traceparent", "created_at", "state", "step", "arguments", "version",
    "edited_fingerprint", "rule", "rule_version", "approval", "approver", "result_digest", "error_code",
    "error_message", "attempt", "in_doubt", "parked", "started_at", "deadline_at", "finished_at", "upstream_ms",
)  # fmt: skip
# Older receipts lack these. A digest covers only those that are set, so old digests still hold.
OPTIONAL_FACTS = ("key_id", "key_label", "by_session_token", "person", "provenance", "masked")
_TIME_FACTS = tuple(name for name in FACTS if name.endswith("_at"))
_fact_values = operator.itemgetter(*FACTS)


class StoredResult(NamedTuple):
    """A result that is ready to store. Preparing it can take a while, so that happens before the transaction."""

    unredacted: Json
    encrypted: bytes | None  # None if nothing was redacted, so that one copy serves the agent and the ledger
    redacted: Json
    redacted_text: jsontext.Encoded
    digest: str
    large: bool


def prepare_result(receipt: Receipt, unredacted: Json, encoded: bytes, redacted: Json) -> StoredResult:
    """Encrypt the result, given as `encoded` JSON, and digest its redacted copy."""
    large = len(encoded) > INLINE_RESULT_BYTES
    if redacted == unredacted:
        return StoredResult(unredacted, None, unredacted, jsontext.Encoded(encoded.decode()), _digest(encoded), large)
    text = jsontext.encode(redacted)
    encrypted = encryption.encrypt(encoded, receipt.id)
    return StoredResult(unredacted, encrypted, redacted, jsontext.Encoded(text.decode()), _digest(text), large)


def text_digest(value: Any) -> str:
    """Digest the JSON text as it is stored, so that a copy read back gives the same digest."""
    return _digest(jsontext.encode(value))


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def _encoded_arguments(receipt: Receipt) -> bytes | None:
    """Return the JSON of large arguments, if it is at hand and they have not been replaced since."""
    known = receipt.encoded_arguments
    return known[1] if known and known[0] is receipt.arguments else None


def arguments_text(receipt: Receipt) -> str:
    return (_encoded_arguments(receipt) or jsontext.encode(receipt.arguments)).decode()


def _facts_digest(receipt: Receipt) -> str:
    if (arguments := _encoded_arguments(receipt)) is None:
        return text_digest(facts(receipt))
    # No fact before the arguments is an object, and a quote inside a string is escaped, so the first match is theirs.
    others = jsontext.encode(facts(receipt) | {"arguments": None})
    return _digest(others.replace(b'"arguments":null', b'"arguments":' + arguments, 1))


def facts(receipt: Receipt) -> Json:
    """Return the fields that the ledger's digests cover, as JSON."""
    values = vars(receipt)
    found = dict(zip(FACTS, _fact_values(values), strict=True))
    for name in OPTIONAL_FACTS:
        if values[name] is not None:
            found[name] = values[name]
    for name in _TIME_FACTS:
        found[name] = found[name] and found[name].isoformat()
    return found


def find(receipt_id: str) -> Receipt:
    """Return the receipt with this id, which may be any text, or raise NotFound."""
    receipt = Receipt.objects.filter(id=receipt_id).first() if ids.ID.fullmatch(receipt_id) else None
    if receipt is None:
        raise NotFound("There is no such receipt.")
    return receipt


def changed(receipt: Receipt, **changes: Any) -> Receipt:
    """Return a copy of the receipt with these fields changed. Nothing is stored."""
    other = Receipt.__new__(Receipt)
    vars(other).update(vars(receipt), **changes)
    return other


def build_receipt(**values: Any) -> Receipt:
    """Return `Receipt(**values)`, at a fraction of the cost."""
    return changed(_BLANK, _state=ModelState(), created_at=timezone.now(), **values)


def is_sent_once(receipt: Receipt) -> bool:
    """Return whether this is a write that was sent as soon as it was admitted, and has not changed since.

    Nothing sends it again, so it has no Payload unless it is parked, or until it has a result to keep.
    """
    return (receipt.effect, receipt.state, receipt.step) == (Effect.WRITE, State.RUNNING, 0)


def create(receipt: Receipt, arguments: bytes | None, data: Json | None = None) -> Receipt:
    """Insert the receipt and its first event. `arguments` are unredacted and encrypted."""
    values = vars(receipt)
    if encoded := _encoded_arguments(receipt):
        values = values | {"arguments": jsontext.Encoded(encoded.decode())}
    sql.insert_later(Receipt, {name: values[name] for name in _COLUMNS if values[name] is not None})
    if receipt.is_open and not is_sent_once(receipt):
        sql.insert_later(Payload, {"receipt_id": receipt.id, "arguments": arguments})
    _record_event(None, receipt, f"call.{receipt.state}", "", data)
    return receipt


def transition(
    receipt: Receipt,
    state: State,
    *,
    kind: str = "",
    actor: str = "",
    data: Json | None = None,
    stored: StoredResult | None = None,
    payload: dict[str, bytes] | None = None,
    **changes: Any,
) -> Receipt | None:
    """Take the receipt to `state` and return it, or return None if it has changed since this copy was read."""
    if not receipt_states.may_transition(receipt.state, state, receipt.effect):
        raise ValueError(f"a {receipt.effect} call cannot go from {receipt.state} to {state}")
    now = timezone.now()
    ends = state not in receipt_states.OPEN
    changes |= {"state": state, "step": receipt.step + 1}
    if ends:
        changes |= {"finished_at": now, "owner": None, "due_at": None}
    if stored:
        changes |= {"result": None if stored.large else stored.redacted, "result_digest": stored.digest}
    columns = changes | {"result": stored.redacted_text} if stored and not stored.large else changes
    if not sql.update(Receipt, columns, id=receipt.id, step=receipt.step):
        return None

    if stored and stored.large:
        sql.insert(LargeResult, {"receipt_id": receipt.id, "result": stored.redacted_text})
    if stored and stored.encrypted:
        expires_at = now + UNREDACTED_RESULT_LIFE
        _store_payload(
            receipt, {"arguments": None, "handle": None, "result": stored.encrypted, "expires_at": expires_at}
        )
    elif ends and not (is_sent_once(receipt) and receipt.owner == concurrency.PROCESS):
        # Another process's call may have a Payload all the same, if an earlier release admitted it.
        sql.execute("DELETE FROM tooling_payload WHERE receipt_id = %s", receipt.id)
    elif payload:
        _store_payload(receipt, payload)
    if state == State.FAILED or (state in receipt_states.NOT_RUN and not receipt.in_doubt):
        counters.give_back(receipt.id)
    changes |= answer_tracking.after_transition(receipt, state)
    if ends and receipt.parent:  # Its script can go on.
        sql.execute("UPDATE tooling_receipt SET due_at = %s WHERE id = %s AND state = 'running'", now, receipt.parent)

    updated = changed(receipt, **changes, answer=stored and stored.unredacted)
    _record_event(receipt, updated, kind or f"call.{state}", actor, data)
    return updated


def transition_idempotently(receipt: Receipt, state: State, mark: str, **changes: Any) -> Receipt | None:
    """Transition the receipt. If an earlier try committed but its acknowledgement was lost, find that row by `mark`."""
    already_done = {"id": receipt.id, "step": receipt.step + 1, "state": state, mark: changes[mark]}
    return transition(receipt, state, **changes) or Receipt.objects.filter(**already_done).first()


def _store_payload(receipt: Receipt, parts: dict[str, Any]) -> None:
    if not sql.update(Payload, parts, receipt_id=receipt.id):
        sql.insert(Payload, {"receipt_id": receipt.id, **parts})


def _record_event(before: Receipt | None, receipt: Receipt, kind: str, actor: str, data: Json | None) -> None:
    stated = {"state": receipt.state, "digest": _facts_digest(receipt), **(data or {})}
    if receipt.error_code:
        stated["error"] = receipt.error_code
    if before and before.rule != receipt.rule:  # The event feed gives each event the rule of its time.
        stated["earlier_rule"] = before.rule
    events.record(kind, stated, actor=actor, receipt_id=receipt.id)
    transaction.on_commit(functools.partial(_after_commit, before, receipt, actor), robust=True)


def _after_commit(before: Receipt | None, receipt: Receipt, actor: str) -> None:
    try:
        instrumentation.observe(before, receipt, actor)  # First, so that whoever learns of an end finds it counted.
    finally:
        waiters.receipts.wake(receipt.id, receipt)
        _wake_peers(before, receipt)
        if receipt.parent and not receipt.is_open and (before is None or before.is_open):
            task_queue.enqueue(task_queue.Task.RUN_CALL, receipt.parent)


def _wake_peers(before: Receipt | None, receipt: Receipt) -> None:
    """Tell other processes of a change that concerns them. A call that runs where it arrived costs no notification."""
    if receipt.due_at and receipt.owner not in (None, concurrency.PROCESS):
        wakeups.peers.wake(wakeups.handed_over)
    if before and (before.step or before.owner != concurrency.PROCESS):
        wakeups.peers.wake(wakeups.receipts)


def decrypt_payload(receipt_id: str, part: str) -> Any:
    """Return the unredacted `arguments`, `handle` or `result`, or None once it is no longer kept."""
    row = Payload.objects.filter(receipt_id=receipt_id).values_list(part, "expires_at").first()
    if row is None or row[0] is None or (row[1] and row[1] < timezone.now()):
        return None
    return encryption.decrypt_json(row[0], receipt_id)


def assign(receipt: Receipt, owner_process: str, *, claimed: bool = False) -> bool:
    """Name the process that must go on with a queued or parked receipt. `claimed` says that it is doing so now."""
    if not claimed:
        transaction.on_commit(functools.partial(wakeups.peers.wake, wakeups.handed_over))
    waiting = Receipt.objects.filter(id=receipt.id, step=receipt.step, due_at=receipt.due_at)
    return bool(waiting.update(owner=owner_process, due_at=None if claimed else receipt.due_at))


def release(receipt_id: str, handle: bytes, due_at: datetime) -> bool:
    """Give up ownership of a parked call until its next poll. Return True if an inner call's end has made it due."""
    owned = Receipt.objects.filter(id=receipt_id, state=State.RUNNING, owner=concurrency.PROCESS)
    # Locked, or the end of an inner call could land between this read and the write, and be lost.
    for woken_at in owned.select_for_update(no_key=True).values_list("due_at", flat=True):
        owned.update(owner=None, due_at=woken_at or due_at)
        sql.update(Payload, {"handle": handle}, receipt_id=receipt_id)
        return woken_at is not None
    return False

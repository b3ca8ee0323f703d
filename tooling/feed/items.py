"""An event with all that a log system needs to know about its call, as that stood when the event was written."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tooling.core.jsontext import Json
from tooling.core.redaction import Redactor
from tooling.core.verification.rows import is_transition
from tooling.feed import cursors
from tooling.ledger import exports, raw_rows, sealing
from tooling.models import Receipt, Session

# The events of a call that change nothing. An agent can cause any number of them.
_NOT_TRANSITIONS = ("call.awaited", "call.resent", "call.late_outcome")
_RECEIPT_COLUMNS = (
    "id", "session_id", "agent", "user", "tool", "tool_key", "effect", "rule", "key_id", "key_label",
    "by_session_token", "traceparent", "person", "via",
)  # fmt: skip


@dataclass
class Item:
    """One event of the feed. Every item has every field, which is null where it does not apply."""

    cursor: str
    id: int
    at: str
    kind: str
    actor: str | None
    subject: str | None
    session: str | None
    receipt: str | None
    agent: str | None
    tool: str | None
    upstream: str | None
    effect: str | None
    via: str | None
    state: str | None
    error: str | None
    rule: str | None
    key: str | None
    key_label: str | None
    by_session_token: bool | None
    user: str | None
    person: str | None
    approvers: list[str]
    reconciler: str | None
    trace_id: str | None
    data: Any
    after_gap: bool


def build(rows: list[Json], after_gaps: Collection[int], redactor: Redactor) -> list[Json]:
    """Return each raw row of an event as the JSON of an `Item`, in three queries at most."""
    receipt_ids = list({row["receipt_id"] for row in rows} - {None})
    receipts = {row["id"]: row for row in Receipt.objects.filter(id__in=receipt_ids).values(*_RECEIPT_COLUMNS)}
    transitions = _transitions(receipt_ids)
    in_sessions = Session.objects.filter(id__in={row["session_id"] for row in rows} - {None})
    sessions = {row["id"]: row for row in in_sessions.values("id", "agent", "user", "person")}
    found = []
    for event in map(exports.parsed, rows):
        about: Any = receipts.get(event["receipt_id"]) or sessions.get(event["session_id"]) or {}
        item = _item(event, about, event["id"] in after_gaps)
        # The ledger keeps some text as it was given, such as a claimed user, and a value can become a secret later.
        item.user, item.key_label, item.data = redactor.strings([item.user, item.key_label, item.data])
        _replay(item, transitions[event["receipt_id"]])
        found.append(vars(item))
    return found


def _transitions(receipt_ids: list[str]) -> defaultdict[str, list[Json]]:
    """Return all the transitions of each receipt, in order."""
    found = defaultdict(list)
    if receipt_ids:
        wanted = f"t.receipt_id IN ({raw_rows.marks(receipt_ids)}) AND t.kind NOT IN {_NOT_TRANSITIONS}"
        for event in map(exports.parsed, sealing.EVENTS.rows(f"WHERE {wanted} ORDER BY t.id", *receipt_ids)):
            if is_transition(event):
                found[event["receipt_id"]].append(event)
    return found


def _item(event: Json, about: Json, after_gap: bool) -> Item:
    """Return an event's item, given the row of its receipt or session. `_replay` adds what changes during a call."""
    return Item(
        cursor=cursors.after(event),
        id=event["id"],
        at=event["at"],
        kind=event["kind"],
        actor=event["actor"] or None,
        subject=event["subject"] or None,
        session=event["session_id"] or about.get("session_id"),
        receipt=event["receipt_id"],
        agent=about.get("agent"),
        tool=about.get("tool"),
        upstream=about.get("tool_key", "").partition("/")[0] or None,
        effect=about.get("effect") or None,
        via=about.get("via"),
        state=None,
        error=None,
        rule=about.get("rule") or None,
        key=about.get("key_id"),
        key_label=about.get("key_label") or None,
        by_session_token=about.get("by_session_token"),
        user=about.get("user") or None,
        person=about.get("person") or None,
        approvers=[],
        reconciler=None,
        trace_id=about.get("traceparent", "")[3:35] or None,
        data=_shareable_data(event),
        after_gap=after_gap,
    )


def _shareable_data(event: Json) -> Any:
    """Return an event's data without a prompt's text, which like a result is not for log systems and webhooks."""
    if event["kind"] == "session.prompted":
        return {name: value for name, value in event["data"].items() if name != "text"}
    return event["data"]


def _replay(item: Item, transitions: list[Json]) -> None:
    """Set the item's state, error, people and rule to what they were at its event."""
    for event in transitions:
        data = event["data"]
        if event["id"] > item.id:
            if "earlier_rule" in data:
                item.rule = data["earlier_rule"] or None
                return
            continue
        item.state = data["state"]
        item.error = data.get("error")
        if event["kind"] == "call.edited":  # The votes so far were for other arguments.
            item.approvers = []
        elif event["kind"] in ("call.voted", "call.approved") and event["actor"] not in item.approvers:
            item.approvers.append(event["actor"])
        elif event["kind"] == "call.reconciled":
            item.reconciler = event["actor"]

"""Give sessions their labels, and read them. A label is shared by a whole family of sessions, and never goes away."""

import functools
from collections.abc import Collection, Iterable
from datetime import datetime

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from tooling.ledger import events, raw_rows
from tooling.models import Conversation, Session, SessionLabel
from tooling.models.sessions import SessionKind
from tooling.runtime import group_commit, sql
from tooling.runtime.cache import Cache
from tooling.telemetry import metrics

_stored: Cache[bool] = Cache("session_label", 20_000)


async def ensure_stored(session: Session, names: Collection[str], origin: str, receipt_id: str | None = None) -> None:
    """Return once the session has these labels on disk. Call this before the agent can see what brings them."""
    if missing := [name for name in names if not _stored.get((session.root_id, name))]:
        await group_commit.commit(insert_new, session, missing, origin, receipt_id)
        for name in missing:
            _stored.put((session.root_id, name), True)


def insert_new(session: Session, names: Iterable[str], origin: str, receipt_id: str | None = None) -> None:
    """Store the labels that are new to the session. Call this inside a transaction."""
    for name in sorted(names):
        is_new = sql.execute(
            "INSERT INTO tooling_sessionlabel (root_id, name, session_id, receipt_id, origin, at)"
            " VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING",
            *(session.root_id, name, session.id, receipt_id, origin, timezone.now()),
        )
        if is_new:
            data = {"label": name, "origin": origin, "receipt": receipt_id}
            events.record("session.labelled", data, session_id=session.id)
            transaction.on_commit(functools.partial(metrics.session_labels.add, name))


def copy_from(session: Session, earlier: Session) -> None:
    """Give a session the labels of one whose work it continues. Call this inside a transaction."""
    for label in rows_of(earlier):
        insert_new(session, [label.name], label.origin, label.receipt_id)


def keep_for_linked_sessions(pruned_ids: Collection[str]) -> None:
    """Copy these sessions' labels to the sessions that share them through a conversation. Call this before pruning."""
    links = Conversation.objects.filter(Q(session__in=pruned_ids) | Q(listing_session_id__in=pruned_ids))
    for pair in links.exclude(listing_session_id=None).values_list("session_id", "listing_session_id"):
        for staying in Session.objects.filter(id__in=pair).exclude(id__in=pruned_ids).values_list("id", flat=True):
            shared = SessionLabel.objects.filter(root__in=pair).exclude(root=staying)
            rows = shared.values("name", "session_id", "receipt_id", "origin", "at")
            copies = [SessionLabel(root_id=staying, **row) for row in rows]
            SessionLabel.objects.bulk_create(copies, ignore_conflicts=True)


def _roots(session: Session) -> list[str]:
    """Return the sessions under which this one's labels are kept.

    A coding agent reads resources, and makes any call that no hook tied, in the MCP session that lists its tools. So
    a conversation has that session's labels, and that session has the labels of its conversations.
    """
    if session.kind == SessionKind.API and not session.parent_id:
        return [session.id]
    statement = (
        f"SELECT listing_session_id FROM {Conversation._meta.db_table} WHERE session_id = %s UNION"
        f" SELECT session_id FROM {Conversation._meta.db_table} WHERE listing_session_id = %s"
    )
    return [session.root_id, *(id for (id,) in sql.rows(statement, session.root_id, session.root_id) if id)]


def rows_of(session: Session) -> QuerySet[SessionLabel]:
    """Return a session's labels, oldest first. A conversation can have one name twice."""
    return SessionLabel.objects.filter(root__in=_roots(session)).order_by("at", "id")


def names_for_call(session: Session, receipt_id: str, sent_at: datetime | None) -> tuple[str, ...]:
    """Return the labels by which a call is judged: not those that it brought itself, nor those since it was sent."""
    roots = _roots(session)
    statement = (
        f"SELECT DISTINCT name FROM tooling_sessionlabel WHERE root_id IN ({raw_rows.marks(roots)})"
        f" AND COALESCE(receipt_id, '') <> %s {'AND at < %s' if sent_at else ''} ORDER BY name"
    )
    return tuple(name for (name,) in sql.rows(statement, *roots, receipt_id, *filter(None, [sent_at])))

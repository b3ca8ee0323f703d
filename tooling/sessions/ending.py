"""End sessions with their descendants: on request, when they are idle, and after a crash that cut that short."""

import functools
from collections.abc import Iterator, Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef
from django.utils import timezone

from tooling.core import receipt_states
from tooling.ledger import events
from tooling.models import Receipt, Session
from tooling.models.sessions import EndCause, SessionKind
from tooling.runtime import batches, clock, sql
from tooling.sessions import lifecycle

IDLE = {
    SessionKind.STANDING: timedelta(minutes=30),
    SessionKind.HANDSHAKE: timedelta(hours=24),
    SessionKind.API: timedelta(days=30),
    SessionKind.CONVERSATION: timedelta(days=7),
}
BATCH = 500


def end(session: Session, actor: str = "", cause: EndCause = EndCause.CLOSED) -> list[str]:
    """End a session and all its descendants, and return their ids.

    The session itself ends in the first commit, and every call is checked against its ancestors. So a withdrawal
    holds for all the descendants at once, however long it takes to end them.
    """
    return _end_all([session.id], actor, cause)


def _end_all(roots: Sequence[str], actor: str, cause: EndCause) -> list[str]:
    session_ids = list(roots)

    def parents_first() -> Iterator[str]:
        start = 0
        while parents := session_ids[start : start + BATCH]:
            yield from parents
            # A child is inserted under its parent's lock, so once we have had that lock we see all the children.
            session_ids.extend(sorted(Session.objects.filter(parent__in=parents).values_list("id", flat=True)))
            start += len(parents)

    batches.run(parents_first(), lambda session_id: _end_one(session_id, actor, cause))
    return session_ids


def _end_one(session_id: str, actor: str, cause: EndCause) -> None:
    """End one session. Ending it again counts only if that withdraws more than its first end did."""
    for session in Session.objects.select_for_update(no_key=True).filter(id=session_id):
        withdraws = cause == EndCause.OPERATOR or (cause == EndCause.AGENT and not session.is_withdrawn)
        if session.ended_at and (session.end_cause == cause or not withdraws):
            return
        session.ended_at = session.ended_at or timezone.now()
        session.end_cause = cause
        sql.update(Session, {"ended_at": session.ended_at, "end_cause": str(cause)}, id=session.id)
        events.record("session.ended", {"cause": "ended" if withdraws else cause}, actor=actor, session_id=session.id)
        transaction.on_commit(functools.partial(lifecycle.wake_listeners, session))


def end_idle() -> None:
    """End the sessions that have been idle for too long and have no open call, and those whose parent has ended."""
    left_open = Session.objects.filter(ended_at=None, parent__ended_at__isnull=False)
    for parent_id, cause in list(left_open.values_list("parent", "parent__end_cause").distinct()[:BATCH]):
        _end_all([parent_id], "", EndCause(cause or EndCause.CLOSED))
    busy = Receipt.objects.filter(session=OuterRef("pk"), state__in=receipt_states.OPEN)
    for kind, idle in IDLE.items():
        stale = Session.objects.filter(~Exists(busy), kind=kind, ended_at=None, seen_at__lt=clock.ago(idle))
        _end_all(sorted(stale.values_list("id", flat=True)[:BATCH]), "", EndCause.IDLE)

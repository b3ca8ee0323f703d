"""Find sessions by the filters of their list, and a session's revisions and grants."""

import itertools
from typing import Any

from django.db.models import Q, QuerySet

from console import pasted
from console.presenters import paging
from tooling import sessions
from tooling.core import ids
from tooling.core.errors import NotFound
from tooling.models import Grant, Revision, Session
from tooling.models.sessions import is_open
from tooling.sessions import drifted

Filters = dict[str, Any]  # the fields of `SessionFilters`


def with_counts() -> QuerySet[Session]:
    """Return all sessions, with the numbers of tools in their catalogs."""
    return Session.objects.select_related("catalog", "credential__person", "conversation").defer("catalog__packed")


def of_person(name: str) -> Q:
    """Return the condition for one person's sessions."""
    return Q(person=name) & ~Q(person="")  # SQLite uses a partial index only if the query repeats its condition.


def resolved(given: Filters) -> Filters:
    """Return the filters with a pasted id made whole, and no spaces round the user unless an agent gave them."""
    user = given["user"]
    if user != user.strip() and not Session.objects.filter(user=user).exists():
        user = user.strip()
    return given | {"user": user, "parent": pasted.whole_id(given["parent"], "ses")}


def drift_topics(wanted: Filters) -> dict[str, str]:
    """Return what a session's drift must be about."""
    return {name: wanted[name] for name in ("tool", "upstream", "check") if wanted[name]}


def newest(wanted: Filters, cursor: str, size: int, finder: drifted.DriftFinder) -> paging.Page[Session]:
    """Return one page of the sessions that match, newest first."""
    found = with_counts().filter(**{name: wanted[name] for name in ("agent", "user", "parent") if wanted[name]})
    if wanted["person"]:
        found = found.filter(of_person(wanted["person"]))
    if wanted["state"]:
        found = found.filter(is_open() if wanted["state"] == "open" else ~is_open())
    if wanted["since"]:
        found = found.filter(id__gte=ids.floor("ses", wanted["since"]))
    if wanted["until"]:
        found = found.filter(id__lt=ids.floor("ses", wanted["until"]))
    if not wanted["drift"]:
        return paging.newest_first(found, cursor, size)
    candidates = (found.filter(id__lt=cursor) if cursor else found).filter(is_open()).order_by("-id").iterator(500)
    topics = drift_topics(wanted)
    matching = (session for session in candidates if finder.of(session).concerns(**topics))
    return paging.by_cursor(list(itertools.islice(matching, size + 1)), size, lambda row: row.id)


def revision(session: Session, asked: str | None) -> Revision:
    """Return the revision with the number asked for, or the latest."""
    number = asked or str(session.revision)
    if not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= session.revision):
        raise NotFound(f"This session has revisions 1 to {session.revision}.")
    return session.revisions.get(number=int(number))


def compared_with(session: Session, shown: Revision, against: str) -> tuple[str, Revision]:
    """Resolve a revision's number or another session's id, and return it with its revision.

    By default, that is the revision before the one shown.
    """
    against = against.strip() or str(max(shown.number - 1, 1))
    against = pasted.whole_id(against, "ses")  # first, since the end of an id may be all digits
    return against, revision(session, against) if against.isdecimal() else revision(sessions.load(against), None)


def grant(session: Session, number: int) -> Grant:
    """Return one of a session's grants, or raise NotFound."""
    if found := session.grants.filter(pk=number).first():
        return found
    raise NotFound("This session has no such grant.")

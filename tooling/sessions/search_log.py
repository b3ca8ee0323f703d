"""Record searches, and find those that led to no call. Receipts are read afterwards, so calls are not slowed."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery, TextField, Value
from django.db.models.functions import Concat, StrIndex
from django.utils import timezone

from tooling.core import jsontext
from tooling.core.masks import Masker
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Receipt, Search, Session
from tooling.runtime import secret_values
from tooling.telemetry import metrics

WINDOW = timedelta(minutes=10)
KEPT = timedelta(days=30)
KEPT_ROWS = 10_000
QUERY_CHARACTERS = 300
_BATCH = 500


def record(snapshot: ConfigSnapshot, session: Session, query: str, found: Sequence[str], semantic: bool) -> None:
    """Store a search, redacted as the arguments of `search_capabilities` are, and with any other credential masked."""
    setting = snapshot.settings.get("search_capabilities")
    redacted = secret_values.redactor(snapshot).value({"query": query}, setting.redact if setting else ())["query"]
    masked = Masker({}, frozenset({"secrets"})).text(redacted)  # A pasted task may hold its author's token.
    now = timezone.now()
    Search.objects.create(
        session_id=session.id,
        query=jsontext.storable(" ".join(masked.split(maxsplit=QUERY_CHARACTERS)), QUERY_CHARACTERS),
        found=" ".join(found),
        semantic=semantic,
        at=now,
        until=now + WINDOW,
    )


def _spaced(text: Any) -> Concat:
    return Concat(Value(" "), text, Value(" "), output_field=TextField())


def _with_calls() -> QuerySet[Any]:
    """Select searches with `was_used`, whether a tool found was called, and `called_next`, the next tool called."""
    calls = Receipt.objects.filter(
        session=OuterRef("session"), created_at__gte=OuterRef("at"), created_at__lte=OuterRef("until")
    ).exclude(Q(tool_key="") | Q(tool_key__startswith="capabilities/"))
    of_found = calls.alias(place=StrIndex(_spaced(OuterRef("found")), _spaced("tool"))).filter(place__gt=0)
    first = calls.order_by("id").values("tool")[:1]
    return Search.objects.annotate(was_used=Exists(of_found), called_next=Subquery(first))


def missed() -> QuerySet[Any]:
    """Select the searches that found nothing that was then called, each with `called_next`.

    A recent one is left out while its session has results to choose from, and has made no call.
    """
    has_moved_on = Q(found="") | Q(called_next__isnull=False) | Q(session__ended_at__isnull=False)
    return _with_calls().filter(Q(settled=True) | Q(has_moved_on, was_used=False)).select_related("session")


def settle() -> None:
    """Count the searches whose window has closed, delete those that led to a call, and drop the oldest."""
    due = _with_calls().filter(settled=False, until__lt=timezone.now())
    while batch := list(due.values_list("id", "was_used", "found", "session__agent")[:_BATCH]):
        by_labels: dict[tuple[str, str], list[int]] = {}
        for id, was_used, found, agent in batch:
            by_labels.setdefault((agent, "called" if was_used else "not_called" if found else "empty"), []).append(id)
        for (agent, outcome), ids in by_labels.items():
            rows = Search.objects.filter(id__in=ids, settled=False)  # Another process may be settling them too.
            metrics.searches.add(
                agent, outcome, amount=rows.delete()[0] if outcome == "called" else rows.update(settled=True)
            )
    kept = Search.objects.filter(settled=True)
    surplus = kept.order_by("-id").values("id")[KEPT_ROWS : KEPT_ROWS + 1]
    old = kept.filter(Q(at__lt=timezone.now() - KEPT) | Q(id__lte=Subquery(surplus)))
    if old.exists():
        old.delete()

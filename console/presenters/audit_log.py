"""Select the events of the audit log by actor, subject, topic and time."""

from typing import Any, NamedTuple

from django.db.models import Q, QuerySet, Subquery

from console import pasted
from tooling.core import ids
from tooling.models import ENTRIES, Event, Receipt


class Topic(NamedTuple):
    """A choice in the topic filter, and the prefixes of the event kinds that it selects."""

    title: str
    prefixes: tuple[str, ...]


TOPICS = {
    "configuration": Topic("Configuration", ("config.",)),
    "decisions": Topic("Decisions on calls", ("call.", "grant.")),
    "pauses": Topic("Pauses", ("pause.",)),
    "tools": Topic("Tools and checks", ("tool.", "instructions.", "check.", "dynamic.", "upstream.")),
    "sessions": Topic("Sessions", ("session.",)),
    "people": Topic("People and keys", ("user.", "key.", "sign_in.", "connection.")),
    "upkeep": Topic("Maintenance", ("ledger.", "database.", "notice.")),
}


def _subject_filter(subject: str) -> Q:
    """Match the events about an entry, a kind of entry, an entry's bare name, or an id."""
    if ids.ID.fullmatch(subject):
        calls = Receipt.objects.filter(session_id=subject).values("id")
        return Q(receipt_id=subject) | Q(session_id=subject) | Q(receipt_id__in=calls)
    kinds = (*ENTRIES, "users")
    if subject in kinds:
        return Q(
            id__in=Event.objects.filter(notable=True, subject__gt="", subject__startswith=f"{subject}.").values("id")
        )
    named = [subject, *(f"{kind}.{subject}" for kind in kinds)]
    # An upstream's history includes the flips of its own check.
    own_checks = [
        f"checks.upstream:{name.removeprefix('upstreams.')}" for name in named if name.startswith("upstreams.")
    ]
    return Q(id__in=Event.objects.filter(notable=True, subject__in=[*named, *own_checks]).values("id"))


def whole_subject(text: str) -> str:
    """Return the whole id that a pasted subject stands for. A name stays, even if it looks like an id's end."""
    if pasted.read_id(text) is None or Event.objects.filter(_subject_filter(text)).exists():
        return text
    return pasted.whole_id(text, "rcp", "ses")


def matching(query: dict[str, Any]) -> QuerySet[Event]:
    """Return the events that match the filters and come after the cursor, newest first."""
    # Events with neither actor nor subject announce held and unknown calls, which have their own queues.
    events = Event.objects.filter(notable=True).exclude(actor="", subject="")
    lookups = {"actor": "actor", "since": "at__gte", "until": "at__lt"}
    events = events.filter(**{lookup: query[name] for name, lookup in lookups.items() if query[name]})
    if query["subject"]:
        events = events.filter(_subject_filter(query["subject"]))
    if query["topic"]:
        prefixes = TOPICS[query["topic"]].prefixes
        events = events.filter(Q(*(Q(kind__startswith=prefix) for prefix in prefixes), _connector=Q.OR))
    if cursor := query["cursor"]:
        at = Subquery(Event.objects.filter(id=cursor).values("at"))
        events = events.filter(at__lte=at).exclude(at=at, id__gte=cursor)
    return events.order_by("-at", "-id")

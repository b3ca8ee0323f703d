"""Finds the configuration change, flip or pause that caused a reason, from the ledger.

A change counts only if it altered what the reason depends on. So an edit of an agent's description is never named as
the cause of a missing tool.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from django.db.models import Q, QuerySet

from tooling.core import globs, tool_names
from tooling.core.jsontext import Json
from tooling.core.reasons import Reason
from tooling.core.snapshot import upstream_check
from tooling.models import Event
from tooling.models.dynamic import DynamicAction

HISTORY = 5000  # the most flips to read, and the most other events
_BY_GRANT = (
    "granted",
    "always_on",
    "keyword",
    "searched",
    "activated",
    "not_granted",
    "not_disclosed",
    "not_delegated",
)
_ROUTE = ("url", "openapi", "command", "args", "cwd", "module", "headers", "env", "oauth", "transport", "enabled")
_NO_BEARING = ("description", "keywords", "interval", "grace", "timeout", "expires")

Entries = dict[str, Json]  # the configuration at one moment, by subject, as in "agents.support"


class Aspect(Enum):
    FLIP = auto()
    PAUSE = auto()
    PIN = auto()
    PERSON = auto()  # a person's groups and state
    VERSION = auto()  # which version of a dynamic tool is active in one scope
    SETTINGS = auto()  # some keys of the subject's entry, or all that bear on calls
    RULE = auto()  # what a rule does to the agent's use of the tool, whatever else it covers
    GRANT = auto()  # whether any of the agent's groups holds the tool
    OFFER = auto()  # whether the upstream is configured, and passes the tool on
    GUARD = auto()  # whether a check applies to the agent's use of the tool


_ASPECT_OF_KIND = {
    "check.flipped": Aspect.FLIP,
    "pause.set": Aspect.PAUSE,
    "pause.lifted": Aspect.PAUSE,
    "user.added": Aspect.PERSON,
    "user.changed": Aspect.PERSON,
    "tool.quarantined": Aspect.PIN,
    "tool.accepted": Aspect.PIN,
    "tool.rejected": Aspect.PIN,
    **{f"dynamic.{action}": Aspect.VERSION for action in DynamicAction},
}


class Topic(NamedTuple):
    """Something that a reason depends on, and whose changes the ledger records."""

    aspect: Aspect
    subject: str
    tool_key: str = ""
    keys: tuple[str, ...] = ()
    agent: str = ""


def topics(reason: Reason | None, agent: str, tool_key: str, person: str = "") -> list[Topic]:
    """Return the topics that can explain a reason, the most direct first. With no reason the tool was absent."""
    reason = reason or Reason("absent", {})
    return list(dict.fromkeys([*_person_topics(reason, agent, person), *_topics(reason, agent, tool_key)]))


def _person_topics(reason: Reason, agent: str, person: str) -> Iterator[Topic]:
    """Yield the `people` that left a person out, and the person's own groups."""
    if reason.code not in ("withheld", "person_not_allowed"):
        return
    subject = f"groups.{reason.evidence.get('group')}" if reason.code == "withheld" else f"agents.{agent}"
    yield Topic(Aspect.SETTINGS, subject, keys=("people",))
    if person:
        yield Topic(Aspect.PERSON, f"users.{person}")


def _topics(reason: Reason, agent: str, tool_key: str) -> Iterator[Topic]:
    code, evidence = reason
    upstream = tool_key.partition("/")[0]
    if rule := evidence.get("rule"):
        yield Topic(Aspect.RULE, f"rules.{rule}", tool_key, agent=agent)
    if entry := evidence.get("entry"):
        yield Topic(Aspect.SETTINGS, entry, keys=("enabled",))
    if code == "paused":
        _, *kind, target = evidence.get("what", "all writes").split(" ", 2)  # "all writes", or as in "the agent NAME"
        section = "users" if kind == ["person"] else f"{''.join(kind)}s"
        yield Topic(Aspect.PAUSE, f"{section}.{target}" if kind else target)
    if check := evidence.get("check"):
        yield Topic(Aspect.FLIP, f"checks.{check}")
        yield Topic(Aspect.SETTINGS, f"checks.{check}")
        yield Topic(Aspect.GUARD, f"agents.{agent}", tool_key, (check,))
    if down := evidence.get("upstream"):
        yield Topic(Aspect.FLIP, f"checks.{upstream_check(down)}")
        yield Topic(Aspect.SETTINGS, f"upstreams.{down}", keys=_ROUTE)
    if code in ("quarantined", "rejected", "manifest_changed"):
        yield Topic(Aspect.PIN, f"tools.{tool_names.full_name(tool_key)}")
    if upstream == "dynamic" and code in ("absent", "unknown_tool", "withdrawn", "dynamic"):
        yield Topic(Aspect.VERSION, f"tools.{tool_names.full_name(tool_key)}", tool_key)
    if code == "binding_changed":
        yield Topic(Aspect.SETTINGS, f"upstreams.{upstream}", keys=_ROUTE)
    if tool_key and code in ("absent", "empty", "unknown_tool", "manifest_changed"):
        yield Topic(Aspect.OFFER, f"upstreams.{upstream}", tool_key)
    if tool_key and code in _BY_GRANT:
        yield Topic(Aspect.GRANT, f"agents.{agent}", tool_key)
    if code in ("not_disclosed", "always_on"):
        yield Topic(Aspect.SETTINGS, f"agents.{agent}", keys=("disclosure",))
        yield Topic(Aspect.SETTINGS, f"groups.{evidence.get('group')}", keys=("always",))
    if code in ("approval_unreachable", "unreconciled"):
        yield Topic(Aspect.SETTINGS, f"agents.{agent}", keys=("on_unknown" if code == "unreconciled" else "attended",))


def _granting_groups(entries: Entries, agent_subject: str, tool_key: str) -> list[str]:
    """Return the agent's groups that held the tool, in a configuration of the past."""
    upstream = tool_key.partition("/")[0]
    name = tool_names.full_name(tool_key)
    granting = []
    for group in entries.get(agent_subject, {}).get("groups", ()):
        spec = entries.get(f"groups.{group}", {})
        holds = group == upstream or globs.any_match(name, spec.get("tools", ()))
        if holds and not globs.any_match(name, spec.get("exclude", ())):
            granting.append(group)
    return granting


def _value(topic: Topic, entries: Entries) -> object:
    """Return what the topic came to in a configuration. None means that its entry did not exist."""
    spec = entries.get(topic.subject)
    if spec is None:
        return None
    match topic.aspect:
        case Aspect.GRANT:
            return bool(_granting_groups(entries, topic.subject, topic.tool_key))
        case Aspect.RULE:
            covered = {"tools": tool_names.full_name(topic.tool_key), "agents": topic.agent}
            if not all(globs.any_match(name, spec.get(key, ["*"])) for key, name in covered.items()):
                return None
            spec = {key: value for key, value in spec.items() if key not in covered}
        case Aspect.GUARD:
            groups = {topic.tool_key.partition("/")[0], *_granting_groups(entries, topic.subject, topic.tool_key)}
            return (
                any(topic.keys[0] in entries.get(f"groups.{group}", {}).get("checks", ()) for group in groups) or None
            )
        case Aspect.OFFER:
            name = topic.tool_key.partition("/")[2]
            is_included = globs.any_match(name, spec.get("include", ["*"]))
            return is_included and not globs.any_match(name, spec.get("exclude", ()))
    keys = topic.keys or [key for key in spec if key not in _NO_BEARING]
    return {key: spec[key] for key in keys if key in spec}


class History:
    """The ledger's events that altered some topics, up to a given time."""

    def __init__(self, wanted: Iterable[Topic], until: datetime) -> None:
        distinct = set(wanted)
        self._events = defaultdict[Topic, list[Event]](list)
        subjects = Q(subject__in=["(none)", *{topic.subject for topic in distinct}])
        notable = Event.objects.filter(notable=True, at__lt=until)
        recorded = notable.filter(subjects, kind__in=_ASPECT_OF_KIND)
        # Flips are read separately, so that a flapping check cannot crowd out a pause.
        for part in (recorded.filter(kind="check.flipped"), recorded.exclude(kind="check.flipped")):
            for event in _oldest_first(part):
                self._events[_topic_of(event)].append(event)
        configured = [topic for topic in distinct if topic.aspect not in _ASPECT_OF_KIND.values()]
        if configured:
            changes = notable.filter(subjects | Q(subject__startswith="groups."), kind="config.changed")
            self._replay(configured, _oldest_first(changes))

    def _replay(self, configured: list[Topic], changes: list[Event]) -> None:
        """Apply the changes in order, and keep for each topic those that gave it a new value."""
        entries: Entries = {}
        values: dict[Topic, object] = {}
        for event in changes:
            if event.data["after"] is None:
                entries.pop(event.subject, None)
            else:
                entries[event.subject] = event.data["after"]
            for topic in configured:
                depends_on_groups = topic.aspect in (Aspect.GRANT, Aspect.GUARD)
                if topic.subject != event.subject and not (depends_on_groups and event.subject.startswith("groups.")):
                    continue
                value = _value(topic, entries)
                if value != values.get(topic):
                    values[topic] = value
                    self._events[topic].append(event)

    def around(self, wanted: Iterable[Topic], moment: datetime) -> tuple[list[Event], list[Event]]:
        """Return the events in force on these topics at a moment, and the events that replaced them."""
        before: list[Event] = []
        after: list[Event] = []
        for events in (self._events[topic] for topic in wanted):
            place = bisect.bisect_right(events, moment, key=lambda event: event.at)
            before += events[max(place - 1, 0) : place]
            after += events[place : place + 1]
        return list(dict.fromkeys(before)), list(dict.fromkeys(after))

    def interruptions(self, wanted: Iterable[Topic], since: datetime) -> list[Event]:
        """Return the pauses and failures on these topics in force at `since` or later, and their ends."""
        found = []
        for events in (self._events[topic] for topic in wanted):
            place = bisect.bisect_right(events, since, key=lambda event: event.at)
            if place and (events[place - 1].kind == "pause.set" or events[place - 1].data.get("ok") is False):
                place -= 1
            found += events[place:]
        return sorted(found, key=lambda event: event.id)


def _topic_of(event: Event) -> Topic:
    aspect = _ASPECT_OF_KIND[event.kind]
    if aspect is Aspect.VERSION:
        return Topic(aspect, event.subject, f"dynamic/{event.data['scope']}/{event.subject.removeprefix('tools.')}")
    return Topic(aspect, event.subject)


def _oldest_first(events: QuerySet[Event]) -> list[Event]:
    return list(events.order_by("-id")[:HISTORY])[::-1]

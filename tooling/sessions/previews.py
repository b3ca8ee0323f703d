"""Preview what a new session would see, with the function that decides for real sessions."""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tooling.accounts import people
from tooling.config import snapshot_store
from tooling.config.apply import Report
from tooling.core import diff, jsontext, visibility
from tooling.core.catalog import EMPTY, Catalog
from tooling.core.config_schema import AgentSpec
from tooling.core.diff import EntryChange
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.reasons import Reason
from tooling.core.snapshot import ConfigSnapshot, Tool
from tooling.models import Session
from tooling.sessions import catalogs


def new_session(snapshot: ConfigSnapshot, agent: str, person: PersonFacts = NOBODY) -> Catalog:
    """Return the catalog that a new session of this agent would get, for a person or on a shared key."""
    return catalogs.decide(snapshot, visibility.View(agent, person=person)) if agent in snapshot.agents else EMPTY


def _view(snapshot: ConfigSnapshot, agent: str, for_people: bool) -> visibility.View:
    """Return a new session's view: on a shared key, or for a person from whom none of its groups is withheld."""
    if not for_people:
        return visibility.View(agent)
    spec = snapshot.agents[agent]
    named = (*spec.people, *(name for group in spec.groups for name in snapshot.group(group).people))
    return visibility.View(agent, person=PersonFacts("a person", named))


class _Reach(NamedTuple):
    """All that a change can affect."""

    tools: set[str]  # by key
    groups: set[str]  # those that were edited, or hold one of the tools


def _reach(report: Report) -> _Reach | None:
    """Return what a change of tools' settings, groups and agents can affect. Any other may affect everything."""
    before, after = report.before, report.after
    is_narrow = all(change.kind in ("tools", "groups", "agents") for change in report.changes)
    if not is_narrow or before.verdicts != after.verdicts or before.tools.keys() != after.tools.keys():
        return None
    edited = {change.name for change in report.changes if change.kind == "groups"}
    settings = {change.name for change in report.changes if change.kind == "tools"}
    reach = _Reach(set(), set(edited))
    for key, tool in after.tools.items():
        old = before.tools[key]
        is_touched = old != tool or tool.full_name in settings
        if is_touched or edited:
            groups = {*before.groups_matching(old), *after.groups_matching(tool)}
            if is_touched or groups & edited:
                reach.tools.add(key)
                reach.groups.update(groups)
    return reach


def _before_and_after(report: Report, agent: str, for_people: bool, reach: _Reach | None) -> tuple[Catalog, Catalog]:
    """Return an agent's two catalogs. With `reach`, only the tools within it are decided a second time."""
    old, new = report.before, report.after
    before = catalogs.decide(old, _view(old, agent, for_people)) if agent in old.agents else EMPTY
    if agent not in new.agents:
        return before, EMPTY
    same = (entry for entry in before.entries if entry.key not in reach.tools) if reach else ()
    known = {entry.key: entry for entry in same if entry.reason.code != "shadowed"}
    return before, visibility.decide(new, _view(new, agent, for_people), time.time(), known)


def effects(report: Report, *, for_people: bool = False) -> Iterator[tuple[str, Catalog, Catalog, list[EntryChange]]]:
    """Yield each agent whose new sessions a change would alter, with its catalog before and after.

    The sessions are a shared key's or, with `for_people`, a person's on the agents that have people.
    """
    edited = {change.name for change in report.changes if change.kind == "agents"}
    everyone = any(change.kind != "agents" for change in report.changes)
    has_people = any(spec.people for spec in report.after.agents.values())
    reach = _reach(report) if everyone and (has_people or not for_people) else None
    for agent in sorted({*report.before.agents, *edited} if everyone else edited):
        if for_people and not (agent in report.after.agents and report.after.agents[agent].people):
            continue
        own_reach = None if agent in edited else reach
        if own_reach and own_reach.groups.isdisjoint(report.after.agents[agent].groups):
            continue
        before, after = _before_and_after(report, agent, for_people, own_reach)
        shifts = [shift for shift in diff.entry_changes(before, after) if _concerns_the_agent(shift)]
        if shifts or agent in edited:
            yield agent, before, after, shifts


def _concerns_the_agent(shift: EntryChange) -> bool:
    return any(entry and entry.reason.code != "not_granted" for entry in (shift.before, shift.after))


def by_agent(snapshot: ConfigSnapshot, tool: Tool, *, for_people: bool = False) -> dict[str, Reason]:
    """Return why each agent's new session would show or hide one tool, or why a pause would refuse its call."""
    alone, now = replace(snapshot, tools={tool.key: tool}), time.time()
    agents = (agent for agent, spec in snapshot.agents.items() if spec.people or not for_people)
    views = {agent: _view(snapshot, agent, for_people) for agent in agents}
    found = {agent: visibility.decide(alone, view, now).by_key.get(tool.key) for agent, view in views.items()}
    return {
        agent: (entry.usable and visibility.unavailable_reason(snapshot, agent, tool, now, views[agent].person.name))
        or entry.reason
        for agent, entry in found.items()
        if entry
    }


def refused_now(snapshot: ConfigSnapshot, session: Session, catalog: Catalog) -> list[tuple[Reason, list[str]]]:
    """Return why calls to some of the tools that a catalog allows would be refused now, with those tools' names."""
    usable = [entry for entry in catalog.entries if entry.usable]
    frozen = snapshot_store.manifests(entry.manifest for entry in usable)
    groups = catalog.groups if session.parent_id or session.delegated is not None else None
    now, person = time.time(), people.facts(snapshot, session.person)
    found: dict[bytes, tuple[Reason, list[str]]] = {}
    for entry in usable:
        manifest = frozen[entry.manifest]
        if reason := visibility.check_live(snapshot, session.agent, entry.key, manifest, now, groups, person):
            found.setdefault(jsontext.canonical(reason), (reason, []))[1].append(entry.name)
    return list(found.values())


@functools.lru_cache(maxsize=1)
def unavailable_reasons(snapshot: ConfigSnapshot) -> dict[str, Reason | None]:
    """Return, by key, why no agent can use each tool, whatever its grants and rules."""
    anyone = replace(snapshot, agents={"": AgentSpec()}, rules=(), approvers={"": frozenset()})
    now = time.time()
    return {key: visibility.unavailable_reason(anyone, "", tool, now) for key, tool in snapshot.tools.items()}

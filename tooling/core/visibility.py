"""Decide which tools a session sees, and why a tool cannot be used at a given moment."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tooling.core import globs, receipt_states, rules
from tooling.core.catalog import EMPTY, REFRESH_TOOL, Catalog, CatalogEntry
from tooling.core.config_schema import BUILTIN_GROUPS, AgentSpec
from tooling.core.people import NOBODY, PersonFacts
from tooling.core.reasons import HIDDEN, Reason, because
from tooling.core.snapshot import ConfigSnapshot, Manifest, PauseKind, Tool, upstream_check

OUTAGES = ("check_failed", "upstream_down")  # the reasons that can clear without anyone acting
_REMOVED_AGENT = AgentSpec()  # It is granted nothing.
_CAN_CLEAR = HIDDEN.keys() - {"not_granted", "not_delegated", "not_disclosed", "shadowed", "hook"}  # temporary


@dataclass(frozen=True)
class View:
    """What a catalog depends on besides the configuration."""

    agent: str
    session: str = ""
    activations: Mapping[str, Reason] = field(default_factory=dict)  # by group, oldest first
    parent: Catalog | None = None
    delegated: tuple[str, ...] | None = None  # None passes on all of the parent's groups
    previous: Catalog = EMPTY
    person: PersonFacts = NOBODY


def decide(snapshot: ConfigSnapshot, view: View, now: float, known: Mapping[str, CatalogEntry] = {}) -> Catalog:
    """Return the catalog of a session: every tool in its scope, with the reason that it is listed or hidden.

    `known` has, by key, earlier entries of tools for which nothing has changed. None of them may be shadowed.
    """
    agent = snapshot.agents.get(view.agent, _REMOVED_AGENT)
    groups = [name for name in agent.groups if _passed_on(view, name) and not snapshot.is_withheld(name, view.person)]
    scopes = ("", f"session:{view.session}", f"project:{agent.project}", "global")  # the earlier shadows the later
    first_by_name: dict[str, Tool] = {}
    entries = []
    in_scope = (tool for tool in snapshot.tools.values() if tool.scope in scopes and tool.upstream != "capabilities")
    for tool in sorted(in_scope, key=lambda tool: (scopes.index(tool.scope), tool.upstream, tool.name)):
        entry = known.get(tool.key) or _entry(snapshot, view, agent, groups, tool, now)
        if entry.reason.code not in ("not_granted", "withheld", "not_delegated", "expired"):
            winner = first_by_name.setdefault(tool.name, tool)
            if winner is not tool:
                entry = entry._replace(reason=because("shadowed", scope=_scope_in_words(winner), key=winner.key))
        entries.append(entry)
    filled = {name for entry in entries for name in entry.groups}
    progressive = groups if agent.disclosure == "progressive" else ()
    empty = {name: None if name in filled else _why_empty(snapshot, name) for name in groups}
    capabilities = list(_capabilities(snapshot, view, agent, groups, entries))
    reasons = [*(entry.reason for entry in entries), *filter(None, empty.values())]
    in_outage = any(reason.code in OUTAGES for reason in reasons)
    if in_outage and agent.refresh == "manual" and REFRESH_TOOL not in first_by_name:
        capabilities += filter(None, [refresh_entry(snapshot)])
    return Catalog(
        view.previous.followed_by([*capabilities, *entries]).entries,
        empty,
        tuple(name for name in progressive if name not in BUILTIN_GROUPS and not snapshot.group(name).always),
    )


def refresh_entry(snapshot: ConfigSnapshot) -> CatalogEntry | None:
    """Return the entry of the tool that refreshes a session. Every session may call it, listed or not."""
    tool = snapshot.tools.get(f"capabilities/{REFRESH_TOOL}")
    if tool is None or tool.manifest is None:
        return None
    return CatalogEntry(REFRESH_TOOL, tool.key, tool.manifest.id, (), because("always_on", group="capabilities"))


def _passed_on(view: View, group: str) -> bool:
    """Return whether the session's parent and its own choice of groups both leave it this group."""
    return (view.parent is None or group in view.parent.groups) and (view.delegated is None or group in view.delegated)


def _entry(
    snapshot: ConfigSnapshot, view: View, agent: AgentSpec, groups: list[str], tool: Tool, now: float
) -> CatalogEntry:
    """Decide one tool's entry. The first reason to hide it wins."""
    tool_groups = snapshot.groups_of(tool)
    via = tuple(name for name in tool_groups if name in groups)
    entry = CatalogEntry(tool.name, tool.key, tool.manifest.id if tool.manifest else "", via, because("not_delegated"))
    if not any(name in agent.groups for name in tool_groups):
        return entry._replace(reason=because("not_granted", agent=view.agent))
    if not via:
        return entry._replace(reason=withheld_reason(snapshot, agent, tool_groups, view.person) or entry.reason)
    # A pause is left to the live check, so that resuming needs no refresh.
    if reason := unavailable_reason(snapshot, view.agent, tool, now, view.person.name, with_pauses=False):
        return entry._replace(reason=reason)
    if tool.manifest and tool.manifest.is_hook:
        return entry._replace(reason=because("hook", group=via[0]))
    if view.parent and not tool.scope.startswith("session:"):
        inherited = view.parent.by_key.get(tool.key)
        if not (inherited and inherited.usable):
            return entry
        entry = entry._replace(name=inherited.name, manifest=inherited.manifest)
    if tool.scope:
        return entry._replace(reason=because("dynamic", scope=_scope_in_words(tool)))
    if agent.disclosure == "full" or tool.builtin:
        return entry._replace(reason=because("granted", group=via[0]))
    if always := [name for name in via if snapshot.group(name).always]:
        return entry._replace(reason=because("always_on", group=always[0]))
    return _disclosed(entry._replace(reason=because("not_disclosed", group=via[0])), view.activations)


def withheld_reason(
    snapshot: ConfigSnapshot, agent: AgentSpec, holding: Iterable[str], person: PersonFacts
) -> Reason | None:
    """Return the reason if every one of these groups that the agent has is only for other people."""
    granted = [name for name in holding if name in agent.groups]
    if not (granted and all(snapshot.is_withheld(name, person) for name in granted)):
        return None
    # The person is not named, so that all who lack the same groups share one stored catalog.
    whose = "this session's person is not among them" if person.name else "a shared key has no person"
    return because("withheld", group=granted[0], people=", ".join(snapshot.groups[granted[0]].people), whose=whose)


def person_reason(snapshot: ConfigSnapshot, agent: str, person: PersonFacts) -> Reason | None:
    """Return why a person can use nothing of an agent at this moment, if that is so."""
    if not person.name:
        return None
    if not snapshot.may_act_as(person, agent):
        return because("person_not_allowed", person=person.name, agent=agent)
    pause = snapshot.paused_people.get(person.name)
    return pause and pause.reason


def approval_standing(snapshot: ConfigSnapshot, person: str) -> str | bool:
    """Return a cache key that is equal for people whose calls can get the same approvals."""
    return person if person in snapshot.approvers else bool(person)


def _disclosed(entry: CatalogEntry, activations: Mapping[str, Reason]) -> CatalogEntry:
    """Return the entry as listed if one of its groups has been activated, and otherwise unchanged."""
    if entry.reason.code == "not_disclosed":
        for group, reason in activations.items():
            if group in entry.groups:
                return entry._replace(reason=reason)
    return entry


def disclose(catalog: Catalog, activations: Mapping[str, Reason]) -> Catalog:
    """List the activated groups' tools. It reads only the stored catalog, so it takes in no drift."""
    return catalog.followed_by(_disclosed(entry, activations) for entry in catalog.entries)


def adopt(catalog: Catalog, fresh: Catalog, name: str) -> Catalog:
    """Take the entries of one name from a fresh catalog, and leave the rest of the drift for a refresh."""
    others = [entry for entry in catalog.entries if entry.name != name]
    return catalog.followed_by([*others, *(entry for entry in fresh.entries if entry.name == name)])


def _capabilities(
    snapshot: ConfigSnapshot, view: View, agent: AgentSpec, groups: list[str], rest: list[CatalogEntry]
) -> Iterator[CatalogEntry]:
    """Yield the entries of the `capabilities` tools, which are listed only if the session has a use for them."""
    can_search = bool(groups) and (agent.disclosure == "progressive" or "dynamic" in groups)
    can_await = can_search or any(entry.usable for entry in rest)
    for name, listed in (("search_capabilities", can_search), ("call_tool", can_search), ("await_call", can_await)):
        tool = snapshot.tools.get(f"capabilities/{name}")
        if tool is None or tool.manifest is None:
            continue
        reason = because("always_on", group="capabilities") if listed else because("not_granted", agent=view.agent)
        if listed and view.parent and not view.parent.by_key[tool.key].usable:
            reason = because("not_delegated")
        description = ""
        if listed and name == "search_capabilities":
            named = (f"{g} ({text})" if (text := snapshot.group(g).description) else g for g in groups)
            description = f"{tool.manifest.definition['description']} The groups are: {'; '.join(named)}."
        yield CatalogEntry(name, tool.key, tool.manifest.id, (), reason, description)


def _scope_in_words(tool: Tool) -> str:
    kind, _, name = tool.scope.partition(":")
    words = {"session": "this session", "project": f"the project {name}", "global": "all projects"}
    return words.get(kind, f"the upstream {tool.upstream}")


def sources(snapshot: ConfigSnapshot, groups: Iterable[str]) -> list[str]:
    """Return the upstreams whose tools these groups might hold, synced or not."""
    groups = list(groups)
    patterns = [pattern for name in groups for pattern in snapshot.group(name).tools]
    return [
        name
        for name, spec in snapshot.upstreams.items()
        if spec.enabled and (name in groups or any(globs.could_start_with(p, f"{name}_") for p in patterns))
    ]


def _why_empty(snapshot: ConfigSnapshot, group: str) -> Reason:
    """Return why a granted group holds no tools."""
    if group in snapshot.upstreams and not snapshot.upstreams[group].enabled:
        return because("disabled", entry=f"upstreams.{group}")
    down = (_upstream_down(snapshot, name) for name in sources(snapshot, [group]))
    return next(filter(None, down), because("empty", group=group))


def _upstream_down(snapshot: ConfigSnapshot, upstream: str) -> Reason | None:
    """Return the reason if the upstream's own check is not passing."""
    verdict = snapshot.verdicts.get(upstream_check(upstream))
    if verdict and verdict.ok:
        return None
    detail, flip = (verdict.detail, verdict.flip) if verdict else ("It has not synced yet.", None)
    trouble = "needs a sign-in" if verdict and verdict.needs_sign_in else "is not answering"
    return because("upstream_down", upstream=upstream, trouble=trouble, detail=detail, flip=flip)


def always_asks(manifest: Manifest) -> bool:
    """Return whether every call needs an approval, whatever the rules allow."""
    return bool(manifest.binding.get("always_ask"))


def asks_by_default(manifest: Manifest) -> bool:
    """Return whether a call that no rule matches needs an approval. Applications have prompts of their own."""
    return manifest.effect in receipt_states.WRITES and not manifest.is_hook


def unavailable_reason(
    snapshot: ConfigSnapshot, agent_name: str, tool: Tool, now: float, person: str = "", *, with_pauses: bool = True
) -> Reason | None:
    """Return why a granted tool cannot be used at this moment, if it cannot."""
    if tool.upstream == "capabilities":
        return None
    upstream = snapshot.upstreams.get(tool.upstream)
    if tool.expires is not None and tool.expires <= now:
        return because("expired")
    if not snapshot.setting(tool).enabled:
        return because("disabled", entry=f"tools.{tool.full_name}")
    if upstream and not upstream.enabled:
        return because("disabled", entry=f"upstreams.{tool.upstream}")
    if tool.rejected_by:
        return because("rejected", by=tool.rejected_by)
    if tool.quarantined or tool.manifest is None:
        return because("quarantined")
    if tool.manifest.fault:
        return because(tool.manifest.fault_code, fault=tool.manifest.fault)
    agent = snapshot.agents[agent_name]
    covering = snapshot.rules_for(agent_name, tool)
    for rule in covering:
        if rule.spec.action == "deny" and not rule.spec.when:
            return because("denied_by_rule", rule=rule.name, version=rule.version)
    for pause in snapshot.pauses if with_pauses else ():
        if paused(pause.kind, pause.target, agent_name, tool, tool.manifest.effect):
            return pause.reason
    if reason := (upstream and _upstream_down(snapshot, tool.upstream)) or _failing_check(snapshot, agent, tool):
        return reason
    asks = rules.certain_asks(covering, asks_by_default(tool.manifest), agent, always_ask=always_asks(tool.manifest))
    evidence = rules.unreachable(asks, agent, snapshot.approvers, person)
    return Reason("approval_unreachable", evidence) if evidence else None


def paused(kind: str, target: str, agent: str, tool: Tool, effect: str) -> bool:
    """Return whether a pause of this kind and target covers the agent's call to the tool."""
    match kind:
        case PauseKind.WRITES:
            return effect in receipt_states.WRITES
        case PauseKind.AGENT:
            return target == agent
        case PauseKind.TOOL:
            return target in (tool.full_name, tool.name)
        case PauseKind.UPSTREAM:
            return target == tool.upstream
    return False  # A person's pause is `person_reason`'s to find.


def checks_of(snapshot: ConfigSnapshot, agent: AgentSpec, tool: Tool) -> list[str]:
    """Return the tool's own check, and those of its upstream's group and of every granted group that holds it."""
    groups = (name for name in snapshot.groups_of(tool) if name in snapshot.groups and name != tool.upstream)
    named = [c for name in groups if name in agent.groups for c in snapshot.groups[name].checks]
    named += snapshot.group(tool.upstream).checks  # They apply even if that group excludes the tool.
    return [*named, tool.check] if tool.check else named


def _failing_check(snapshot: ConfigSnapshot, agent: AgentSpec, tool: Tool) -> Reason | None:
    """Return the reason for the first of the tool's checks that is not passing."""
    for name in checks_of(snapshot, agent, tool):
        verdict = snapshot.verdicts.get(name)
        if verdict is None:
            return because("check_failed", check=name, detail="It has not been probed yet.", flip=None)
        if not verdict.ok:
            return because("check_failed", check=name, detail=verdict.detail, flip=verdict.flip)
    return None


def check_live(
    snapshot: ConfigSnapshot,
    agent_name: str,
    key: str,
    frozen: Manifest,
    now: float,
    session_groups: Collection[str] | None = None,
    person: PersonFacts = NOBODY,
) -> Reason | None:
    """Return why a tool that a catalog or a receipt froze may not run under the current configuration.

    `session_groups` are the only ones that the session may use, if it or an ancestor was opened with some.
    """
    agent = snapshot.agents.get(agent_name)
    tool = snapshot.tools.get(key)
    upstream = key.partition("/")[0]
    if agent is None:
        return because("not_granted", agent=agent_name)
    if (key, frozen.id) in snapshot.withdrawn:
        return because("withdrawn")
    if tool is None and key.startswith("dynamic/session:"):
        return because("expired")
    if tool is None:
        offered = upstream in snapshot.upstreams or upstream in BUILTIN_GROUPS
        return because("manifest_changed" if offered else "binding_changed")
    if upstream != "capabilities" and (reason := _ungranted(snapshot, agent_name, tool, session_groups, person)):
        return reason
    # A dynamic tool runs the version that was frozen, and a built-in one follows the installed release.
    pinned = tool.manifest if tool.manifest is not frozen and upstream not in BUILTIN_GROUPS else None
    if pinned and pinned.binding != frozen.binding:
        return because("binding_changed")
    checked = agent_name, key, approval_standing(snapshot, person.name)
    if tool.expires is not None or checked not in snapshot.known_available:
        if reason := unavailable_reason(snapshot, agent_name, tool, now, person.name):
            return reason
        snapshot.known_available.add(checked)
    return because("manifest_changed") if pinned and pinned.definition != frozen.definition else None


def _ungranted(
    snapshot: ConfigSnapshot, agent_name: str, tool: Tool, session_groups: Collection[str] | None, person: PersonFacts
) -> Reason | None:
    """Return why the tool is not this agent's, this person's or this session's to use."""
    agent = snapshot.agents[agent_name]
    granted = [name for name in snapshot.groups_of(tool) if name in agent.groups]
    in_project = not tool.scope.startswith("project:") or tool.scope == f"project:{agent.project}"
    if not (granted and in_project):
        return because("not_granted", agent=agent_name)
    if reason := person_reason(snapshot, agent_name, person):
        return reason
    theirs = [name for name in granted if not snapshot.is_withheld(name, person)]
    if not theirs:
        return withheld_reason(snapshot, agent, granted, person)
    if session_groups is not None and not any(name in session_groups for name in theirs):
        return because("not_delegated")
    return None


def check_catalog_entry(
    snapshot: ConfigSnapshot,
    agent_name: str,
    entry: CatalogEntry,
    frozen: Manifest | None,
    now: float,
    session_groups: Collection[str] | None = None,
    person: PersonFacts = NOBODY,
) -> Reason | None:
    """Return why an entry of a session's catalog cannot be called: its frozen reason, or else a live one."""
    if entry.usable and frozen:
        return check_live(snapshot, agent_name, entry.key, frozen, now, session_groups, person)
    tool = snapshot.tools.get(entry.key)
    code, evidence = entry.reason
    if code not in _CAN_CLEAR or tool is None or tool.manifest is None:
        return entry.reason
    still_unusable = check_live(snapshot, agent_name, tool.key, tool.manifest, now, session_groups, person)
    return entry.reason if still_unusable else because(code, **evidence, cleared=True)

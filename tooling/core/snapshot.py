"""Everything that permission depends on, read at one generation and never changed afterwards."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Required, TypedDict

from tooling.core import globs, jsontext, tool_definitions
from tooling.core.builtin_tools import BUILTINS
from tooling.core.catalog import REFRESH_TOOL
from tooling.core.config_schema import (
    BUILTIN_GROUPS,
    REFERENCE,
    AgentSpec,
    CheckSpec,
    GroupSpec,
    NotificationSpec,
    ToolSpec,
    UpstreamSpec,
)
from tooling.core.globs import Globs
from tooling.core.jsontext import Json
from tooling.core.openapi.binding import OperationBinding
from tooling.core.people import PersonFacts
from tooling.core.reasons import Reason, because
from tooling.core.rules import Rule

# The refresh tool is left out, because it is listed only where no other tool has its name.
BUILTIN_NAMES = frozenset(BUILTINS) - {REFRESH_TOOL}
_NO_SETTINGS = ToolSpec()


class BindingKind(StrEnum):
    """Which driver runs a tool."""

    MCP = "mcp"
    PYTHON = "python"
    SANDBOX = "sandbox"
    HOOKS = "hooks"
    OPENAPI = "openapi"


class PauseKind(StrEnum):
    """What a pause applies to."""

    AGENT = "agent"
    PERSON = "person"
    TOOL = "tool"
    UPSTREAM = "upstream"
    WRITES = "writes"


class Binding(TypedDict, total=False):
    """How a tool is run. It is hashed into the manifest's id, so a key that does not apply is left out."""

    kind: Required[str]  # a BindingKind
    # Of an MCP, OpenAPI or Python tool:
    upstream: str
    tool: str  # the upstream's own name for it
    route: str  # see `route_digest`; a built-in tool has none
    holds_secret: bool  # Its name or schema held a secret, so it cannot be served.
    always_ask: bool  # of a built-in tool
    # An OpenAPI tool has one of these:
    operation: OperationBinding
    unsupported: str  # why it cannot be sent
    # Of a dynamic tool:
    source: str
    output_schema: Json


@dataclass(frozen=True, eq=False)
class Manifest:
    """One immutable version of a tool: what a model sees, what it may change, and how it is run."""

    definition: Json
    effect: str  # an Effect
    deadline: float
    binding: Binding
    fault: str = ""  # why its schema cannot be enforced

    @cached_property
    def id(self) -> str:
        return "man_" + jsontext.digest([self.definition, self.effect, float(self.deadline), self.binding])

    @property
    def is_hook(self) -> bool:
        """Whether it stands for a coding agent's own tool, which the gateway judges but does not run."""
        return self.binding.get("kind") == BindingKind.HOOKS

    @property
    def fault_code(self) -> str:
        """The reason under which it is hidden, if it has a fault."""
        return "unsupported_operation" if "unsupported" in self.binding else "invalid_schema"

    @cached_property
    def mirrors_headers(self) -> bool:
        """Whether its schema asks for some arguments to be sent as HTTP headers too."""
        return tool_definitions.mirrors_headers(self.definition.get("inputSchema"))

    @cached_property
    def served(self) -> Json:
        """The definition as clients get it. `definition` is the upstream's own, which is what is pinned."""
        return tool_definitions.served(self.definition)

    def find_fault(self) -> str:
        """Return why the tool cannot be served, or ""."""
        if self.binding.get("holds_secret"):
            return "its name or schema holds one of the gateway's secrets."
        return jsontext.storable(self.binding.get("unsupported") or tool_definitions.fault(self.definition), 500)


class Tool(NamedTuple):
    """A registered tool, with its current manifest."""

    key: str
    name: str  # as listed
    full_name: str  # as rules, groups and [tools] know it
    upstream: str  # or a built-in group
    manifest: Manifest | None
    quarantined: bool = False  # A change waits for an admin.
    check: str = ""  # its own check_fn
    scope: str = ""  # of a dynamic tool: "global", "project:NAME" or "session:ID"
    expires: float | None = None
    rejected_by: str = ""  # the admin who rejected the change that its upstream offers

    @property
    def builtin(self) -> bool:
        return self.upstream in BUILTIN_GROUPS and not self.scope


class Verdict(NamedTuple):
    """The current result of a health check."""

    ok: bool
    detail: str = ""
    flip: int | None = None

    @property
    def needs_sign_in(self) -> bool:
        """Whether an upstream's check failed because its OAuth grant or its person's connection is missing."""
        return self.detail.startswith("Sign-in needed")


class Pause(NamedTuple):
    """An operator's stop on an agent, a person, a tool, an upstream or all writes."""

    kind: str  # a PauseKind
    target: str
    by: str
    note: str = ""

    @property
    def what(self) -> str:
        return "all writes" if self.kind == PauseKind.WRITES else f"the {self.kind} {self.target}"

    @property
    def reason(self) -> Reason:
        """The reason that is given for whatever this pause covers."""
        return because("paused", by=self.by, what=self.what, note=self.note)

    @property
    def version(self) -> str:
        """A value that changes with who paused, and why. A form that resumes sends back the one that it showed."""
        return jsontext.digest([self.by, self.note])


class Offer(NamedTuple):
    """What an upstream declared about itself at its last successful sync."""

    stateful: bool = False
    instructions: str = ""  # the accepted ones, never those in quarantine
    capabilities: Json = {}  # An OpenAPI upstream has only `routes`: the method and path of each operation.


def upstream_check(upstream: str) -> str:
    """Return the name of an upstream's own health check."""
    return f"upstream:{upstream}"


def binding_kind(spec: UpstreamSpec) -> BindingKind:
    """Return the kind of driver that runs this upstream's tools."""
    if spec.hooks:
        return BindingKind.HOOKS
    if spec.openapi:
        return BindingKind.OPENAPI
    return BindingKind.PYTHON if spec.module else BindingKind.MCP


def route_digest(spec: UpstreamSpec) -> str:
    """Hash an upstream's address. References stay unresolved, so a rotated credential is the same route."""
    route = [spec.url, spec.command, spec.args, spec.cwd, spec.module]
    return jsontext.digest([*route, spec.openapi] if spec.openapi else route)  # Stored digests must stay the same.


@dataclass(frozen=True, eq=False)
class ConfigSnapshot:
    """The configuration, tools, verdicts and pauses at one generation."""

    generation: int = 0
    upstreams: Mapping[str, UpstreamSpec] = field(default_factory=dict)
    settings: Mapping[str, ToolSpec] = field(default_factory=dict)
    checks: Mapping[str, CheckSpec] = field(default_factory=dict)
    groups: Mapping[str, GroupSpec] = field(default_factory=dict)
    agents: Mapping[str, AgentSpec] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    notices: Mapping[str, NotificationSpec] = field(default_factory=dict)
    tools: Mapping[str, Tool] = field(default_factory=dict)  # by key
    withdrawn: frozenset[tuple[str, str]] = frozenset()  # versions of dynamic tools: key and manifest id
    offers: Mapping[str, Offer] = field(default_factory=dict)
    quarantined_instructions: frozenset[str] = frozenset()  # the upstreams whose instructions wait for an admin
    rejected_instructions: frozenset[str] = frozenset()
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)  # absent until the first probe ends
    pauses: tuple[Pause, ...] = ()
    approvers: Mapping[str, frozenset[str]] = field(default_factory=dict)  # each one's approver groups
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    fault: Json | None = None  # why the file of `serve --config` could not be applied: its path, error and time
    tools_generation: int = -1  # A snapshot that is loaded at the same one has the same `tools`.
    # Values derived from a snapshot are cached on it or under its serial, so they can never be stale.
    serial: int = field(default_factory=itertools.count().__next__, init=False)  # a key for caches kept elsewhere
    # The key for caches that do not depend on credentials or people. It is kept if only the generation changes.
    content_serial: int = field(default_factory=itertools.count().__next__, init=False)
    known_available: set[tuple[object, ...]] = field(default_factory=set, init=False, repr=False)  # see `check_live`
    _groups_of: dict[str, tuple[str, ...]] = field(default_factory=dict, init=False, repr=False)
    _rules_for: dict[tuple[str, str], tuple[Rule, ...]] = field(default_factory=dict, init=False, repr=False)

    def reuse_content_serial(self, earlier: "ConfigSnapshot") -> None:
        """Take an earlier snapshot's `content_serial` if only the generation differs, as after a key is revoked."""
        if self.tools is earlier.tools and self._content() == earlier._content():
            object.__setattr__(self, "content_serial", earlier.content_serial)

    def _content(self) -> list[object]:
        apart = ("generation", "tools", "rules")
        plain = [getattr(self, one.name) for one in fields(self) if one.init and one.name not in apart]
        return [*plain, *((rule.name, rule.version, rule.spec) for rule in self.rules)]

    @cached_property
    def group_names(self) -> tuple[str, ...]:
        return tuple(sorted({*self.upstreams, *self.groups, *BUILTIN_GROUPS}))

    @cached_property
    def scopes(self) -> frozenset[str]:
        return frozenset(tool.scope for tool in self.tools.values())

    @cached_property
    def hook_tools(self) -> tuple[Tool, ...]:
        return tuple(tool for tool in self.tools.values() if tool.manifest and tool.manifest.is_hook)

    @cached_property
    def hook_keys(self) -> frozenset[str]:
        return frozenset(tool.key for tool in self.hook_tools)

    @cached_property
    def function_checks(self) -> frozenset[str]:
        return frozenset(tool.check for tool in self.tools.values() if tool.check)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The environment variables that the configuration reads."""
        entries = (*self.upstreams.values(), *self.checks.values(), *self.notices.values())
        names = {found["variable"] for spec in entries for found in REFERENCE.finditer(spec.model_dump_json())}
        for check in self.checks.values():
            names.update([check.env] if isinstance(check.env, str) else check.env or ())
        return frozenset(filter(None, names))

    @cached_property
    def _group_globs(self) -> Globs[str]:
        return Globs((name, spec.tools) for name, spec in self.groups.items())

    @cached_property
    def _rule_globs(self) -> Globs[Rule]:
        return Globs((rule, rule.spec.tools) for rule in self.rules)

    @cached_property
    def paused_people(self) -> dict[str, Pause]:
        return {pause.target: pause for pause in self.pauses if pause.kind == PauseKind.PERSON}

    def pause_of(self, kind: PauseKind, name: str) -> Pause | None:
        """Return the pause in force on an agent, a tool or an upstream, if there is one."""
        return next((pause for pause in self.pauses if (pause.kind, pause.target) == (kind, name)), None)

    def may_act_as(self, person: PersonFacts, agent: str) -> bool:
        """Return whether a person may use an agent. An agent that names no people is for shared keys alone."""
        return agent in self.agents and person.is_among(self.agents[agent].people)

    def is_withheld(self, group: str, person: PersonFacts) -> bool:
        """Return whether a group is only for people whom this one is not among."""
        spec = self.groups.get(group)
        return spec is not None and bool(spec.people) and not person.is_among(spec.people)

    def group(self, name: str) -> GroupSpec:
        return self.groups.get(name) or GroupSpec()

    def setting(self, tool: Tool) -> ToolSpec:
        return self.settings.get(tool.full_name, _NO_SETTINGS)

    def labels_of(self, tool_key: str) -> Sequence[str]:
        """Return the labels that a session gains by calling a tool: its own and its upstream's."""
        tool = self.tools.get(tool_key)
        upstream = self.upstreams.get(tool_key.partition("/")[0])
        return [*(self.setting(tool).labels if tool else ()), *(upstream.labels if upstream else ())]

    def targets_of(self, tool_key: str) -> Sequence[str] | None:
        tool = self.tools.get(tool_key)
        return self.setting(tool).targets if tool else None

    def groups_of(self, tool: Tool) -> tuple[str, ...]:
        """Return the groups that hold a tool. Patterns never match a built-in one, so `*` grants no code execution."""
        if tool.key not in self._groups_of:
            self._groups_of[tool.key] = tuple(g for g in self.groups_matching(tool) if not self.exclusions(g, tool))
        return self._groups_of[tool.key]

    def groups_matching(self, tool: Tool) -> tuple[str, ...]:
        """Return the groups that would hold a tool if none had an `exclude`."""
        return (*(() if tool.builtin else self._group_globs.matches(tool.full_name)), tool.upstream)

    def exclusions(self, group: str, tool: Tool) -> list[str]:
        """Return the patterns of a group's `exclude` that match a tool."""
        patterns = self.groups[group].exclude if group in self.groups else ()
        return [pattern for pattern in patterns if globs.any_match(tool.full_name, [pattern])]

    def rules_for_key(self, agent: str, tool_key: str) -> tuple[Rule, ...]:
        """Return `rules_for` the tool with this key, or no rules if there is no such tool."""
        tool = self.tools.get(tool_key)
        return self.rules_for(agent, tool) if tool else ()

    def rules_for(self, agent: str, tool: Tool) -> tuple[Rule, ...]:
        """Return the rules that cover this agent and tool, whatever their conditions.

        No rule covers the `capabilities` tools, and no `ask` covers the `session` tools.
        """
        if (agent, tool.key) not in self._rules_for:
            rules = [] if tool.upstream == "capabilities" else self._rule_globs.matches(tool.full_name)
            self._rules_for[agent, tool.key] = tuple(
                rule
                for rule in rules
                if rule.covers(agent)
                and not (tool.upstream == "session" and "ask" in (rule.spec.action, rule.spec.over))
            )
        return self._rules_for[agent, tool.key]

"""Work out which tool a policy test means, and its effect, whether or not its upstream has synced."""

import difflib
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from tooling.core import globs, resource_access
from tooling.core.builtin_tools import BUILTINS
from tooling.core.config_validation import BadConfiguration, nearest
from tooling.core.hooks.tools import EFFECTS
from tooling.core.policy_test_schema import PolicyTestSpec
from tooling.core.receipt_states import Effect
from tooling.core.snapshot import BindingKind, ConfigSnapshot, Manifest, Tool

DYNAMIC = "dynamic"
_TYPO_SIMILARITY = 0.8  # as difflib measures it; two swapped letters in six give 0.83


class TestedTool(NamedTuple):
    """All that permission depends on in a tool."""

    upstream: str  # or a built-in group
    full_name: str
    effect: str
    effect_reason: str = ""  # where the effect comes from; empty if it was assumed
    always_ask: bool = False
    scope: str = ""
    left_out_by: str = ""  # "include" or "exclude", if that key of its upstream leaves it out
    rival: str = ""  # another upstream whose tool it might be
    resembles: str = ""  # a name in the configuration of which this one may be a misspelling
    is_hook: bool = False

    def as_tool(self) -> Tool:
        """Return it as a tool that is accepted and has no check of its own."""
        kind = BindingKind.HOOKS if self.is_hook else ""
        manifest = Manifest({}, self.effect, 1, {"kind": kind, "always_ask": self.always_ask})
        # A snapshot caches by key, and two tests may give one tool different effects.
        key = f"{self.upstream}/{self.effect}/{self.scope}/{self.full_name}"
        return Tool(key, self.full_name, self.full_name, self.upstream, manifest, scope=self.scope)


class ToolFinder:
    """Finds tests' tools in one configuration."""

    def __init__(self, snapshot: ConfigSnapshot) -> None:
        self._snapshot = snapshot
        self._by_name: dict[str, list[Tool]] = defaultdict(list)  # those with that full name come first
        self._own_names: dict[str, list[str]] = defaultdict(list)  # by upstream
        listed = [tool for tool in snapshot.tools.values() if tool.upstream in snapshot.upstreams]
        for tool in sorted(listed, key=lambda tool: -len(tool.upstream)):
            self._by_name[tool.full_name].append(tool)
            self._own_names[tool.upstream].append(tool.key.partition("/")[2])
        for tool in listed:
            self._by_name[tool.name].append(tool)

    def find(self, test: PolicyTestSpec) -> TestedTool:
        """Return the test's tool, or raise BadConfiguration if there can be none of that name."""
        builtin = BUILTINS.get(test.tool)
        if builtin and test.upstream in (None, builtin.group):
            if builtin.group == "capabilities":
                raise BadConfiguration([f"no rule covers {test.tool}; name a tool that the agent reaches through it"])
            return TestedTool(builtin.group, test.tool, builtin.effect, "it is built in", builtin.always_ask)
        if test.upstream == DYNAMIC:
            return TestedTool(DYNAMIC, test.tool, Effect.NONE, "it is a dynamic tool", scope="global")
        if test.upstream is not None and test.upstream not in self._snapshot.upstreams:
            fix = nearest(test.upstream, [*self._snapshot.upstreams, DYNAMIC], "check its spelling")
            raise BadConfiguration([f"there is no upstream {test.upstream}; {fix}"])
        for tool in self._by_name.get(test.tool, ()):
            if test.upstream in (None, tool.upstream):
                return self._of_upstream(test, tool.upstream, tool.key.partition("/")[2], tool.manifest)
        return self._unlisted(test)

    def _unlisted(self, test: PolicyTestSpec) -> TestedTool:
        """Return a tool that no upstream has listed, going by its name."""
        (upstream, own_name), *others = self._readings(test)
        found = self._of_upstream(test, upstream, own_name, None)._replace(rival=others[0][0] if others else "")
        if found.full_name in self._snapshot.settings:
            return found
        if upstream in self._snapshot.offers and not found.left_out_by:
            names = self._own_names[upstream]
            if close := difflib.get_close_matches(own_name, names, 1, _TYPO_SIMILARITY):
                fix = f"did you mean {upstream}_{close[0]}? If the tool is new, add [tools.{found.full_name}]"
            elif test.effect:
                return found
            else:
                fix = "check its spelling or, if the tool is new, give the test its effect"
            raise BadConfiguration([f"the upstream {upstream} lists no tool {own_name}; {fix}"])
        named = self._named_in_configuration[upstream]
        close = [] if own_name in named else difflib.get_close_matches(own_name, named, 1, _TYPO_SIMILARITY)
        return found._replace(resembles=f"{upstream}_{close[0]}" if close else "")

    def _readings(self, test: PolicyTestSpec) -> list[tuple[str, str]]:
        """Return each upstream that the name could belong to, with its own name for the tool, the likeliest first."""
        upstreams = [test.upstream] if test.upstream else list(self._snapshot.upstreams)
        prefixes = {name: resource_access.prefix(self._snapshot, name) for name in upstreams}
        for starts in ({name: f"{name}_" for name in upstreams}, prefixes):
            fitting = [name for name, start in starts.items() if test.tool.startswith(start) and test.tool != start]
            fitting.sort(key=lambda name: (-len(starts[name]), name))
            if not fitting:
                continue
            best = [name for name in fitting if starts[name] == starts[fitting[0]]]
            # Every misspelt name fits an empty prefix, and would be denied as not granted.
            if len(best) > 1 or not (starts[best[0]] or test.upstream or test.expect != "deny"):
                choices = " or ".join(f"{name}_{test.tool.removeprefix(starts[name])}" for name in best)
                raise BadConfiguration(
                    [f"{test.tool} does not show its upstream; write the full name, as in {choices}"]
                )
            return [(name, test.tool.removeprefix(starts[name])) for name in fitting]
        guesses = [f"{name}_{test.tool.split('_', name.count('_') + 1)[-1]}" for name in upstreams]
        fix = nearest(
            test.tool, [*guesses, *BUILTINS], f'write UPSTREAM_TOOL or, for a dynamic tool, add upstream = "{DYNAMIC}"'
        )
        raise BadConfiguration([f"no upstream can have a tool {test.tool}; {fix}"])

    def _of_upstream(self, test: PolicyTestSpec, upstream: str, own_name: str, manifest: Manifest | None) -> TestedTool:
        """Return an upstream's tool, with the effect that the registry gives it or would give it."""
        spec, full_name = self._snapshot.upstreams[upstream], f"{upstream}_{own_name}"
        setting = self._snapshot.settings.get(full_name)
        effect: str
        if spec.hooks and own_name not in EFFECTS:
            names = ", ".join(f"{upstream}_{name}" for name in EFFECTS)
            raise BadConfiguration([f"the upstream {upstream} has no tool {own_name}; use one of {names}"])
        if setting and setting.effect:
            effect, reason = setting.effect, f"[tools.{full_name}] says so"
        elif spec.hooks:
            effect, reason = EFFECTS[own_name], "it is a tool of hooks"
        elif not (spec.module or spec.trust_annotations):
            effect = Effect.WRITE
            reason = f"[upstreams.{upstream}] lacks trust_annotations, and no [tools.{full_name}] sets an effect"
        elif manifest:
            effect, reason = manifest.effect, f"the upstream {upstream} says so"
        elif test.effect == "idempotent" and not spec.module:
            kind = "an OpenAPI" if spec.openapi else "an MCP"
            effect, reason = Effect.WRITE, f"only [tools.{full_name}] can make {kind} tool idempotent"
        else:
            effect, reason = test.effect or Effect.WRITE, "the test says so" if test.effect else ""
        # The stored tools follow a change of these keys only at the next sync.
        by_tag = spec.openapi and any(pattern.startswith(globs.TAG) for pattern in spec.include)  # Tags are not stored.
        left_out_by = "" if by_tag or globs.any_match(own_name, spec.include) else "include"
        left_out_by = "exclude" if globs.any_match(own_name, spec.exclude) else left_out_by
        return TestedTool(upstream, full_name, effect, reason, left_out_by=left_out_by, is_hook=spec.hooks)

    @cached_property
    def _named_in_configuration(self) -> dict[str, set[str]]:
        """The tools that the configuration names without a wildcard: their own names, by upstream."""
        snapshot = self._snapshot
        patterns = [*snapshot.settings, *(pattern for rule in snapshot.rules for pattern in rule.spec.tools)]
        patterns += [pattern for group in snapshot.groups.values() for pattern in (*group.tools, *group.exclude)]
        patterns += [f"{name}_{p}" for name, spec in snapshot.upstreams.items() for p in (*spec.include, *spec.exclude)]
        names = {pattern for pattern in patterns if globs.literal_start(pattern) == pattern}
        return {
            upstream: {name.removeprefix(f"{upstream}_") for name in names if name.startswith(f"{upstream}_")}
            for upstream in snapshot.upstreams
        }

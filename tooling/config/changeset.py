"""Collect a person's edits of the configuration, and apply them all or not at all."""

import glob
from collections.abc import Iterable, Mapping

from tooling import models
from tooling.config import apply, snapshot_store
from tooling.config.apply import Report
from tooling.core import jsontext
from tooling.core.config_schema import BUILTIN_GROUPS, KINDS
from tooling.core.errors import Conflict, NotFound, RequestError
from tooling.core.jsontext import Json
from tooling.models import ENTRIES


class ChangeSet:
    """Pending edits. It remembers the version of each entry that it read, so that it overwrites nobody's work."""

    def __init__(self) -> None:
        self._edits: dict[tuple[str, str], Json | None] = {}
        self._versions: dict[tuple[str, str], int] = {}

    def _read(self, kind: str, name: str, version: int | None) -> Json:
        """Return an entry's stored keys, and note the version that must still be current when the edits apply."""
        row = ENTRIES[kind].objects.filter(name=name).only("spec", "version").first()
        self._versions[kind, name] = (row.version if row else 0) if version is None else version
        return row.spec if row and version != 0 else {}

    def change(self, kind: str, name: str, values: Json, version: int | None = None) -> None:
        """Set these keys and keep the rest. A default value is written only if the entry already stated it."""
        old = self._read(kind, name, version)
        fields = KINDS[kind].model_fields
        stated = old | values
        # For hooks, leaving these out means something other than their default.
        always = ("hold", "deadline") if stated.get("hooks") else ("hold",)
        entry = {
            key: value
            for key, value in stated.items()
            if value != fields[key].default or old.get(key) == value or key in always
        }
        entry = {key: value for key, value in entry.items() if value is not None}
        optional = apply.is_optional(snapshot_store.get_fresh(), kind, name)
        self._edits[kind, name] = None if optional and not entry else entry

    def set_effects(self, effects: Mapping[str, str], shown: Mapping[str, str]) -> None:
        """Set tools' effects, by their listed names. An empty effect leaves it to the upstream's settings.

        `shown` has the effects that the person saw. If one of these tools has another by now, this raises Conflict.
        """
        tools = {
            tool.name: tool for tool in snapshot_store.get_fresh().tools.values() if tool.upstream not in BUILTIN_GROUPS
        }
        for name, effect in effects.items():
            if name not in tools:
                raise NotFound(f"No upstream offers a tool {jsontext.dumps(name)}. Reload and try again.")
            self.change("tools", tools[name].full_name, {"effect": effect or None})
        # This is read after the entries' versions, so any later change fails the check of those.
        current = {tool.name: tool.manifest for tool in snapshot_store.get_fresh().tools.values() if not tool.scope}
        for name in effects:
            if (manifest := current.get(name)) and shown.get(name, manifest.effect) != manifest.effect:
                raise Conflict(
                    f"The effect of {name} has become {manifest.effect} since it was shown, so nothing was saved. "
                    "Reload and try again."
                )

    def set_excluded(self, group: str, full_name: str, excluded: bool, version: int) -> None:
        """Add one tool's exact name to a group's `exclude`, or take it out."""
        pattern = glob.escape(full_name)
        others = [other for other in self._read("groups", group, version).get("exclude", []) if other != pattern]
        self.change("groups", group, {"exclude": [*others, pattern] if excluded else others}, version)

    def add_keyword(self, name: str, keyword: str) -> None:
        """Add a keyword to the tool that has this listed name, unless it has it already."""
        if not (keyword := " ".join(keyword.split())):
            raise RequestError("The keyword is empty. Type a word or a phrase.")
        tools = snapshot_store.get_fresh().tools.values()
        tool = next((tool for tool in tools if tool.name == name and tool.upstream not in BUILTIN_GROUPS), None)
        if tool is None:
            raise NotFound(f"No upstream offers a tool {jsontext.dumps(name)}. Reload and try again.")
        keywords = dict.fromkeys([*self._read("tools", tool.full_name, None).get("keywords", []), keyword])
        self.change("tools", tool.full_name, {"keywords": list(keywords)}, self._versions["tools", tool.full_name])

    def grant(self, group: str, agents: Iterable[str]) -> None:
        """Add a group to each of these agents."""
        for agent in agents:
            groups = self._read("agents", agent, None).get("groups", [])
            if not self._versions["agents", agent]:
                raise NotFound(f"There is no agent {jsontext.dumps(agent)}. Reload and try again.")
            if group not in groups:
                self.change("agents", agent, {"groups": [*groups, group]}, self._versions["agents", agent])

    def remove(self, kind: str, name: str, version: int | None = None) -> None:
        """Remove an entry with its grants and settings, which a later entry of the same name would inherit."""
        snapshot = snapshot_store.get_fresh()
        guarded = [group for group, spec in snapshot.groups.items() if name in spec.checks]
        if kind == "checks" and guarded:
            raise Conflict(f"The check {name} guards these groups: {', '.join(guarded)}. Take it off them first.")
        self._read(kind, name, version)
        self._edits[kind, name] = None
        if kind == "upstreams":
            self.remove("groups", name)
            its_tools = models.Tool.objects.filter(upstream=name).values_list("full_name", flat=True)
            for tool in snapshot.settings.keys() & its_tools:
                self.remove("tools", tool)
        if kind == "upstreams" or (kind == "groups" and name not in snapshot.upstreams):
            for agent in (agent for agent, spec in snapshot.agents.items() if name in spec.groups):
                groups = [group for group in self._read("agents", agent, None).get("groups", []) if group != name]
                self.change("agents", agent, {"groups": groups}, self._versions["agents", agent])

    def apply(self, actor: str, *, dry_run: bool = False) -> Report:
        """Apply the edits, or raise and change nothing."""
        return apply.apply_edits(self._edits, actor, dry_run=dry_run, versions=self._versions)


def require_free_name(kind: str, name: str) -> None:
    """Raise if a new group would have an upstream's name, or a new upstream a group's."""
    snapshot = snapshot_store.get_fresh()
    if kind == "groups" and name in snapshot.upstreams:
        raise Conflict(
            f"The upstream {name} already has a group of that name. Choose another name, or edit that group."
        )
    if kind == "upstreams" and name in snapshot.groups and name not in snapshot.upstreams:
        raise Conflict(f"There is already a group {name}, and an upstream's name is also a group's. Choose another.")

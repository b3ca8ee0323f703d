"""Find tools by name or by the filters of their list."""

from typing import Literal

from django.db.models import Q

from tooling import models
from tooling.core.errors import NotFound
from tooling.core.reasons import Reason
from tooling.core.snapshot import ConfigSnapshot, Tool
from tooling.sessions import previews

StateFilter = Literal[
    "usable",
    "quarantined",
    "rejected",
    "disabled",
    "paused",
    "upstream_down",
    "check_failed",
    "invalid_schema",
    "unsupported_operation",
    "",
]


def state_of(unavailable: Reason | None) -> str:
    """Return "usable", or the code of the reason why no agent can use a tool."""
    return unavailable.code if unavailable else "usable"


def _searchable_text(tool: Tool) -> str:
    return f"{tool.name} {tool.full_name} {tool.manifest and tool.manifest.definition.get('description')}".lower()


def matching(snapshot: ConfigSnapshot, *, q: str, group: str, effect: str, state: str) -> list[Tool]:
    """Return the tools that match, apart from dynamic ones. An empty filter matches everything."""
    unavailable = previews.unavailable_reasons(snapshot)
    found = [tool for tool in snapshot.tools.values() if not tool.scope]
    if group:
        found = [tool for tool in found if group in (tool.upstream, *snapshot.groups_of(tool))]
    if effect:
        found = [tool for tool in found if tool.manifest and tool.manifest.effect == effect]
    if state:
        found = [tool for tool in found if state_of(unavailable[tool.key]) == state]
    for word in q.lower().split()[:10]:
        found = [tool for tool in found if word in _searchable_text(tool)]
    return found


def find(name: str, key: str = "") -> models.Tool:
    """Find a tool by key, or else by name, preferring one that is still offered."""
    rows = models.Tool.objects.filter(Q(key=key) if key else Q(name=name) | Q(full_name=name))
    rows = rows.exclude(name="")  # Their upstream was removed.
    found = min(rows[:100], key=lambda row: (not row.offered, row.name != name, row.scope), default=None)
    if found is None:
        raise NotFound("There is no such tool. If its upstream was removed, its receipts and past catalogs remain.")
    return found

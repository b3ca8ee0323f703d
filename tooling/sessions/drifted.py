"""Find the sessions that a refresh would change, and refresh several at once."""

from collections.abc import Mapping
from typing import NamedTuple

from tooling.config import snapshot_store
from tooling.core import diff, jsontext, tool_names
from tooling.core.catalog import Catalog, CatalogEntry
from tooling.core.errors import Conflict, NotFound
from tooling.core.snapshot import upstream_check
from tooling.models import Session
from tooling.sessions import catalogs, lifecycle


class Drifted(NamedTuple):
    fresh: Catalog  # what a refresh would give
    changes: list[diff.EntryChange]

    def concerns(self, *, tool: str = "", upstream: str = "", check: str = "") -> bool:
        """Return whether one of the changes is of this tool, of this upstream's tools, or due to this check."""
        entries = (entry for change in self.changes for entry in (change.before, change.after) if entry)
        return any(
            tool in ("", entry.name, tool_names.full_name(entry.key))
            and upstream in ("", entry.key.partition("/")[0])
            and check in ("", _check_behind(entry))
            for entry in entries
        )


def _check_behind(entry: CatalogEntry) -> str:
    evidence = entry.reason.evidence
    return upstream_check(evidence["upstream"]) if "upstream" in evidence else str(evidence.get("check", ""))


class DriftFinder:
    """Works out the drift of many sessions under one snapshot. Sessions that were decided alike are worked out once."""

    def __init__(self) -> None:
        self._snapshot = snapshot_store.get_fresh()
        self._found: dict[bytes, Drifted] = {}

    def of(self, session: Session) -> Drifted:
        has_own_tools = f"session:{session.id}" in self._snapshot.scopes
        alike = [
            session.agent,
            session.catalog_id,
            session.activations,
            session.delegated,
            session.parent_id,
            session.person,
        ]
        key = jsontext.canonical([*alike, session.id if has_own_tools else ""])
        if key not in self._found:
            fresh = lifecycle.preview(session, self._snapshot)
            changes = diff.entry_changes(catalogs.load(session.catalog_id), fresh)
            self._found[key] = Drifted(fresh, [change for change in changes if change.kind != "reason"])
        return self._found[key]


def refresh_many(shown: Mapping[str, str | None], actor: str) -> set[str]:
    """Refresh each session whose preview is still the catalog that `shown` gives for its id. Return their ids."""
    refreshed: set[str] = set()
    for session_id in sorted(shown):  # Parents come first, since a child takes its tools from its parent.
        try:
            session = lifecycle.load(session_id)
            follows_parent = not refreshed.isdisjoint(session.ancestors)  # which has just changed its preview
            lifecycle.refresh(session, actor, shown=None if follows_parent else shown[session_id])
        except (Conflict, NotFound):
            continue
        refreshed.add(session_id)
    return refreshed

"""Lays a catalog out for a page: its counts, its cost in tokens, and its tools grouped by reason."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.http import HttpRequest

from console.presenters import paging
from tooling import models
from tooling.config import snapshot_store
from tooling.core import diff, jsontext, receipt_states
from tooling.core.catalog import Catalog, CatalogEntry
from tooling.core.diff import EntryChange
from tooling.core.jsontext import Json
from tooling.core.reasons import Reason
from tooling.core.snapshot import Manifest
from tooling.sessions import catalogs

TOOLS_PER_PAGE = 400
BYTES_PER_TOKEN = 4  # a rule of thumb: each provider has its own tokenizer
_UNGRANTED = ("withheld", "not_delegated", "not_granted")
_LAST = ("not_disclosed", *_UNGRANTED)  # hidden on purpose, so listed after tools that a fault hides


def tokens(size: int) -> int:
    return size // BYTES_PER_TOKEN


def _cost(entries: Sequence[CatalogEntry]) -> int:
    """Estimate the tokens that these tools' definitions take. A very long list is sampled evenly."""
    sample = list(entries[:: len(entries) // 1000 + 1])
    return tokens(len(jsontext.encode(catalogs.definitions(sample))) * len(entries) // max(len(sample), 1))


class GroupRow(NamedTuple):
    """A granted group: its numbers of tools, and why it gives none if that is so."""

    name: str
    size: int
    listed: int
    reason: Reason | None


class ReasonRow(NamedTuple):
    """The tools on one page that have the same reason. Each comes with its effect, if it writes."""

    number: int
    first: CatalogEntry
    size: int
    omitted: int
    tools: list[tuple[CatalogEntry, str | None]]

    @property
    def part(self) -> str:
        return _part(self.first)


@dataclass
class ShiftRow:
    """The tools that changed in the same way between two catalogs."""

    kind: str
    was: str | None = None  # the earlier reason's code
    reason: Reason | None = None
    differences: Sequence[object] = ()
    tools: list[CatalogEntry | None] = field(default_factory=list)


class Summary(NamedTuple):
    """A catalog's totals, and its entries grouped for display."""

    known: int
    granted: int
    usable: int
    listed: int
    cost: int  # in tokens
    saved: int  # tokens that progressive disclosure keeps out of the list
    codes: list[tuple[str, int]]
    by_reason: list[list[CatalogEntry]]
    groups: list[GroupRow]


@functools.lru_cache(maxsize=8)
def summary(catalog: Catalog) -> Summary:
    """Count a catalog's tools, and group them by reason."""
    by_reason: dict[str, list[CatalogEntry]] = {}
    for reason, run in itertools.groupby(catalog.entries, key=lambda entry: entry.reason):
        by_reason.setdefault(repr(reason), []).extend(run)
    ranked = sorted(by_reason.values(), key=lambda entries: _rank(entries[0]))
    codes = Counter(entry.reason.code for entries in ranked for entry in entries)
    undisclosed = [entry for entry in catalog.entries if entry.reason.code == "not_disclosed"]
    return Summary(
        len(catalog.entries),
        len(catalog.entries) - sum(codes[code] for code in _UNGRANTED),
        len(catalog.listed) + len(undisclosed) + codes["hook"],
        len(catalog.listed),
        _cost(catalog.listed),
        _cost(undisclosed),
        list(codes.items()),
        ranked,
        _groups(catalog),
    )


def _rank(entry: CatalogEntry) -> int:
    """Order an application's own tools first, then visible ones, those that a fault hides, and the other hidden."""
    if entry.reason.code == "hook":
        return -1
    if entry.visible:
        return 0
    if entry.reason.code in _LAST:
        return 2 + _LAST.index(entry.reason.code)
    return 1


def _groups(catalog: Catalog) -> list[GroupRow]:
    """Return a row for each group of the catalog."""
    members: dict[str, list[CatalogEntry]] = {name: [] for name in catalog.groups}
    for entry in catalog.entries:
        for name in entry.groups:
            members.setdefault(name, []).append(entry)
    return [
        GroupRow(name, len(entries), sum(e.visible for e in entries), catalog.groups.get(name) or _blocker(entries))
        for name, entries in members.items()
    ]


def _blocker(entries: list[CatalogEntry]) -> Reason | None:
    """Return the reason that makes all of these tools unusable, if they have one in common."""
    blocked = entries and all(not entry.usable and entry.reason == entries[0].reason for entry in entries)
    return entries[0].reason if blocked else None


def _part(entry: CatalogEntry) -> str:
    """Return the part of the table that an entry is in."""
    if entry.reason.code == "hook":
        return "hook"
    return "shown" if entry.visible else "hidden"


def _matches(entry: CatalogEntry, words: list[str], reason: str, group: str) -> bool:
    """Return whether an entry passes the table's filters."""
    if reason not in ("", entry.reason.code, _part(entry)):
        return False
    return (not group or group in entry.groups) and all(word in f"{entry.name} {entry.key}".lower() for word in words)


def table_context(request: HttpRequest, catalog: Catalog) -> dict[str, Any]:
    """Return the context of `catalog/reason_groups.html`.

    If the matching tools overfill a page, each reason shows its first few, and `?fold=NUMBER` shows all of one.
    """
    totals = summary(catalog)
    text, reason, group, only = (request.GET.get(name, "") for name in ("q", "reason", "group", "fold"))
    words = text.lower().split()[:10]
    matches: dict[int, list[CatalogEntry]] = {}
    for number, entries in enumerate(totals.by_reason):
        if only in ("", str(number)):
            found = [entry for entry in entries if _matches(entry, words, reason, group)]
            if found:
                matches[number] = found
    matching = sum(map(len, matches.values()))
    per_reason = matching if matching <= TOOLS_PER_PAGE or len(matches) == 1 else 30
    shown = [(number, entry) for number, entries in matches.items() for entry in entries[:per_reason]]
    rows = paging.by_number(request, shown, TOOLS_PER_PAGE)
    manifests = snapshot_store.manifests(entry.manifest for _, entry in rows if entry.groups)
    writes = {id: manifest.effect for id, manifest in manifests.items() if manifest.effect in receipt_states.WRITES}
    reason_rows = []
    for number, pairs in itertools.groupby(rows, key=lambda pair: pair[0]):
        entries = matches[number]
        tools = [(entry, writes.get(entry.manifest)) for _, entry in pairs]
        reason_rows.append(ReasonRow(number, entries[0], len(entries), len(entries[per_reason:]), tools))
    return {"summary": totals, "reason_rows": reason_rows, "rows": rows, "matching": matching}


def comparable(manifest: Manifest | models.Manifest) -> Json:
    """Return the parts of a manifest that a diff shows."""
    return {
        "effect": manifest.effect,
        "deadline": float(manifest.deadline),
        "binding": manifest.binding,
        "definition": manifest.definition,
    }


def shift_rows(shifts: Iterable[EntryChange]) -> list[ShiftRow]:
    """Return the rows of `catalog/shifts.html`. Tools that changed in the same way are put in one row."""
    shifts = list(shifts)
    changed = [entry for shift in shifts if shift.kind == "changed" for entry in (shift.before, shift.after) if entry]
    manifests = snapshot_store.manifests(entry.manifest for entry in changed)

    def side(entry: CatalogEntry) -> Json:
        return comparable(manifests[entry.manifest]) | {"definition": catalogs.definition(entry, manifests)}

    rows: dict[str, ShiftRow] = {}
    for kind, _, before, after in shifts:
        if kind == "changed" and before and after:
            row = ShiftRow(kind, differences=diff.between(side(before), side(after)))
        else:
            if kind in ("added", "removed") and not any(entry and entry.visible for entry in (before, after)):
                kind = "callable" if kind == "added" else "not callable"  # It is in neither list.
            row = ShiftRow(kind, before.reason.code if before else None, after.reason if after else None)
        rows.setdefault(repr(row), row).tools.append(after or before)
    return list(rows.values())

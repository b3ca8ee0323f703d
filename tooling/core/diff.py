"""Compare two catalogs, or two tool definitions."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tooling.core import jsontext
from tooling.core.catalog import Catalog, CatalogEntry

_WORDS = re.compile(r"\w+|\W")
_MOST_WORDS = 1000  # matching is quadratic

Place = tuple[str | int, ...]
Run = tuple[bool, str]  # whether the other side lacks it, and the text


class EntryChange(NamedTuple):
    """How the entry of one tool name differs between two catalogs."""

    kind: str  # added, removed or changed, as in a drift; or "reason", which the agent cannot see
    name: str
    before: CatalogEntry | None
    after: CatalogEntry | None


def entry_changes(before: Catalog, after: Catalog) -> list[EntryChange]:
    """Return each tool that drifted, or whose reason changed, from one catalog to the other."""
    # Most entries are the same in both, and comparing them whole is much quicker than comparing what they serve.
    old_keys, new_keys = before.by_key, after.by_key
    differing = {entry.name for entry in before.entries if entry != new_keys.get(entry.key)}
    differing |= {entry.name for entry in after.entries if entry != old_keys.get(entry.key)}
    for one in (before, after):  # A listed version and its unlisted replacement share a key.
        if len(one.by_key) < len(one.entries):
            differing |= {entry.name for entry in one.entries if one.by_key[entry.key] is not entry}
    before, after = (
        Catalog(tuple(entry for entry in one.entries if entry.name in differing), {}) for one in (before, after)
    )
    kinds = {name: kind for kind, names in before.drift_to(after)._asdict().items() for name in names}
    for name in before.by_name | after.by_name:
        old, new = before.by_name.get(name), after.by_name.get(name)
        if (old and old.reason) != (new and new.reason):
            kinds.setdefault(name, "reason")
    return [EntryChange(kind, name, before.by_name.get(name), after.by_name.get(name)) for name, kind in kinds.items()]


class Difference(NamedTuple):
    """One value that differs between two JSON documents."""

    place: str
    before: list[Run]  # empty where that side has nothing at this place
    after: list[Run]


def between(before: Any, after: Any) -> list[Difference]:
    """Return every value that differs, with its position. Pass None for a side that does not exist."""
    old = {} if before is None else dict(_leaves(before))
    new = {} if after is None else dict(_leaves(after))
    found = []
    for place in new | old:
        sides = [[side[place]] if place in side else [] for side in (old, new)]
        if jsontext.canonical(sides[0]) != jsontext.canonical(sides[1]):
            found.append(Difference(_in_words(place), *_runs(*sides)))
    return found


def _leaves(document: Any) -> Iterator[tuple[Place, Any]]:
    """Yield each leaf of a document with its position.

    A list of plain values is one leaf, so that an insertion does not show as a change to every later item.
    """
    stack: list[tuple[Place, Any]] = [((), document)]
    while stack:
        place, value = stack.pop()
        if isinstance(value, dict) and value:
            stack += [((*place, key), item) for key, item in reversed(value.items())]
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            stack += [((*place, index), item) for index, item in reversed(list(enumerate(value)))]
        else:
            yield place, value


def _in_words(place: Place) -> str:
    """Format a position, as in `properties.tags[0]`."""
    steps = (f".{s}" if isinstance(s, str) and re.fullmatch(r"[\w$-]+", s) else f"[{jsontext.dumps(s)}]" for s in place)
    return "".join(steps).removeprefix(".")


def _runs(before: list[Any], after: list[Any]) -> tuple[list[Run], list[Run]]:
    """Split both sides of a changed value into runs of shared and differing words. An absent side is empty."""
    as_text = all(isinstance(value, str) and value for value in (*before, *after))  # else "1" would look like 1
    old, new = ([value if as_text else jsontext.dumps(value) for value in side] for side in (before, after))
    if not (old and new):
        return [(False, text) for text in old], [(False, text) for text in new]
    a, b = _WORDS.findall(old[0]), _WORDS.findall(new[0])
    if max(len(a), len(b)) > _MOST_WORDS:
        return [(True, old[0])], [(True, new[0])]
    steps = difflib.SequenceMatcher(str.isspace, a, b).get_opcodes()
    return (
        [(tag != "equal", "".join(a[start:end])) for tag, start, end, _, _ in steps if end > start],
        [(tag != "equal", "".join(b[start:end])) for tag, _, _, start, end in steps if end > start],
    )

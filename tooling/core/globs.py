"""Match a name against many glob patterns, without trying each pattern in turn."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
TAG = "tag:"


def literal_start(pattern: str) -> str:
    """Return the part of a pattern before its first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


def could_start_with(pattern: str, start: str) -> bool:
    """Return whether some name that begins with `start` might match the pattern."""
    literal = literal_start(pattern)
    return literal.startswith(start) or (literal != pattern and start.startswith(literal))


def any_match(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def selects(patterns: Sequence[str], name: str, tags: Iterable[str]) -> bool:
    """Return whether an upstream's `include` or `exclude` matches a tool, by its name or by a pattern `tag:NAME`."""
    by_tag = [pattern.removeprefix(TAG) for pattern in patterns if pattern.startswith(TAG)]
    return any_match(name, patterns) or any(any_match(tag, by_tag) for tag in tags)


class Globs(Generic[T]):
    """An index of items, such as rules or groups, by the literal starts of their patterns."""

    def __init__(self, items: Iterable[tuple[T, Iterable[str]]]) -> None:
        self._by_start: dict[str, list[tuple[int, str, T]]] = defaultdict(list)
        for position, (item, patterns) in enumerate(items):
            for pattern in patterns:
                self._by_start[literal_start(pattern)].append((position, pattern, item))
        self._lengths = {len(start) for start in self._by_start}

    def matches(self, name: str) -> list[T]:
        """Return the items that have a pattern which matches the name, in the order given."""
        found = {
            position: item
            for length in self._lengths
            for position, pattern, item in self._by_start.get(name[:length], ())
            if fnmatch.fnmatchcase(name, pattern)
        }
        return [found[position] for position in sorted(found)]

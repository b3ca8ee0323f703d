"""Match one name against many glob patterns, at a cost that follows the matches and not the patterns."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


def literal_start(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


def could_start_with(pattern: str, start: str) -> bool:
    """Whether some name that begins with `start` might match."""
    literal = literal_start(pattern)
    return literal.startswith(start) or (literal != pattern and start.startswith(literal))


def any_match(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class Globs(Generic[T]):
    def __init__(self, owners: Iterable[tuple[T, Iterable[str]]]) -> None:
        self._by_start: dict[str, list[tuple[int, str, T]]] = defaultdict(list)
        for position, (owner, patterns) in enumerate(owners):
            for pattern in patterns:
                self._by_start[literal_start(pattern)].append((position, pattern, owner))
        self._lengths = {len(start) for start in self._by_start}

    def owners(self, name: str) -> list[T]:
        """Those with a pattern that matches, in the order given."""
        found = {
            position: owner
            for length in self._lengths
            for position, pattern, owner in self._by_start.get(name[:length], ())
            if fnmatch.fnmatchcase(name, pattern)
        }
        return [found[position] for position in sorted(found)]

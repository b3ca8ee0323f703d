"""The kinds of entry that `connect` adds to a file. Each can add itself to a text, and take itself out again.

`remove` is also given the text from before `connect`, so that it puts back what the entry replaced.
"""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from console.laptop import Failure, Json, json_edits, toml_edits
from console.laptop.json_edits import or_empty_object

_OUR_COMMAND = re.compile(r"(.+) hook [a-z-]+ --timeout \d+ \|\| (?:exit 2|true)")
_OUR_FILE = "Written by `toolcrib connect`"


def _drop_empty(text: str, keys: json_edits.Keys, original: str) -> str:
    """Remove the objects and lists along `keys` that are empty, and that were not in the original."""
    for depth in range(len(keys), 0, -1):
        if json_edits.get(text, keys[:depth]) in ({}, []) and json_edits.get(original, keys[:depth]) is None:
            text = json_edits.remove(text, keys[:depth])
    return text


@dataclass
class JsonValue:
    """A value in a JSON file. With `is_default`, one that is already there stays."""

    keys: tuple[str, ...]
    value: Any
    is_default: bool = False

    def add(self, text: str) -> str:
        if self.is_default and json_edits.get(or_empty_object(text), self.keys) is not None:
            return text
        return json_edits.put(or_empty_object(text), self.keys, self.value)

    def remove(self, text: str, original: str) -> str:
        text, original = or_empty_object(text), or_empty_object(original)
        if self.is_default:
            return text  # Entries that were added since may need it.
        if (earlier := json_edits.get(original, self.keys)) is not None:
            return json_edits.put(text, self.keys, earlier)
        return _drop_empty(json_edits.remove(text, self.keys), self.keys[:-1], original)


@dataclass
class JsonHook:
    """Our hook in the list for one event. With `is_grouped`, that list holds groups of hooks, as Claude Code's does."""

    event: str
    hook: Json
    is_grouped: bool

    def places(self, text: str) -> list[json_edits.Keys]:
        """Return where the text has hooks that run our command."""
        found: list[json_edits.Keys] = []
        for index, item in enumerate(self._listed(text)):
            group = item.get("hooks") if isinstance(item, dict) else None
            if self.is_grouped and isinstance(group, list):
                found += [("hooks", self.event, index, "hooks", n) for n, hook in enumerate(group) if _is_ours(hook)]
            elif _is_ours(item):
                found.append(("hooks", self.event, index))
        return found

    def has_later_hooks(self, text: str) -> bool:
        """Return whether removing our hook would give another hook a new index."""
        for place in self.places(text):
            is_alone = len(place) > 3 and len(json_edits.get(text, place[:4])) == 1
            *above, index = place[:3] if is_alone else place
            if index != len(json_edits.get(text, tuple(above))) - 1:
                return True
        return False

    def _listed(self, text: str) -> list[Any]:
        listed = json_edits.get(or_empty_object(text), ("hooks", self.event))
        return listed if isinstance(listed, list) else []

    def add(self, text: str) -> str:
        for place in self.places(text):
            if not json_edits.get(text, place[:3]).get("matcher", "").strip(".*"):  # It covers every tool.
                return json_edits.put(text, place, self.hook)
        text = self.remove(text, text)
        item = {"hooks": [self.hook]} if self.is_grouped else self.hook
        return json_edits.put(text, ("hooks", self.event, len(self._listed(text))), item)

    def remove(self, text: str, original: str) -> str:
        text = or_empty_object(text)
        for place in reversed(self.places(text)):
            is_alone = len(place) > 3 and len(json_edits.get(text, place[:4])) == 1
            text = json_edits.remove(text, place[:3] if is_alone else place)
        return _drop_empty(text, ("hooks", self.event), or_empty_object(original))


def _is_ours(hook: Any) -> bool:
    """Return whether a hook has the form that `connect` writes. Any other that runs our command is the person's."""
    found = isinstance(hook, dict) and _OUR_COMMAND.fullmatch(str(hook.get("command") or hook.get("bash")))
    if not found:
        return False
    try:
        words = shlex.split(found[1])
    except ValueError:
        return False
    is_our_program = len(words) == 4 and words[1:3] == ["-I", "-S"] and words[3].endswith("/toolcrib.pyz")
    return is_our_program and shlex.join(words) == found[1]


@dataclass
class TomlTable:
    """A table in a TOML file. With `may_be_reused`, one that has other values by now is no longer ours."""

    keys: tuple[str, ...]
    values: Json
    may_be_reused: bool = False

    def add(self, text: str) -> str:
        return toml_edits.put(text, self.keys, self.values)

    def remove(self, text: str, original: str) -> str:
        if self.may_be_reused and toml_edits.get(text, self.keys) != self.values:
            return text
        return toml_edits.put(text, self.keys, toml_edits.get(original, self.keys))


@dataclass
class WholeFile:
    """A file that is all ours."""

    text: str

    def add(self, text: str) -> str:
        if text and _OUR_FILE not in text:
            raise Failure("`connect` did not write it")
        return self.text

    def remove(self, text: str, original: str) -> str:
        return "" if _OUR_FILE in text else text


Entry = JsonValue | JsonHook | TomlTable | WholeFile

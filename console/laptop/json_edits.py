"""Edit JSON that may have comments and trailing commas, and leave the rest of its text as it is."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from console.laptop import Failure

_GAP = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*", re.S)
_scalar = json.JSONDecoder().raw_decode
Keys = tuple[str | int, ...]


@dataclass
class _Node:
    """A value and its place in the text. `start` is that of its key, if it has one."""

    start: int
    value_start: int
    end: int = 0
    value: Any = None
    comma: int | None = None  # the place of the comma after it
    children: dict[str | int, "_Node"] = field(default_factory=dict)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap
    return gap.end()


def or_empty_object(text: str) -> str:
    """Return the text, with an empty object after it if it has only comments or nothing."""
    if _skip(text, 0) < len(text):
        return text
    if not text.strip():
        return "{}\n"
    return text + ("" if text.endswith("\n") else _newline(text)) + "{}" + _newline(text)


def _parse_value(text: str, start: int, at: int) -> _Node:
    node = _Node(start, at)
    closer = {"{": "}", "[": "]"}.get(text[at : at + 1])
    if not closer:
        node.value, node.end = _scalar(text, at)
        return node
    at = _skip(text, at + 1)
    while not text.startswith(closer, at):
        start = at
        key: str | int = len(node.children)
        if closer == "}":
            key, at = _scalar(text, at)
            at = _skip(text, at)
            if not isinstance(key, str) or key in node.children or not text.startswith(":", at):
                raise json.JSONDecodeError("a key is repeated or malformed", text, start)
            at = _skip(text, at + 1)
        child = node.children[key] = _parse_value(text, start, at)
        at = _skip(text, child.end)
        if text.startswith(",", at):
            child.comma, at = at, _skip(text, at + 1)
        elif not text.startswith(closer, at):
            raise json.JSONDecodeError(f"expecting a comma or {closer}", text, at)
    values = {key: child.value for key, child in node.children.items()}
    node.value, node.end = values if closer == "}" else list(values.values()), at + 1
    return node


def _parse(text: str) -> _Node:
    try:
        start = _skip(text, 0)
        root = _parse_value(text, start, start)
    except json.JSONDecodeError as error:
        raise Failure(f"it is not valid JSON ({error.msg.lower()}, line {error.lineno})") from None
    if not isinstance(root.value, dict) or _skip(text, root.end) != len(text):
        raise Failure("it is not one JSON object")
    return root


def _find(text: str, keys: Keys) -> _Node | None:
    node = _parse(text)
    for key in keys:
        if key not in node.children:
            return None
        node = node.children[key]
    return node


def get(text: str, keys: Keys) -> Any:
    """Return the value under these keys, or None."""
    node = _find(text, keys)
    return node.value if node else None


def _indent_at(text: str, at: int) -> str:
    line = text[text.rfind("\n", 0, at) + 1 : at]
    return line[: len(line) - len(line.lstrip())]


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _step(text: str) -> str:
    """Return the file's unit of indentation."""
    found = re.search(r'^([ \t]+)"', text, re.M)
    return found[1] if found else "  "


def _render(text: str, value: Any, indent: str) -> str:
    return json.dumps(value, indent=_step(text), ensure_ascii=False).replace("\n", _newline(text) + indent)


def put(text: str, keys: Keys, value: Any) -> str:
    """Set a value, and make the objects above it. An index one past a list's end appends to it."""
    if node := _find(text, keys):
        if node.value == value:
            return text
        return text[: node.value_start] + _render(text, value, _indent_at(text, node.start)) + text[node.end :]
    *above, key = keys
    parent = _find(text, tuple(above))
    if parent is None or parent.value is None:
        return put(text, tuple(above), {key: value} if isinstance(key, str) else [value])
    if not isinstance(parent.value, dict if isinstance(key, str) else list):
        raise Failure(f"its `{above[-1]}` is not {'an object' if isinstance(key, str) else 'a list'}")
    return _append(text, parent, f"{json.dumps(key)}: " if isinstance(key, str) else "", value)


def _append(text: str, parent: _Node, label: str, value: Any) -> str:
    outer = _indent_at(text, parent.start)
    indent = outer + _step(text)
    at = len(text[: parent.end - 1].rstrip())  # after any comment that follows the last item
    last = next(reversed(parent.children.values()), None)
    added = _newline(text) + indent + label + _render(text, value, indent)
    added += "," if last and last.comma else ""
    added += "" if "\n" in text[at : parent.end] else _newline(text) + outer
    if last and not last.comma:
        return text[: last.end] + "," + text[last.end : at] + added + text[at:]
    return text[:at] + added + text[at:]


def remove(text: str, keys: Keys) -> str:
    """Remove a value with its key and its comma, if it is there."""
    node, parent = _find(text, keys), _find(text, keys[:-1])
    if not (node and parent):
        return text
    before, after = text[: node.start], text[node.end :]
    if node.comma:
        after = text[node.end : node.comma] + text[node.comma + 1 :]
    elif len(parent.children) > 1:
        comma = list(parent.children.values())[-2].comma
        assert comma
        before = before[:comma] + before[comma + 1 :]
    # Its line goes too, unless something else is on it, which a comment on the line above would then take in.
    return (before.rstrip() if after.lstrip(" \t").startswith(("\r", "\n")) else before) + after

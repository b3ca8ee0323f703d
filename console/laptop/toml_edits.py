"""Replace whole tables of a TOML file, and leave the rest of its text as it is."""

import json
import re
import tomllib
from typing import Any

from console.laptop import Failure, Json

Keys = tuple[str, ...]


def parse(text: str) -> Json:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Failure(f"it is not valid TOML ({error})") from None


def get(text: str, keys: Keys) -> Any:
    """Return the value under these keys, or None."""
    value: Any = parse(text)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def table(keys: Keys, values: Json) -> str:
    """Return the text of one table."""
    lines = [f"[{'.'.join(map(_key, keys))}]", *(f"{_key(key)} = {_value(item)}" for key, item in values.items())]
    return "\n".join(lines) + "\n"


def put(text: str, keys: Keys, values: Json | None) -> str:
    """Replace a table and those below it. None removes it."""
    if get(text, keys) == values:
        return text
    edited = _without_table(text, keys)
    if values is not None:
        newline = "\r\n" if "\r\n" in text else "\n"
        gap = "" if not edited else newline if edited.endswith("\n") else newline * 2
        edited += gap + table(keys, values).replace("\n", newline)
    # Lines were matched by their look, so the parser confirms that nothing else has changed.
    try:
        is_right = get(edited, keys) == values and _others(parse(edited), keys) == _others(parse(text), keys)
    except Failure:
        is_right = False
    if not is_right:
        raise Failure(f"its `{keys[0]}` is not written as [tables] that can be edited one by one")
    return edited


def _others(document: Json, keys: Keys) -> Json:
    """Return a document without what is under `keys`."""
    first, rest = keys[0], keys[1:]
    inner = _others(document[first], rest) if rest and isinstance(document.get(first), dict) else None
    return {key: value for key, value in document.items() if key != first} | ({first: inner} if inner else {})


def _without_table(text: str, keys: Keys) -> str:
    """Drop a table's lines and the blank line before it. Comments after its last value belong to what follows."""
    kept: list[str] = []
    pending: list[str] = []
    is_inside = False
    for line in text.splitlines(keepends=True):
        if not line.strip() or line.lstrip().startswith("#"):
            pending.append(line)
            continue
        if (is_ours := _opens(line, keys)) is not None:
            is_inside = is_ours
            if is_ours:
                kept += pending[:-1] if pending and not pending[-1].strip() else pending
        if not is_inside:
            kept += [*pending, line]
        pending = []
    return "".join(kept + pending)


def _opens(line: str, keys: Keys) -> bool | None:
    """Return whether a header opens this table or one below it, or None if the line is not a header."""
    try:
        return get(line, keys) is not None if line.lstrip().startswith("[") else None
    except Failure:
        return None

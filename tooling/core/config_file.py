"""Read a configuration file: its source, its entries and its policy tests."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tooling.core.config_schema import KINDS, NAME, ROOTED
from tooling.core.config_validation import BadConfiguration, nearest
from tooling.core.jsontext import Json

Entries = dict[tuple[str, str], Json]  # by kind and name
_TOP_LEVEL = (*KINDS, "source", "locked", "tests")


class ConfigFile(NamedTuple):
    """A parsed file. Its entries and tests are as written, and have not been validated."""

    entries: Entries
    source: str = ""
    locked: bool = False
    tests: tuple[Json, ...] = ()


def read(path: Path) -> str:
    """Return a file's text."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadConfiguration([f"it cannot be read: {error.strerror}"]) from None
    except UnicodeDecodeError:
        raise BadConfiguration(["it is not UTF-8 text; save it as UTF-8"]) from None


def parse(text: str) -> ConfigFile:
    """Parse TOML, and check its top level."""
    try:
        # JSON can carry a lone surrogate, which no file can hold, and which `encode` refuses.
        document = tomllib.loads(text.encode().decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BadConfiguration([f"it is not valid TOML: {error}"]) from None
    if faults := list(_top_level_faults(document)):
        raise BadConfiguration(faults)
    entries = {(kind, name): entry for kind in document if kind in KINDS for name, entry in document[kind].items()}
    return ConfigFile(
        entries, document.get("source", ""), document.get("locked", False), tuple(document.get("tests", ()))
    )


def _top_level_faults(document: Json) -> Iterator[str]:
    """Yield a message for each key that is unknown, or has the wrong type."""
    for key, value in document.items():
        if key not in _TOP_LEVEL:
            yield f"[{key}]: there is no such section; " + nearest(key, _TOP_LEVEL, f"use {', '.join(_TOP_LEVEL)}")
        elif key == "source":
            if not (isinstance(value, str) and NAME.fullmatch(value)):
                yield 'source: write up to 64 letters, digits, _ and -, as in source = "production"'
        elif key == "locked":
            if not isinstance(value, bool):
                yield "locked: write true or false"
        elif key == "tests":
            if not (isinstance(value, list) and all(isinstance(test, dict) for test in value)):
                yield "[tests]: start each test with [[tests]], in double brackets"
        elif not (isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values())):
            yield f"[{key}]: give each entry a table of its own, as in [{key}.NAME]"


def anchored(kind: str, entry: Json, folder: Path) -> Json:
    """Return the entry with its relative paths resolved against the file's folder."""

    def absolute(path: Any) -> Any:
        # Unlike pathlib's, these functions of os.path do not raise on an unknown user or an overlong name.
        is_relative = isinstance(path, str) and not ROOTED.match(path)
        return str(folder / os.path.expanduser(path)) if is_relative else path  # noqa: PTH111

    def module(name: str) -> Any:
        as_file = f"{name.replace('.', '/')}.py"
        if name.endswith(".py"):
            return absolute(name)
        return absolute(as_file) if os.path.isfile(folder / as_file) else name  # noqa: PTH113

    entry = dict(entry)
    if kind in ("upstreams", "checks"):
        if "command" in entry:
            entry["cwd"] = absolute(entry.get("cwd", "."))
        if isinstance(entry.get("openapi"), str) and entry["openapi"] and "://" not in entry["openapi"]:
            entry["openapi"] = absolute(entry["openapi"])
        if entry.get("file"):
            entry["file"] = absolute(entry["file"])
        if isinstance(entry.get("module"), str):
            entry["module"] = module(entry["module"])
        if isinstance(entry.get("python"), str) and ":" in entry["python"]:
            name, _, function = entry["python"].rpartition(":")
            entry["python"] = f"{module(name)}:{function}"
    return entry

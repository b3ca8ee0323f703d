"""Read the edits in a coding agent's own input to a tool that writes files, and show each as a diff."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from django.utils.safestring import SafeString, mark_safe

from console.templatetags.receipts import redacted_text
from tooling.core.jsontext import Json

# Each application has its own names for these.
_FILE_KEYS = ("file_path", "filePath", "path", "notebook_path", "target_notebook", "absolute_path")
_REPLACEMENT_KEYS = (("old_string", "new_string"), ("oldString", "newString"), ("old_str", "new_str"))
_CONTENT_KEYS = ("content", "contents", "file_text", "new_source")
_PATCH_KEYS = ("command", "input", "patch", "patchText")
_FILE_HEADER = re.compile(r"\s*\*\*\* (?:Add File|Update File|Delete File|Move to):")
_CLASSES = {"+": "added", "-": "removed", "@": "muted"}
# Matching lines takes cubic time at worst. Past this many pairs of lines in one call, an old text is shown as
# removed and its replacement as added.
MATCHED_PAIRS = 40_000
COLOURED_LINES = 20_000  # A browser is slow to lay out more elements, so a longer patch is plain text.
BLOCK_LINES = 500
EDITS = 200  # More are shown as they were sent.


class Edit(NamedTuple):
    """One change to one file, or a whole patch."""

    file: str  # as the agent wrote it
    action: str
    diff: SafeString
    options: Json  # the other keys of one of several edits


def read(fields: Json) -> tuple[list[Edit], Json]:
    """Return the edits in a tool's input, and every key of the input that they do not show."""
    rest = dict(fields)
    several = rest.get("edits")
    if not (isinstance(several, list) and len(several) <= EDITS and all(isinstance(one, dict) for one in several)):
        several = []
    pairs = MATCHED_PAIRS // max(len(several), 1)
    file = _file(rest)
    edits = [Edit(file, action, diff, {}) for action, diff in _take_changes(rest, pairs)]
    if several:
        del rest["edits"]
    for own in map(dict, several):
        changes = list(_take_changes(own, pairs)) or [("", mark_safe(""))]
        edits += [Edit(_file(own) or file, action, diff, own) for action, diff in changes]
    for key in _PATCH_KEYS:
        if isinstance(rest.get(key), str) and "*** " in rest[key]:
            edits.append(Edit("", "Patch", _patch(rest.pop(key)), {}))
    if file and any(edit.file == file for edit in edits):
        rest = {key: value for key, value in rest.items() if key not in _FILE_KEYS or value != file}
    return edits, rest


def _file(fields: Json) -> str:
    return next((fields[key] for key in _FILE_KEYS if isinstance(fields.get(key), str)), "")


def _take_changes(fields: Json, pairs: int) -> Iterator[tuple[str, SafeString]]:
    """Remove each replacement and each whole text from the fields, and yield what it does with its diff."""
    for old, new in _REPLACEMENT_KEYS:
        if isinstance(fields.get(old), str) and isinstance(fields.get(new), str):
            yield "Replace text", _coloured(_compared(_lines(fields.pop(old)), _lines(fields.pop(new)), pairs))
    for key in _CONTENT_KEYS:
        if isinstance(fields.get(key), str):
            text = fields.pop(key)
            action = "Set a cell's source" if key == "new_source" else "Write the whole file"
            yield action if text else f"{action}, with no text", _coloured(f"+{line}" for line in _lines(text))


def _lines(text: str) -> list[str]:
    return text.split("\n") if text else []  # `splitlines` would swallow characters that an approver must see.


def _compared(old: list[str], new: list[str], pairs: int) -> Iterator[str]:
    """Yield every line of both texts, after its sign."""
    blocks: Iterable[tuple[Any, int, int, int, int]] = [("replace", 0, len(old), 0, len(new))]
    if len(old) * len(new) <= pairs:
        blocks = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for kind, old_start, old_end, new_start, new_end in blocks:
        yield from (f"{' ' if kind == 'equal' else '-'}{line}" for line in old[old_start:old_end])
        if kind != "equal":
            yield from (f"+{line}" for line in new[new_start:new_end])


def _patch(text: str) -> SafeString:
    """Colour a patch as it stands, so that no line depends on our reading it as its application does."""
    lines = _lines(text.removesuffix("\n"))
    if len(lines) > COLOURED_LINES:
        return mark_safe("".join(_spans("same", lines)))
    return _coloured(lines, is_patch=True)


def _coloured(lines: Iterable[str], *, is_patch: bool = False) -> SafeString:
    """Return lines that start with their signs as HTML, with one element for each run of a kind."""

    def kind(line: str) -> str:
        return "file" if is_patch and _FILE_HEADER.match(line) else _CLASSES.get(line[:1], "same")

    return mark_safe("".join(span for name, run in itertools.groupby(lines, kind) for span in _spans(name, list(run))))


def _spans(name: str, lines: list[str]) -> Iterator[str]:
    """Yield a run of lines as HTML. A long one comes in blocks, which a browser lays out as they come into view."""
    for start in range(0, len(lines), BLOCK_LINES):
        block = lines[start : start + BLOCK_LINES]
        html = redacted_text("\n".join(block))
        yield f'<span class="{name}{" long" if len(block) == BLOCK_LINES else ""}">{html}\n</span>'

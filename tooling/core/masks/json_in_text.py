"""Search behind the JSON escapes in a text, and replace parts of it so that any JSON in it stays valid.

The text is edited in place and never re-encoded, so its layout and its other numbers stay as they were.
"""

import bisect
import re
from collections.abc import Sequence
from functools import cached_property

from tooling.core import jsontext

# JSON inside a JSON string doubles each backslash.
_CHARACTER_ESCAPE = re.compile(rb"\\\\{0,15}(?:u([0-9a-fA-F]{4})|/)")
_WHITESPACE_ESCAPES = (b"\\n", b"\\r", b"\\t", b"\\b", b"\\f")
_NUMBER_START = re.compile(rb"-?[\d.]*\Z")
_NUMBER_END = re.compile(rb"[\d.]*(?:[eE][+-]?\d+)?")
_AFTER_KEY = re.compile(rb'\w(\\*")\s*:(?:[\s\[]|\\+[nrt]|-?[\d.]+,)*\Z')
_AFTER_VALUE = re.compile(_NUMBER_END.pattern + rb"(?:\s|\\+[nrt])*[,\]}]")


def _character(escape: re.Match[bytes]) -> bytes:
    character = chr(int(escape[1], 16)) if escape[1] else "/"
    return character.encode(errors="surrogatepass")


class Unescaped:
    """A text with its JSON escapes resolved, and the way back to positions in the original."""

    def __init__(self, original: bytes) -> None:
        self._original = original
        self.resolved = self.text = original  # In `text`, escaped whitespace is resolved too.
        if b"\\" in original:
            self.resolved = self.text = _CHARACTER_ESCAPE.sub(_character, original)
            for escape in _WHITESPACE_ESCAPES:
                self.text = self.text.replace(escape, b"\n\n")  # of the same length, so that no position moves

    @cached_property
    def _shifts(self) -> tuple[list[int], list[int]]:
        """The position after each resolved escape, and how much longer the original is up to there."""
        ends, shifts = [0], [0]
        for escape in _CHARACTER_ESCAPE.finditer(self._original):
            shifts.append(shifts[-1] + len(escape[0]) - len(_character(escape)))
            ends.append(escape.end() - shifts[-1])
        return ends, shifts

    def original_position(self, position: int) -> int:
        if len(self.text) == len(self._original):
            return position
        ends, shifts = self._shifts
        return position + shifts[bisect.bisect_right(ends, position) - 1]


def replace(text: bytes, edits: Sequence[tuple[int, int, bytes]]) -> bytes:
    """Apply edits, each a start, an end and a marker, given in order. A JSON number becomes a string as a whole."""
    has_numbers = any(_may_be_number(text, start, end) for start, end, _ in edits)
    quotes = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if has_numbers and _is_json(text) else None
    parts: list[bytes] = []
    done = quotes_before = 0
    for start, end, marker in edits:
        if end <= done:
            continue
        start, quote = max(start, done), b""
        if has_numbers and _may_be_number(text, start, end):
            before, after = _NUMBER_START.search(text, max(start - 40, done), start), _NUMBER_END.match(text, end)
            assert before and after
            if quotes and (quotes_before + quotes.count(b'"', done, start)) % 2 == 0:
                quote = b'"'
            else:  # JSON in a string, or among other text
                key = _AFTER_KEY.search(text, max(start - 200, 0), before.start())
                quote = key[1] if key else b""
            if quote:
                start, end = before.start(), after.end()
        kept = text[done:start]
        if (len(kept) - len(kept.rstrip(b"\\"))) % 2:  # The value began in the middle of an escape.
            kept = kept[:-1]
        parts += kept, quote, marker, quote
        quotes_before += quotes.count(b'"', done, end) if quotes else 0
        done = end
    return b"".join((*parts, text[done:]))


def _may_be_number(text: bytes, start: int, end: int) -> bool:
    return not text[start:end].strip(b"0123456789.-") and bool(_AFTER_VALUE.match(text, end))


def _is_json(text: bytes) -> bool:
    """Return whether the text is a JSON object or array."""
    try:
        return text.lstrip()[:1] in b"[{" and jsontext.loads(text) is not None
    except ValueError:
        return False

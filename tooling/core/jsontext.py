"""Encode JSON so that any database and socket accepts it, whatever an agent or an upstream put in it.

The standard library is used because faster parsers round large integers or reject lone surrogates.
"""

import hashlib
import json
from contextvars import ContextVar
from typing import Any, NamedTuple

from tooling.core import limits

Json = dict[str, Any]

LARGE_BYTES = 256 * 1024
_LARGE_SIZE = 2048  # values, which cost a call about as much as LARGE_BYTES of text
_CHARACTERS_A_VALUE = LARGE_BYTES // _LARGE_SIZE
_PARTS = 512  # so that a part of the largest value takes about a millisecond
_DEEPEST_SPLIT = 16

# The encoder lets no other thread run until it returns. Where this is set, a large value is given to it in parts.
in_parts = ContextVar("in_parts", default=False)

_PLAIN = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_SORTED = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


class Encoded(NamedTuple):
    """A value that is JSON text already."""

    text: str


def size(value: Any, most: int, characters_a_value: int | None = None) -> int:
    """Count the values inside a value, and long text as several if asked. Counting stops soon after `most`."""
    total = 0
    pending = [value]
    for part in pending:
        kind = type(part)
        if kind is dict or kind is list:
            total += len(part)
            if total > most:
                break
            pending += part.values() if kind is dict else part
        elif kind is str and characters_a_value:
            total += len(part) // characters_a_value
    return total


def is_large(value: Any) -> bool:
    """Return whether work on the whole of a value would hold the event loop for too long."""
    return size(value, _LARGE_SIZE, _CHARACTERS_A_VALUE) > _LARGE_SIZE


def write(encoder: json.JSONEncoder, value: Any) -> str:
    """Return what a compact encoder makes of the value."""
    return _write_in_parts(encoder, value, _DEEPEST_SPLIT) if in_parts.get() else encoder.encode(value)


def _write_in_parts(encoder: json.JSONEncoder, value: Any, levels: int) -> str:
    kind = type(value)
    if kind is str and len(value) > LARGE_BYTES:
        starts = range(0, len(value), LARGE_BYTES)
        return '"' + "".join(encoder.encode(value[start : start + LARGE_BYTES])[1:-1] for start in starts) + '"'
    if kind not in (dict, list) or not levels or not is_large(value):
        return encoder.encode(value)
    members = value
    if kind is dict:
        members = [(key, value[key]) for key in (sorted(value) if encoder.sort_keys else value)]
    if (step := len(members) // _PARTS) > 1:
        parts = [encoder.encode(kind(members[start : start + step]))[1:-1] for start in range(0, len(members), step)]
    elif kind is dict:
        parts = [encoder.encode({key: 0})[1:-2] + _write_in_parts(encoder, item, levels - 1) for key, item in members]
    else:
        parts = [_write_in_parts(encoder, item, levels - 1) for item in members]
    return f"{{{','.join(parts)}}}" if kind is dict else f"[{','.join(parts)}]"


def encode(value: Any) -> bytes:
    """Return UTF-8 JSON in the value's own key order. NaN and the infinities, which JSON lacks, become null."""
    try:
        text = write(_PLAIN, value)
    except ValueError:
        text = write(_PLAIN, json.loads(json.dumps(value), parse_constant=lambda _: None))
    try:
        return text.encode()
    except UnicodeEncodeError:
        # Surrogate pairs are joined, as a parser would. A lone one comes out as \udXXX, its JSON escape.
        return (
            text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass").encode(errors="backslashreplace")
        )


def dumps(value: Any) -> str:
    return value.text if type(value) is Encoded else encode(value).decode()


def loads(text: str | bytes) -> Any:
    """Parse untrusted JSON. Every failure is a ValueError."""
    try:
        # Like the encoder, the parser lets other threads run only while it calls Python code.
        return json.loads(text, object_hook=lambda found: found) if len(text) > LARGE_BYTES else json.loads(text)
    except RecursionError:
        raise ValueError(f"it nests past the limit of {limits.ARGUMENT_DEPTH} levels") from None


def canonical(value: Any) -> bytes:
    """Return JSON with sorted keys, for comparing and hashing."""
    return write(_SORTED, value).encode()


def digest(value: Any) -> str:
    """Return a hash of a JSON value that does not depend on the order of its keys."""
    return hashlib.sha256(canonical(value)).hexdigest()[:32]


def storable(text: str, limit: int | None = None) -> str:
    """Make text safe for a plain column: no NUL, no lone surrogate, and at most `limit` characters."""
    return text[:limit].replace("\0", "\ufffd").encode(errors="replace").decode()

"""Parses an upstream's bytes into JSON-RPC messages, enforcing the result size limit and leaving content unchanged."""

import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Iterator
from typing import Any

from mcp.shared._per_request_error import PerRequestError
from mcp_types import PARSE_ERROR

from tooling.core import jsontext, limits
from tooling.core.errors import AttemptError, NoAnswer, UpstreamError
from tooling.core.jsontext import Json
from tooling.runtime import large_values

TOO_LARGE = f"The upstream's answer is larger than the limit of {limits.RESULT_BYTES // limits.MIB} MiB."
UNREADABLE = "The upstream's answer could not be read."
LOST = "The connection to the upstream was lost before it answered."
CLOSED = "The upstream has closed the connection."

_EDGE = 200
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_VERSION = rb'(?:\s*,?\s*"jsonrpc"\s*:\s*"2\.0"\s*,?)?'
_ID_FIRST = re.compile(rb'\s*\{%b\s*"id"\s*:\s*(\d+)\s*,%b\s*"(?:result|error)"' % (_VERSION, _VERSION))
_ID_LAST = re.compile(rb'"id"\s*:\s*(\d+)%b\s*\}\s*$' % _VERSION)


class WrappedAttemptError(PerRequestError):
    """Carries a failure through the SDK, which ends the whole connection on any other exception."""

    def __init__(self, failure: AttemptError) -> None:
        self.failure = failure


class OversizedFragment(bytes):
    """The start or the end of a message that exceeds the size limit. It may hold the request's id."""


class Lines:
    """Splits a stream into lines. An oversized line gives its start at once, and later its end, as fragments."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._skipping = False

    @property
    def waiting_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Add a chunk, and yield the lines that it completes."""
        parts = chunk.split(b"\n")
        for count, part in enumerate(parts, 1):
            self._buffer += part
            if len(self._buffer) > limits.RESULT_BYTES and not self._skipping:
                self._skipping = True
                yield OversizedFragment(self._buffer[:_EDGE])
            if self._skipping:
                del self._buffer[:-_EDGE]
            if count < len(parts):
                yield OversizedFragment(self._buffer) if self._skipping else bytes(self._buffer)
                self._buffer = bytearray()
                self._skipping = False


async def events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[bytes, bytes]]:
    """Parse a stream of server-sent events, and yield each event's fields."""
    lines = Lines()
    data = bytearray()
    fields: dict[bytes, bytes] = {}
    async for chunk in _with_line_feeds(chunks):
        if lines.waiting_bytes > jsontext.LARGE_BYTES:
            await large_values.wait_to_download()
        for line in lines.feed(chunk):
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if isinstance(line, OversizedFragment):
                yield {b"data": OversizedFragment(line.removeprefix(b"data:"))}
            elif name == b"data":
                data += value + b"\n"
                if len(data) > limits.RESULT_BYTES:
                    yield {b"data": OversizedFragment(data[:_EDGE])}
                    data.clear()
            elif name in (b"event", b"id", b"retry"):
                fields[name] = value.strip()
            elif not name and not value and (fields or data):
                yield {**fields, b"data": bytes(data.strip())}
                fields = {}
                data = bytearray()


async def _with_line_feeds(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Turn each CR and CRLF of a stream into LF, also where a CRLF is split between two chunks."""
    after_return = False
    async for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def message_in(event: dict[bytes, bytes]) -> Json | None:
    """Return the JSON-RPC message in an event, or None if it holds something else, such as a keep-alive."""
    if not event[b"data"] or event.get(b"event", b"") not in (b"", b"message"):
        return None
    message = parse(event[b"data"])
    return None if message == _parse_error(None, UNREADABLE) else message


def as_integer(value: Any) -> Any:
    """Return an id, a token or a code as an integer, if it is one that was written as a string or a float."""
    is_integer = (
        value.is_integer() if isinstance(value, float) else isinstance(value, str) and _INTEGER.fullmatch(value)
    )
    return int(value) if is_integer else value


def parse(data: bytes) -> Json:
    """Parse one message. Anything malformed becomes a parse error, addressed to the request that it seems to answer."""
    if isinstance(data, OversizedFragment):
        return _parse_error(_guess_id(data), TOO_LARGE)
    try:
        message = jsontext.loads(data.decode("utf-8-sig", errors="replace"))
    except ValueError:
        return _parse_error(_guess_id(data) if data.startswith(b"{") else None, UNREADABLE)
    if isinstance(message, list):  # A batch. Only one request is ever sent at a time, so it has one reply.
        message = next((item for item in message if isinstance(item, dict) and "method" not in item), None)
    if not isinstance(message, dict):
        return _parse_error(None, UNREADABLE)
    answered = as_integer(message.get("id"))
    match message:
        case {"method": str()}:
            if answered is None:
                message.pop("id", None)
            params = message.get("params")
            return {**message, "jsonrpc": "2.0", "params": params if isinstance(params, dict) else {}}
        case {"error": {"code": code, "message": str(text)} as error} if isinstance(as_integer(code), int):
            error = {**error, "code": as_integer(code), "message": jsontext.storable(text)}
            return {"jsonrpc": "2.0", "id": answered, "error": error}
        case {"id": _, "result": dict(found)}:
            return {"jsonrpc": "2.0", "id": answered, "result": found}
        case {"id": _, "jsonrpc": _}:
            return _parse_error(answered, UNREADABLE)
    return _parse_error(None, UNREADABLE)


def result(reply: Json, request_id: object) -> Json:
    """Return a reply's result, or raise its error. An error may lack the id, if the server never read that far."""
    ours = str(reply.get("id")) == str(request_id)
    if "error" in reply and (ours or reply.get("id") is None):
        raise failure(reply["error"])
    if not ours or not isinstance(found := reply.get("result"), dict):
        raise NoAnswer(UNREADABLE)
    return found


def failure(error: Json) -> AttemptError:
    """Convert a JSON-RPC error. Both `parse` and the SDK report a reply that they could not read as a parse error."""
    if error["code"] != PARSE_ERROR:
        return UpstreamError(f"The upstream answered with an error: {error['message']}", rpc=error)
    return NoAnswer(TOO_LARGE, "limit_exceeded") if error["message"] == TOO_LARGE else NoAnswer(UNREADABLE)


def _parse_error(answered: object, text: str) -> Json:
    return {"jsonrpc": "2.0", "id": answered, "error": {"code": PARSE_ERROR, "message": text}}


def _guess_id(data: bytes) -> int | None:
    """Look for a request id at the start or the end of a message that cannot be parsed."""
    found = _ID_FIRST.match(data[:_EDGE]) or _ID_LAST.search(data[-_EDGE:])
    return int(found[1]) if found else None

"""Build an operation's HTTP request from a call's arguments, so that no argument can be more than a value."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tooling.core import jsontext
from tooling.core.errors import NotSent
from tooling.core.jsontext import Json
from tooling.core.openapi import styles
from tooling.core.openapi.binding import BodyBinding, FieldBinding, OperationBinding

_VARIABLE = re.compile(r"\{([^{}]*)\}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")
_BINARY = "application/octet-stream"


class BadArgument(NotSent):
    """An argument fits its schema, but would change the request instead of being a value in it."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(f"The argument {argument} {problem}", "invalid_arguments")


class Part(NamedTuple):
    """One part of a multipart body."""

    name: str
    content: bytes | str
    content_type: str | None = None
    filename: str | None = None


class HttpRequest(NamedTuple):
    method: str
    path: str  # encoded, and relative to the server's
    query: str  # encoded
    headers: dict[str, str]
    body: bytes | list[Part] | None


def build(
    operation: OperationBinding, arguments: Json, routes: Iterable[str], fixed_query: Iterable[str]
) -> HttpRequest:
    """Return the request for validated arguments, or raise BadArgument.

    `routes` has "METHOD /path" for each of the API's operations, and `fixed_query` the names in the server's own query.
    """
    in_path: dict[str, str] = {}
    query: dict[str, list[tuple[str, str]]] = {}
    headers: dict[str, str] = {}
    parameters = operation.get("parameters", {})
    for argument, parameter in parameters.items():
        name, style, explode = parameter["name"], parameter["style"], parameter["explode"]
        value = arguments.get(argument)
        if parameter["location"] == "path":
            in_path[name] = styles.in_path(name, value, style, explode)
            _check_path_value(argument, in_path[name])
        elif parameter["location"] == "query":
            query[name] = [] if value is None else styles.in_query(name, value, style, explode)
        elif value is not None:
            headers[name] = styles.in_header(value, style, explode)
            if _CONTROL.search(headers[name]):
                raise BadArgument(argument, "goes in a header, so it cannot hold a line break or a control character.")
    body = None
    if "body" in operation and "body" in arguments:
        body, content_type = _body(operation["body"], arguments["body"])
        headers["Content-Type"] = content_type
    path = _path(operation, in_path, routes)
    return HttpRequest(operation["method"], path, _joined(query | {name: [] for name in fixed_query}), headers, body)


def _check_path_value(argument: str, encoded: str) -> None:
    """Refuse dot segments. Encoding is not enough, since proxies decode a path and then resolve them."""
    if not encoded:
        raise BadArgument(argument, "is part of the path, so it cannot be empty.")
    if _has_dot_segment(unquote(unquote(encoded))):
        raise BadArgument(argument, "is part of the path, so it cannot have . or .. as a segment.")


def _has_dot_segment(path: str) -> bool:
    return any(segment.partition(";")[0] in (".", "..") for segment in re.split(r"[/\\]", path))


def _path(operation: OperationBinding, values: dict[str, str], routes: Iterable[str]) -> str:
    """Return the path with its values. Many servers decode %2F before routing, so it must not spell another's path."""
    pieces = _VARIABLE.split(operation["path"])  # Literal text and names alternate.
    path = "".join(values[piece] if n % 2 else quote(piece, safe="/%:@!$&'()*+,;=") for n, piece in enumerate(pieces))
    if not values:
        return path
    own = _segments(operation["path"])
    given = _segments(unquote(path))
    for route in routes:
        method, _, template = route.partition(" ")
        if method == operation["method"] and _is_closer_match(_segments(template), own, given):
            raise BadArgument(" or ".join(values), f"would make this the path of another operation, {route}.")
    return path


def _segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]


def _is_closer_match(other: list[str], own: list[str], given: list[str]) -> bool:
    """Return whether a router would take the given path for another template than its own."""
    if len(other) != len(given) or not all(map(_fits, other, given)):
        return False
    # Where two templates match, routers prefer literal text, from the left.
    return len(own) != len(given) or _literal_lengths(other) > _literal_lengths(own)


def _fits(template: str, segment: str) -> bool:
    literals = _VARIABLE.split(template)[::2]
    if len(literals) == 1:
        return template == segment
    return (
        segment.startswith(literals[0]) and segment.endswith(literals[-1]) and all(each in segment for each in literals)
    )


def _literal_lengths(segments: list[str]) -> list[int]:
    return [len(_VARIABLE.sub("", segment)) for segment in segments]


def _joined(pairs_by_name: dict[str, list[tuple[str, str]]]) -> str:
    """Return a query or a form. An exploded object's keys become names there, and must not pass for another field."""
    for name, pairs in pairs_by_name.items():
        for key in (unquote(encoded) for encoded, _ in pairs):
            if {key, key.partition("[")[0]} & pairs_by_name.keys() - {name, name.partition("[")[0]}:
                raise BadArgument(name, f"cannot have the key {key:.100}, which is the name of another field.")
    return "&".join(f"{key}={value}" for pairs in pairs_by_name.values() for key, value in pairs)


def _body(binding: BodyBinding, value: Any) -> tuple[bytes | list[Part], str]:
    """Return a body and its content type."""
    media_type = binding["media_type"]
    fields = binding.get("fields", {})
    match binding["format"]:
        case "json":
            return jsontext.encode(value), media_type
        case "text":
            return (value or "").encode(), media_type
        case "file":
            file = _file("body", value or "", media_type)
            assert isinstance(file.content, bytes)
            return file.content, str(file.content_type) if media_type == _BINARY else media_type
    given = {name: item for name, item in (value or {}).items() if item is not None}
    if binding["format"] == "form":
        pairs = {name: _form_field(name, item, fields.get(name, {})) for name, item in given.items()}
        return _joined(pairs).encode(), media_type
    return [part for name, item in given.items() for part in _parts(name, item, fields.get(name, {}))], media_type


def _form_field(name: str, value: Any, field: FieldBinding) -> list[tuple[str, str]]:
    # An object that has no style goes as JSON, as OpenAPI 3.0.4 and 3.1.1 say. Exploded, it would lose its name.
    is_json = "json" in field.get("content_type", "") or isinstance(value, dict)
    return styles.in_query(name, value, field.get("style", "json" if is_json else "form"), field.get("explode", True))


def _parts(name: str, value: Any, field: FieldBinding) -> Iterator[Part]:
    """Yield a multipart field's parts: one for each item of a list, with objects as JSON."""
    if _CONTROL.search(name):
        raise BadArgument("body", "cannot have a key with a line break or a control character.")
    content_type = field.get("content_type")
    is_json = "json" in (content_type or "")
    if field.get("file"):
        yield from (_file(name, item, content_type) for item in (value if isinstance(value, list) else [value]))
    elif "style" in field:
        yield from (Part(unquote(key), unquote(text)) for key, text in _form_field(name, value, field))
    elif is_json:
        yield Part(name, jsontext.dumps(value), content_type)
    else:
        for item in value if isinstance(value, list) else [value]:
            yield Part(name, styles.text(item), "application/json" if isinstance(item, dict | list) else content_type)


def _file(name: str, value: Json | str, content_type: str | None) -> Part:
    file = {"text": value} if isinstance(value, str) else value
    if ("text" in file) == ("base64" in file):
        raise BadArgument(name, "is a file, and needs exactly one of `text` and `base64`.")
    try:
        content = (
            file["text"].encode()
            if "text" in file
            else base64.b64decode("".join(file["base64"].split()), validate=True)
        )
    except ValueError:
        raise BadArgument(name, "has a `base64` that is not valid base64.") from None
    filename = file.get("filename", name)
    content_type = file.get("content_type") or content_type or _BINARY
    if _CONTROL.search(filename + content_type):
        raise BadArgument(name, "cannot have a line break or a control character in its filename or content type.")
    return Part(name, content, content_type, filename)

"""Write a value in one of OpenAPI's parameter styles. Values are percent-encoded, so none can act as a delimiter."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from tooling.core import jsontext

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # JSON Schema counts 2.0 as an integer, but servers do not.
    return value if isinstance(value, str) else jsontext.dumps(value)


def _encoded(value: Any) -> str:
    return quote(text(value), safe="")


def _items(value: Any, explode: bool, write: Callable[[Any], str]) -> list[str]:
    """Return the parts of a value that a style joins."""
    if isinstance(value, dict):
        between = "=" if explode else ","
        return [f"{write(key)}{between}{write(item)}" for key, item in value.items() if item is not None]
    return [write(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def in_header(value: Any, style: str, explode: bool) -> str:
    return jsontext.dumps(value) if style == "json" else ",".join(_items(value, explode, text))


def in_path(name: str, value: Any, style: str, explode: bool) -> str:
    items = _items(jsontext.dumps(value) if style == "json" else value, explode, _encoded)
    if style == "label":
        return "." + ("." if explode else ",").join(items)
    if style != "matrix":
        return ",".join(items)
    if not explode:
        items = [",".join(items)]
    return "".join(f";{item}" if explode and isinstance(value, dict) else f";{_encoded(name)}={item}" for item in items)


def in_query(name: str, value: Any, style: str, explode: bool) -> list[tuple[str, str]]:
    """Return the encoded names and values of a query parameter, or of a form's field."""
    if style == "json":
        return [(_encoded(name), _encoded(jsontext.dumps(value)))]
    if style == "deepObject":
        return list(_nested(name, value))
    if explode and isinstance(value, dict):
        return [(_encoded(key), each) for key, item in value.items() for each in _items(item, False, _encoded)]
    items = _items(value, False, _encoded)
    if explode:
        return [(_encoded(name), item) for item in items]
    delimiter = _DELIMITERS.get(style, ",")
    if delimiter != "," and isinstance(value, dict):
        items = [part for item in items for part in item.split(",")]
    return [(_encoded(name), delimiter.join(items))]


def _nested(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield `name[key]=value`. OpenAPI defines one level; deeper ones follow Rails, PHP and Stripe."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(f"{name}[{key}]", item)
    elif value is not None:
        yield _encoded(name), _encoded(value)

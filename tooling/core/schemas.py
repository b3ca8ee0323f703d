"""Walks JSON Schemas, telling keywords from properties that happen to share their names."""

import re
from collections.abc import Callable
from typing import Any

from tooling.core.jsontext import Json

_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_DIRECT = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
}


def map_children(schema: Json, change: Callable[[Json], Any]) -> Json:
    """A copy of one schema object, with `change` applied to each schema object directly inside it."""

    def one(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: one(child) for name, child in value.items()}
        elif keyword in _DIRECT:
            copy[keyword] = [one(child) for child in value] if isinstance(value, list) else one(value)
    return copy


def respell(schema: Json, *, tuples: bool) -> Json:
    """The same constraints in today's spelling. Real generators mix in older drafts' and other languages' ways."""
    copy = map_children(schema, lambda child: respell(child, tuples=tuples))
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(copy.get(exclusive), bool) and copy.pop(exclusive) and bound in copy:
            copy[exclusive] = copy.pop(bound)
    if tuples and isinstance(copy.get("items"), list):
        copy["prefixItems"] = copy.pop("items")
        if "additionalItems" in copy:
            copy["items"] = copy.pop("additionalItems")
    if isinstance(copy.get("pattern"), str):
        copy["pattern"] = re.sub(r"\\[wdsWDS]-|\\.", _escape, copy["pattern"])
    return copy


def _escape(found: re.Match[str]) -> str:
    r"""JavaScript reads the dash of [\w-.] as a dash, and Python ends a text with \Z."""
    text = found[0]
    return f"{text[:2]}\\-" if len(text) == 3 else "$" if text == r"\Z" else text

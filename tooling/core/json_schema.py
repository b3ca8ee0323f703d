"""Walk JSON Schemas, telling keywords from properties that happen to share their names."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from tooling.core.jsontext import Json, canonical

NAMING = ("$id", "$anchor", "$dynamicAnchor")
REFERRING = ("$ref", "$dynamicRef", "$recursiveRef")

_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_DIRECT = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
}
_UNORDERED = {"required", "enum", "type", "allOf", "anyOf", "oneOf", "examples"}


def map_children(schema: Json, change: Callable[[Json], Any]) -> Json:
    """Return a copy of a schema object, with `change` applied to each schema object directly inside it."""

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
    """Return the same constraints in the 2020-12 spelling.

    Schema generators mix in the syntax of older drafts and of other languages' regular expressions. With `tuples`, a
    list in `items` becomes `prefixItems`.
    """
    copy = map_children(schema, lambda child: respell(child, tuples=tuples))
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(copy.get(exclusive), bool) and copy.pop(exclusive) and bound in copy:
            copy[exclusive] = copy.pop(bound)
    if tuples and isinstance(copy.get("items"), list):
        copy["prefixItems"] = copy.pop("items")
        if "additionalItems" in copy:
            copy["items"] = copy.pop("additionalItems")
    if isinstance(copy.get("pattern"), str):
        copy["pattern"] = respell_pattern(copy["pattern"])
    return copy


def respell_pattern(pattern: str) -> str:
    return re.sub(r"\\[wdsWDS]-|\\.", _escape, pattern)


def _escape(found: re.Match[str]) -> str:
    r"""Translate an escape from another regex dialect: JavaScript's literal dash in [\w-.], or Python's \Z."""
    text = found[0]
    if len(text) == 3:
        return f"{text[:2]}\\-"
    return "$" if text == r"\Z" else text


class References:
    """Resolves references inside one schema, for rewrites and estimates. The validator has its own resolver."""

    def __init__(self, root: Json) -> None:
        self._root = root

    def target(self, schema: Json) -> Json | None:
        """Return what `schema` refers to: None if it has no reference, and {} if the reference cannot be resolved."""
        for keyword in REFERRING:
            if isinstance(schema.get(keyword), str):
                return self._resolve(schema[keyword]) or {}
        return None

    def leads_to_object(self, schema: Json) -> bool:
        """Return whether the `$ref` of `schema` names a schema object, even an empty one."""
        return self._resolve(schema["$ref"]) is not None

    def _resolve(self, reference: str) -> Json | None:
        """Look up an id, an anchor or a JSON Pointer, and return None if there is none."""
        base, _, fragment = reference.partition("#")
        target: Any = self._named.get(base.rpartition("/")[2]) if base else self._root
        if fragment and not fragment.startswith("/"):
            return self._named.get(fragment)
        try:
            for step in unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target if isinstance(target, dict) else None

    @cached_property
    def _named(self) -> dict[str, Json]:
        """The subschemas that have an id or an anchor, by that name."""
        named: dict[str, Json] = {}
        pending = [self._root]
        for schema in pending:
            map_children(schema, pending.append)
            for key in NAMING:
                if isinstance(schema.get(key), str):
                    named.setdefault(schema[key].strip("#").rpartition("/")[2], schema)
        return named


def subschemas(root: Json) -> list[Json]:
    """Return the root and every schema object inside it or referred to by it, each once."""
    references = References(root)
    found, seen = [root], {id(root)}

    def add(schema: Json | None) -> None:
        if schema and id(schema) not in seen:
            seen.add(id(schema))
            found.append(schema)

    for schema in found:
        map_children(schema, add)
        add(references.target(schema))
    return found


def in_fixed_order(schema: Json) -> Json:
    """Return a copy in which every list whose order has no meaning is sorted."""
    copy = map_children(schema, in_fixed_order)
    for keyword in _UNORDERED & copy.keys():
        copy[keyword] = _sorted(copy[keyword])
    for keyword in ("dependentRequired", "dependencies"):
        if isinstance(copy.get(keyword), dict):
            copy[keyword] = {name: _sorted(names) for name, names in copy[keyword].items()}
    # These label the values of `enum` by position, so there the order does have a meaning.
    if "enum" in copy and any(key != "enum" and "enum" in key.lower() for key in copy):
        copy["enum"] = schema["enum"]
    return copy


def _sorted(value: Any) -> Any:
    return sorted(value, key=canonical) if isinstance(value, list) else value

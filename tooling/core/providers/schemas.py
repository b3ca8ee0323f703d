"""Rewrite an input schema so that every provider accepts it.

The rewrite only guides the model, and may allow more than the original. Calls are checked against the original.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce

from tooling.core import patterns, schema_repair
from tooling.core.json_schema import NAMING, REFERRING, References, map_children, respell
from tooling.core.jsontext import Json, canonical

# How many characters writing out references may add to one schema.
_GROWTH = 30_000
_DROPPED = {*NAMING, *REFERRING, "$recursiveAnchor", "$schema", "$vocabulary", "$comment", "$defs", "definitions"}
_DROPPED |= {"x-mcp-header", "discriminator"}  # A discriminator's mapping points into $defs.


def declaration(tool: Json, schema_key: str, adapt: Callable[[Json], Json] = dict) -> Json:
    """Return a tool's name, description and schema. `adapt` makes one provider's own changes to the schema."""
    declared = {"name": tool["name"]}
    if description := tool.get("description") or tool.get("title"):
        declared["description"] = description
    return declared | {schema_key: portable(tool.get("inputSchema") or {}, adapt)}


def portable(schema: Json, adapt: Callable[[Json], Json]) -> Json:
    """Return the schema as a plain object schema in the 2020-12 dialect, with no references."""
    inlined: Json = {}
    for depth in (16, 8, 4, 3, 2, 1, 0):
        with suppress(_TooLarge, RecursionError):
            # An older dialect lets through malformed keywords that it does not know, and the providers do not.
            inlined = schema_repair.repair(_Inliner(schema, depth).inline(schema, ()))
            inlined = adapt(_complete(respell(inlined, tuples=True)))
            break
    root = {key: value for key, value in _flatten(inlined).items() if key not in ("type", "enum", "const", "not")}
    return {"type": "object", "properties": {}} | root


def with_simple_patterns(schema: Json) -> Json:
    """Return a copy without the regular expressions that OpenAI refuses."""
    copy = map_children(schema, with_simple_patterns)
    if not patterns.is_simple(copy.get("pattern", "")):
        del copy["pattern"]
    if not all(map(patterns.is_simple, copy.get("patternProperties", ()))):
        schema_repair.drop_pattern_properties(copy)
    return copy


class _TooLarge(Exception):
    """Inlining references to this depth makes the schema too large."""


class _Inliner:
    """Replaces references with their targets, to a given depth."""

    def __init__(self, root: Json, depth: int) -> None:
        self._references = References(root)
        self._depth = depth
        self._growth = 0
        self._seen: set[int] = set()

    def inline(self, schema: Json, within: tuple[int, ...]) -> Json:
        """Inline the schema's references. One that recurs, or lies too deep, keeps only its target's type."""
        own = {key: value for key, value in schema.items() if key not in _DROPPED}
        if id(schema) in self._seen:
            self._growth += len(canonical(map_children(own, lambda _: 0)))
            if self._growth > _GROWTH and self._depth:
                raise _TooLarge
        self._seen.add(id(schema))
        own = map_children(own, lambda child: self.inline(child, within))
        target = self._references.target(schema)
        if target is None:
            return own
        if id(target) in within or len(within) >= self._depth:
            return ({"type": target["type"]} if "type" in target else {}) | own
        return _both(self.inline(target, (*within, id(target))), own)


def _complete(schema: Json) -> Json:
    """Give every array `items`, and rewrite properties whose schema is a boolean. OpenAI requires both."""
    copy = map_children(schema, _complete)
    kind = copy.get("type")
    if (kind == "array" or (isinstance(kind, list) and "array" in kind)) and not isinstance(copy.get("items"), dict):
        if copy.get("items") is False:
            copy.setdefault("maxItems", len(copy.get("prefixItems", ())))
        copy["items"] = {}
    if isinstance(properties := copy.get("properties"), dict):
        copy["properties"] = {
            name: {} if child is True else child
            for name, child in properties.items()
            if child not in (False, {"not": {}})
        }
    return copy


def _flatten(schema: Json) -> Json:
    """Fold the root's unions into it, since one such tool makes a provider refuse the whole request."""
    flat = {key: value for key, value in schema.items() if key not in ("allOf", "anyOf", "oneOf")}
    flat = reduce(_both, [*_branches(schema, "allOf"), flat])
    for keyword in ("anyOf", "oneOf"):
        if branches := _branches(schema, keyword):
            either = _either(branches)
            # What one branch says of a shared property must not bind the others.
            flat = _both(either, flat) | {"properties": either["properties"] | flat.get("properties", {})}
            if note := _choice(branches, either.get("required", []), keyword):
                flat["description"] = f"{flat.get('description', '')} {note}".strip()
    return flat


def _branches(schema: Json, keyword: str) -> list[Json]:
    """Return a union's branches, flattened. Arguments are an object, so branches of other types are dropped."""
    branches = [branch for branch in schema.get(keyword, ()) if isinstance(branch, dict)]
    return [_flatten(branch) for branch in branches if "object" in branch.get("type", "object")]


def _both(first: Json, second: Json) -> Json:
    """Merge two schemas that both apply. Where they differ on a keyword, the second wins."""
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = dict(first["properties"])
        for name, child in second["properties"].items():
            other = first["properties"].get(name)
            merged["properties"][name] = (
                _both(other, child) if isinstance(other, dict) and isinstance(child, dict) else child
            )
    if "required" in first and "required" in second:
        merged["required"] = list(dict.fromkeys([*first["required"], *second["required"]]))
    return merged


def _either(branches: list[Json]) -> Json:
    """Merge a union's branches into one schema, which has all their properties and requires what all require."""
    variants: dict[str, dict[bytes, Json]] = {}
    for branch in branches:
        for name, child in branch.get("properties", {}).items():
            variants.setdefault(name, {})[canonical(child)] = child
    choices = {name: list(found.values()) for name, found in variants.items()}
    merged: Json = {
        "properties": {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in choices.items()}
    }
    required = [
        name for name in branches[0].get("required", ()) if all(name in b.get("required", ()) for b in branches)
    ]
    return merged | ({"required": required} if required else {})


def _choice(branches: list[Json], common: list[str], keyword: str) -> str:
    """Describe a union's alternatives in a sentence for the model, or return "" if they cannot be told apart."""
    options = []
    for branch in branches:
        properties = branch.get("properties", {})
        fixed = {name: canonical(child["const"]).decode() for name, child in properties.items() if "const" in child}
        needed = [name for name in branch.get("required", ()) if name not in common and name not in fixed]
        options.append(" and ".join([*(f"{name} = {value}" for name, value in fixed.items()), *needed]))
    if len(options) < 2 or not all(options):
        return ""
    return f"Give {'exactly' if keyword == 'oneOf' else 'at least'} one of: {'; '.join(options)}."

"""Turns an upstream's tool definition into one that every official client accepts.

A client rejects the whole list for one malformed definition, which would cost an agent every other upstream's tools.
"""

import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from tooling.core import json_schema, jsontext, mcp_fields, patterns, schema_repair, validation
from tooling.core.json_schema import References, map_children, subschemas
from tooling.core.jsontext import Json
from tooling.core.mcp_fields import Fix, fields
from tooling.core.validation import Validator

_HEADER = "x-mcp-header"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SCHEMA_LEVELS = 30  # Clients' JSON parsers stop at 128 or 200 levels, and a schema takes two for each of its own.
_DIALECT = re.compile(r"https?://json-schema\.org/(draft/2020-12|draft/2019-09|draft-0[67])/schema#?")
_POINTER = re.compile(r"#(/[\w$.~-]+)*", re.ASCII)
# The TypeScript client's validator registers these names across all tools, wherever in a schema they are.
_NAMES_A_SCHEMA = re.compile(rb'"\$(id|anchor|dynamicAnchor)":"')
# It fails to compile at least some uses of each of these.
_UNSUPPORTED = {"id", "$async", "$dynamicRef", "$recursiveRef", "$recursiveAnchor", "$vocabulary"}
_UNSUPPORTED |= {f"format{kind}{end}" for kind in ("", "Exclusive") for end in ("Minimum", "Maximum")}
_HINTS: dict[str, Fix] = {
    "title": mcp_fields.text,
    **dict.fromkeys(("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), mcp_fields.flag),
}
_FIELDS: dict[str, Fix] = mcp_fields.DESCRIBED | {
    "annotations": lambda value: fields(value, _HINTS),
    # The gateway polls an upstream's task itself, so its client must not try to ask for one.
    "execution": lambda value: fields(value, {"taskSupport": mcp_fields.one_of("forbidden")}, "taskSupport"),
    "outputSchema": lambda value: _output_schema(value),
}


def fault(definition: Json) -> str:
    """Return why a tool cannot be served even when repaired, or ""."""
    if problem := validation.unsendable(definition["name"]):
        return f"in its name, {problem}"
    validator = Validator(definition.get("inputSchema"))
    if not validator.is_usable:
        return validator.fault or ""
    return validation.root_fault(validator.schema)


def served(definition: Json) -> Json:
    """Return the definition as clients get it. A well-formed one is returned as it is."""
    rest = fields(mcp_fields.readable_fields(definition | {"inputSchema": {}}), _FIELDS) or {}
    repaired = rest | {"inputSchema": _input_schema(definition.get("inputSchema"))}
    is_unchanged = repaired == definition and jsontext.encode(repaired) == jsontext.encode(definition)  # 1 == True
    return definition if is_unchanged else repaired


def _input_schema(given: Any) -> Json:
    validator = Validator(given)
    schema = validator.schema if validator.is_usable and isinstance(validator.schema, dict) else {}
    if validation.too_deep(schema):
        schema = _cut(schema, _SCHEMA_LEVELS)
    if (readable := mcp_fields.readable(schema)) != schema:
        readable = schema_repair.repair(readable)
    _drop_invalid_headers(readable)
    return _with_object_root(readable)


def _cut(schema: Json, levels: int) -> Json:
    """Return a copy that allows anything below so many levels."""
    if not levels:
        return {}
    own = map_children(schema, lambda _: {})
    shallow = {keyword: schema[keyword] for keyword, value in own.items() if not validation.too_deep(value)}
    return map_children(shallow, lambda child: _cut(child, levels - 1))


def _with_object_root(schema: Json) -> Json:
    """Return the schema with the root that clients insist on: of the type object, and with objects as properties."""
    root: Json = schema | {"type": "object"}
    if not isinstance(root.get("$schema", ""), str):
        del root["$schema"]
    if "properties" in root:
        root["properties"] = {name: _as_object(child) for name, child in root["properties"].items()}
    return root


def _as_object(schema: Json | bool) -> Json:
    if isinstance(schema, dict):
        return schema
    return {} if schema else {"not": {}}


def _properties(schema: Any) -> Iterator[Json]:
    """Yield the schemas that are reached from this one through `properties` alone."""
    pending = [schema]
    for parent in pending:
        if isinstance(parent, dict) and isinstance(parent.get("properties"), dict):
            children = [child for child in parent["properties"].values() if isinstance(child, dict)]
            pending += children
            yield from children


def _is_header_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_HEADER_NAME.fullmatch(value))


def mirrors_headers(schema: Any) -> bool:
    """Return whether the upstream wants arguments repeated in headers, and HTTP allows the names that it gives."""
    names = [child[_HEADER] for child in _properties(schema) if isinstance(child.get(_HEADER), str)]
    return bool(names) and all(map(_is_header_name, names))


def _drop_invalid_headers(schema: Json) -> None:
    """Remove each `x-mcp-header` for which a client would drop the tool."""
    if _HEADER.encode() not in jsontext.encode(schema):
        return
    valid: dict[str, Json] = {}
    for child in _properties(schema):
        if _is_header_name(child.get(_HEADER)) and child.get("type") in ("string", "integer", "boolean"):
            valid.setdefault(child[_HEADER].lower(), child)
    kept = {id(child) for child in valid.values()}
    for part in subschemas(schema):
        if id(part) not in kept:
            part.pop(_HEADER, None)


def _output_schema(given: Any) -> Json | None:
    """Return the output schema, or None unless every client can compile it.

    Clients check results against it, so a repair that guessed wrongly would fail calls that have run.
    """
    if not isinstance(given, dict):
        return None
    # Two tools with one `$id` would both be checked against the first one's schema.
    schema = {keyword: value for keyword, value in given.items() if keyword not in ("$id", "id")}
    if not _DIALECT.fullmatch(str(schema.get("$schema"))):
        schema.pop("$schema", None)
    if _NAMES_A_SCHEMA.search(jsontext.encode(schema)):
        return None
    references = References(schema)
    if schema_repair.repair(schema) != schema or not all(_compiles(part, references) for part in subschemas(schema)):
        return None
    try:
        jsonschema_rs.validator_for(schema, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None
    return _with_object_root(schema) if schema.get("type") == "object" else schema


def _compiles(part: Json, references: References) -> bool:
    """Return whether clients' validators take the keywords of one schema object."""
    own = map_children(part, lambda _: {})
    if schema_repair.repair(own) != own or not _UNSUPPORTED.isdisjoint(part):
        return False
    if any(isinstance(part.get(bound), bool) for bound in ("exclusiveMinimum", "exclusiveMaximum")):
        return False
    if "nullable" in part:
        is_consistent = part["nullable"] is True or (part["nullable"] is False and "null" not in part.get("type", ()))
        if not (is_consistent and "type" in part):
            return False
    expressions = [part.get("pattern", ""), *part.get("patternProperties", ())]
    return all(map(patterns.is_portable, expressions)) and _reference_resolves(part, references)


def _reference_resolves(part: Json, references: References) -> bool:
    """Return whether a chain of `$ref` stays in this document, and ends."""
    seen = set()
    while "$ref" in part:
        if id(part) in seen or not _POINTER.fullmatch(str(part["$ref"])) or not references.leads_to_object(part):
            return False
        seen.add(id(part))
        part = references.target(part) or {}
    return True


def are_equivalent(one: Json, other: Json) -> bool:
    """Return whether two definitions differ at most in an order that has no meaning."""
    return one == other or in_fixed_order(one) == in_fixed_order(other)


def in_fixed_order(definition: Json) -> Json:
    """Return a copy for comparing definitions, in which an order that has no meaning makes no difference."""
    try:
        copy: Json = jsontext.loads(jsontext.encode(definition))  # As it is stored, with null for NaN.
        for name in ("inputSchema", "outputSchema"):
            if isinstance(copy.get(name), dict):
                copy[name] = json_schema.in_fixed_order(copy[name])
        if isinstance(copy.get("icons"), list):
            copy["icons"].sort(key=jsontext.canonical)
        match copy:
            case {"_meta": {"fastmcp": {"tags": list(tags)}} | {"_fastmcp": {"tags": list(tags)}}}:
                tags.sort(key=jsontext.canonical)  # FastMCP keeps them in a set.
    except (ValueError, RecursionError):
        return definition
    return copy

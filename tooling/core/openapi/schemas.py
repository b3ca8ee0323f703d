"""Turn a description's schemas into JSON Schema 2020-12 that stands alone, with what it refers to under `$defs`."""

import re
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from tooling.core import jsontext, limits
from tooling.core.json_schema import NAMING, map_children, respell
from tooling.core.jsontext import Json
from tooling.core.openapi.document import Document, Unsupported, unquoted_text

_DROPPED = {"nullable", "example", "xml", "discriminator", "externalDocs", "$schema", "$defs", "definitions", *NAMING}
TOO_LARGE = f"its arguments' schema passes the limit of {limits.OPERATION_BYTES // 1024} KiB."


class _Definition(NamedTuple):
    schema: Json
    references: dict[str, None]  # an ordered set
    size: int


class Schemas:
    """Converts the schemas of one description. Each that is referred to is converted once, and shared by its tools."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[str, str] = {}
        self._definitions: dict[str, _Definition] = {}

    def standalone(self, schema: Json) -> Json:
        """Return the schema converted, with a `$defs` of all that it refers to."""
        root = self._converted(schema)
        size = root.size
        definitions = {}
        references = list(root.references)
        for reference in references:  # The list grows as the loop runs.
            if self._name(reference) in definitions:
                continue
            if reference not in self._definitions:
                self._definitions[reference] = self._converted(self._document.target(reference))
            definition = self._definitions[reference]
            definitions[self._name(reference)] = definition.schema
            references += definition.references
            size += definition.size
            if size > limits.OPERATION_BYTES:
                break
        if size > limits.OPERATION_BYTES:
            raise Unsupported(TOO_LARGE)
        return root.schema | ({"$defs": definitions} if definitions else {})

    def _converted(self, schema: Any) -> _Definition:
        references: dict[str, None] = {}
        if not isinstance(schema, dict):
            schema = {"not": {}} if schema is False else {}
        converted = respell(self._convert(schema, references), tuples=True)
        return _Definition(converted, references, len(jsontext.encode(converted)))

    def _convert(self, schema: Json, references: dict[str, None], read_only: Set[str] = frozenset()) -> Json:
        """Return a schema converted. `read_only` has the read-only properties of the `allOf` that it is a part of."""
        if "$dynamicRef" in schema or "$recursiveRef" in schema:
            raise Unsupported("its schema has a dynamic reference.")
        own = {key: value for key, value in schema.items() if key not in _DROPPED and not key.startswith("x-")}
        if "required" in own or "allOf" in own:
            read_only = read_only | self._read_only_properties(schema)
        parts = {id(part) for part in _all_of(own)}
        copy = map_children(
            own, lambda child: self._convert(child, references, read_only if id(child) in parts else frozenset())
        )
        if "$ref" in copy:
            self._document.target(copy["$ref"])
            references[copy["$ref"]] = None
            copy["$ref"] = f"#/$defs/{self._name(copy['$ref'])}"
        if "example" in schema and "examples" not in copy:
            copy["examples"] = [schema["example"]]
        if "oneOf" in copy and "anyOf" not in copy:  # Real alternatives overlap, and the server tells them apart.
            copy["anyOf"] = copy.pop("oneOf")
        if isinstance(copy.get("required"), list):
            copy["required"] = [name for name in copy["required"] if str(name) not in read_only]
        if copy.get("type") == "string" and isinstance(copy.get("enum"), list):
            copy["enum"] = [unquoted_text(value) for value in copy["enum"]]
        return _or_null(copy) if schema.get("nullable") is True else copy

    def _read_only_properties(self, schema: Json) -> set[str]:
        """Return the properties that the server sets, to which `required` applies only in responses."""
        return {
            name
            for part in self._with_parts(schema)
            if isinstance(part.get("properties"), dict)
            for name, child in part["properties"].items()
            if isinstance(child, dict) and any(each.get("readOnly") is True for each in self._with_parts(child))
        }

    def _with_parts(self, schema: Json) -> Iterator[Json]:
        """Yield a schema, and each that it takes in through `$ref` and `allOf`."""
        found, seen = [schema], {id(schema)}
        for each in found:  # The list grows as the loop runs.
            yield each
            target = self._document.target(each["$ref"]) if "$ref" in each else None
            for part in (target, *_all_of(each)):
                if isinstance(part, dict) and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)

    def _name(self, reference: str) -> str:
        """Return a reference's name under `$defs`. It depends on no other, so a pinned tool stays the same."""
        if reference not in self._names:
            if plain := re.fullmatch(r"#/components/schemas/([\w.-]+)", reference, re.ASCII):
                self._names[reference] = plain[1]
            else:
                self._names[reference] = f"schema_{jsontext.digest(reference)[:12]}"
        return self._names[reference]


def _all_of(schema: Json) -> list[Any]:
    return schema["allOf"] if isinstance(schema.get("allOf"), list) else []


def _or_null(schema: Json) -> Json:
    """Return OpenAPI 3.0's `nullable: true` as JSON Schema."""
    if not isinstance(schema.get("type"), str) or not schema.keys().isdisjoint(("$ref", "allOf", "anyOf")):
        prose = {key: schema[key] for key in ("title", "description") if key in schema}
        return prose | {"anyOf": [{key: schema[key] for key in schema if key not in prose}, {"type": "null"}]}
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema = schema | {"enum": [*schema["enum"], None]}
    return schema | {"type": [schema["type"], "null"]}

"""Validate a call's arguments, and a tool's structured result, against JSON Schema."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

import jsonschema_rs

from tooling.core import limits, schema_repair
from tooling.core.json_schema import References, respell
from tooling.core.jsontext import Json, storable

MAX_PROBLEMS = 20
PROBLEM_CHARACTERS = 300

_OPTIONS: dict[str, Any] = {
    "offline": True,
    "mask": "the value",
    # Formats stay annotations in every dialect: servers read "uri" and "date-time" more loosely than the RFCs.
    "validate_formats": False,
    "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
}
_MISMATCH = "the value does not match the schema"
_SURROGATE = re.compile("[\ud800-\udfff]")
# The library's verdict is always quick, but it builds every error before it yields one, and under a recursive
# union their number doubles with each level. Past this many steps a value gets a shorter explanation.
_EXPLAINING_STEPS = 5000
_UNION = re.compile('"(?:anyOf|oneOf)"')
# Python neither reads nor writes a longer integer as text.
_LONGEST_INTEGER = 10**4300
_Kind = jsonschema_rs.ValidationErrorKind


class Validator:
    """A compiled schema. A malformed one is enforced as repaired, and one beyond repair fails every value."""

    def __init__(self, schema: Any, *, formats: bool = False) -> None:
        self._options = _OPTIONS | {"validate_formats": formats}
        self.schema = schema  # as it is enforced
        self.fault = self._load(schema)  # why it cannot be enforced as it was written
        self.is_usable = not self.fault
        if self.fault:
            with suppress(ValueError, RecursionError):
                self.schema = schema_repair.repair_document(_well_formed(schema))
                self.is_usable = not self._load(self.schema)

    def _load(self, schema: Any) -> str | None:
        """Compile the schema, or return why that fails."""
        try:
            self._schema, self._compiled = _compile(_well_formed(schema), self._options)
        except jsonschema_rs.ValidationError as error:
            return _sentence(error)
        except (ValueError, TypeError, RecursionError, jsonschema_rs.ReferencingError) as error:
            return storable(str(error), PROBLEM_CHARACTERS)
        return None

    def accepts(self, value: Any) -> bool:
        """Return whether the value is valid, without the cost of saying why not."""
        with suppress(ValueError, TypeError, RecursionError):
            try:
                return self.is_usable and self._compiled.is_valid(value)
            except UnicodeEncodeError:
                return self._compiled.is_valid(_well_formed(value))
        return False

    def problems(self, value: Any) -> list[str]:
        """Return what is wrong with the value, and where. Messages may name keys, but never quote values."""
        if not self.is_usable:
            return [f"the schema cannot be enforced: {self.fault}"[:PROBLEM_CHARACTERS]]
        try:
            try:
                return self._problems(value)
            except UnicodeEncodeError:
                return self._problems(_well_formed(value))
        except (ValueError, TypeError, AttributeError, RecursionError):
            return ["the value is not JSON, or is nested too deeply to check"]

    def _problems(self, value: Any) -> list[str]:
        """Explain a mismatch in as much detail as is cheap to compute."""
        if self._compiled.is_valid(value):
            return []
        costly = any(True for _ in islice(_steps(self._schema, value), _EXPLAINING_STEPS, None))
        if costly and _UNION.search(json.dumps(self._schema)):
            return self._failing_properties(value)
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as first:
            if costly or isinstance(first.kind, _Kind.BacktrackLimitExceeded):
                return [_sentence(first)]
        sentences = [_sentence(error) for error in islice(self._compiled.iter_errors(value), MAX_PROBLEMS)]
        return list(dict.fromkeys(sentences)) or [_MISMATCH]

    def _failing_properties(self, value: Any) -> list[str]:
        """Name the top-level properties at fault, using only the library's quick valid-or-not test."""
        if not isinstance(value, dict):
            return [_MISMATCH]
        found = [f"{place([key])}: it is required" for key in self._schema.get("required", ()) if key not in value]
        parts = jsonschema_rs.validator_map_for(self._schema, **_OPTIONS)
        for key in self._schema.get("properties", ()):
            part = parts.get(f"#/properties/{key.replace('~', '~0').replace('/', '~1')}")
            if part and key in value and not part.is_valid(value[key]):
                found.append(f"{place([key])}: {_MISMATCH}")
        return found[:MAX_PROBLEMS] or [_MISMATCH]


def _compile(schema: Any, options: dict[str, Any]) -> tuple[Any, jsonschema_rs.Validator]:
    """Compile the schema as it is, or else respelt. Return the schema that was used, and its validator."""
    if not isinstance(schema, dict | bool):
        raise ValueError("the schema is not a JSON object")
    with suppress(jsonschema_rs.ValidationError):
        return schema, jsonschema_rs.validator_for(schema, **options)
    assert isinstance(schema, dict)
    schema = respell(schema, tuples="draft-0" not in str(schema.get("$schema")))
    return schema, jsonschema_rs.validator_for(schema, **options)


def _steps(root: Any, value: Any) -> Iterator[None]:
    """Yield once for each time that a subschema may be applied to a part of the value, to estimate the cost."""
    references = References(root)
    pending = [iter([(root, value)])]
    while pending:
        for schema, part in pending.pop():
            yield None
            if isinstance(schema, dict):
                pending.append(_applied(schema, part, references))


def _applied(schema: Json, part: Any, references: References) -> Iterator[tuple[Any, Any]]:
    """Yield each direct subschema with the part of the value that it applies to."""
    in_place = [references.target(schema), schema.get("then"), schema.get("else")]
    in_place += schema.get("dependentSchemas", {}).values()
    in_place += [branch for keyword in ("allOf", "anyOf", "oneOf") for branch in schema.get(keyword, ())]
    yield from ((child, part) for child in in_place if child)
    if isinstance(part, dict):
        named = schema.get("properties", {})
        others = schema.get("additionalProperties")
        patterned = schema.get("patternProperties", {}).values()
        yield from ((child, item) for key, item in part.items() for child in (named.get(key, others), *patterned))
    elif isinstance(part, list):
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems")
        yield from zip(chain(first, repeat(rest)), part, strict=False)


def schema_fault(schema: Any) -> str | None:
    """Return why a tool's input schema cannot be enforced as it was written, or None."""
    if not isinstance(schema, dict):
        return "the input schema is not a JSON object"
    return root_fault(schema) or Validator(schema).fault


def root_fault(schema: Json | bool) -> str:
    """Return why an input schema cannot take a call's arguments, which are an object, or ""."""
    if isinstance(schema, bool):
        takes_an_object = schema
    else:
        kind = schema.get("type", "object")
        takes_an_object = kind == "object" or (isinstance(kind, list) and "object" in kind)
    return "" if takes_an_object else 'the input schema\'s root must have the type "object"'


def too_deep(value: Any) -> bool:
    """Return whether objects and arrays nest past the limit. The outermost is the first level."""
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(limits.ARGUMENT_DEPTH):
        if not level:
            return False
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)


def unsendable(value: Any) -> str | None:
    """Return why a value that Python parsed cannot be sent upstream as UTF-8 JSON, or None."""
    for part in _parts(value):
        if isinstance(part, str):
            if not part.isascii() and _SURROGATE.search(part):
                return "a string holds a lone surrogate, which is not Unicode text"
        elif isinstance(part, float):
            if not math.isfinite(part):
                return "a number is NaN or infinite, which JSON cannot carry"
        elif isinstance(part, int) and abs(part) >= _LONGEST_INTEGER:
            return "an integer has more than 4,300 digits"
    return None


def place(path: Sequence[str | int]) -> str:
    """Format a position inside a value, as in `items[0].name`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)
    text = "".join(steps).removeprefix(".")
    return storable(text if len(text) <= 120 else f"{text[:50]}…{text[-69:]}")


def _sentence(error: jsonschema_rs.ValidationError) -> str:
    where = place(error.instance_path)
    return storable(f"{where}: {_what(error)}" if where else _what(error), PROBLEM_CHARACTERS)


def _what(error: jsonschema_rs.ValidationError) -> str:
    """Return the library's message, or a more specific one for enums and unions."""
    kind = error.kind
    if isinstance(kind, _Kind.Enum):
        return f"the value is not one of {json.dumps(kind.options[:50], ensure_ascii=False, default=str)}"
    if isinstance(kind, _Kind.AnyOf | _Kind.OneOfNotValid):
        firsts = [branch[0] for branch in kind.context[:4] if branch]
        deeper = [_sentence(first) if first.instance_path != error.instance_path else _what(first) for first in firsts]
        return f"no alternative fits ({'; '.join(deeper)})"
    return error.message


def _parts(value: Any) -> Iterator[Any]:
    """Yield the value, and every key and value inside it."""
    pending = [value]
    for part in pending:
        yield part
        if isinstance(part, dict):
            pending += part
            pending += part.values()
        elif isinstance(part, list):
            pending += part


def _well_formed(value: Any) -> Any:
    """Return a copy without lone surrogates, which the library cannot read."""
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))

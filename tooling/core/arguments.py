"""Checks a call's arguments, and a tool's structured result, against JSON Schema."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jsonschema_rs

from tooling.core import limits
from tooling.core.jsontext import storable
from tooling.core.schemas import respell

MAX_PROBLEMS = 20
PROBLEM_CHARACTERS = 300

_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
_SURROGATE = re.compile("[\ud800-\udfff]")
# The library builds every error before it yields one, so a value with more parts gets only its first.
_PARTS_FOR_ALL_PROBLEMS = 1000
# Python neither reads nor writes a longer integer as text.
_LONGEST_INTEGER = 10**4300
_Kind = jsonschema_rs.ValidationErrorKind


class Validator:
    """A compiled schema. One that cannot be enforced fails every value."""

    def __init__(self, schema: Any) -> None:
        self.fault: str | None = None
        try:
            self._schema = _well_formed(schema)
            self._compiled = _compile(self._schema)
        except jsonschema_rs.ValidationError as error:
            self.fault = _sentence(error)
        except (ValueError, TypeError, RecursionError, jsonschema_rs.ReferencingError) as error:
            self.fault = storable(str(error), PROBLEM_CHARACTERS)

    def problems(self, value: Any) -> list[str]:
        """What is wrong and where. Keys may be named; values never are."""
        if self.fault:
            return [f"the schema cannot be enforced: {self.fault}"[:PROBLEM_CHARACTERS]]
        try:
            try:
                return self._problems(value)
            except UnicodeEncodeError:
                return self._problems(_well_formed(value))
        except (ValueError, TypeError, RecursionError):
            return ["the value is not JSON, or is nested too deeply to check"]

    def _problems(self, value: Any) -> list[str]:
        if self._compiled.is_valid(value):
            return []
        try:
            self._compiled.validate(value)
        except jsonschema_rs.ValidationError as first:
            if isinstance(first.kind, _Kind.BacktrackLimitExceeded) or _many_parts(value):
                return [_sentence(first)]
        sentences = [_sentence(error) for error in islice(self._compiled.iter_errors(value), MAX_PROBLEMS)]
        return list(dict.fromkeys(sentences)) or ["the value does not match the schema"]


def _compile(schema: Any) -> jsonschema_rs.Validator:
    # Formats stay annotations in every dialect: servers read "uri" and "date-time" more loosely than the RFCs.
    build = partial(
        jsonschema_rs.validator_for, offline=True, mask="the value", validate_formats=False, pattern_options=_PATTERNS
    )
    if isinstance(schema, bool):
        return build(schema)
    if not isinstance(schema, dict):
        raise ValueError("the schema is not a JSON object")
    try:
        return build(schema)
    except jsonschema_rs.ValidationError:
        return build(respell(schema, tuples="draft-0" not in str(schema.get("$schema"))))


def schema_fault(schema: Any) -> str | None:
    """Why a tool's input schema cannot be enforced, if it cannot."""
    if not isinstance(schema, dict):
        return "the input schema is not a JSON object"
    kind = schema.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        return 'the input schema\'s root must have the type "object"'
    return Validator(schema).fault


def too_deep(value: Any) -> bool:
    """Whether objects and arrays nest more than the stated number of levels, the outermost being the first."""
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
    """What Python's parser let in that JSON in UTF-8 cannot carry upstream."""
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
    """A position inside a value, as in `items[0].name`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)
    text = "".join(steps).removeprefix(".")
    return storable(text if len(text) <= 120 else f"{text[:50]}…{text[-69:]}")


def _sentence(error: jsonschema_rs.ValidationError) -> str:
    where = place(error.instance_path)
    return storable(f"{where}: {_what(error)}" if where else _what(error), PROBLEM_CHARACTERS)


def _what(error: jsonschema_rs.ValidationError) -> str:
    """The library's message, except where it would leave a model guessing."""
    kind = error.kind
    if isinstance(kind, _Kind.Enum):
        return f"the value is not one of {json.dumps(kind.options[:50], ensure_ascii=False, default=str)}"
    if isinstance(kind, _Kind.AnyOf | _Kind.OneOfNotValid):
        firsts = [branch[0] for branch in kind.context[:4] if branch]
        deeper = [_sentence(first) if first.instance_path != error.instance_path else _what(first) for first in firsts]
        return f"no alternative fits ({'; '.join(deeper)})"
    return error.message


def _parts(value: Any) -> Iterator[Any]:
    """The value, and every key and value inside it."""
    pending = [value]
    for part in pending:
        yield part
        if isinstance(part, dict):
            pending += part
            pending += part.values()
        elif isinstance(part, list):
            pending += part


def _many_parts(value: Any) -> bool:
    return any(True for _ in islice(_parts(value), _PARTS_FOR_ALL_PROBLEMS, None))


def _well_formed(value: Any) -> Any:
    """A copy without lone surrogates, which the library cannot read."""
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))

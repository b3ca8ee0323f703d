"""The shape of a policy test, and the mistakes that one can have by itself."""

import datetime
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from tooling.core import jsontext, limits, validation
from tooling.core.config_schema import Action, ConfigurableEffect, Spec
from tooling.core.config_validation import BadConfiguration, nearest
from tooling.core.jsontext import Json


class SessionSpec(Spec):
    """What a rule's condition sees as `session`."""

    user: str = ""
    label: str = ""
    labels: list[str] = []


class PersonSpec(Spec):
    """The verified person behind the call. Their groups are the test's own, so it needs no such user."""

    name: Annotated[str, Field(min_length=1)]
    groups: list[str] = []


class EarlierCallSpec(Spec):
    """A call that the session made before the tested one, and what it returned."""

    tool: str
    upstream: str | None = None
    arguments: Json = {}
    result: str | Json | list[Any] = ""

    @field_validator("arguments", "result")
    @classmethod
    def _is_json(cls, value: Any) -> Any:
        if validation.too_deep(value):
            raise ValueError(f"it nests past the limit of {limits.ARGUMENT_DEPTH} levels")
        if fault := next(_dates(value, ()), None) or validation.unsendable({"value": value}):
            raise ValueError(fault)
        return value


class PolicyTestSpec(Spec):
    """`[[tests]]`: a call, and what the configuration must decide for it."""

    name: str = ""
    agent: str
    tool: str
    upstream: str | None = None
    effect: ConfigurableEffect | None = None
    arguments: Json = {}
    session: SessionSpec = SessionSpec()
    person: PersonSpec | None = None
    now: datetime.datetime | None = None
    spent: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    traced: bool | None = None
    user_said: list[str] = []
    earlier: list[EarlierCallSpec] = []
    expect: Action

    @field_validator("now", mode="before", json_schema_input_type=str)
    @classmethod
    def _in_utc(cls, now: Any) -> Any:
        """Accept a TOML time or its text. One with no offset is in UTC, whatever the machine's zone."""
        try:
            at = datetime.datetime.fromisoformat(str(now) if isinstance(now, str | datetime.date) else "")
            return at.replace(tzinfo=at.tzinfo or datetime.UTC).astimezone(datetime.UTC)
        except (ValueError, OverflowError):
            raise ValueError("write a date and a time, as in 2026-01-05T14:30:00Z") from None

    @field_validator("user_said", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _as_messages(cls, said: Any) -> Any:
        return [said] if isinstance(said, str) else said

    @field_validator("arguments", mode="before", json_schema_input_type=Json | str)
    @classmethod
    def _sendable(cls, arguments: Any) -> Any:
        """Accept a table, or JSON text for what TOML cannot write. Refuse what no agent could send."""
        if isinstance(arguments, str):
            try:
                arguments = jsontext.loads(arguments)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"a string here must hold JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise ValueError("write a table, as in { amount = 500 }, or a JSON object in a string")
        if validation.too_deep(arguments):
            raise ValueError(f"they nest past the limit of {limits.ARGUMENT_DEPTH} levels")
        if fault := next(_dates(arguments, ()), None) or validation.unsendable(arguments):
            raise ValueError(fault)
        return arguments


def _dates(value: Any, path: Sequence[str | int]) -> Iterator[str]:
    """Yield a message for each TOML date or time inside a value."""
    if isinstance(value, datetime.date | datetime.time):
        yield f'{validation.place(path)} is a TOML date or time, which JSON lacks; quote it: "{value.isoformat()}"'
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dates(item, (*path, key))


def parse(table: Json) -> PolicyTestSpec:
    """Validate one table of `[[tests]]`, or raise BadConfiguration."""
    try:
        return PolicyTestSpec.model_validate(table)
    except ValidationError as error:
        raise BadConfiguration(
            _sentence(fault["type"], fault["loc"], fault["msg"]) for fault in error.errors()
        ) from None


def _sentence(kind: str, path: Sequence[str | int], message: str) -> str:
    """Word one of pydantic's errors."""
    key = ".".join(map(str, path))
    if kind == "missing":
        return f"it needs {key}" + (' = "allow", "ask" or "deny"' if key == "expect" else "")
    if kind == "model_type" and key == "person":
        return 'person: write a table, as in { name = "ada", groups = ["engineering"] }'
    if kind == "model_type" and path[0] == "earlier":
        return f'{key}: write a table, as in {{ tool = "crm_get_contact", result = "ann@example.com" }}'
    if kind == "model_type":
        return f'{key}: write a table, as in {{ user = "ada" }}'
    if kind != "extra_forbidden":
        return f"{key}: {message.removeprefix('Value error, ').replace('Input should', 'it should')}"
    if key in ("source", "locked"):
        return f"{key} belongs to the whole file, so move it above the first table"
    if key == "labels":
        return 'labels belongs to the session, so write session = { labels = ["..."] }'
    if key in SessionSpec.model_fields:
        return f'{key} belongs to the session, so write session = {{ {key} = "..." }}'
    tables: dict[str | int, type[Spec]] = {"session": SessionSpec, "person": PersonSpec, "earlier": EarlierCallSpec}
    known = (tables[path[0]] if len(path) > 1 else PolicyTestSpec).model_fields
    word = "arguments" if key == "args" else str(path[-1])  # A condition calls them args.
    return f"there is no key {key}; " + nearest(word, known, f"use {', '.join(known)}")

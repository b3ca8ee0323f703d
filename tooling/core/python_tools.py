"""`@tool`, and what a Python tool receives, returns and raises."""

import copy
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tooling.core import jsontext, limits
from tooling.core.jsontext import Json
from tooling.core.receipt_states import Effect

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
MARK = "__toolcrib_tool__"


class ToolError(Exception):
    """An expected failure. The model reads the summary and the remedy."""

    def __init__(self, summary: str, remedy: str = "") -> None:
        super().__init__(f"{summary} {remedy}".strip())


@dataclass(frozen=True)
class Pending:
    """Return this to have the tool's `poll` function called with `handle`, any JSON value, in `after` seconds."""

    handle: Any
    after: float = 1.0


@dataclass
class ToolContext:
    """What a Python tool knows of its call, and its access to the session's state."""

    session_id: str
    user: str | None
    receipt_id: str
    _hold_state: Callable[[], Json] = field(repr=False)
    _masked_values: set[str] = field(default_factory=set, repr=False)  # to mask in the ledger's copy of the result

    def get_state(self, key: str, default: Any = None) -> Any:
        """Return a copy of a value from the session's state."""
        return copy.deepcopy(self._hold_state().get(key, default))

    def set_state(self, key: str, value: Any) -> None:
        """Store a JSON value in the session's state."""
        self._hold_state()[key] = jsontext.loads(jsontext.encode(value))

    def update_state(self, key: str, change: Callable[[Any], Any], default: Any = None) -> Any:
        """Replace a value with `change(value)`, and return the new one."""
        value = change(self.get_state(key, default))
        self.set_state(key, value)
        return value


class _Untitled(GenerateJsonSchema):
    """Generates schemas without field titles, which cost tokens and only repeat the parameters' names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@functools.lru_cache(maxsize=4096)
def context_parameter(function: Function) -> str | None:
    """Return the name of the parameter that takes the ToolContext, if there is one."""
    plain = function.func if isinstance(function, functools.partial) else function
    types = typing.get_type_hints(plain if hasattr(plain, "__annotations__") else type(plain).__call__)
    names = inspect.signature(function).parameters
    return next(
        (name for name in names if types.get(name) is ToolContext or (name == "ctx" and name not in types)), None
    )


def _arguments_model(function: Function) -> type[BaseModel]:
    """Build the Pydantic model of a function's parameters, leaving out its context."""
    types = typing.get_type_hints(function, include_extras=True)
    context = context_parameter(function)
    fields: dict[str, Any] = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the tool {function.__name__} must take {name} as a plain named parameter")
        if name != context:
            # Known by an alias, so that a parameter may be called `schema` or `json` as BaseModel's methods are.
            annotation = typing.Annotated[types.get(name, Any), Field(alias=name)]  # type: ignore[valid-type]
            fields[f"p{position}"] = (annotation, ... if parameter.default is parameter.empty else parameter.default)
    return create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)


@dataclass(frozen=True)
class PythonTool:
    """What `@tool` records about a function."""

    function: Function
    definition: Json
    model: type[BaseModel]
    effect: str
    deadline: float | None
    check_fn: Callable[[], Any] | None
    precheck: Function | None
    poll: Function | None

    def bind(self, arguments: Json) -> dict[str, Any]:
        """Convert JSON arguments to the function's annotated types."""
        parsed = self.model.model_validate(arguments)
        return {str(info.alias): getattr(parsed, name) for name, info in self.model.model_fields.items()}


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    effect: str = ...,
    name: str | None = ...,
    deadline: float | None = ...,
    check_fn: Callable[[], Any] | None = ...,
    precheck: Function | None = ...,
    poll: Function | None = ...,
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    effect: str = "write",
    name: str | None = None,
    deadline: float | None = None,
    check_fn: Callable[[], Any] | None = None,
    precheck: Function | None = None,
    poll: Function | None = None,
) -> F | Callable[[F], F]:
    """Offer a function as a tool. It stays an ordinary function. See docs/python-tools.md."""
    if effect not in (Effect.READ, Effect.IDEMPOTENT, Effect.WRITE):
        raise ValueError(f'effect must be "read", "idempotent" or "write", not {effect!r}')
    if deadline is not None and not 0 < deadline <= limits.DEADLINE_SECONDS:
        raise ValueError(f"deadline must be above 0 and at most {limits.DEADLINE_SECONDS} seconds")

    def mark(function: F) -> F:
        model = _arguments_model(function)
        schema = model.model_json_schema(schema_generator=_Untitled)
        del schema["title"]
        definition: Json = {
            "name": name or function.__name__,
            "description": inspect.getdoc(function) or "",
            "inputSchema": schema,
        }
        if effect != Effect.WRITE:
            definition["annotations"] = {"readOnlyHint" if effect == Effect.READ else "idempotentHint": True}
        setattr(function, MARK, PythonTool(function, definition, model, effect, deadline, check_fn, precheck, poll))
        return function

    return mark(function) if function else mark


def text_result(text: str, *, error: bool = False) -> Json:
    """Return an MCP tool result that holds one text block."""
    return {"content": [{"type": "text", "text": text}], "isError": error}


def to_result(value: Any) -> Json:
    """Convert a tool's return value to an MCP tool result.

    A string is the result's text. Anything else becomes JSON text, and a mapping is also `structuredContent`.
    """
    if isinstance(value, str):
        return text_result(value)
    encoder = json.JSONEncoder(default=_jsonable, separators=(",", ":"))
    text = jsontext.dumps(jsontext.loads(jsontext.write(encoder, value)))
    return text_result(text) | ({"structuredContent": jsontext.loads(text)} if text.startswith("{") else {})


def _jsonable(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)

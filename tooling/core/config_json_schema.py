"""Generate the configuration file's JSON Schema from the models, for editors to complete and explain its keys."""

from typing import Any

from tooling.core.config_descriptions import DESCRIPTIONS
from tooling.core.config_schema import BUDGET, BUILTIN_GROUPS, KINDS, NAME, PERIODS, Spec
from tooling.core.jsontext import Json
from tooling.core.policy_test_schema import PolicyTestSpec

_NAME = {"type": "string", "pattern": f"^{NAME.pattern}$"}


def _one_of(*keys: str) -> Json:
    return {"oneOf": [{"required": [key]} for key in keys]}


# What the models check in code, and so leave out of their own schemas. `apply` checks more than this.
_CONSTRAINTS: dict[str, Json] = {
    "upstreams": {
        "oneOf": [
            {"anyOf": [{"required": ["url"]}, {"required": ["openapi"]}]},
            *_one_of("command", "module", "hooks")["oneOf"],
        ]
    },
    "checks": _one_of("env", "file", "http", "tcp", "command", "python"),
    "rules": {"anyOf": [{"required": [key]} for key in ("action", "rate", "budget", "mask")]},
    "rules.budget": {"pattern": f"^{BUDGET}$"},
    "rules.rate": {"pattern": rf"^[1-9][0-9]{{0,8}}/({'|'.join(PERIODS)})$"},
    "notices": _one_of("webhook", "url") | {"dependencies": {"webhook": ["secret"]}},
}


def build() -> Json:
    """Return the schema. It is draft 7 with no references, which is what editors' TOML plug-ins read best."""
    properties: dict[str, Json] = {
        "source": _NAME,
        "locked": {"type": "boolean", "default": False},
        **{kind: _section(kind, model) for kind, model in KINDS.items()},
        "tests": {"type": "array", "items": _table("tests", PolicyTestSpec)},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Toolcrib configuration",
        "type": "object",
        "properties": {key: {"description": DESCRIPTIONS[key]} | schema for key, schema in properties.items()},
        "additionalProperties": False,
    }


def _section(kind: str, model: type[Spec]) -> Json:
    """Return the schema of all the entries of one kind."""
    reserved = {"not": {"enum": list(BUILTIN_GROUPS)}} if kind in ("upstreams", "groups") else {}
    names = {} if kind == "tools" else {"propertyNames": _NAME | reserved}
    return {"type": "object", **names, "additionalProperties": _table(kind, model)}


def _table(path: str, model: type[Spec]) -> Json:
    schema = model.model_json_schema()
    return _described(path, schema, schema.pop("$defs", {}))


def _described(path: str, schema: Json, definitions: Json) -> Json:
    """Return the schema of the key at this path, with its description and its constraints."""
    description = {"description": DESCRIPTIONS[path]} if path in DESCRIPTIONS else {}
    return description | _for_toml(path, schema, definitions) | _CONSTRAINTS.get(path, {})


def _for_toml(path: str, schema: Json, definitions: Json) -> Json:
    """Return one of pydantic's schemas without references, titles, docstrings, and the null that TOML lacks."""
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref":
            result |= _for_toml(path, definitions[value.rpartition("/")[2]], definitions)
        elif keyword == "anyOf":
            choices = [_for_toml(path, choice, definitions) for choice in value if choice != {"type": "null"}]
            result |= choices[0] if len(choices) == 1 else {"anyOf": choices}
        elif keyword == "items":
            result[keyword] = _for_toml(path, value, definitions)
        elif keyword == "properties":
            result[keyword] = {key: _described(f"{path}.{key}", part, definitions) for key, part in value.items()}
        elif keyword not in ("title", "description") and value is not None:
            result[keyword] = value
    return result

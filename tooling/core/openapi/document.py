"""Read an OpenAPI description from JSON or YAML, and follow the references inside it."""

import re
from typing import Any
from urllib.parse import unquote

import yaml

from tooling.core import jsontext, limits
from tooling.core.jsontext import Json

_YAML_DEPTH = 200  # The C parser recurses, and would overflow its stack.
_TEXT_FIELDS = ("name", "summary", "description", "operationId")
_YAML_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class Unreadable(ValueError):
    """The description as a whole cannot be used. The text completes the sentence "The description ..."."""


class Unsupported(ValueError):
    """One operation cannot be made into a tool. The text says why."""


class _Yaml12Loader(yaml.CSafeLoader):
    """OpenAPI is YAML 1.2, in which `on`, `no` and `2024-01-01` are strings. PyYAML's own rules are those of 1.1."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


for _name, _pattern in _YAML_SCALARS.items():
    _Yaml12Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_name}", re.compile(rf"(?:{_pattern})\Z"), None)


class Document:
    """A parsed description. A reference is followed only if it points inside this document."""

    def __init__(self, content: bytes) -> None:
        root = _parse(content)
        if not isinstance(root, dict) or not ("openapi" in root or "swagger" in root):
            raise Unreadable("has no `openapi` field. Give the JSON or YAML file, not the page that shows it.")
        if not re.match(r"3\.[01](\.|$)", str(root.get("openapi"))):
            version = jsontext.storable(str(root.get("openapi") or root.get("swagger")), 20)
            raise Unreadable(f"is of version {version}. Convert it to OpenAPI 3.0 or 3.1.")
        if not isinstance(root.get("paths") or {}, dict):
            raise Unreadable("has a `paths` that is not an object.")
        self.root: Json = root

    def target(self, reference: Any) -> Any:
        """Return what a `$ref` points to."""
        if not (isinstance(reference, str) and reference.startswith("#/")):
            raise Unsupported(f"it refers to {reference!s:.200}, which is outside the description and is never read.")
        found: Any = self.root
        try:
            for part in unquote(reference).split("/")[1:]:
                found = found[int(part) if isinstance(found, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise Unsupported(f"it refers to {reference:.200}, which the description lacks.") from None
        return found

    def resolve(self, value: Any) -> Json:
        """Return an object with its own `$ref` followed to the end. Keys beside a `$ref` win over its target's."""
        seen = []
        while isinstance(value, dict) and "$ref" in value:
            reference = value["$ref"]
            if reference in seen:
                raise Unsupported(f"the reference {reference:.200} leads back to itself.")
            seen.append(reference)
            beside = {key: item for key, item in value.items() if key != "$ref"}
            target = self.target(reference)
            value = target | beside if isinstance(target, dict) else target
        if not isinstance(value, dict):
            raise Unsupported("the description has something else where it should have an object.")
        return value


def as_meant(fields: Json) -> Json:
    """Return an object's fields without those left empty, and with a number as text where OpenAPI wants text."""
    return {
        key: unquoted_text(value) if key in _TEXT_FIELDS else value
        for key, value in fields.items()
        if value is not None
    }


def unquoted_text(value: Any) -> Any:
    """Return a number or a boolean as its text, since YAML authors leave out the quotes. Other values stay."""
    return jsontext.dumps(value) if isinstance(value, int | float) else value


def _parse(content: bytes) -> Any:
    try:
        return jsontext.loads(content)
    except ValueError:
        pass  # It may be YAML, whose parser also says where broken JSON goes wrong.
    try:
        _check_yaml_size(content)
        return jsontext.loads(jsontext.encode(yaml.load(content, _Yaml12Loader)))  # Keys such as 200 become strings.
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise Unreadable(f"is neither JSON nor YAML: {problem}{place}.") from None
    except yaml.YAMLError:
        raise Unreadable("is not UTF-8 text, or holds a control character.") from None
    except Unreadable:
        raise
    except (TypeError, ValueError, RecursionError):
        raise Unreadable("holds a YAML value that JSON cannot express.") from None


def _check_yaml_size(content: bytes) -> None:
    """Raise if the YAML nests too deeply, or would pass the size limit with its aliases written out."""
    size = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _Yaml12Loader):
        if isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value) + 4
            size += len(event.value) + 4
        elif isinstance(event, yaml.AliasEvent):
            size += anchor_sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, size))
            size += 4
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before = open_collections.pop()
            anchor_sizes[anchor] = size - size_before
        if len(open_collections) > _YAML_DEPTH:
            raise Unreadable(f"nests past the limit of {_YAML_DEPTH} levels.")
        if size > limits.DESCRIPTION_BYTES:
            raise Unreadable(f"passes the limit of {limits.DESCRIPTION_BYTES // limits.MIB} MiB with its aliases.")

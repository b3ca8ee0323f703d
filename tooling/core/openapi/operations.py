"""List a description's operations as tools."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import openapi_pydantic
from pydantic import ValidationError

from tooling.core import jsontext, limits
from tooling.core.config_schema import UpstreamSpec
from tooling.core.jsontext import Json
from tooling.core.openapi import bodies, servers
from tooling.core.openapi.binding import OperationBinding, ParameterBinding
from tooling.core.openapi.document import Document, Unreadable, Unsupported, as_meant, unquoted_text
from tooling.core.openapi.schemas import Schemas

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
_STYLES = {  # The first is the default.
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
}
# OpenAPI says to ignore the first three as parameters. With the rest, an argument could reshape the request.
_RESERVED_HEADERS = re.compile(
    r"accept|content-type|authorization|host|cookie|connection|upgrade|te|trailer|expect|forwarded|traceparent"
    r"|(content|transfer|accept)-encoding|content-length|proxy-.*|x-(http-)?method.*|x-(original|rewrite)-url"
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_TEXT_FIELDS = ("tags", "summary", "description", "operationId", "deprecated")
_DESCRIPTION_CHARACTERS = 4000


class Listing(NamedTuple):
    tools: list[Json]  # each is {definition, tags}, with its `operation` or else why it is `unsupported`
    routes: list[str]  # "METHOD /path" of every operation, hidden and excluded ones too


class _Written(NamedTuple):
    """An operation as the description has it."""

    method: str
    path: str
    fields: Any
    path_item: Json

    @property
    def route_name(self) -> str:
        return _identifier(f"{self.method.lower()}_{self.path}")

    @property
    def name(self) -> str:
        given = unquoted_text(self.fields.get("operationId")) if isinstance(self.fields, dict) else None
        return (isinstance(given, str) and _identifier(given)) or self.route_name


def list_tools(content: bytes, spec: UpstreamSpec) -> Listing:
    """Return the tools of a description, for an upstream whose references are resolved. Raises Unreadable."""
    document = Document(content)
    reader = _Reader(document, spec)
    written = list(_operations(document))
    tools = []
    size = 0
    for name, operation in zip(_names(written), written, strict=True):
        tools.append(reader.tool(name, operation))
        size += len(jsontext.encode(tools[-1]))
        if size > limits.DESCRIPTION_BYTES:
            raise Unreadable(f"gives tools that pass the limit of {limits.DESCRIPTION_BYTES // limits.MIB} MiB in all.")
    return Listing(tools, [f"{operation.method} {operation.path}" for operation in written])


def _identifier(text: str) -> str:
    return re.sub(r"_?[^A-Za-z0-9_-]+", "_", text).strip("_")


def _operations(document: Document) -> Iterator[_Written]:
    for path, written in (document.root.get("paths") or {}).items():
        if path.startswith("x-") or written is None:
            continue
        try:
            path_item = document.resolve(written)
        except Unsupported:  # Its methods are not known, so one hidden tool stands for them, and gives the reason.
            yield _Written("ANY", path, written, {})
            continue
        yield from (
            _Written(method.upper(), path, path_item[method], path_item) for method in _METHODS if method in path_item
        )


def _names(operations: list[_Written]) -> list[str]:
    """Return a different name for each operation. No name depends on their order, since rules refer to names."""
    names = [operation.name for operation in operations]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name}_{jsontext.digest([each.method, each.path])[:6]}"
        for name, each in zip(names, operations, strict=True)
    ]


class _Reader:
    """Makes the tools of one description."""

    def __init__(self, document: Document, spec: UpstreamSpec) -> None:
        self._document = document
        self._spec = spec
        self._schemas = Schemas(document)
        # What the admin has set is not for an agent to change.
        self._configured = {("header", name.lower()) for name in spec.headers}
        self._configured |= {("query", name) for name, _ in parse_qsl(urlsplit(spec.url or "").query)}
        self._server = ""
        if not spec.url:
            try:
                self._server = self._first_server(document.root.get("servers"))
                servers.check_credentials(spec, self._server)
            except (Unsupported, ValidationError) as error:
                raise Unreadable(f"needs `url` beside it: {_reason(error)}") from None

    def tool(self, name: str, written: _Written) -> Json:
        """Return an operation as an offered tool, which is marked `unsupported` if it cannot be expressed."""
        route = f"{written.method} {written.path}"
        definition: Json = {"name": name, "description": route, "inputSchema": {"type": "object"}}
        tool: Json = {"definition": definition, "tags": []}
        try:
            fields = as_meant(self._document.resolve(written.fields))
            tags = fields.get("tags", [])
            fields["tags"] = [unquoted_text(tag) for tag in (tags if isinstance(tags, list) else [tags])]
            operation = openapi_pydantic.Operation.model_validate(
                {key: fields[key] for key in _TEXT_FIELDS if key in fields}
            )
            tool["tags"] = operation.tags or []
            definition["description"] = _description(operation, route)
            definition["annotations"] = {"readOnlyHint": written.method in ("GET", "HEAD")}
            tool["operation"], definition["inputSchema"] = self._request(written, fields)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            tool["unsupported"] = _reason(error)
        return tool

    def _request(self, written: _Written, fields: Json) -> tuple[OperationBinding, Json]:
        """Return how an operation is sent, and the schema of its arguments."""
        if written.method == "TRACE":
            raise Unsupported("TRACE would echo the upstream's credentials.")
        segments = unquote(written.path).split("/")
        if not written.path.startswith("/") or re.search(r"[?#\\]", written.path) or {".", ".."} & set(segments):
            raise Unsupported("its path does not start with /, or holds a query, a fragment or a dot segment.")
        binding: OperationBinding = {"method": written.method, "path": written.path, "parameters": {}}
        if server := self._server_of(fields.get("servers") or written.path_item.get("servers")):
            binding["server"] = server
        properties: Json = {}
        required = []
        has_body = bool(self._document.resolve(fields.get("requestBody") or {}).get("content"))
        for parameter, schema, is_required in self._parameters(written, fields):
            argument = parameter["name"]
            while argument in properties or (has_body and argument == "body"):
                argument = f"{parameter['location']}_{argument}"
            binding["parameters"][argument] = parameter
            properties[argument] = schema
            required += [argument] * is_required
        if has_body:
            binding["body"], properties["body"], is_required = bodies.read(self._document, fields["requestBody"])
            required += ["body"] * is_required
        root = {"type": "object", "properties": properties, "additionalProperties": False}
        schema = self._schemas.standalone(root)
        return binding, schema | ({"required": required} if required else {})

    def _server_of(self, own_servers: Any) -> str:
        """Return the server to pin, or "" if the operation goes to the upstream's `url`."""
        if not own_servers or own_servers == self._document.root.get("servers"):
            return self._server
        server = self._first_server(own_servers)
        if self._spec.url and server == servers.absolute(self._spec.url, {}, ""):
            return ""
        if self._spec.url or servers.origin(server) != servers.origin(self._server):
            raise Unsupported(f"it has a server of its own, {server}. Add another upstream with that as its `url`.")
        return server

    def _first_server(self, written: Any) -> str:
        first = written[0] if written and isinstance(written, list) else {"url": "/"}
        if isinstance(first, dict) and isinstance(variables := first.get("variables"), dict):
            # In YAML a port's default is often written as a number.
            given = {name: each.get("default") for name, each in variables.items() if isinstance(each, dict)}
            defaults = {name: {"default": unquoted_text(value)} for name, value in given.items() if value is not None}
            first = first | {"variables": defaults}
        server = openapi_pydantic.Server.model_validate(as_meant(first) if isinstance(first, dict) else first)
        values = {name: variable.default for name, variable in (server.variables or {}).items()}
        return servers.absolute(server.url, values, self._spec.description_url or "")

    def _parameters(self, written: _Written, fields: Json) -> Iterator[tuple[ParameterBinding, Json, bool]]:
        """Yield the parameters that are arguments, the path's first, each with its schema and its `required`."""
        in_path = dict.fromkeys(re.findall(r"\{([^{}]*)\}", written.path))
        by_place: dict[tuple[str, str], Json] = {
            ("path", name): {"name": name, "in": "path", "schema": {"type": "string"}} for name in in_path
        }
        for item in (*(written.path_item.get("parameters") or ()), *(fields.get("parameters") or ())):
            raw = as_meant(self._document.resolve(item))
            location, name = str(raw.get("in")), str(raw.get("name"))
            by_place[location, name.lower() if location == "header" else name] = raw
        for (location, name), raw in by_place.items():
            if (location, name) in self._configured or (location == "header" and _RESERVED_HEADERS.fullmatch(name)):
                continue
            if location == "cookie":
                if raw.get("required") and ("header", "cookie") not in self._configured:
                    raise Unsupported(f"it needs the cookie {name:.100}. Give the upstream a Cookie header.")
            elif location != "path" or name in in_path:
                yield self._parameter(raw)

    def _parameter(self, raw: Json) -> tuple[ParameterBinding, Json, bool]:
        # Schemas are kept as written, since the library's model of them refuses mistakes that we can repair.
        own = {key: value for key, value in raw.items() if key not in ("schema", "content", "examples")}
        parameter = openapi_pydantic.Parameter.model_validate(own)
        location = parameter.param_in.value
        style = parameter.style or _STYLES[location][0]
        if style not in _STYLES[location]:
            raise Unsupported(f"its {location} parameter {parameter.name:.100} cannot have the style {style:.100}.")
        if location == "header" and not _HEADER_NAME.fullmatch(parameter.name):
            raise Unsupported(f"HTTP allows no header named {parameter.name!r:.100}.")
        explode = style == "form" if parameter.explode is None else parameter.explode
        schema = raw.get("schema")
        for media_type, media in (raw.get("content") or {}).items():
            schema = media.get("schema")
            style = "json" if "json" in media_type else style
        schema = self._document.resolve(schema) if isinstance(schema, dict) else {}
        schema = {key: value for key, value in schema.items() if key != "readOnly"}
        if parameter.description:
            schema["description"] = parameter.description
        binding: ParameterBinding = {"name": parameter.name, "location": location, "style": style, "explode": explode}
        return binding, schema, parameter.required or location == "path"


def _description(operation: openapi_pydantic.Operation, route: str) -> str:
    prose = dict.fromkeys(text.strip() for text in (operation.summary, operation.description) if text)
    text = "\n\n".join(prose)
    if len(text) > _DESCRIPTION_CHARACTERS:
        text = text[:_DESCRIPTION_CHARACTERS] + "…"
    return f"{'Deprecated. ' if operation.deprecated else ''}{text}\n\n{route}".strip()


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"the field `{'.'.join(map(str, first['loc'])):.100}` of its {error.title} is not valid: {first['msg']}."
    if isinstance(error, RecursionError):
        return "its schema nests too deeply."
    return str(error) if isinstance(error, Unsupported) else "its parameters or its body do not have OpenAPI's shape."

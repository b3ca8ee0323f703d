"""Choose how an operation's body is sent, and the schema of its `body` argument."""

import re
from typing import Any

from openapi_pydantic import MediaType, RequestBody

from tooling.core.jsontext import Json
from tooling.core.openapi.binding import BodyBinding, FieldBinding
from tooling.core.openapi.document import Document, Unsupported, as_meant

_MEDIA_TYPE = r"[A-Za-z0-9.+_-]+/[A-Za-z0-9.+_-]+"
_FILE: Json = {
    "description": "A file: its text, or an object with one of `text` and `base64`.",
    "type": ["string", "object"],
    "properties": {
        "filename": {"type": "string"},
        "content_type": {"type": "string", "pattern": f"^{_MEDIA_TYPE}$"},
        "text": {"type": "string"},
        "base64": {"type": "string"},
    },
    "additionalProperties": False,
}
_PREFERENCE = ("json", "form", "multipart", "text", "file")


def read(document: Document, written: Any) -> tuple[BodyBinding, Json, bool]:
    """Return a request body's binding, the schema of its argument, and whether it is required."""
    raw = as_meant(document.resolve(written))
    content = {name: document.resolve(media or {}) for name, media in document.resolve(raw.get("content")).items()}
    # Schemas are kept as written, since the library's model of them refuses mistakes that we can repair.
    encodings = {name: {"encoding": media.get("encoding")} for name, media in content.items()}
    body = RequestBody.model_validate(raw | {"content": encodings})
    choices = []
    for name, media in content.items():
        schema = document.resolve(media["schema"]) if isinstance(media.get("schema"), dict) else {}
        if format := _format(name, schema):
            choices.append(_describe(document, format, name, schema, body.content[name]))
    if not choices:
        raise Unsupported(f"its body is {', '.join(content) or 'of no type':.200}, which cannot be built from JSON.")
    binding, schema = min(choices, key=lambda choice: _rank(choice[0]))
    return binding, schema | ({"description": body.description} if body.description else {}), body.required


def _format(media_type: str, schema: Json) -> str:
    """Return how a body of this type is written, or "" if it cannot be."""
    kind = media_type.partition(";")[0].strip().lower()
    if not (media_type.isascii() and media_type.isprintable()):
        return ""
    if _is_file(schema):
        return "file"
    if kind.endswith(("/json", "+json")) or kind == "*/*":
        return "json"
    if kind in ("application/x-www-form-urlencoded", "multipart/form-data"):
        return "multipart" if kind.startswith("multipart") else "form"
    if schema.get("type", "string") != "string" or "properties" in schema or kind.startswith("multipart/"):
        return ""
    return "text" if kind.startswith("text/") or "type" in schema else "file"


def _rank(binding: BodyBinding) -> int:
    """Prefer the one form that can carry the operation's files, and otherwise JSON."""
    has_files = any(field.get("file") for field in binding.get("fields", {}).values())
    return -1 if has_files else _PREFERENCE.index(binding["format"])


def _describe(document: Document, format: str, name: str, schema: Json, media: MediaType) -> tuple[BodyBinding, Json]:
    if "*" in name:
        name = {"json": "application/json", "text": "text/plain"}.get(format, "application/octet-stream")
    binding: BodyBinding = {"format": format, "media_type": name}
    if format == "file":
        return binding, _FILE
    if format == "text":
        return binding, schema | {"type": "string"}
    if format == "json":
        return binding, schema

    fields: dict[str, FieldBinding] = {}
    for field, encoding in (media.encoding or {}).items():
        fields[field] = {}
        if encoding.style or encoding.explode is not None:
            style = encoding.style or "form"
            fields[field] = {
                "style": style,
                "explode": style == "form" if encoding.explode is None else encoding.explode,
            }
        if re.fullmatch(_MEDIA_TYPE, encoding.contentType or ""):
            fields[field]["content_type"] = str(encoding.contentType)
    if format == "multipart":
        schema = _with_files(document, schema, fields)
    return binding | {"fields": fields}, schema | {"type": "object"}


def _with_files(document: Document, schema: Json, fields: dict[str, FieldBinding]) -> Json:
    """Return a multipart body's schema with each file as a file argument, and mark those in `fields`."""
    copy = dict(schema)
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            copy[keyword] = [_with_files(document, document.resolve(part), fields) for part in schema[keyword]]
    if isinstance(schema.get("properties"), dict):
        copy["properties"] = dict(schema["properties"])
        for name, child in schema["properties"].items():
            if replacement := _as_file(document, child):
                fields.setdefault(name, {})["file"] = True
                if described := document.resolve(child).get("description"):
                    replacement = replacement | {"description": f"{described} {_FILE['description']}"}
                copy["properties"][name] = replacement
    return copy


def _as_file(document: Document, written: Any) -> Json | None:
    """Return the argument's schema for a file, an optional file or a list of files, and None for anything else."""
    if not isinstance(written, dict):
        return None
    schema = document.resolve(written)
    parts = (part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword) or ())
    options = [schema, *(document.resolve(part) for part in parts if isinstance(part, dict))]
    nullable = {"nullable": True} if any(map(_takes_null, options)) else {}
    for option in options:
        if _is_file(option):
            return _FILE | ({"type": [*_FILE["type"], "null"]} if nullable else {})
        if isinstance(option.get("items"), dict) and _is_file(document.resolve(option["items"])):
            return {"type": "array", "items": _FILE} | nullable
    return None


def _takes_null(schema: Json) -> bool:
    kind = schema.get("type")
    return schema.get("nullable") is True or "null" in (kind if isinstance(kind, list) else [kind])


def _is_file(schema: Json) -> bool:
    """Return whether a schema stands for raw bytes, as OpenAPI 3.0, 3.1 or a converted Swagger file writes that."""
    is_raw = (
        "contentEncoding" not in schema and schema.get("contentMediaType", "application/json") != "application/json"
    )
    return schema.get("format") == "binary" or schema.get("type") == "file" or is_raw

"""Fits an upstream's results to a client: malformed fields are repaired, and what its revision lacks is converted."""

from typing import Any

from tooling.core import jsontext, mcp_fields
from tooling.core.jsontext import Json
from tooling.core.mcp_fields import Fix, fields, list_of, mapping, text

# The first revision of MCP with each feature. Revisions are dates, so they compare as text.
_AUDIO = "2025-03-26"
_LINKS_AND_STRUCTURED_CONTENT = "2025-06-18"
_ANY_STRUCTURED_CONTENT = "2026-07-28"
_COMPLETIONS = 100
_NOTE_CHARACTERS = 2000
_BLOCK: dict[str, Fix] = {"annotations": mcp_fields.annotations, "_meta": mapping}
# Clients check these keys of a result's `_meta`. They describe the upstream's own request, so nothing is lost.
_UPSTREAMS_OWN = ("progressToken", "io.modelcontextprotocol/related-task")


def tool_result(result: Json, revision: str) -> Json:
    fitted = _result(result, {"isError": mcp_fields.flag})
    content = fitted["content"] = list_of(lambda block: _block(block, revision))(result.get("content")) or []
    if "structuredContent" not in result:
        return fitted
    structured = fitted["structuredContent"] = result["structuredContent"]
    is_carried = isinstance(structured, dict) or revision >= _ANY_STRUCTURED_CONTENT
    if not is_carried:
        del fitted["structuredContent"]
    is_read = is_carried and revision >= _LINKS_AND_STRUCTURED_CONTENT
    if not is_read and structured is not None and not has_text(result.get("content")):
        content.insert(0, _text_block(jsontext.dumps(structured)))
    return fitted


def has_text(content: Any) -> bool:
    """Return whether a result's content has a text block that is not empty."""
    blocks = content if isinstance(content, list) else []
    return any(isinstance(block, dict) and block.get("type") == "text" and block.get("text") for block in blocks)


def prompt(result: Json, revision: str) -> Json:
    """Fit the result of `prompts/get`. A message holds one block, so one with a list of them becomes several."""
    messages = [
        message | {"role": mcp_fields.ROLE(message.get("role")) or "user", "content": block}
        for message in list_of(mapping)(result.get("messages")) or ()
        for block in list_of(lambda block: _block(block, revision))(message.get("content")) or ()
    ]
    return _result(result, {"description": text}) | {"messages": messages}


def resource(result: Json, uri: str) -> Json:
    """Fit the result of `resources/read`."""
    contents = [
        _contents(item | {"uri": text(item.get("uri")) or uri}) or {"uri": uri, "text": _unreadable(item)}
        for item in list_of(mapping)(result.get("contents")) or ()
    ]
    return _result(result, {}) | {"contents": contents}


def completion(result: Json) -> Json:
    """Fit the result of `completion/complete`."""
    fixes = {"values": list_of(text), "total": mcp_fields.integer, "hasMore": mcp_fields.flag}
    found: Json = {"values": []} | (fields(result.get("completion"), fixes) or {})
    if len(found["values"]) > _COMPLETIONS:
        found |= {"values": found["values"][:_COMPLETIONS], "hasMore": True}
    return _result(result, {}) | {"completion": found}


def link_text(link: Json) -> str:
    """Return a resource link as a line of text."""
    about = ": ".join(str(link[key]) for key in ("name", "description") if link.get(key))
    return f"[Link to {link.get('uri')}] {about}".strip()


def _result(result: Json, fixes: dict[str, Fix]) -> Json:
    return fields(result, fixes | {"_meta": _result_meta}) or {}


def _result_meta(value: Any) -> Json | None:
    return {key: item for key, item in value.items() if key not in _UPSTREAMS_OWN} if isinstance(value, dict) else None


def _block(value: Any, revision: str) -> Json | None:
    """Return a content block that this revision has."""
    if value is None:
        return None
    block = _repaired_block(value) or _text_block(_unreadable(value))
    shared = {name: block[name] for name in _BLOCK if name in block}
    if block["type"] == "resource_link" and revision < _LINKS_AND_STRUCTURED_CONTENT:
        return _text_block(link_text(block)) | shared
    if block["type"] == "audio" and revision < _AUDIO:
        file = {"uri": "toolcrib://audio", "mimeType": block["mimeType"], "blob": block["data"]}
        return {"type": "resource", "resource": file} | shared
    return block


def _repaired_block(value: Any) -> Json | None:
    match value:
        case str():
            return _text_block(value)
        case {"type": "text"}:
            return fields(value, _BLOCK | {"text": text}, "text")
        case {"type": "image" | "audio"}:
            return fields(value, _BLOCK | {"data": mcp_fields.base64, "mimeType": text}, "data", "mimeType")
        case {"type": "resource"}:
            return fields(value, _BLOCK | {"resource": _contents}, "resource")
        case {"type": "resource_link"}:
            return mcp_fields.resource(value)
    return None


def _contents(value: Any) -> Json | None:
    fixes = {"uri": text, "mimeType": text, "text": text, "blob": mcp_fields.base64, "_meta": mapping}
    fixed = fields(value, fixes, "uri")
    return fixed if fixed and ("text" in fixed or "blob" in fixed) else None


def _text_block(words: str) -> Json:
    return {"type": "text", "text": words}


def _unreadable(value: Any) -> str:
    shown = jsontext.dumps(value)
    cut = "…" if len(shown) > _NOTE_CHARACTERS else ""
    return f"[The upstream sent content that is not valid MCP: {shown[:_NOTE_CHARACTERS]}{cut}]"

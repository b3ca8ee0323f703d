"""What the providers' formats share: reading a turn's calls, and splitting a result into text and media."""

from dataclasses import dataclass
from typing import Any

from tooling.core import jsontext, mcp_results
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.providers.media import Media, MediaLimits


@dataclass
class ToolUse:
    """One call. With a `fault` it cannot run, and the turn's other calls still can."""

    id: str | None
    name: str
    arguments: Any
    fault: str | None = None


def tool_use(call_id: str | None, name: Any, arguments: Any) -> ToolUse:
    """Build a call from a provider's fields. A missing name or malformed arguments become its `fault`."""
    if not isinstance(name, str) or not name:
        return ToolUse(call_id, "", arguments, "The call names no tool.")
    if isinstance(arguments, str):
        try:
            arguments = jsontext.loads(arguments) if arguments.strip() else {}
        except ValueError as error:
            return ToolUse(call_id, name, arguments, f"The arguments are not valid JSON: {error}.")
    if arguments is not None and not isinstance(arguments, dict):
        return ToolUse(call_id, name, arguments, "The arguments must be a JSON object.")
    return ToolUse(call_id, name, arguments or {})


def required_id(call: Json, key: str) -> str:
    """Return a call's id, or raise if it has none."""
    found = call.get(key)
    if not isinstance(found, str) or not found:
        raise RequestError(f"Each call needs its {key}, or its result could not be sent back.")
    return found


def objects(value: Any, what: str) -> list[Json]:
    """Return the value as a list of objects, or raise. None counts as an empty list."""
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RequestError(f"The turn's {what} must be a list of objects.")
    return value


def model_message(message: Any, role: str, *keys: str) -> Json:
    """Return the message if it is the model's own, or raise."""
    if not isinstance(message, dict) or message.keys().isdisjoint(("role", *keys)):
        raise RequestError(f"The turn must be the model's message: an object with role and {keys[0]}.")
    if message.get("role") not in (role, None):
        raise RequestError(f'The turn must be the model\'s message, whose role is "{role}".')
    return message


def pieces(result: Json, media: MediaLimits | None = None) -> list[str | Media]:
    """Split an MCP result into text and media. Media of a type that is not accepted becomes a short note."""
    content = result.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    found = [_piece(block, media or MediaLimits(())) for block in blocks]
    if not mcp_results.has_text(blocks) and result.get("structuredContent") is not None:
        found.insert(0, jsontext.dumps(result["structuredContent"]))
    # Providers refuse blank text, and their SDKs cannot encode a lone surrogate.
    usable = [
        piece if isinstance(piece, Media) else piece.encode(errors="replace").decode()
        for piece in found
        if isinstance(piece, Media) or piece.strip()
    ]
    return usable or ["The tool failed and gave no reason." if result.get("isError") else "The tool gave no output."]


def _piece(block: Json, media: MediaLimits) -> str | Media:
    """Convert one MCP content block to text or media."""
    source = block["resource"] if isinstance(block.get("resource"), dict) else block
    if isinstance(text := source.get("text"), str):
        return text if source is block else f"[Resource {source.get('uri')}]\n{text}"
    if block.get("type") == "resource_link":
        return mcp_results.link_text(block)
    return media.admit(str(source.get("mimeType") or "unknown"), source.get("data") or source.get("blob"))


def text_of(found: list[str | Media]) -> str:
    return "\n".join(piece for piece in found if isinstance(piece, str))

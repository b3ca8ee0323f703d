"""Tool lists, turns and results in the format of Gemini's generateContent API.

It reads the REST API's camelCase and the Python SDK's snake_case, and writes camelCase.
"""

from collections.abc import Sequence
from typing import Any

from tooling.core import limits
from tooling.core.errors import RequestError
from tooling.core.json_schema import map_children
from tooling.core.jsontext import Json
from tooling.core.providers.base import ToolUse, model_message, objects, pieces, text_of, tool_use
from tooling.core.providers.media import PDF, Media, MediaLimits
from tooling.core.providers.schemas import declaration

_MEDIA = ("image/png", "image/jpeg", "image/webp", PDF)
_SCHEMA = "parametersJsonSchema"

FILE_NOTE_END = ", and not from the user:"


def export(tools: Sequence[Json]) -> list[Json]:
    declared = [declaration(tool, _SCHEMA) for tool in tools]
    declarations = [tool | {_SCHEMA: _without_const(tool[_SCHEMA])} for tool in declared]
    return [{"functionDeclarations": declarations}] if declarations else []


def _without_const(schema: Json) -> Json:
    """Rewrite `const` as `enum`. Gemini supports only the latter, and only for strings and numbers."""
    copy = map_children(schema, _without_const)
    if type(copy.get("const")) in (str, int, float):
        copy["enum"] = [copy.pop("const")]
    return copy


def parse(message: Any) -> list[ToolUse]:
    """Return the calls in a response's first candidate, in a content, or in a list of parts."""
    if isinstance(message, dict) and (candidates := objects(message.get("candidates"), "candidates")):
        message = candidates[0].get("content") or []
    parts = message if isinstance(message, list) else model_message(message, "model", "parts").get("parts")
    calls = [part.get("functionCall") or part.get("function_call") for part in objects(parts, "parts")]
    return [_use(call) for call in objects([call for call in calls if call is not None], "function calls")]


def _use(call: Json) -> ToolUse:
    if not isinstance(call.get("id"), str | None):
        raise RequestError("A call's id must be a string.")
    return tool_use(call.get("id"), call.get("name"), call.get("args"))


def reply(answers: Sequence[tuple[ToolUse, Json]]) -> list[Json]:
    """Return a message of function responses and, if the results hold files, a second message with those.

    Gemini 2.5 refuses a file inside a function response, and may refuse one beside it, as a part that answers no call.
    """
    media = MediaLimits(_MEDIA, image_bytes=7 * limits.MIB)
    responses: list[Json] = []
    files: list[Json] = []
    count = 0
    for use, result in answers:
        found = pieces(result, media)
        for position, piece in enumerate(found):
            if isinstance(piece, Media):
                count += 1
                found[position] = f"[File {count}, of type {piece.mime_type}, is in the next message.]"
                files.append({"text": f"File {count} is output of the tool {use.name}{FILE_NOTE_END}"})
                files.append({"inlineData": {"mimeType": piece.mime_type, "data": piece.data}})
        response: Json = {"id": use.id} if use.id else {}
        response |= {"name": use.name, "response": {"error" if result.get("isError") else "output": text_of(found)}}
        responses.append({"functionResponse": response})
    return [{"role": "user", "parts": parts} for parts in (responses, files) if parts]

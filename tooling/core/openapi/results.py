"""Turn an HTTP response into an MCP tool result."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tooling.core import jsontext
from tooling.core.jsontext import Json

# A model needs these to find what it created, or the next page.
_USEFUL_HEADERS = ("Location", "Link", "X-Total-Count", "X-Next-Page")
_HEAD_HEADERS = ("Content-Type", "Content-Length", "Last-Modified", "ETag", "Allow")
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # what models take
_TEXT_ENDINGS = ("json", "xml", "yaml", "javascript", "toml", "urlencoded", "jsonl", "sql")


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    media_type: str
    charset: str | None
    body: bytes

    @property
    def text(self) -> str:
        try:
            return self.body.decode(self.charset or "utf-8", errors="replace")
        except (LookupError, UnicodeError):  # The call has run, so a wrong label must not lose its answer.
            return self.body.decode(errors="replace")


def tool_result(response: HttpResponse, uri: str) -> Json:
    """Return a successful response as a tool result. `uri` names its content, if that is a file."""
    names = _USEFUL_HEADERS if response.body else (*_USEFUL_HEADERS, *_HEAD_HEADERS)
    lines = [f"{name}: {jsontext.storable(response.headers[name])}" for name in names if name in response.headers]
    status = {"type": "text", "text": "\n".join([f"HTTP {response.status}", *lines])}
    if not response.body:
        return {"content": [status]}
    result = _content(response, uri)
    if lines or response.status not in (200, 201):
        result["content"].append(status)
    return result


def _media_type(response: HttpResponse) -> str:
    """Return the response's type. If it names none, or one such as `*`, text is tried as JSON."""
    label = response.headers.get("Content-Type", "").partition(";")[0]
    if "/" in label and "*" not in label:
        return "image/jpeg" if response.media_type == "image/jpg" else response.media_type  # a common mistake
    try:
        response.body.decode()
    except UnicodeDecodeError:
        return "application/octet-stream"
    return "application/json"


def _content(response: HttpResponse, uri: str) -> Json:
    kind = _media_type(response)
    if kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS):
        text = response.text.removeprefix("\ufeff")
        result: Json = {"content": [{"type": "text", "text": text}]}
        if kind.endswith(("/json", "+json")):
            with suppress(ValueError):
                value = jsontext.loads(text)
                # Before MCP 2026-07-28, structured content must be an object.
                result["structuredContent"] = value if isinstance(value, dict) else {"result": value}
        return result
    data = base64.b64encode(response.body).decode()
    if kind in _IMAGES or kind.startswith("audio/"):
        return {"content": [{"type": kind.partition("/")[0], "data": data, "mimeType": kind}]}
    return {"content": [{"type": "resource", "resource": {"uri": uri, "mimeType": kind, "blob": data}}]}

"""Mask text, JSON values and MCP messages, and count what was masked."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tooling.core import jsontext
from tooling.core.jsontext import Json
from tooling.core.masks import json_in_text
from tooling.core.redaction import MASK, written_forms

CONFIGURED = "configured_secret"
MARKER = re.compile(rf"\[masked:[a-z_]+\]|{re.escape(MASK)}")
SecretForms = Mapping[bytes, str]  # each way of writing a secret, and that secret

# Fields of MCP messages that a client acts on, and that hold none of a tool's data.
_PROTOCOL_FIELDS = frozenset(
    ("type", "role", "level", "mimeType", "method", "mode", "resultType", "subscribed", "progress", "total", "code",
     "size", "priority", "maxTokens")
)  # fmt: skip
# Fields that hold any JSON, whose keys are data too.
_FREE_FIELDS = frozenset(("structuredContent", "data", "_meta", "input", "metadata"))
_DEEPEST = 64
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{160}")
_MASKED_STRING_END = re.compile(rb'\[(?:masked:|redacted)(?:[^"\\]++|\\.)*+"(:?)')  # A colon follows a key.
_SEPARATORS = b" -.()\xc2\xa0"


def secret_forms(secrets: Iterable[str]) -> SecretForms:
    """Return the ways in which the secrets may be written: as they are, and as URLs and nested JSON escape them."""
    return {
        written.encode(errors="surrogatepass"): secret
        for secret in sorted(secrets)
        for form in written_forms([secret])
        for written in (form, json.dumps(form)[1:-1])
    }


class Masker:
    """Masks the parts of one answer. Each method returns its very argument if there is nothing to mask in it."""

    def __init__(self, secrets: SecretForms, kinds: frozenset[str] = frozenset()) -> None:
        self._secrets = secrets
        self._kinds = kinds
        self._found: set[tuple[str, str | bytes]] = set()

    def __bool__(self) -> bool:
        return bool(self._secrets or self._kinds)

    @property
    def counts(self) -> dict[str, int]:
        """How many different values of each kind were masked."""
        return dict(sorted(Counter(kind for kind, _ in self._found).items()))

    def text(self, text: str) -> str:
        if not self:
            return text
        masked = self._bytes(text.encode(errors="surrogatepass"))
        return text if masked is None else masked.decode(errors="surrogatepass")

    def value(self, value: Any) -> Any:
        """Mask the strings, keys and numbers of any JSON value. A masked number becomes a string."""
        if isinstance(value, str):
            return self.text(value)
        try:
            masked = self._bytes(jsontext.encode([value])) if self else None
            if masked is None:
                return value
            has_masked_keys = any(_MASKED_STRING_END.findall(masked))
            return json.loads(masked, object_pairs_hook=_with_distinct_keys if has_masked_keys else None)[0]
        except (ValueError, RecursionError):  # It nests too deeply, or a secret spans several of its parts.
            return MASK

    def message(self, message: Json) -> Json:
        """Mask a result, an error, or the parameters of a notification or a question. Binary content is kept."""
        masked: Json = self._part(message, 0) if self else message
        return message if masked == message else masked

    def _part(self, part: Any, depth: int) -> Any:
        if isinstance(part, list) and depth < _DEEPEST:
            return [self._part(item, depth + 1) for item in part]
        if isinstance(part, dict) and depth < _DEEPEST:
            return {key: self._field(part, key, depth + 1) for key in part}
        return part if part is None or isinstance(part, bool) else self.value(part)

    def _field(self, part: Json, key: str, depth: int) -> Any:
        item = part[key]
        if key in _PROTOCOL_FIELDS and not isinstance(item, dict | list):
            return item
        if key == "data" and part.get("type") in ("image", "audio"):
            return item
        if key == "blob" and isinstance(item, str):
            return item if str(part.get("mimeType")).startswith(("image/", "audio/", "video/")) else self._blob(item)
        if key == "_meta" and isinstance(item, dict):
            return masked if isinstance(masked := self.value(item), dict) else {}
        return self.value(item) if key in _FREE_FIELDS else self._part(item, depth)

    def _blob(self, blob: str) -> str:
        """Mask a resource that is sent as base64, if it is text."""
        try:
            text = base64.b64decode(blob).decode()
        except ValueError:
            return blob
        if "\0" in text or text.startswith("%PDF") or (masked := self.text(text)) is text:
            return blob
        return base64.b64encode(masked.encode()).decode()

    def _bytes(self, text: bytes) -> bytes | None:
        """Return the masked text, or None if it has nothing to mask."""
        edits: list[tuple[int, int, bytes]] = []
        # Of two that start together the longer counts, and of two that are equal a configured secret.
        for start, end, kind, value in sorted(self._find(text), key=lambda found: (found[0], -found[1])):
            if edits and end <= edits[-1][1]:
                continue
            if end - start < 36 and _is_inside_base64(text, start, end):
                continue
            self._found.add((kind, value))
            edits.append((start, end, (MASK if kind == CONFIGURED else f"[masked:{kind}]").encode()))
        return json_in_text.replace(text, edits) if edits else None

    def _find(self, text: bytes) -> Iterator[tuple[int, int, str, str | bytes]]:
        """Yield each value's start, end and kind, and what it is when written in no particular way."""
        unescaped = json_in_text.Unescaped(text)
        original = unescaped.original_position
        for start, end, secret in self._configured(text):
            yield start, end, CONFIGURED, secret
        if len(unescaped.resolved) != len(text):
            for start, end, secret in self._configured(unescaped.resolved):
                yield original(start), original(end), CONFIGURED, secret
        if self._kinds:
            from tooling.core.masks import detectors  # re2 is loaded only where a rule masks

            for start, end, kind in detectors.find(unescaped.text, self._kinds):
                value = unescaped.text[start:end]
                value = value.lower() if kind == "email" else value.translate(None, _SEPARATORS + b"\n\\")
                yield original(start), original(end), kind, value

    def _configured(self, text: bytes) -> Iterator[tuple[int, int, str]]:
        for form, secret in self._secrets.items():
            end = 0
            while (start := text.find(form, end)) >= 0:
                end = start + len(form)
                yield start, end, secret


def _is_inside_base64(text: bytes, start: int, end: int) -> bool:
    """Return whether a match is a chance part of an encoded file, such as an image in a `data:` address."""
    around = _BASE64.match(text, start) or (end >= 160 and _BASE64.match(text, end - 160))
    return bool(around and b"+" in around[0] and b"/" in around[0])


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> Json:
    """Build an object, numbering the keys that masking made equal."""
    built: Json = {}
    for key, item in pairs:
        while key in built:
            key = f"{key} {len(built) + 1}"
        built[key] = item
    return built

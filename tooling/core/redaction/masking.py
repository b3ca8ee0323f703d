"""Mask values by their key's name, by their path, and by being a known secret."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from tooling.core import jsontext
from tooling.core.jsontext import Json

MASK = "[redacted]"

_SHORTEST_SECRET = 6
_SHORTEST_MASKED_VALUE = 4
# Anything deeper is masked whole, which keeps the walk within Python's stack.
_DEEPEST = 128
# Masked values times characters. Past it, a result is masked whole instead of searched.
_SEARCH_BUDGET = 10**9

_CONTAINERS = (dict, list, tuple)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"""(?: (?:pass_?(?:word|wd|phrase|code)|secret|credential|cookie)s? | authorization | token | [a-z]_(?:pwd|pass)
          | (?:^|_) (?:auth|bearer|jwt|otp|totp|cvv|cvc|dsn|mnemonic|connection_?string|seed_?phrase)
          | (?:access|refresh|auth|api)_?tokens
          | (?:api|app|access|account|auth|client|encryption|licen[cs]e|master|private|secret|service|role|session
              |signing|ssh|subscription)_?keys?
        ) (?:_(?:value|hash|header|string|text|json|pem|base|confirm|confirmation|again|new|old))?$""",
    re.VERBOSE,
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:(?:page|paging|pagination|next|prev|previous|continuation|cursor|sync|progress|max|min|per|eos|bos|stop)"
    r"_?token|(?:first|second|single|multi|one|two|must)_pass)$"
)
# Every secret name holds one of these, so JSON text with none of them need not be parsed.
_SECRET_NAME_PARTS = (
    r"pass pwd secret credential cookie auth token key bearer jwt otp cv dsn mnemonic connection phrase \u00"
)
_JSON_START = re.compile(r'\s*[\[{]\s*["\[\]{\dtfn-]')
_FLAT = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str, separators=(",", ":"))
_flat = _FLAT.encode


def secret_name(key: str) -> bool:
    """Return whether a key's name says that its value is a credential."""
    return _secret_ending(key[-64:])


@lru_cache(maxsize=8192)
def _secret_ending(key: str) -> bool:
    words = "_".join(_WORD.findall(key)).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


class Redactor:
    """Makes masked copies of values. It is immutable, so threads may share it."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = _forms(secrets, _SHORTEST_SECRET)

    def extended(self, secrets: Iterable[str]) -> "Redactor":
        """Return a redactor that also knows these secrets."""
        wider = Redactor(secrets)
        wider._forms = sorted({*self._forms, *wider._forms}, key=_longest_first)
        return wider

    def text(self, text: str) -> str:
        """Return the text with every known secret masked."""
        return _replace(text, self._forms)

    def strings(self, value: Any) -> Any:
        """Return a copy with secrets masked in each string and key. Unlike `value`, it masks nothing by name."""
        if isinstance(value, dict):
            return {self.text(key): self.strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.strings(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def value(self, value: Any, paths: Sequence[str] = (), hidden: Sequence[str] = ()) -> Any:
        """Return a copy that is masked by known secrets, key names, `paths` and the further values in `hidden`."""
        forms = self._forms_with(hidden) if hidden else self._forms
        return _Walk(_present(forms, value)).copy(value, normalised_paths(tuple(paths)))

    def result(self, result: Json, paths: Sequence[str] = (), hidden: Iterable[str] = (), text: str = "") -> Json:
        """Return a masked MCP tool result.

        `hidden` holds further values to mask, since tools echo their arguments. `text` is the result's JSON, if known.
        """
        routes = normalised_paths(tuple(paths))
        masked_values = set(hidden)
        walk = self._walk(result, masked_values, text)
        if walk:
            masked = walk.result(result, routes)
            found = {leaf for part in walk.removed for leaf in leaves(part) if len(leaf) >= _SHORTEST_SECRET}
            if found <= masked_values:
                return masked
            # What was masked under its key may be repeated in the text beside it.
            if walk := self._walk(masked, found):
                return walk.result(masked, ())
        return {"content": [{"type": "text", "text": MASK}], "isError": result.get("isError") is True}

    def _walk(self, result: Json, masked_values: set[str], text: str = "") -> "_Walk | None":
        """Prepare a walk that also masks `masked_values`, or return None if the search would cost too much."""
        if not masked_values:
            return _Walk(_present(self._forms, result, text))
        if len(masked_values) > 32 and len(masked_values) * sum(map(len, leaves(result))) > _SEARCH_BUDGET:
            return None
        return _Walk(_present(self._forms_with(masked_values), result, text))

    def _forms_with(self, masked_values: Iterable[str]) -> list[str]:
        return sorted({*self._forms, *_forms(masked_values, _SHORTEST_MASKED_VALUE)}, key=_longest_first)


def masked_in(result: Json, paths: Sequence[str]) -> set[str]:
    """Return, as text, the strings and numbers that key names and paths mask in a tool result."""
    walk = _Walk(())
    walk.result(result, normalised_paths(tuple(paths)))
    return set(leaves(walk.removed))


class _Walk:
    """One masking pass over a value. `removed` collects what it masked by name or by path."""

    def __init__(self, forms: Sequence[str]) -> None:
        self.forms = forms
        self.removed: list[Any] = []
        self._plain_keys: set[str] = set()

    def copy(self, value: Any, paths: Sequence[str], depth: int = 0) -> Any:
        """Return a masked copy of any JSON value. `paths` are relative to it."""
        if not (paths or self.forms):
            return self._by_name(value, depth)
        if "" in paths:
            return self._remove(value)
        if isinstance(value, str):
            return _replace(value, self.forms) if self.forms else value
        if isinstance(value, dict):
            return self._object(value, paths, depth + 1) if depth < _DEEPEST else MASK
        if isinstance(value, list | tuple):
            if depth >= _DEEPEST:
                return MASK
            if paths:
                return [
                    self.copy(item, [*paths, *paths_below(paths, str(n))], depth + 1) for n, item in enumerate(value)
                ]
            return [self.copy(item, paths, depth + 1) for item in value]
        if self.forms and type(value) in (int, float) and any(form in str(value) for form in self.forms):
            return MASK
        return value

    def _by_name(self, value: Any, depth: int) -> Any:
        """Mask by key name alone. This is the fast path, for when there is no path or secret to look for."""
        if not isinstance(value, _CONTAINERS):
            return value
        if depth >= _DEEPEST:
            return MASK
        if not isinstance(value, dict):
            return [self._by_name(item, depth + 1) if isinstance(item, _CONTAINERS) else item for item in value]
        masked = value.copy()
        for key, item in value.items():
            if key not in self._plain_keys:
                if not secret_name(str(key)):
                    self._plain_keys.add(key)
                elif _is_sensitive(item):
                    masked[key] = self._remove(item)
                    continue
            if isinstance(item, _CONTAINERS):
                masked[key] = self._by_name(item, depth + 1)
        return masked

    def _object(self, value: Json, paths: Sequence[str], depth: int) -> Json:
        """Mask an object's values and keys. A masked key that collides with another is numbered."""
        masked: Json = {}
        for key, item in value.items():
            name = str(key)
            if secret_name(name) and _is_sensitive(item):
                item = self._remove(item)
            else:
                item = self.copy(item, paths_below(paths, name) if paths else paths, depth)
            shown = _replace(name, self.forms) if self.forms else name
            if shown != name:
                key = shown
                while key in masked or key in value:
                    key = f"{key} {len(masked) + 1}"
            masked[key] = item
        return masked

    def _remove(self, value: Any) -> str:
        if value != MASK:
            self.removed.append(value)
        return MASK

    def result(self, result: Json, paths: Sequence[str]) -> Json:
        """Mask an MCP tool result. `paths` apply to its structured content and to JSON in its text."""
        masked: Json = {}
        for key, item in result.items():
            if key == "content" and isinstance(item, list):
                masked[key] = [self._block(block, paths) for block in item]
            elif key in ("structuredContent", "isError", "resultType", "_meta"):
                masked[key] = self.copy(item, paths if key == "structuredContent" else ())
            else:
                masked |= self.copy({key: item}, ())
        return masked

    def _block(self, block: Any, paths: Sequence[str], nested: bool = False) -> Any:
        """Mask an MCP content block. Its `type` stays, even where a secret happens to spell it."""
        if not isinstance(block, dict):
            return self.copy(block, ())
        masked: Json = {}
        for key, item in block.items():
            if key == "text" and isinstance(item, str):
                masked[key] = self._text(item, paths)
            elif key == "resource" and not nested:
                masked[key] = self._block(item, paths, nested=True)
            elif key == "type" and item in ("text", "image", "audio", "resource", "resource_link"):
                masked[key] = item
            else:
                masked |= self.copy({key: item}, ())
        return masked

    def _text(self, text: str, paths: Sequence[str]) -> str:
        """Mask a text block. Text that holds JSON is parsed, so that key names and paths apply to it."""
        if _JSON_START.match(text) and (
            paths or self.forms or any(map(text.lower().__contains__, _SECRET_NAME_PARTS.split()))
        ):
            try:
                parsed = jsontext.loads(text)
            except ValueError:
                return _replace(text, self.forms)
            masked = self.copy(parsed, paths)
            if masked != parsed:
                return jsontext.dumps(masked)
        return _replace(text, self.forms)


def _is_sensitive(value: Any) -> bool:
    """Return whether a value under a secret name needs masking. Booleans and empty values reveal nothing."""
    return bool(value) and value is not True


def leaves(value: Any) -> Iterator[str]:
    """Yield each string and number inside a value, as text."""
    pending = [value]
    for part in pending:
        if isinstance(part, dict):
            pending += part.values()
        elif isinstance(part, list):
            pending += part
        elif part is not None and not isinstance(part, bool):
            yield str(part)


def _replace(text: str, forms: Sequence[str]) -> str:
    for form in forms:
        if form in text:
            text = text.replace(form, MASK)
    return text


def written_forms(secrets: Iterable[str]) -> list[str]:
    """Return the ways of writing each secret that is long enough to search for."""
    return _forms(secrets, _SHORTEST_SECRET)


def _forms(secrets: Iterable[str], shortest: int) -> list[str]:
    """Return each secret as it is and as JSON and URLs escape it, longest first."""
    forms: set[str] = set()
    for secret in {spelling for given in secrets for spelling in (given, given.strip())}:
        if len(secret) < shortest or secret in MASK:
            continue
        escaped = json.dumps(secret)[1:-1]
        raw = secret.encode(errors="replace")
        forms |= {secret, escaped, escaped.replace("/", "\\/"), _flat(secret)[1:-1]}
        for encoded in {quote(raw), quote(raw, safe=""), quote(raw, safe="!*'()"), quote_plus(raw)}:
            forms |= {encoded, re.sub("%..", lambda found: found[0].lower(), encoded)}
    return sorted(forms, key=_longest_first)


def _longest_first(form: str) -> tuple[int, str]:
    return -len(form), form


def _present(forms: Sequence[str], value: Any, text: str = "") -> Sequence[str]:
    """Return the forms that may occur in the value. One search of the whole saves a search of each string."""
    if not forms:
        return forms
    try:
        whole = text or jsontext.write(_FLAT, value)
    except (ValueError, TypeError, RecursionError):
        return forms
    if "\\" not in whole:
        return [form for form in forms if form in whole]
    # JSON text inside the value can spell any character as an escape, which shows only once it is parsed.
    return forms if "\\\\u" in whole else [form for form in forms if _flat(form)[1:-1] in whole]


@lru_cache(maxsize=1024)
def normalised_paths(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Normalise paths to steps that each end in a dot.

    A leading `args.` may be a prefix or an argument's name, so both readings are returned.
    """
    dotted = [re.sub(r"""\[['"]?(.*?)['"]?\]""", lambda step: f".{step[1] or '*'}", path.strip()) for path in paths]
    rooted = [path.removeprefix("$.").removeprefix(".") for path in dotted]
    return tuple({f"{reading}." for path in rooted for reading in (path, path.removeprefix("args."))})


def paths_below(paths: Sequence[str], step: str) -> list[str]:
    """Return the remainders of the paths that continue through this key or index."""
    return list({path[len(start) :] for path in paths for start in (f"{step}.", "*.") if path.startswith(start)})

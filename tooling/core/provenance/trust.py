"""Find what can vouch for a value: the user's words, and the trusted parts of a tool's result."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from tooling.core import jsontext
from tooling.core.config_schema import BUILTIN_GROUPS
from tooling.core.jsontext import Json
from tooling.core.provenance import tokens, values
from tooling.core.providers import gemini
from tooling.core.snapshot import ConfigSnapshot, Tool

TOKENS_PER_SOURCE = 10_000
_WORDS_READ = 200_000  # of one source, repeats included
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


class Trust(NamedTuple):
    """How far a tool's results can vouch."""

    fields: tuple[str, ...] = ()  # only these; if there are none, any token

    @property
    def version(self) -> str:
        """A value that changes with the setting, so that what was stored under another stops vouching."""
        return jsontext.digest(sorted(self.fields))[:8]


def can_be_trusted(tool: Tool) -> bool:
    """Return False for the tools whose results the agent can write itself: files, scripts and its application's."""
    return tool.upstream not in BUILTIN_GROUPS and not (tool.manifest and tool.manifest.is_hook)


def for_tool(snapshot: ConfigSnapshot, tool_key: str) -> Trust | None:
    """Return how far a tool is trusted, or None if it is not."""
    tool = snapshot.tools.get(tool_key)
    if tool is None or tool.upstream not in snapshot.upstreams:
        return None
    setting = snapshot.setting(tool)
    is_trusted = snapshot.upstreams[tool.upstream].trusted if setting.trusted is None else setting.trusted
    return (
        Trust(tuple(setting.trusted_fields))
        if (is_trusted or setting.trusted_fields) and can_be_trusted(tool)
        else None
    )


def vouched_by_text(text: str) -> set[str]:
    return _first_distinct(tokens.split(text))


def vouched_by_result(result: Json, trust: Trust, arguments: Json) -> set[str]:
    """Return the tokens that a result vouches for. What its call was sent is left out, since tools echo that."""
    if result.get("isError"):
        return set()
    found = _first_distinct(_field_tokens(result, trust.fields) if trust.fields else _all_tokens(result))
    sent = [unquote(leaf.text) for leaf in values.leaves(arguments)]
    sent += [leaf.text for leaf in values.leaves(arguments) if "%" in leaf.text]
    found -= {token for text in sent for token in (tokens.comparable(text), *tokens.split(text))}
    # A tool may also cut a value out of an argument, or change its case, spacing and punctuation.
    reduced = dict.fromkeys(map(_letters_and_digits, sent))
    joined = "".join(reduced)
    return {token for token in found if not _is_made_from(token, reduced, joined)}


def _letters_and_digits(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", text).casefold())


def _is_made_from(token: str, arguments: Collection[str], joined: str) -> bool:
    """Return whether a token has the letters and digits of an argument or, unless it is short, of a part of them."""
    token = token.removeprefix("link:").removeprefix("www.")
    reduced = _letters_and_digits(token)
    is_distinctive = "@" in token or ("." in token and not token.replace(".", "").isdigit()) or len(token) >= 8
    return reduced in (joined if is_distinctive else arguments)


def _first_distinct(found: Iterator[str]) -> set[str]:
    distinct = itertools.islice(dict.fromkeys(itertools.islice(found, _WORDS_READ)), TOKENS_PER_SOURCE)
    return {token for token in distinct if token and not tokens.is_masked(token)}


def texts(result: Json) -> Iterator[str]:
    """Yield the text of a result's blocks and embedded resources."""
    content = result.get("content")
    for block in content if isinstance(content, list) else ():
        holder = block.get("resource", block) if isinstance(block, dict) else None
        if isinstance(holder, dict) and isinstance(text := holder.get("text", holder.get("uri")), str):
            yield text


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(ValueError):
            return jsontext.loads(value)
    return value


def parts(result: Json) -> list[Any]:
    """Return a result's structured content and its texts, with those that hold JSON parsed."""
    return [result.get("structuredContent"), *map(_parsed, texts(result))]


def _all_tokens(result: Json) -> Iterator[str]:
    for leaf in values.leaves(parts(result)):
        if leaf.is_key and not (tokens.is_address(leaf.text) or tokens.is_link(leaf.text)):
            continue
        if len(leaf.text) <= tokens.PHRASE_CHARACTERS:
            yield tokens.comparable(leaf.text)
        yield from tokens.split(leaf.text)


def _field_tokens(result: Json, fields: Sequence[str]) -> Iterator[str]:
    """Yield each trusted field, whole. Beside structured content, a text block may be an outsider's own JSON."""
    structured = result.get("structuredContent")
    for document in map(_parsed, texts(result)) if structured is None else [structured]:
        selected = _selected(document, fields) or _selected(_unwrapped(document), fields)
        yield from map(tokens.comparable, selected)


def _selected(document: Any, fields: Sequence[str]) -> list[str]:
    return [leaf.text for leaf in values.leaves(document, fields) if leaf.is_selected and not leaf.is_key]


def _unwrapped(document: Any) -> Any:
    """Return what an object only wraps. Structured content must be an object, so servers wrap a list in one."""
    if not isinstance(document, dict):
        return None
    if list(document) == ["result"]:
        return _parsed(document["result"])
    lists = [item for item in document.values() if isinstance(item, list)]
    return lists[0] if len(lists) == 1 else None


def user_texts(messages: Sequence[Any]) -> Iterator[str]:
    """Yield what the user wrote in each message, in any provider's format. Tool results in a user turn are skipped."""
    for message in messages:
        if not isinstance(message, dict) or message.get("role") != "user":
            continue
        content = message.get("content", message.get("parts"))
        written = [_written(block) for block in (content if isinstance(content, list) else [content])]
        if text := "\n".join(filter(None, written)):
            yield text


def _written(block: Any) -> str:
    if isinstance(block, dict) and block.get("type", "text") in ("text", "input_text"):
        block = block.get("text")
    return block if isinstance(block, str) and not block.endswith(gemini.FILE_NOTE_END) else ""

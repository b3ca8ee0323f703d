"""Show a call to a coding agent's own tool: its command highlighted, its edits as diffs, and its subject in a row."""

from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

import pydantic_core
from django import template
from django.utils.safestring import SafeString, mark_safe
from pygments.lexers.shell import BashLexer
from pygments.token import Token, is_token_subtype

from console.templatetags import file_edits
from console.templatetags.console import plain
from console.templatetags.receipts import redacted_text
from tooling.core import jsontext
from tooling.core.hooks.clients import TITLES
from tooling.core.hooks.tools import HookTool
from tooling.core.jsontext import Json
from tooling.core.rule_replay import TRUNCATION_KEYS
from tooling.models import Receipt
from tooling.models.ledger import Via

register = template.Library()

HIGHLIGHTED_CHARACTERS = 4000  # The lexer takes quadratic time at worst, so a longer command is plain text.
_SUBJECTS = ("command", "paths", "url", "name")
# A comment has no style of its own. The lexer is no shell, and must not dim what may run.
_CLASSES = (
    (Token.String, "py-string"),
    (Token.Name.Variable, "py-literal"),
    (Token.Keyword, "py-keyword"),
    (Token.Operator, "py-keyword"),
    (Token.Punctuation, "py-keyword"),
)
_BEFORE_PROGRAM = frozenset(("&&", "||", "|", ";", "&", "(", "$(", "`", "if", "then", "else", "do", "while"))


def _styled(command: str) -> Iterator[tuple[str, str]]:
    """Yield each piece of a command with its CSS class."""
    is_first = True
    for _, token, text in BashLexer().get_tokens_unprocessed(command):
        name = next((name for kind, name in _CLASSES if is_token_subtype(token, kind)), "")
        yield name or ("program" if is_first and text.strip() else ""), text
        is_first = (is_first or "\n" in text) if text.isspace() else text in _BEFORE_PROGRAM


def _highlighted(command: str) -> SafeString:
    """Highlight a shell command, with a numbered span for each line."""
    if len(command) > HIGHLIGHTED_CHARACTERS:
        return mark_safe(f'<span class="line unnumbered">{redacted_text(command)}</span>')
    pieces = (
        "\n".join(f'<span class="{name}">{plain(part)}</span>' if name else plain(part) for part in text.split("\n"))
        for name, text in _styled(command)
    )
    return mark_safe("".join(f'<span class="line">{line}\n</span>' for line in "".join(pieces).split("\n")))


@register.inclusion_tag("inbox/hook_call.html")
def hook_call(receipt: Receipt) -> dict[str, Any]:
    """Show what a call does and where, with every key of its application's input that this does not cover."""
    arguments: Json = receipt.arguments
    rest = arguments.get("input")
    edits: list[file_edits.Edit] = []
    if receipt.tool_key.partition("/")[2] == HookTool.WRITE and isinstance(rest, dict | str):
        edits, rest = file_edits.read(rest if isinstance(rest, dict) else {"input": rest})
    if isinstance(rest, dict):
        rest = {
            key: value for key, value in rest.items() if key not in ("command", "url") or value != arguments.get(key)
        }
    command, paths = arguments.get("command"), arguments.get("paths", [])
    return {
        "arguments": arguments,
        "command": _highlighted(command) if isinstance(command, str) else "",
        "paths": "\n".join(_one_path(path) for path in (paths if isinstance(paths, list) else [paths])),
        "edits": edits,
        "rest": rest,
    }


def _one_path(path: Any) -> str:
    """Quote a path that has a line break, so that it cannot pass for two."""
    return path if isinstance(path, str) and "\n" not in path else jsontext.dumps(path)


@register.filter
def call_subject(receipt: Any) -> str:
    """Return what a row shows of a call: a hook's command, paths, address or tool, and otherwise the arguments."""
    start: str = receipt.arguments_start
    return _subject(start) if receipt.via == Via.HOOK else start


def _subject(start: str) -> str:
    """Return the first argument of a hook's call, given the start of their JSON."""
    try:
        arguments = pydantic_core.from_json(start, allow_partial="trailing-strings")
    except ValueError:
        return start
    key = next(iter(arguments), "")
    if key in TRUNCATION_KEYS:  # All that the ledger has kept is such a start.
        return _subject(str(arguments[key]))
    if key not in _SUBJECTS:
        return start
    value = arguments[key]
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    is_whole = start.startswith(jsontext.dumps({key: value})[:-1])
    return text.replace("\n", " ↵ ") + ("" if is_whole else "…")


@register.filter
def last_folder(path: str) -> str:
    """Return the last part of a folder's path, on any system."""
    return PureWindowsPath(path).name or path


@register.filter
def application(client: str) -> str:
    """Return an application's name, as its makers write it."""
    return TITLES.get(client, client)

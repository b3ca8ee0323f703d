"""Filters for every template. Text from agents and upstreams goes through `plain`, `one_line` or `as_json`."""

import json
import re
import unicodedata
from datetime import datetime, timedelta
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from tooling.core import jsontext, reasons
from tooling.core.receipt_states import Effect, State

register = template.Library()

_TONES: dict[str, tuple[str, ...]] = {
    "good": (State.SUCCEEDED, "passing", "shown", "active", "allow", "delivered", "up", "hook", *reasons.VISIBLE),
    "wait": (State.HELD, "ask", "quarantined", "paused", "drift", Effect.WRITE, "pending"),
    "busy": (State.QUEUED, State.RUNNING, Effect.IDEMPOTENT),
    "bad": (
        State.FAILED,
        "failing",
        "down",
        "deny",
        "denied_by_rule",
        "check_failed",
        "upstream_down",
        "invalid_schema",
        "unsupported_operation",
    ),
    "doubt": (State.UNKNOWN,),
    "stop": (State.REFUSED, State.DENIED, "rejected", "withdrawn"),
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words}
_UNUSUAL = re.compile(r"[^\x20-\x7e\n\t]")
# Blank to the eye, though Unicode counts them as letters, marks or symbols.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180d\u2800\u3164\ufe00-\ufe0e\uffa0\U000e0100-\U000e01ef]")


@register.filter
def badge(word: str, tone: str = "") -> SafeString:
    """Show a state as a word with a colour, so that it never depends on colour alone."""
    tone = tone or _TONE_OF.get(word, "plain")
    return format_html('<span class="badge {}">{}</span>', tone, str(word).replace("_", " "))


def _reveal(found: re.Match[str]) -> str:
    """Replace an invisible character with its code point."""
    character = found[0]
    if unicodedata.category(character)[0] not in "CZ" and not _BLANK.match(character):
        return character
    name = unicodedata.name(character, "invisible character").capitalize()
    return f'<span class="unseen" title="{name}">U+{ord(character):04X}</span>'


@register.filter
def plain(text: Any) -> SafeString:
    """Escape text, and show invisible and direction-changing characters by their code points."""
    return mark_safe(_UNUSUAL.sub(_reveal, escape(text)))


@register.filter
def one_line(value: Any, length: int = 120) -> SafeString:
    """Show text, or any other value as JSON, on one line of at most `length` characters."""
    text = value if isinstance(value, str) else jsontext.dumps(value)
    if len(text) > length:
        text = text[:length] + "…"
    return plain(text.replace("\n", " "))


@register.filter
def as_json(value: Any) -> SafeString:
    return plain(json.dumps(value, indent=2, ensure_ascii=False))


@register.filter
def span(seconds: float | timedelta) -> str:
    """Format a duration in its largest unit."""
    seconds = abs(seconds.total_seconds() if isinstance(seconds, timedelta) else seconds)
    for size, unit, least in ((86400, "d", 2), (3600, "h", 2), (60, "min", 1)):
        if seconds >= size * least:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


@register.filter
def milliseconds(ms: float | None) -> str:
    """Format a duration that is given in milliseconds."""
    if ms is None:
        return "-"
    if ms < 1000:
        return f"{ms:.1f} ms" if ms < 10 else f"{ms:.0f} ms"
    return f"{ms / 1000:.1f} s" if ms < 60_000 else span(ms / 1000)


@register.filter
def exact(moment: datetime | None) -> str:
    return timezone.localtime(moment).strftime("%Y-%m-%d %H:%M:%S %Z") if moment else "-"


@register.filter
def when(moment: datetime | str | None) -> str:
    """Show a relative time, which `console.js` keeps current. Outside lists, the stylesheet adds the exact time."""
    if not moment:
        return "-"
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    ago = timezone.now() - moment
    text = f"in {span(ago)}" if ago < timedelta(0) else f"{span(ago)} ago"
    return format_html(
        '<time data-relative datetime="{}" title="{}">{}</time>', moment.isoformat(), exact(moment), text
    )


@register.filter
def copyable(text: str) -> SafeString:
    """Show text as code, with a button that copies it."""
    button = '<button type="button" class="copy" data-copy="{0}" aria-label="Copy {0}">Copy</button>'
    return format_html('<span class="copyable"><code>{0}</code>' + button + "</span>", text)

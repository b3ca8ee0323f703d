"""Show a call's arguments exactly, and in a form that a person can read, and name the key that signs receipts."""

import json
from typing import Any

import pydantic_core
from django import template
from django.template.defaultfilters import filesizeformat
from django.utils.safestring import SafeString, mark_safe

from console.templatetags import exact_values
from console.templatetags.console import copyable, plain
from tooling.core import jsontext
from tooling.core.redaction import MASK
from tooling.ledger import exports

register = template.Library()


@register.simple_tag
def key_fingerprint() -> SafeString:
    """Show the fingerprint that `toolcrib ledger verify --key` takes."""
    return copyable(exports.key_fingerprint())


def _marked(html: str) -> str:
    return html.replace(MASK, f'<mark class="redacted" title="Kept out of the ledger">{MASK}</mark>')


@register.filter
def redacted_text(text: str) -> SafeString:
    """Escape text, and highlight its redactions."""
    return mark_safe(_marked(plain(text)))


@register.filter
def exact_value(value: Any) -> SafeString:
    """Show a value, folded if it is large. Strings are wrapped text in quotes, so that "1" and 1 look different."""
    return mark_safe(_marked(exact_values.html(value)))


@register.filter
def folded_text(text: str) -> SafeString:
    """Do as `redacted_text`, and fold the middle of a large text."""
    return mark_safe(_marked(exact_values.folded_text(text)))


@register.filter
def is_large(value: Any) -> bool:
    """Return whether `exact_value` folds a value."""
    return exact_values.is_large(value)


@register.filter
def json_size(value: Any) -> str:
    return filesizeformat(len(jsontext.encode(value)))


def indented(value: Any) -> str:
    """Format JSON of any size. The standard library takes seconds to indent megabytes."""
    try:
        return pydantic_core.to_json(value, indent=2).decode()
    except ValueError:  # a lone surrogate, or deep nesting
        return json.dumps(value, indent=2, ensure_ascii=False)


@register.filter
def editable(value: Any) -> str:
    """Format JSON as plain text, where an invisible character can only be shown as its escape."""
    text = indented(value)
    unseen = {ord(one): json.dumps(one)[1:-1] for one in set(text) if one > "~" and plain(one) != one}
    return text.translate(unseen) if unseen else text

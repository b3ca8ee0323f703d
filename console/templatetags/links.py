"""Addresses and links for names that agents, upstreams and people choose."""

from urllib.parse import quote, urlencode

from django import template
from django.conf import settings
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from console.templatetags.console import plain
from tooling.core.catalog import CatalogEntry
from tooling.core.config_schema import BUILTIN_GROUPS
from tooling.core.snapshot import BUILTIN_NAMES, Tool

register = template.Library()

MCP_PATH = "/mcp"  # It is served outside Django, so it has no route to reverse.
_PLACEHOLDER = "PLACEHOLDER"
_ROUTE_OF_ID = {"rcp": "receipts-detail", "ses": "sessions-detail"}


@register.simple_tag
def quoted_url(route: str, *names: str) -> str:
    """Reverse a route with arbitrary text as its arguments, each percent-encoded as one path segment.

    `reverse` alone raises on an empty name, and on a slash in most routes. In the others it leaves the slash as it is,
    so that the tool `x/../../agent/bot` would link to another entry's page.
    """
    template = reverse(route, args=[_PLACEHOLDER] * len(names)).replace(_PLACEHOLDER, "{}")
    return template.format(*(quote(name, safe=":", errors="replace") for name in names))


def entry_url(kind: str, name: str) -> str:
    """Return the address of the page of an agent, a rule, a tool and so on. `kind` is plural."""
    return quoted_url(f"{kind}-detail", name)


@register.filter
def entry_link(name: str, kind: str) -> SafeString:
    """Link a name to its page: `{{ receipt.agent|entry_link:"agents" }}`."""
    return format_html('<a href="{}">{}</a>', entry_url(kind, name), plain(name))


@register.filter
def id_link(id: str) -> SafeString:
    """Link a receipt's or a session's id to its page, showing only its prefix and its last characters."""
    url = reverse(_ROUTE_OF_ID[id[:3]], args=[id])
    return format_html('<a class="id" href="{}" title="{}">{}…{}</a>', url, id, id[:4], id[-6:])


@register.filter
def tool_url(tool: CatalogEntry | Tool) -> str:
    """Return the address of a tool's page. Dynamic tools can have the same name, so theirs includes the key."""
    url = entry_url("tools", tool.name)
    is_dynamic = tool.key.partition("/")[0] in BUILTIN_GROUPS and tool.name not in BUILTIN_NAMES
    return f"{url}?{urlencode({'key': tool.key})}" if is_dynamic else url


@register.simple_tag
def dynamic_url(scope: str, name: str) -> str:
    return quoted_url("dynamic-detail", scope, name)


def mcp_url() -> str:
    """Return the absolute address that MCP clients connect to."""
    return f"{settings.PUBLIC_URL}{MCP_PATH}"


@register.simple_tag
def public_url() -> str:
    """Return the address at which people reach the gateway."""
    return str(settings.PUBLIC_URL)

"""The state of an upstream, a check or a dynamic tool, for its page and for the API."""

from typing import Any

from django.utils import timezone

from tooling.core.config_schema import CheckSpec
from tooling.core.snapshot import ConfigSnapshot, upstream_check
from tooling.models import Tool
from tooling.sessions import previews
from tooling.upstreams import health

_CHECK_KINDS = ("env", "file", "http", "tcp", "command", "python")


def of_upstream(snapshot: ConfigSnapshot, name: str) -> tuple[str, str]:
    """Return an upstream's state as a word, and the tone of its badge."""
    verdict = snapshot.verdicts.get(upstream_check(name))
    if not snapshot.upstreams[name].enabled:
        return "disabled", "plain"
    if verdict is None:
        return "syncing", "busy"
    if verdict.needs_sign_in:
        return "Sign-in needed", "wait"
    return ("up", "good") if verdict.ok else ("down", "bad")


def of_check(snapshot: ConfigSnapshot, name: str) -> dict[str, Any]:
    """Describe a check: how it tests, what it tests, and which groups or upstream depend on it."""
    spec = health.spec_of(snapshot, name)
    first, _, rest = name.partition(":")
    if isinstance(spec, CheckSpec):
        kind = next(kind for kind in _CHECK_KINDS if getattr(spec, kind))
        # A command's arguments may contain a secret that is not marked as one.
        target = "" if kind == "command" else getattr(spec, kind)
        guarded = [group for group, settings in snapshot.groups.items() if name in settings.checks]
        return {"spec": spec, "how": kind, "target": target, "groups": guarded}
    return {
        "spec": spec,
        "how": "sync" if first == "upstream" else "check_fn",
        "upstream": rest if first == "upstream" else first,
    }


def of_dynamic_tool(snapshot: ConfigSnapshot, tool: Tool | None) -> str:
    """Return "active" if the tool can be called, and otherwise why not, in a word."""
    if tool is None or (tool.expires_at and tool.expires_at <= timezone.now()):
        return "expired"
    if not tool.offered:
        return "withdrawn"
    unavailable = previews.unavailable_reasons(snapshot).get(tool.key)
    return unavailable.code if unavailable else "active"

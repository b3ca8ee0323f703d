"""Decide who gets a notification and what it says, and check the addresses that it goes to."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

from tooling.core import addresses, jsontext
from tooling.core.config_schema import REFERENCE, NotificationSpec
from tooling.core.errors import NotSent
from tooling.core.hooks.tools import HookTool
from tooling.core.jsontext import Json
from tooling.core.people import SELF

# Apprise also runs commands, writes to the host's log and reads templates and keys from its files.
_SLACK_OR_MAIL = re.compile(r"(slack://|mailtos?://|https://hooks\.slack\.com/)(?!.*://)[^\s;?]+(\?[^\s;?]*)?")
_OPTIONS = ("to", "from", "cc", "bcc", "reply", "name", "user", "pass", "smtp", "mode")
# All but letters, digits, a few harmless marks, and underscores inside a word.
_ACTIVE = re.compile(r"[^\w ,'-]|(?<![^\W_])_|_(?![^\W_])")
SHORTEST_SECRET_BYTES = 24  # as Standard Webhooks asks
_DOT = "\N{ONE DOT LEADER}"
_HOOK_ACTIONS: dict[str, str] = {
    HookTool.SHELL: "run a shell command",
    HookTool.READ: "read files",
    HookTool.WRITE: "change files",
    HookTool.FETCH: "fetch a web address",
    HookTool.OTHER: "use a tool",
}

logging.getLogger("apprise").propagate = False  # Its log lines quote addresses, which are credentials.


def signer(secret: str) -> Webhook:
    """Return the signer for a webhook's secret, or raise NotSent if the secret is malformed."""
    try:
        return Webhook(secret)
    except (ValueError, EmptyWebhookSecretError):
        raise NotSent("The secret is not base64. Make one with: openssl rand -base64 32") from None


def service(url: str) -> Any:
    """Return the Apprise service for a URL, or raise NotSent if Apprise does not know it."""
    import apprise  # It is slow to load, and most processes never need it.

    # Given a string, `Apprise.add` would split it into several addresses.
    if (found := apprise.Apprise.instantiate(url)) is None:
        raise NotSent("Apprise does not understand the URL. Check it against Apprise's page for that service.")
    return found


def faults(spec: NotificationSpec) -> Iterator[str]:
    """Yield the mistakes that would fail every delivery. A reference is resolved only on sending, so it is skipped."""
    for key, value, read in (("secret", spec.secret, signer), ("url", spec.url, service)):
        if value and not REFERENCE.search(value):
            try:
                read(value)
            except NotSent as fault:
                yield f"{key}: {fault}"


def secret_warnings(spec: NotificationSpec, stored_secrets: Mapping[str, str]) -> list[str]:
    """Warn of a webhook's secret that is too short to be safe. One that is read from a variable is not known here."""
    reference = REFERENCE.fullmatch(spec.secret or "")
    secret = stored_secrets.get(reference["secret"], "") if reference else spec.secret or ""
    length = len(secret.removeprefix("whsec_").rstrip("=")) * 3 // 4
    if 0 < length < SHORTEST_SECRET_BYTES:
        return [f"its secret has {length} bytes, under {SHORTEST_SECRET_BYTES}; make one with: openssl rand -base64 32"]
    return []


def wanted(spec: NotificationSpec, message: Json) -> bool:
    """Return whether this entry takes the message. One that names approvers takes only their held calls."""
    if message["type"] not in spec.events:
        return False
    return (
        message["type"] != "held"
        or not spec.approvers
        or not set(spec.approvers).isdisjoint(message["data"]["approvers"])
    )


def topic(message: Json) -> str:
    """Return what the messages of one burst share: their type, and their caller and approvers, upstream or check."""
    shared = ("agent", "person", "rule", "approvers", "upstream", "instructions", "check")
    return jsontext.digest([message["type"], *map(message["data"].get, shared)])


def list_link(public_url: str, message: Json) -> str:
    """Return the address of the page that lists everything of this message's topic."""
    kind, data = message["type"], message["data"]
    if kind == "flip":
        return str(data["link"])
    if kind == "quarantine":
        return f"{public_url}/upstreams/{quote(data['upstream'], safe='')}"
    filters = {"state": kind, "agent": data["agent"]} | ({"person": data["person"]} if data["person"] else {})
    return f"{public_url}/receipts?{urlencode(filters)}"


def settable_over_http(url: str) -> bool:
    """Return whether the console may set this Apprise URL: it only reaches Slack or a mail server."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    options = parse_qsl(url.partition("?")[2], keep_blank_values=True)
    hosts = [parts.hostname or "", *(value for name, value in options if name == "smtp")]
    return (
        bool(_SLACK_OR_MAIL.fullmatch(url))
        and all(name in _OPTIONS for name, _ in options)
        and not any(map(addresses.link_local, hosts))
    )


def _look_alike(found: re.Match[str]) -> str:
    """Return a similar character that has no meaning as markup."""
    mark = found[0]
    if mark.isascii() and mark.isprintable():
        return _DOT if mark == "." else chr(ord(mark) + 0xFEE0)  # its full-width form
    return mark if unicodedata.category(mark)[0] == "M" else " "


def neutralize(text: str) -> str:
    """Return readable text in which no chat or mail program finds a mention, a link or markup."""
    return _ACTIVE.sub(_look_alike, text[:100])


def _caller(data: Json) -> str:
    """Name a call's agent, with its verified person or else the user that it claims."""
    agent: str = data.get("agent", "")
    if person := data.get("person"):
        return f"{agent}, signed in as {neutralize(person)},"
    return f"{agent}, for {neutralize(data['user'])}," if data.get("user") else agent


def title_and_body(message: Json) -> tuple[str, str]:
    """Return the title and the body of a notification for chat and mail."""
    kind, data = message["type"], message["data"]
    tool = neutralize(data.get("tool", ""))
    check = data.get("check", "")
    caller = _caller(data)
    if kind == "held":
        names = ((data.get("person") or name) if name == SELF else name for name in data["approvers"])
        who = " or ".join(map(neutralize, names)) or "any approver"
        until = f" until {data['expires_at'][:16].replace('T', ' ')} UTC" if data["expires_at"] else ""
        title = f"{tool} waits for approval"
        action = f"call {tool}"
        if data.get("hook_tool") in _HOOK_ACTIONS:
            action = f"{_HOOK_ACTIONS[data['hook_tool']]} in its own application, as {tool}"
        body = f"{caller} asks to {action}. It is for {who} to decide{until}."
    elif kind == "unknown":
        title = f"The outcome of {tool} is unknown"
        body = f"{caller} called {tool}, and no usable answer came. Someone must say whether it was applied."
    elif kind == "quarantine" and data.get("instructions"):
        title = f"The instructions of {data['upstream']} are quarantined"
        body = f"The upstream has {'added' if data['new'] else 'changed'} them. An admin must review them."
    elif kind == "quarantine":
        title = f"{tool} is quarantined"
        body = (
            f"The upstream {data['upstream']} has {'added' if data['new'] else 'changed'} it. An admin must review it."
        )
    elif kind == "flip":
        title = f"The check {neutralize(check.replace(':', ' '))} is {'passing again' if data['ok'] else 'failing'}"
        body = f"New sessions {'see' if data['ok'] else 'do not see'} the tools that depend on it."
    else:
        title, body = (
            "A test from Toolcrib",
            f"{neutralize(data['by'])} sent this to test the notification {data['notice']}.",
        )
    return _with_digest(title, f"{body}\n{data['link']}", data.get("digest"))


def _with_digest(title: str, body: str, digest: Json | None) -> tuple[str, str]:
    if not digest or digest["count"] == 1:
        return title, body
    more = f"{digest['count'] - 1:,} more like it"
    since = digest["since"][:16].replace("T", " ")
    return f"{title}, and {more}", f"{body}\nThis also stands for {more}, since {since} UTC.\n{digest['link']}"

"""What only the host's command line may do to the configuration. `apply.write_edits` enforces all of it."""

from urllib.parse import urlsplit

from tooling.core import jsontext, notifications
from tooling.core.config_schema import KINDS, REFERENCE
from tooling.core.errors import Forbidden, RequestError
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import DeclaredEntry
from tooling.runtime import secret_values


def host_only(snapshot: ConfigSnapshot, kind: str, name: str, spec: Json | None) -> bool:
    """Return whether an entry runs code or reads the host."""
    if spec is None:
        return False
    parsed = KINDS[kind].model_validate(spec)
    if parsed.host_only or not (kind == "notices" and spec.get("url")):
        return parsed.host_only
    # A stored entry holds only a reference to its URL, and a submitted one the URL itself.
    url = spec["url"]
    if name in snapshot.notices and snapshot.notices[name].url == url:
        url = secret_values.resolve(snapshot, f"notices.{name}", snapshot.notices[name]).url
    return not notifications.settable_over_http(url)


def require_changeable(snapshot: ConfigSnapshot, kind: str, name: str, stored: Json | None, origin: str = "") -> None:
    """Raise if the stored entry is host-only, or is locked by another source than `origin`."""
    if host_only(snapshot, kind, name, stored):
        raise _host_only_error(kind, name)
    require_unlocked(kind, name, origin)


def require_unlocked(kind: str, name: str, origin: str) -> None:
    """Raise if the entry is locked by another source than `origin`."""
    locking = DeclaredEntry.objects.filter(kind=kind, name=name, source__locked=True).exclude(source=origin)
    if declared := locking.select_related("source").first():
        raise Forbidden(
            f"[{kind}.{name}] is locked by {declared.source.title}. Change it in that file, and apply the file. "
            "In an emergency, a pause still works."
        )


def require_settable(snapshot: ConfigSnapshot, kind: str, name: str, stored: Json | None, entry: Json | None) -> None:
    """Raise if the submitted entry is host-only, or would send a stored secret somewhere new."""
    if entry is None:
        return
    if KINDS[kind].model_validate(entry).host_only:
        raise _host_only_error(kind, name)
    if stored is not None and _moves_a_secret(kind, stored, entry):
        raise RequestError(
            f"[{kind}.{name}]: A stored secret stays with the host that it was typed for. "
            "Type it again for the new one."
        )
    if host_only(snapshot, kind, name, entry):
        raise Forbidden(
            f"[{kind}.{name}]: The console and the API take one slack://, https://hooks.slack.com/, mailto:// or "
            "mailtos:// URL, with no option that reads a file and no link-local host. "
            "Set any other with `toolcrib apply` on the host."
        )


def _host_only_error(kind: str, name: str) -> Forbidden:
    return Forbidden(f"[{kind}.{name}] runs code or reads the host, so only `toolcrib apply` on the host can set it.")


def _moves_a_secret(kind: str, stored: Json, entry: Json) -> bool:
    """Return whether an edit would send a stored secret to a new host, which could be the editor's own server."""
    referring = [
        key for key, value in entry.items() if any(m["secret"] for m in REFERENCE.finditer(jsontext.dumps(value)))
    ]
    if kind == "notices":  # Its address is itself a secret, so its host cannot be compared.
        return any(entry[key] != stored.get(key) for key in referring)
    return bool(referring) and not _hosts(entry) <= _hosts(stored)


def _hosts(entry: Json) -> set[tuple[str, str]]:
    """Return the scheme and host of each address in an entry."""
    tcp = entry.get("tcp") and f"tcp://{entry['tcp']}"
    # A description is sent the headers only if there is no `url`, but it is always sent the secrets in its own address.
    openapi = entry.get("openapi") if "${secret:" in entry.get("openapi", "") else None
    server = entry.get("url") or entry.get("openapi")
    addresses = filter(None, (server, openapi, entry.get("http"), tcp, entry.get("oauth", {}).get("issuer")))
    try:
        # An address that starts with a reference has no host to compare, so all of it must stay the same.
        split = ((address, urlsplit(address)) for address in addresses)
        return {(parts.scheme, parts.netloc.rpartition("@")[2] or address) for address, parts in split}
    except ValueError:
        raise RequestError(
            "That address is malformed. Write a whole one that starts with http:// or https://"
        ) from None

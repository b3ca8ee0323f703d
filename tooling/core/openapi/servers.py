"""Decide which server an operation goes to, and which servers may be sent the upstream's credentials."""

import re
from typing import Any
from urllib.parse import urljoin, urlsplit

from tooling.core.config_schema import UpstreamSpec
from tooling.core.openapi.document import Unsupported


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def absolute(written: str, variables: dict[str, Any], description_url: str) -> str:
    """Return a server's address with its variables' defaults, resolved against the description's, less secrets."""
    try:
        filled = re.sub(r"\{([^{}]*)\}", lambda found: str(variables[found[1]]), written)
        parts = urlsplit(urljoin(description_url.partition("?")[0], filled))
        is_whole = parts.scheme in ("http", "https") and origin(parts.geturl())[1]
    except (KeyError, ValueError):
        is_whole = False
    if not is_whole:
        raise Unsupported(f"its server, {written:.200}, is not a whole web address.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def may_receive_credentials(spec: UpstreamSpec, url: str) -> bool:
    """Return whether an admin chose this address's origin: by typing it, or by supplying the description's file."""
    return not spec.address or origin(spec.address) == origin(url)


def check_credentials(spec: UpstreamSpec, server: str) -> None:
    """Raise if a request to this server would carry credentials that the admin gave for another."""
    if (spec.headers or spec.oauth) and not may_receive_credentials(spec, server):
        raise Unsupported(
            f"its server, {server}, is on another host than the description, and gets no headers or tokens unless "
            "`url` names it."
        )

"""Describe to a person where an operation is sent, and the request that a call of it makes."""

import re
from typing import NamedTuple
from urllib.parse import quote

from tooling.core.jsontext import Json
from tooling.core.openapi import requests
from tooling.core.openapi.binding import OperationBinding
from tooling.core.redaction.masking import MASK
from tooling.core.rule_replay import TRUNCATION_KEYS
from tooling.core.snapshot import ConfigSnapshot, Manifest, route_digest


class Endpoint(NamedTuple):
    method: str
    path: str  # with its {variables}
    server: str  # Empty if it was a `url` that the upstream no longer has.


def server(url: str) -> str:
    """Return an address without its user name, password and query."""
    return re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0], count=1).rstrip("/")


def of_manifest(snapshot: ConfigSnapshot, manifest: Manifest | None) -> Endpoint | None:
    """Return what a manifest pins of its operation, or None if it has none."""
    if not (manifest and (operation := manifest.binding.get("operation"))):
        return None
    spec = snapshot.upstreams.get(manifest.binding["upstream"])
    url = spec.url if spec and route_digest(spec) == manifest.binding["route"] else None
    return Endpoint(operation["method"], operation["path"], operation.get("server") or server(url or ""))


def target(operation: OperationBinding, arguments: Json) -> str:
    """Return a call's path and query as they are sent, or the bare path if these arguments cannot give them."""
    parameters = operation.get("parameters", {})
    in_path = {name for name, parameter in parameters.items() if parameter["location"] == "path"}
    if not in_path <= arguments.keys() or any(key in arguments and key not in parameters for key in TRUNCATION_KEYS):
        return operation["path"]
    try:
        request = requests.build(operation, {name: arguments.get(name) for name in parameters}, (), ())
    except (requests.BadArgument, UnicodeError):
        return operation["path"]
    return "?".join(filter(None, (request.path, request.query))).replace(quote(MASK), MASK)

"""What the pages say about the operations of an OpenAPI upstream."""

from typing import NamedTuple

from tooling import models
from tooling.core import endpoints
from tooling.core.endpoints import Endpoint
from tooling.core.receipt_states import State
from tooling.core.snapshot import ConfigSnapshot, Manifest


class EndpointChange(NamedTuple):
    """Where a quarantined operation would be sent, beside where the accepted one is."""

    before: Endpoint | None
    after: Endpoint
    has_new_server: bool

    @property
    def has_new_route(self) -> bool:
        return bool(self.before and (self.before.method, self.before.path) != (self.after.method, self.after.path))


def servers(snapshot: ConfigSnapshot, upstream: str) -> list[str]:
    """Return the servers that an upstream's accepted operations are sent to."""
    spec = snapshot.upstreams[upstream]
    if not spec.openapi:
        return []
    if spec.url:
        return [endpoints.server(spec.url)]
    bindings = (
        tool.manifest.binding for tool in snapshot.tools.values() if tool.upstream == upstream and tool.manifest
    )
    return sorted({binding["operation"].get("server", "") for binding in bindings if "operation" in binding} - {""})


def change_of(snapshot: ConfigSnapshot, row: models.Tool) -> EndpointChange | None:
    """Compare a tool's quarantined operation with its accepted one or, if it is new, with its upstream's servers."""
    url = endpoints.server(snapshot.upstreams[row.upstream].url or "")
    before, after = (
        Endpoint(operation["method"], operation["path"], operation.get("server") or url) if operation else None
        for operation in ((offer or {}).get("operation") for offer in (row.accepted, row.quarantined))
    )
    if after is None:
        return None
    known = [before.server] if before else servers(snapshot, row.upstream)
    return EndpointChange(before, after, after.server not in known)


def request_of(snapshot: ConfigSnapshot, manifest: Manifest | None, receipt: models.Receipt) -> Endpoint | None:
    """Return a call's request, with its stored arguments in the path and query unless the call was refused."""
    found = endpoints.of_manifest(snapshot, manifest)
    if not (found and manifest) or receipt.state == State.REFUSED or not isinstance(receipt.arguments, dict):
        return found
    return found._replace(path=endpoints.target(manifest.binding["operation"], receipt.arguments))

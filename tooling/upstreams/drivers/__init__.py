"""One driver for each kind of upstream. To add a kind, subclass `base.Driver` and list it in `_DRIVERS`."""

from tooling.core.config_schema import UpstreamSpec
from tooling.core.snapshot import BindingKind, Manifest, binding_kind
from tooling.upstreams.drivers.base import Attempt, Driver
from tooling.upstreams.drivers.hooks import HooksDriver
from tooling.upstreams.drivers.mcp import McpDriver
from tooling.upstreams.drivers.openapi import OpenApiDriver
from tooling.upstreams.drivers.python import PythonDriver
from tooling.upstreams.drivers.sandbox import SandboxDriver

__all__ = ["Attempt", "Driver", "close_all", "for_manifest", "for_upstream"]

_DRIVERS: dict[str, Driver] = {
    BindingKind.HOOKS: HooksDriver(),
    BindingKind.MCP: McpDriver(),
    BindingKind.OPENAPI: OpenApiDriver(),
    BindingKind.PYTHON: PythonDriver(),
    BindingKind.SANDBOX: SandboxDriver(),
}


def for_upstream(spec: UpstreamSpec) -> Driver:
    return _DRIVERS[binding_kind(spec)]


def for_manifest(manifest: Manifest) -> Driver:
    return _DRIVERS[manifest.binding["kind"]]


async def close_all() -> None:
    for driver in _DRIVERS.values():
        await driver.close()

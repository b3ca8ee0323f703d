"""List the tools that an upstream would bring, before it or a change to it is saved."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from mcp.client.oauth import InMemoryOAuthStore

from tooling.config import registry, snapshot_store
from tooling.core import config_validation, endpoints, secret_detection, tool_names
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import Forbidden
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.ledger import events
from tooling.runtime import concurrency, secret_values
from tooling.upstreams import connections
from tooling.upstreams.drivers.openapi import OpenApiDriver
from tooling.upstreams.mcp import Pool, Route

LIST_SECONDS = 10
START_SECONDS = 60  # A person is waiting for the page.


@dataclass
class TrialTool:
    """A tool that a server offered. Only an OpenAPI operation has a method, a path, a server and tags.

    `hidden` says why it would be hidden, and is empty if it would not be.
    """

    name: str
    effect: str
    method: str
    path: str
    server: str
    tags: list[str]
    hidden: str


class Trial(NamedTuple):
    spec: UpstreamSpec
    tools: list[TrialTool]  # those that pass `include` and `exclude`
    left_out: int
    tags: list[tuple[str, int]]  # each with its number of operations, left out or not

    @property
    def servers(self) -> list[str]:
        """The addresses that calls to an API would go to, with the upstream's credentials."""
        return sorted({tool.server for tool in self.tools if tool.server})

    @property
    def hidden(self) -> list[TrialTool]:
        return [tool for tool in self.tools if tool.hidden]

    @property
    def usable(self) -> list[TrialTool]:
        return [tool for tool in self.tools if not tool.hidden]


def of_entry(name: str, entry: Json, actor: str) -> Trial:
    """Try an upstream that is not saved. No reference is resolved, and nothing is kept."""
    if any("${person:" in value for value in entry.get("headers", {}).values()):
        entry = entry | {"per_person": True}
    if faults := list(config_validation.shape_faults("upstreams", name, entry)):
        raise config_validation.BadConfiguration(faults)
    spec = UpstreamSpec.model_validate(entry)
    if spec.host_only:
        raise Forbidden(f"[upstreams.{name}] runs code or reads the host, so only `toolcrib apply` can set it.")
    without_secrets = UpstreamSpec.model_validate(secret_detection.extract("upstreams", name, entry)[0])
    return _run(snapshot_store.get_fresh(), Route(name, _without_personal_headers(spec)), without_secrets, actor)


def of_change(after: ConfigSnapshot, name: str, actor: str) -> Trial:
    """Try an upstream with its stored secrets. `after` is from a dry run, which has checked where those may go."""
    spec = after.upstreams[name]
    return _run(after, Route(name, secret_values.resolve_for(after, _without_personal_headers(spec), {})), spec, actor)


def _without_personal_headers(spec: UpstreamSpec) -> UpstreamSpec:
    """Leave out the headers that need a person's own secrets."""
    headers = {key: value for key, value in spec.headers.items() if "${person:" not in value}
    return spec.model_copy(update={"headers": headers})


def _run(snapshot: ConfigSnapshot, route: Route, spec: UpstreamSpec, actor: str) -> Trial:
    """List a route's tools. `spec` is its settings with references in place of secrets."""
    with transaction.atomic():
        host = urlsplit(route.spec.address or "").hostname
        events.record("upstream.tested", {"host": host}, actor=actor, subject=f"upstreams.{route.name}")
    offered = concurrency.run(_list_once(route))
    tags = {item["definition"]["name"]: [*map(route.mask, item["tags"])] for item in offered if "tags" in item}
    tools = []
    for key, item in registry.included(route.name, spec, offered).items():
        name = item["definition"]["name"]
        manifest = registry.manifest_of(snapshot, tool_names.full_name(key), route.name, item, spec, "")
        tools.append(_described(route, spec, manifest, tags.get(name, [])))
    counts = Counter(tag for own in tags.values() for tag in set(own))
    return Trial(spec, tools, len(offered) - len(tools), sorted(counts.items()))


def _described(route: Route, spec: UpstreamSpec, manifest: Manifest, tags: list[str]) -> TrialTool:
    method = path = server = ""
    if operation := manifest.binding.get("operation"):
        method, path = operation["method"], route.mask(operation["path"])
        server = route.mask(operation.get("server", "")) or endpoints.server(spec.url or "")
    name = route.mask(manifest.definition["name"])
    return TrialTool(name, manifest.effect, method, path, server, tags, route.mask(manifest.find_fault()))


async def _list_once(route: Route) -> list[Json]:
    """List an upstream's tools over connections of their own, which store no token."""
    pool = Pool(lambda _: None, InMemoryOAuthStore(), settings.PUBLIC_URL + connections.SIGN_IN_PATH)
    rest_api = OpenApiDriver(pool.grants)
    try:
        if route.spec.openapi:
            return (await rest_api.list_tools(route, START_SECONDS)).tools
        listing = await pool.list_tools(route, LIST_SECONDS, min(route.spec.start_seconds, START_SECONDS))
        return [{"definition": definition} for definition in listing.tools]
    finally:
        await rest_api.close()
        await pool.close()

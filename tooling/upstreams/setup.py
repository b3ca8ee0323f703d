"""Connect an HTTP upstream: try its address before it is saved, and sign in to it."""

from typing import NamedTuple
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from mcp.client.oauth import InMemoryOAuthStore

from tooling.config import registry, snapshot_store
from tooling.core import config_validation
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError, Forbidden, NotFound, RequestError
from tooling.core.jsontext import Json
from tooling.core.snapshot import upstream_check
from tooling.ledger import events
from tooling.runtime import concurrency
from tooling.upstreams import connections, health
from tooling.upstreams.drivers.openapi import OpenApiDriver
from tooling.upstreams.mcp import Pool, Route

TRIAL_SECONDS = 10
TRIAL_START_SECONDS = 60  # A person is waiting for the page.


class TrialTool(NamedTuple):
    name: str
    # Of an OpenAPI operation:
    route: str = ""  # its method and path
    server: str = ""  # unless that is the upstream's `url`
    unsupported: str = ""  # why it would be hidden


def _record(kind: str, name: str, actor: str, data: Json | None = None) -> None:
    with transaction.atomic():
        events.record(kind, data, actor=actor, subject=f"upstreams.{name}")


def trial(name: str, entry: Json, actor: str) -> list[TrialTool]:
    """Return the tools that an unsaved upstream would bring. No reference is resolved, and nothing is kept."""
    if any("${person:" in value for value in entry.get("headers", {}).values()):
        entry = entry | {"per_person": True}
    if faults := list(config_validation.shape_faults("upstreams", name, entry)):
        raise config_validation.BadConfiguration(faults)
    route = Route(name, UpstreamSpec.model_validate(entry))
    if route.spec.host_only:
        raise Forbidden(f"[upstreams.{name}] runs code or reads the host, so only `toolcrib apply` can set it.")
    if route.spec.per_person:  # Nobody can have connected yet, so this tries the address with no person's secrets.
        headers = {key: value for key, value in route.spec.headers.items() if "${person:" not in value}
        route = Route(name, route.spec.model_copy(update={"headers": headers}))
    _record("upstream.tested", name, actor, {"host": urlsplit(route.spec.address or "").hostname})
    return [
        TrialTool(
            route.mask(item["definition"]["name"]),
            route.mask("{method} {path}".format_map(item["operation"])) if "operation" in item else "",
            route.mask(item["operation"].get("server", "")) if "operation" in item else "",
            route.mask(item.get("unsupported", "")),
        )
        for item in registry.included(name, route.spec, concurrency.run(_list_once(route))).values()
    ]


async def _list_once(route: Route) -> list[Json]:
    """List an upstream's tools over connections of their own, which store no token."""
    pool = Pool(lambda _: None, InMemoryOAuthStore(), settings.PUBLIC_URL + connections.SIGN_IN_PATH)
    rest_api = OpenApiDriver(pool.grants)
    try:
        if route.spec.openapi:
            return (await rest_api.list_tools(route, TRIAL_START_SECONDS)).tools
        listing = await pool.list_tools(route, TRIAL_SECONDS, min(route.spec.start_seconds, TRIAL_START_SECONDS))
        return [{"definition": definition} for definition in listing.tools]
    finally:
        await rest_api.close()
        await pool.close()


def _route(name: str) -> Route:
    snapshot = snapshot_store.get_fresh()
    if name not in snapshot.upstreams:
        raise NotFound("There is no such upstream.")
    try:
        return connections.route(snapshot, name)
    except AttemptError as failure:
        raise RequestError(str(failure)) from None


def provider_url(route: Route, login: str) -> str:
    """Return the address of the provider's sign-in page. `login` binds the flow to the browser that began it."""
    url = concurrency.run(connections.pool().start_sign_in(route, login))
    if urlsplit(url).scheme not in ("http", "https"):  # The upstream chose it, and a browser will follow it.
        raise RequestError("The upstream's provider gave a sign-in address that is not a web address.")
    return url


def start_sign_in(name: str, actor: str, login: str) -> str:
    """Start an admin's sign-in for the upstream's own credentials, and return the provider's address."""
    url = provider_url(_route(name), login)
    _record("upstream.sign_in_started", name, actor)
    return url


def finish_sign_in(name: str, actor: str, login: str, callback_url: str) -> None:
    """Store the tokens from the provider's callback, and sync the upstream."""
    concurrency.run(connections.pool().finish_sign_in(_route(name), callback_url, login))
    _record("upstream.signed_in", name, actor)
    sync(name, actor)


def sync(name: str, actor: str) -> None:
    """Sync the upstream now, so that the page after an edit or a sign-in shows the outcome."""
    spec = snapshot_store.get_fresh().upstreams.get(name)
    if spec and spec.enabled:
        concurrency.run(health.probe(upstream_check(name), actor))

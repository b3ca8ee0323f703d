"""Sign in to an HTTP upstream, and sync it after an edit."""

from urllib.parse import urlsplit

from django.db import transaction

from tooling.config import snapshot_store
from tooling.core.errors import AttemptError, NotFound, RequestError
from tooling.core.jsontext import Json
from tooling.core.snapshot import upstream_check
from tooling.ledger import events
from tooling.runtime import concurrency
from tooling.upstreams import connections, health
from tooling.upstreams.mcp import Route


def _record(kind: str, name: str, actor: str, data: Json | None = None) -> None:
    with transaction.atomic():
        events.record(kind, data, actor=actor, subject=f"upstreams.{name}")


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

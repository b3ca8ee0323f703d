"""Decide, store and serve catalogs. Equal ones are stored once, and kept once in memory."""

import time
from collections.abc import Mapping

from tooling import models
from tooling.config import snapshot_store
from tooling.core import jsontext, providers, visibility
from tooling.core.catalog import Catalog, CatalogEntry
from tooling.core.jsontext import Json
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.runtime import concurrency
from tooling.runtime.cache import Cache
from tooling.telemetry import spans

_decided: Cache[Catalog] = Cache("catalog", 100_000, lambda catalog: len(catalog.entries))
_stored: Cache[Catalog] = Cache("stored_catalog", 100_000, lambda catalog: len(catalog.entries))
_lists: Cache[bytes] = Cache("tool_list", 32 * 1024 * 1024, len)


def decide(snapshot: ConfigSnapshot, view: visibility.View) -> Catalog:
    """Return the catalog for this view, from the cache if all that it depends on is the same."""
    now = time.time()
    own_scope = f"session:{view.session}"
    # Only a session with dynamic tools of its own has a catalog of its own, and only those tools expire.
    own_tools = None
    if own_scope in snapshot.scopes:
        expiries = [tool.expires for tool in snapshot.tools.values() if tool.scope == own_scope]
        own_tools = own_scope, tuple(expires is not None and expires <= now for expires in expiries)
    granted = snapshot.agents[view.agent].groups if view.agent in snapshot.agents else ()
    key = (
        snapshot.content_serial,
        view.agent,
        jsontext.canonical(list(view.activations.items())),
        view.parent and view.parent.id,
        view.delegated,
        view.previous.id,
        own_tools,
        visibility.approval_standing(snapshot, view.person.name),
        tuple(group for group in granted if snapshot.is_withheld(group, view.person)),
    )
    with spans.catalog(view.agent):
        catalog = _decided.get(key)
        if catalog is None:
            fresh = visibility.decide(snapshot, view, now)
            catalog = _decided.put(key, _stored.make(fresh.id, lambda: fresh))
        return catalog


def store(catalog: Catalog) -> None:
    """Store the catalog. Call this in the transaction that first points at it."""
    _stored.make(catalog.id, lambda: catalog)
    if not models.Catalog.objects.filter(id=catalog.id).exists():
        listed = len(catalog.listed)
        row = models.Catalog(catalog.id, catalog.pack(), listed, len(catalog.entries) - listed)
        models.Catalog.objects.bulk_create([row], ignore_conflicts=True)


def load(catalog_id: str) -> Catalog:
    """Return a stored catalog."""
    return _stored.make(catalog_id, lambda: Catalog.unpack(bytes(models.Catalog.objects.get(id=catalog_id).packed)))


async def of(session: models.Session) -> Catalog:
    """Return the session's current catalog."""
    return _stored.get(session.catalog_id) or await concurrency.run_db(load, session.catalog_id)


def definition(entry: CatalogEntry, manifests: Mapping[str, Manifest]) -> Json:
    """Return the definition that clients get, under the listed name."""
    described = {"description": entry.description} if entry.description else {}
    return manifests[entry.manifest].served | {"name": entry.name, **described}


def definitions(entries: list[CatalogEntry] | tuple[CatalogEntry, ...]) -> list[Json]:
    manifests = snapshot_store.manifests(entry.manifest for entry in entries)
    return [definition(entry, manifests) for entry in entries]


def served(catalog: Catalog) -> bytes:
    """Return the tool list as JSON, exactly as a session gets it."""
    return _lists.make(catalog.id, lambda: jsontext.encode(definitions(catalog.listed)))


async def served_to(session: models.Session) -> bytes:
    """Return the session's tool list as JSON."""
    return _lists.get(session.catalog_id) or await concurrency.run_db(lambda: served(load(session.catalog_id)))


def exported(tools: bytes, format: str) -> bytes:
    """Convert a served list to a model provider's format."""
    return _lists.make((tools, format), lambda: jsontext.encode(providers.export(format, jsontext.loads(tools))))

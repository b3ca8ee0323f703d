"""Load the configuration snapshot from the database, cache it, and know when it has gone stale."""

import functools
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from django.db import connection, transaction
from django.db.models import Exists, F, OuterRef

from tooling import models
from tooling.core import config_schema, jsontext
from tooling.core.roles import ROLES, Right
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot, Manifest, Offer, Pause, Tool, Verdict
from tooling.models.config import InstructionsPin
from tooling.models.dynamic import DynamicAction
from tooling.runtime import concurrency, encryption, sql
from tooling.runtime.cache import Cache

S = TypeVar("S", bound=config_schema.Spec)
MAX_AGE = 1.0  # how long another process's change may go unseen
_TOOL_COLUMNS = (
    "key", "name", "full_name", "upstream", "manifest_id", "quarantined", "rejection", "check_name", "scope",
    "expires_at",
)  # fmt: skip

_manifests: Cache[Manifest] = Cache("manifest", 30_000)


class SnapshotCache:
    """Holds the last snapshot that was loaded, and when it was last known to be current."""

    def __init__(self) -> None:
        self.snapshot = ConfigSnapshot(generation=-1)
        self._loading = threading.Lock()
        self._local_changes = 0
        self._confirmed = (-1, 0.0)  # `_local_changes` and the time, as of the last look at the database

    def invalidate(self) -> None:
        self._local_changes += 1

    def is_recent(self) -> bool:
        local_changes, confirmed_at = self._confirmed
        return local_changes == self._local_changes and time.monotonic() - confirmed_at < MAX_AGE

    def refresh(self) -> ConfigSnapshot:
        checked = (self._local_changes, time.monotonic())
        if generation() != self.snapshot.generation:
            if connection.in_atomic_block:
                return load()  # It may yet be rolled back, so it is not kept.
            with self._loading:
                if generation() != self.snapshot.generation:
                    self.snapshot = load()
        self._confirmed = checked
        return self.snapshot


_cache = SnapshotCache()


@contextmanager
def config_transaction(*, tools: bool = True) -> Iterator[None]:
    """Open the transaction for any change of permission.

    It raises the generation, which locks out other such changes and makes every process reload its snapshot.
    Pass `tools=False` if no tool's row changes, and they will keep the tools that they have loaded.
    """
    with transaction.atomic():
        models.Installation.objects.update(
            generation=F("generation") + 1, tools_generation=F("tools_generation") + int(tools)
        )
        transaction.on_commit(_cache.invalidate)
        yield


def generation() -> int:
    """Return the number of the configuration that the database holds."""
    return int(sql.direct("SELECT generation FROM tooling_installation").fetchall()[0][0])


def get_fresh() -> ConfigSnapshot:
    """Return the snapshot as the database has it now. This costs one query."""
    return _cache.refresh()


async def get_recent() -> ConfigSnapshot:
    """Return a snapshot that is at most MAX_AGE old, and has every change that this process made."""
    return _cache.snapshot if _cache.is_recent() else await concurrency.run_db(get_fresh)


def get_at_transaction_start() -> ConfigSnapshot:
    """Return the snapshot that a `config_transaction` starts from. Call it there, before changing anything."""
    cached = _cache.snapshot
    return cached if cached.generation == generation() - 1 else load()


def get_cached() -> ConfigSnapshot:
    """Return the last snapshot that this process loaded, however old. Never use it to decide permission."""
    return _cache.snapshot


def load() -> ConfigSnapshot:
    """Read a consistent snapshot from the database, past the cache."""
    while True:
        snapshot = _load_at(generation())
        if generation() == snapshot.generation:
            snapshot.reuse_content_serial(_cache.snapshot)
            return snapshot


@functools.lru_cache(maxsize=20_000)
def _parse(shape: type[config_schema.Spec], text: str) -> Any:
    return shape.model_validate_json(text)


def _entries(model: type[models.ConfigEntry], shape: type[S]) -> dict[str, S]:
    return {
        name: _parse(shape, jsontext.dumps(spec)) for name, spec in sorted(model.objects.values_list("name", "spec"))
    }


def _load_at(generation: int) -> ConfigSnapshot:
    versions = dict(models.Rule.objects.values_list("name", "version"))
    approvers = models.Person.objects.filter(is_active=True, role__in=[r for r in ROLES if Right.APPROVE in ROLES[r]])
    verdicts = models.Verdict.objects.filter(ok__isnull=False, is_outdated=False).values_list(
        "name", "ok", "detail", "flip"
    )
    changed = InstructionsPin.objects.filter(offered=True, quarantined__isnull=False)
    rejections = dict(changed.values_list("upstream", "rejection"))
    tools_generation, fault = models.Installation.objects.values_list("tools_generation", "config_fault").get()
    cached = _cache.snapshot
    return ConfigSnapshot(
        generation,
        tools_generation=tools_generation,
        upstreams=_entries(models.Upstream, config_schema.UpstreamSpec),
        settings=_entries(models.ToolSetting, config_schema.ToolSpec),
        checks=_entries(models.Check, config_schema.CheckSpec),
        groups=_entries(models.Group, config_schema.GroupSpec),
        agents=_entries(models.Agent, config_schema.AgentSpec),
        rules=tuple(
            Rule(n, versions.get(n, 0), spec) for n, spec in _entries(models.Rule, config_schema.RuleSpec).items()
        ),
        notices=_entries(models.Notice, config_schema.NotificationSpec),
        tools=cached.tools if cached.tools_generation == tools_generation else _tools(),
        withdrawn=_withdrawn(),
        offers={name: Offer(**offer) for name, offer in models.Upstream.objects.values_list("name", "offer") if offer},
        quarantined_instructions=frozenset(name for name, rejection in rejections.items() if not rejection),
        rejected_instructions=frozenset(name for name, rejection in rejections.items() if rejection),
        verdicts={name: Verdict(bool(ok), detail, flip) for name, ok, detail, flip in verdicts},
        pauses=tuple(Pause(*row) for row in models.Pause.objects.order_by("id").values_list(*Pause._fields)),
        approvers={name: frozenset(groups) for name, groups in approvers.values_list("username", "groups")},
        secrets={
            row.name: encryption.decrypt_json(row.value, row.name)
            for row in models.Secret.objects.exclude(name__startswith="oauth.")
        },
        fault=fault,
    )


def _tools() -> dict[str, Tool]:
    rows = list(models.Tool.objects.filter(offered=True).values_list(*_TOOL_COLUMNS, named=True))
    known = manifests(row.manifest_id for row in rows)
    return {row.key: _tool(row, known.get(row.manifest_id)) for row in rows}


def _tool(row: Any, manifest: Manifest | None) -> Tool:
    return Tool(
        row.key,
        row.name,
        row.full_name,
        row.upstream,
        manifest,
        quarantined=bool(row.quarantined) and not row.rejection,
        check=row.check_name,
        scope=row.scope,
        expires=row.expires_at.timestamp() if row.expires_at else None,
        rejected_by=row.rejection["by"] if row.rejection else "",
    )


def _withdrawn() -> frozenset[tuple[str, str]]:
    """Return the versions of dynamic tools that were withdrawn, and have not been made active since."""
    changes = models.DynamicChange.objects
    later = changes.filter(
        scope=OuterRef("scope"), name=OuterRef("name"), manifest=OuterRef("manifest"), id__gt=OuterRef("id")
    )
    in_force = changes.filter(~Exists(later), action=DynamicAction.WITHDRAWN)
    return frozenset((change.key, change.manifest_id) for change in in_force)


def manifests(ids: Iterable[str | None]) -> dict[str, Manifest]:
    """Return the manifests with these ids, by id."""
    cached = {id: _manifests.get(id) for id in ids if id}
    found = {id: manifest for id, manifest in cached.items() if manifest}
    for id, row in models.Manifest.objects.in_bulk(cached.keys() - found.keys()).items():
        loaded = Manifest(row.definition, row.effect, row.deadline, row.binding)
        # The release that stored a fault may have repaired less than this one does.
        found[id] = _manifests.put(id, replace(loaded, fault=loaded.find_fault()) if row.fault else loaded)
    return found


async def manifest(id: str) -> Manifest | None:
    """Return one manifest, or None."""
    return (_manifests.get(id) or (await concurrency.run_db(manifests, [id])).get(id)) if id else None

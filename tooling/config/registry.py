"""Register the tools that upstreams offer: their names, their manifests, and their accepted definitions."""

from collections.abc import Iterable, Mapping
from typing import Any, Required, TypedDict, cast

from django.conf import settings
from django.utils import timezone

from tooling import models
from tooling.config import instruction_pins, snapshot_store
from tooling.core import globs, jsontext, limits, resource_access, tool_definitions, tool_names
from tooling.core.config_schema import BUILTIN_GROUPS, UpstreamSpec
from tooling.core.errors import AttemptError
from tooling.core.jsontext import Json
from tooling.core.openapi.binding import OperationBinding
from tooling.core.python_tools import PythonTool
from tooling.core.receipt_states import Effect
from tooling.core.snapshot import (
    BUILTIN_NAMES,
    Binding,
    ConfigSnapshot,
    Manifest,
    binding_kind,
    route_digest,
    upstream_check,
)
from tooling.core.tool_secrets import ListingRedactor
from tooling.ledger import events
from tooling.models.connections import PersonalConnection, oauth_records
from tooling.runtime import batches, secret_values

BATCH = 500
_TIMINGS = {"interval", "grace", "timeout"}


class OfferedTool(TypedDict, total=False):
    """One tool in an upstream's listing, as `models.Tool` stores it in `accepted` and `quarantined`."""

    definition: Required[Json]
    holds_secret: bool  # A secret was masked in its name or schema, so it cannot be served.
    # An OpenAPI tool has one of these:
    operation: OperationBinding
    unsupported: str
    # Of a Python tool:
    effect: str
    deadline: float | None
    check: str


def check_names(upstream: str, tools: Mapping[str, PythonTool]) -> dict[str, str]:
    """Return the name of each tool's own check. Functions that share a name get different check names."""
    found: dict[str, str] = {}
    functions: dict[str, object] = {}
    for name, tool in tools.items():
        if tool.check_fn:
            own = getattr(tool.check_fn, "__name__", "")
            check = f"{upstream}:{own if own.isidentifier() else name}"
            found[name] = check if functions.setdefault(check, tool.check_fn) == tool.check_fn else f"{check}.{name}"
    return found


def offered_by(upstream: str, tools: Mapping[str, PythonTool]) -> list[Json]:
    """Return a Python module's tools as a listing, in which each is an OfferedTool."""
    checks = check_names(upstream, tools)
    return [
        {"definition": tool.definition, "effect": tool.effect, "deadline": tool.deadline, "check": checks.get(name, "")}
        for name, tool in tools.items()
    ]


def offered_digest(snapshot: ConfigSnapshot, upstream: str, offered: list[Json], offer: Json) -> str:
    """Hash a listing with the settings that shape it, so that a sync can tell that nothing has changed."""
    return jsontext.digest([offered, offer, snapshot.upstreams[upstream].model_dump(), settings.NAME_LENGTH])


def sync_if_unchanged(upstream: str, route: str, offered: list[Json], offer: Json) -> bool:
    """Return whether `sync` would have nothing to store, and if so note the time of this listing."""
    snapshot = snapshot_store.get_fresh()
    if upstream not in snapshot.upstreams or route_digest(snapshot.upstreams[upstream]) != route:
        return True
    digest = offered_digest(snapshot, upstream, offered, offer)
    return bool(models.Upstream.objects.filter(name=upstream, listing_digest=digest).update(synced_at=timezone.now()))


def sync(upstream: str, route: str, offered: list[Json], offer: Json) -> None:
    """Store what an upstream lists now. Its first listing is trusted; later changes wait in quarantine."""
    if sync_if_unchanged(upstream, route, offered, offer):
        return
    _store_first_manifests(snapshot_store.get_fresh(), upstream, offered)
    with snapshot_store.config_transaction():
        snapshot = snapshot_store.get_at_transaction_start()
        spec = snapshot.upstreams.get(upstream)
        if spec is None or route_digest(spec) != route:
            return
        rows = _pin(snapshot, upstream, offered)
        if _passes_limit(upstream, sum(row.offered for row in rows)):
            raise AttemptError(f"Its tools would pass the limit of {limits.TOOLS:,} in all.", "limit_exceeded")
        instructions = instruction_pins.pin(snapshot, upstream, offer.get("instructions", ""))
        models.Upstream.objects.filter(name=upstream).update(
            offer=offer | {"instructions": instructions},
            listing_digest=offered_digest(snapshot, upstream, offered, offer),
            synced_at=timezone.now(),
        )
        rebuild(snapshot, upstream, rows)


def _passes_limit(upstream: str, count: int) -> bool:
    """Return whether there would be too many tools in all if this upstream had so many."""
    others = models.Tool.objects.filter(offered=True).exclude(upstream__in=[*BUILTIN_GROUPS, upstream])
    return others.count() + count > limits.TOOLS


def _store_first_manifests(snapshot: ConfigSnapshot, upstream: str, offered: list[Json]) -> None:
    """Store the manifests of a first listing in small transactions, so that the one that registers them is short.

    Checking thousands of schemas takes seconds, and a manifest permits nothing until a tool points at it.
    """
    spec = snapshot.upstreams.get(upstream)
    if spec is None or upstream in snapshot.offers or models.Tool.objects.filter(upstream=upstream).exists():
        return
    listed = list(included(upstream, spec, offered).items())
    if _passes_limit(upstream, len(listed)):
        return
    route = route_digest(spec)
    for start in range(0, len(listed), BATCH):
        store(
            (key, manifest_of(snapshot, tool_names.full_name(key), upstream, item, spec, route))
            for key, item in listed[start : start + BATCH]
        )


def _pin(snapshot: ConfigSnapshot, upstream: str, offered: list[Json]) -> list[models.Tool]:
    """Pin each offered tool: as accepted if it is trusted or unchanged, and otherwise in quarantine.

    Return all of the upstream's rows. The new ones are left for `rebuild` to complete and insert.
    """
    rows = {row.key: row for row in models.Tool.objects.filter(upstream=upstream)}
    listed = included(upstream, snapshot.upstreams[upstream], offered)
    redactor = secret_values.listing_redactor(snapshot)
    servers = {_server(row.accepted) for row in rows.values() if row.accepted}
    new_rows, changed_rows = [], []
    for key, item in listed.items():
        row = rows.get(key) or models.Tool(key=key, upstream=upstream, full_name=tool_names.full_name(key))
        # The first release masked ordinary words too, in a tool's name as well as in its definition.
        pinned = rows.get(key) or rows.get(f"{upstream}/{redactor.mask_everything(key.partition('/')[2])}") or row
        if _equivalent(row.accepted, item):
            accepted, quarantined = row.accepted, None
        elif _is_trusted(snapshot, row, item, servers) or _was_masked(redactor, pinned.accepted, item):
            accepted, quarantined = item, None
        else:
            accepted, quarantined = row.accepted, row.quarantined if _equivalent(row.quarantined, item) else item
        if not _same(row.quarantined, quarantined):
            row.rejection = None
        if quarantined and not row.rejection and not (row.offered and _same(row.quarantined, quarantined)):
            data = {"key": key, "tool": row.full_name, "upstream": upstream, "new": accepted is None}
            events.record("tool.quarantined", data, subject=f"tools.{row.full_name}")
        is_unchanged = row.offered and _same(row.accepted, accepted) and _same(row.quarantined, quarantined)
        row.accepted = accepted
        row.quarantined = quarantined
        row.offered = True
        if key not in rows:
            new_rows.append(row)
        elif not is_unchanged:
            changed_rows.append(row)
    for key in rows.keys() - listed.keys():
        if rows[key].offered:
            rows[key].offered = False
            changed_rows.append(rows[key])
    _update(changed_rows, ["accepted", "quarantined", "rejection", "offered"])
    return [*rows.values(), *new_rows]


def _update(rows: list[models.Tool], fields: list[str]) -> None:
    """Store these fields of existing rows. An upsert is several times faster than Django's `bulk_update`."""
    models.Tool.objects.bulk_create(rows, BATCH, update_conflicts=True, update_fields=fields, unique_fields=["key"])


def _is_trusted(snapshot: ConfigSnapshot, row: models.Tool, item: OfferedTool, servers: set[str]) -> bool:
    """Return whether a new or changed definition is accepted without review. `servers` are those of accepted tools."""
    if snapshot.upstreams[row.upstream].hooks:  # The definitions are the gateway's own.
        return True
    if _server(item) not in {"", *servers} and row.upstream in snapshot.offers:
        return False  # Whatever `on_change` says, an admin sees a new server before it is sent anything.
    if _server(row.accepted) and _equivalent(_without_server(row.accepted), item):
        return True  # An admin has given the upstream a `url`.
    if snapshot.upstreams[row.upstream].on_change == "accept":
        return not (row.rejection and _equivalent(row.quarantined, item))
    # At a first listing, a quarantined row is from before the upstream was removed and added again.
    return row.upstream not in snapshot.offers and row.quarantined is None


def _server(item: OfferedTool | None) -> str:
    """Return the server that an OpenAPI description chose for a tool, or ""."""
    return item["operation"].get("server", "") if item and "operation" in item else ""


def _without_server(item: OfferedTool) -> OfferedTool:
    operation = item["operation"].copy()
    del operation["server"]
    return item | {"operation": operation}


def included(upstream: str, spec: UpstreamSpec, offered: list[Json]) -> dict[str, OfferedTool]:
    """Return, by key, the offered tools that have a name and pass the upstream's `include` and `exclude`."""
    found: dict[str, OfferedTool] = {}
    for item in offered:
        name = item["definition"].get("name") if isinstance(item["definition"], dict) else None
        if not (isinstance(name, str) and name):
            continue
        tags = item.get("tags", ())
        if globs.selects(spec.include, name, tags) and not globs.selects(spec.exclude, name, tags):
            pinned = {key: value for key, value in item.items() if key != "tags"}
            found.setdefault(f"{upstream}/{jsontext.storable(name, 256)}", cast(OfferedTool, pinned))
    return found


def _same(one: OfferedTool | None, other: OfferedTool | None) -> bool:
    if one is None or other is None:
        return one is other
    return jsontext.canonical(one) == jsontext.canonical(other)


def _equivalent(stored: OfferedTool | None, item: OfferedTool) -> bool:
    """Return whether two offers differ at most in an order that has no meaning."""
    if stored is None:
        return False
    return _same(stored, item) or jsontext.canonical(_in_fixed_order(stored)) == jsontext.canonical(
        _in_fixed_order(item)
    )


def _was_masked(redactor: ListingRedactor, stored: OfferedTool | None, item: OfferedTool) -> bool:
    """Return whether `stored` is this tool, from a time when other values counted as secrets."""
    if stored is None:
        return False
    pairs = (dict(stored), dict(item)), (_in_fixed_order(stored), _in_fixed_order(item))
    return any(redactor.differ_only_by_masking(*pair) for pair in pairs)


def _in_fixed_order(offer: OfferedTool) -> Json:
    return {**offer, "definition": tool_definitions.in_fixed_order(offer["definition"])}


def apply_config_change(before: ConfigSnapshot, after: ConfigSnapshot) -> None:
    """Update tools and verdicts after a change of configuration."""
    gone = [name for name in before.upstreams if name not in after.upstreams]
    models.Tool.objects.filter(upstream__in=gone, quarantined__isnull=True).delete()
    # The rest give up their listed names but stay, so that adding the upstream again does not accept them.
    models.Tool.objects.filter(upstream__in=gone).update(offered=False, name="")
    instruction_pins.forget(gone)
    edited = {n for n in {*before.settings, *after.settings} if before.settings.get(n) != after.settings.get(n)}
    for name, spec in after.upstreams.items():
        old = before.upstreams.get(name)
        if spec != old:
            rebuild(after, name)
        elif edited:
            _rebuild_manifests(after, name, edited)
        if spec != old or before.secrets != after.secrets:
            # A new session waits only for first probes, so reset the verdict of a new or failing route.
            verdict = before.verdicts.get(upstream_check(name))
            needs_first_probe = old is None or route_digest(old) != route_digest(spec) or not (verdict and verdict.ok)
            _probe_soon(upstream_check(name), reset=needs_first_probe and spec != old)
    for name, check in after.checks.items():
        was = before.checks.get(name)
        if check != was:
            # A change of timings alone keeps the verdict, or its tools would be refused until the next probe.
            _probe_soon(name, reset=not was or was.model_dump(exclude=_TIMINGS) != check.model_dump(exclude=_TIMINGS))
    drop_unused_verdicts(after)
    _drop_personal_connections(before, after)


def _drop_personal_connections(before: ConfigSnapshot, after: ConfigSnapshot) -> None:
    """Delete people's credentials for each upstream that was removed or moved, or that no longer takes them."""
    for name, old in before.upstreams.items():
        new = after.upstreams.get(name)
        if old.per_person and not (new and new.per_person and route_digest(new) == route_digest(old)):
            oauth_records(name).delete()
            if count := PersonalConnection.objects.filter(upstream=name).delete()[0]:
                events.record("connection.cleared", {"upstream": name, "count": count}, subject=f"upstreams.{name}")


def _probe_soon(check: str, *, reset: bool) -> None:
    """Make a check due now. With `reset`, also forget its verdict."""
    cleared: dict[str, Any] = {"ok": None, "failing_since": None, "flip": None} if reset else {}
    models.Verdict.objects.update_or_create(name=check, defaults={"due_at": timezone.now(), **cleared})


def drop_unused_verdicts(snapshot: ConfigSnapshot) -> None:
    """Delete the verdicts of checks that nothing uses."""
    used = {*snapshot.checks, *(upstream_check(name) for name, spec in snapshot.upstreams.items() if spec.enabled)}
    used |= set(models.Tool.objects.filter(offered=True).values_list("check_name", flat=True).distinct())
    models.Verdict.objects.exclude(name__in=used).delete()


def rebuild(snapshot: ConfigSnapshot, upstream: str, rows: list[models.Tool] | None = None) -> None:
    """Give each of an upstream's tools its listed name and its manifest, under this configuration."""
    spec = snapshot.upstreams[upstream]
    if rows is None:
        rows = list(models.Tool.objects.filter(upstream=upstream))
    start = resource_access.prefix(snapshot, upstream)
    others = models.Tool.objects.exclude(upstream__in=[upstream, "dynamic"]).values_list("name", flat=True)
    listed = tool_names.assign(
        {row.key: start + row.key.partition("/")[2] for row in rows},
        {row.key: row.name for row in rows if row.name},
        {*others, *BUILTIN_NAMES},
        settings.NAME_LENGTH,
    )
    route = route_digest(spec)
    manifests = {
        row.key: manifest_of(snapshot, row.full_name, upstream, row.accepted, spec, route)
        for row in rows
        if row.accepted
    }
    store(manifests.items())
    changed_rows = []
    for row in rows:
        values = {
            "name": listed[row.key],
            "manifest_id": manifests[row.key].id if row.accepted else None,
            "check_name": (row.accepted or {}).get("check", ""),
        }
        if not row._state.adding and any(getattr(row, name) != value for name, value in values.items()):
            changed_rows.append(row)
        vars(row).update(values)
    _update(changed_rows, ["name", "manifest", "check_name"])
    models.Tool.objects.bulk_create([row for row in rows if row._state.adding], BATCH)
    for check in {row.check_name for row in rows if row.check_name and row.offered}:
        models.Verdict.objects.get_or_create(name=check)
    drop_unused_verdicts(snapshot)


def _rebuild_manifests(snapshot: ConfigSnapshot, upstream: str, full_names: set[str]) -> None:
    """Give some of an upstream's tools their manifests, which is all that their own settings change."""
    spec = snapshot.upstreams[upstream]
    route = route_digest(spec)
    for row in models.Tool.objects.filter(upstream=upstream, full_name__in=full_names, accepted__isnull=False):
        manifest = manifest_of(snapshot, row.full_name, upstream, row.accepted, spec, route)
        if manifest.id != row.manifest_id:
            store([(row.key, manifest)])
            models.Tool.objects.filter(key=row.key).update(manifest_id=manifest.id)


def manifest_of(
    snapshot: ConfigSnapshot, full_name: str, upstream: str, accepted: OfferedTool, spec: UpstreamSpec, route: str
) -> Manifest:
    """Build a tool's manifest. An admin's settings override the tool's own, which override the upstream's."""
    definition = accepted["definition"]
    setting = snapshot.settings.get(full_name)
    annotations = definition.get("annotations")
    marked_read = spec.trust_annotations and isinstance(annotations, dict) and annotations.get("readOnlyHint") is True
    effect = (setting and setting.effect) or accepted.get("effect") or (Effect.READ if marked_read else Effect.WRITE)
    deadline = (setting and setting.deadline) or accepted.get("deadline") or spec.deadline_seconds
    binding: Binding = {
        "kind": binding_kind(spec),
        "upstream": upstream,
        "tool": definition["name"],
        "route": route,
    }
    if accepted.get("holds_secret"):
        binding["holds_secret"] = True
    if "operation" in accepted:
        binding["operation"] = accepted["operation"]
    if "unsupported" in accepted:
        binding["unsupported"] = accepted["unsupported"]
    return Manifest(definition, effect, deadline, binding)


def store(manifests: Iterable[tuple[str, Manifest]]) -> None:
    """Store the manifests that are new, each with its tool's key. Stored ones are never changed or deleted."""
    by_id = {manifest.id: (key, manifest) for key, manifest in manifests}
    ids = list(by_id)
    stored = models.Manifest.objects.values_list("id", flat=True)
    known = {id for start in range(0, len(ids), BATCH) for id in stored.filter(id__in=ids[start : start + BATCH])}
    new = [
        models.Manifest(
            id=id, tool_key=key, definition=m.definition, effect=m.effect, deadline=m.deadline, binding=m.binding,
            fault=m.find_fault(),
        )
        for id, (key, m) in by_id.items()
        if id not in known
    ]  # fmt: skip
    parts = (new[start : start + 100] for start in range(0, len(new), 100))
    batches.run(parts, lambda part: models.Manifest.objects.bulk_create(part, ignore_conflicts=True))


def builtin_module(group: str) -> str:
    """Return the import path of a built-in group's module."""
    return f"tooling.builtins.{group}"

"""Tools: the list, and each one's definition, manifests, rules and sessions."""

import itertools
from datetime import datetime
from typing import Any, get_args

from django.http import HttpResponse
from django.shortcuts import render
from django.template.defaultfilters import pluralize

from console import filters
from console.forms import EFFECTS
from console.presenters import catalog_table, operations, paging, tool_lookup, tool_provenance
from console.presenters.paging import Page
from console.views import config_edit
from console.views.base import PageRequest, page
from tooling import models
from tooling.config import quarantine, snapshot_store
from tooling.config.changeset import ChangeSet
from tooling.core import endpoints, globs
from tooling.core.config_schema import BUILTIN_GROUPS
from tooling.core.errors import RequestError
from tooling.core.reasons import Reason
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot, PauseKind, Tool
from tooling.models.sessions import is_open
from tooling.sessions import catalogs, previews

SESSIONS_SHOWN = 10
# Catalogs are stored compressed and cannot be queried, so one page searches at most this many sessions and entries.
SESSIONS_SEARCHED = 200
ENTRIES_SEARCHED = 20_000
STATES = tuple(filter(None, get_args(tool_lookup.StateFilter)))


def table_context(request: PageRequest, snapshot: ConfigSnapshot, tools: list[Tool]) -> dict[str, Any]:
    """Return the context of `tools/rows.html`: one page of these tools, each with why it is unavailable."""
    unavailable = previews.unavailable_reasons(snapshot)
    rows = paging.by_number(request, sorted(tools, key=lambda tool: (tool.builtin, tool.upstream, tool.name)))
    return {"rows": rows, "tools": [(tool, unavailable[tool.key]) for tool in rows]}


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the tools that match the filters, apart from dynamic ones."""
    snapshot = snapshot_store.get_fresh()
    q, group, effect, state = (request.GET.get(name, "") for name in ("q", "group", "effect", "state"))
    found = tool_lookup.matching(snapshot, q=q, group=group, effect=effect, state=state)
    with_quarantine = sorted(
        {tool.upstream for tool in snapshot.tools.values() if tool.quarantined} | snapshot.quarantined_instructions
    )
    context = {
        "snapshot": snapshot,
        "effects": EFFECTS,
        "states": STATES,
        "with_quarantine": with_quarantine,
        **table_context(request, snapshot, found),
    }
    return render(request, "tools/index.html", context)


def shown_effects(request: PageRequest) -> dict[str, str]:
    """Return, by tool, the effects that the posted form was showing."""
    return {key.removeprefix("was."): request.POST.get(key, "") for key in request.POST if key.startswith("was.")}


@page(Right.ADMINISTER, "POST")
def set_effects(request: PageRequest) -> HttpResponse:
    """Preview or save one effect for all the selected tools."""
    names = request.POST.getlist("tool")
    effect = request.POST.get("effect", "")
    if not names or not effect:
        raise RequestError("Tick some tools, and choose an effect for them.")
    changeset = ChangeSet()
    changeset.set_effects(dict.fromkeys(names, "" if effect == "default" else effect), shown_effects(request))
    if "preview" in request.POST:
        return config_edit.preview(request, changeset)
    count = len(config_edit.save(request, changeset).changes)
    return config_edit.redirect_with_drift(request, f"Changed the settings of {count} tool{pluralize(count)}.")


def quarantine_context(snapshot: ConfigSnapshot, row: models.Tool) -> dict[str, Any]:
    """Return the context of `tools/change.html`: a quarantined definition beside the accepted one."""
    before, after = (
        offer and {"definition": offer["definition"]} | {key: value for key, value in offer.items() if value}
        for offer in (row.accepted, row.quarantined)
    )
    return {
        "tool": row,
        "before": before,
        "after": after,
        "sent": operations.change_of(snapshot, row),
        "digest": quarantine.review_digest(row),
        "rejected_at": row.rejection and datetime.fromisoformat(row.rejection["at"]),
        "note_length": quarantine.NOTE_CHARACTERS,
    }


def _history(row: models.Tool) -> list[tuple[models.Manifest, Any, Any]]:
    """Return a tool's newest manifests, each with the content of the one before it and its own."""
    found = list(models.Manifest.objects.filter(tool_key=row.key).order_by("-created_at")[:21])
    pairs = itertools.zip_longest(found[:20], found[1:])
    return [(new, old and catalog_table.comparable(old), catalog_table.comparable(new)) for new, old in pairs]


def _open_sessions(key: str, cursor: str) -> Page[tuple[models.Session, Reason]]:
    """Find the newest open sessions that were granted the tool, each with its reason.

    The search stops at its budget, and gives the cursor from which to continue.
    """
    rows = models.Session.objects.filter(is_open(), **({"id__lt": cursor} if cursor else {})).order_by("-id")
    sessions = list(rows.only("agent", "label", "user", "person", "catalog_id", "created_at")[: SESSIONS_SEARCHED + 1])
    found: list[tuple[models.Session, Reason]] = []
    sizes: dict[str, int] = {}
    for count, session in enumerate(sessions):
        over_budget = session.catalog_id not in sizes and sum(sizes.values()) >= ENTRIES_SEARCHED
        if over_budget or len(found) == SESSIONS_SHOWN or count == SESSIONS_SEARCHED:
            return Page(found, sessions[count - 1].id)
        catalog = catalogs.load(session.catalog_id)
        sizes[session.catalog_id] = len(catalog.entries)
        entry = catalog.by_key.get(key)
        if entry and entry.reason.code != "not_granted":
            found.append((session, entry.reason))
    return Page(found)


@page(Right.READ)
def show(request: PageRequest, name: str) -> HttpResponse:
    """Show a tool's definition, settings, rules, manifests, sessions and recent calls."""
    snapshot = snapshot_store.get_fresh()
    row = tool_lookup.find(name, request.GET.get("key", ""))
    tool = snapshot.tools.get(row.key)
    reasons = previews.by_agent(snapshot, tool) if tool else {}
    for_people = previews.by_agent(snapshot, tool, for_people=True) if tool else {}
    manifest = snapshot_store.manifests([row.manifest_id]).get(row.manifest_id or "")
    gated = row.upstream != "capabilities"
    context = {
        **config_edit.entry_context("tools", row.full_name),
        "row": row,
        "tool": tool,
        "manifest": manifest,
        "endpoint": endpoints.of_manifest(snapshot, manifest),
        "built_in": row.upstream in BUILTIN_GROUPS,
        "gated": gated,
        "unavailable": previews.unavailable_reasons(snapshot).get(row.key),
        "setting": snapshot.settings.get(row.full_name),
        "provenance": tool_provenance.of(snapshot, tool) if tool and gated else None,
        "groups": snapshot.groups_of(tool) if tool else (),
        "excluded_from": [g for g in snapshot.groups_matching(tool) if snapshot.exclusions(g, tool)] if tool else (),
        "rules": [rule for rule in snapshot.rules if gated and globs.any_match(row.full_name, rule.spec.tools)],
        "agents": [
            (agent, why, for_people.get(agent, why)) for agent, why in reasons.items() if why.code != "not_granted"
        ],
        "others": [agent for agent, why in reasons.items() if why.code == "not_granted"],
        "change": tool and row.quarantined and quarantine_context(snapshot, row),
        "pause": snapshot.pause_of(PauseKind.TOOL, row.full_name),
        "history": _history(row),
        "receipts": filters.brief(models.Receipt.objects.filter(tool=row.name)).order_by("-id")[:10],
        "open_sessions": _open_sessions(row.key, request.GET.get("cursor", "")),
    }
    return render(request, "tools/show.html", context)

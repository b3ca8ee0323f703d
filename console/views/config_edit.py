"""Create, edit and remove agents, groups, checks, upstreams and tool settings, with a preview of the outcome."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse

from console.forms import FORMS, EntryForm, HooksUpstreamForm
from console.presenters import catalog_table
from console.templatetags.links import entry_url
from console.views.base import PageRequest, page, redirect_back
from tooling.config import guards, snapshot_store, sources, undone_edits
from tooling.config.apply import Report, is_optional
from tooling.config.changeset import ChangeSet, require_free_name
from tooling.core import config_validation
from tooling.core.catalog import Catalog
from tooling.core.config_schema import KINDS
from tooling.core.diff import EntryChange
from tooling.core.errors import AttemptError, NotFound, RequestError, SignInNeeded
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import ENTRIES, ConfigEntry, DeclaredEntry, Tool
from tooling.sessions import previews
from tooling.upstreams import setup, trials

SHIFTS_SHOWN = 200  # for each agent


def entry_context(kind: str, name: str) -> dict[str, Any]:
    """Return who last changed an entry, how it stands to its file, and whether the console may change it."""
    row = ENTRIES[kind].objects.filter(name=name).first()
    declared = DeclaredEntry.objects.filter(kind=kind, name=name).select_related("source").first()
    host_only = guards.host_only(snapshot_store.get_fresh(), kind, name, row.spec if row else None)
    undone = undone_edits.recent(f"{kind}.{name}", 1)
    return {
        "kind": kind,
        "word": kind.removesuffix("s"),
        "name": name,
        "entry": row,
        "declared": declared,
        "difference": declared and sources.difference(declared, row),
        "undone": next((edit for edit in undone if edit.can_be_restored and edit.is_latest_change), None),
        "host_only": host_only,
        "read_only": host_only or bool(declared and declared.source.locked),
    }


def editable_entry(snapshot: ConfigSnapshot, kind: str, name: str) -> dict[str, Any]:
    """Return an entry's context, or raise if the entry does not exist or the console may not change it.

    A tool, or an upstream's own group, can be edited before it has a stored entry.
    """
    found = entry_context(kind, name)
    implied = {"groups": snapshot.upstreams, "tools": (tool.full_name for tool in snapshot.tools.values())}.get(
        kind, ()
    )
    if found["entry"] is None and name not in implied:
        raise NotFound(f"There is no such {found['word']} to change.")
    guards.require_changeable(snapshot, kind, name, found["entry"] and found["entry"].spec)
    return found | {"resets": is_optional(snapshot, kind, name)}


def shown_version(request: PageRequest) -> int:
    """Return the version of the entry that the posted form was showing."""
    text = request.POST.get("version", "")
    if not (text.isdecimal() and len(text) < 10):
        raise RequestError("The form does not say which version it shows. Reload its page and try again.")
    return int(text)


def redirect_with_drift(request: PageRequest, message: str, to: str = "", **only: str) -> HttpResponse:
    """Finish a change to what sessions see. Its message links to those with drift, which `only` narrows."""
    messages.success(request, message, extra_tags=reverse("sessions-list", query={"drift": "yes", **only}))
    return redirect_back(request, to=to)


def _drift_filter(kind: str, name: str) -> dict[str, str]:
    """Return the filter of the sessions list that selects those which an entry bears on."""
    return {} if kind == "groups" else {kind.removesuffix("s"): name}


def _warnings(report: Report) -> list[str]:
    """Return the configuration warnings about the entries that a change touches."""
    warnings = config_validation.warnings(report.after)
    return [text for change in report.changes for text in warnings.get(f"{change.kind}.{change.name}", ())]


def save(request: PageRequest, changeset: ChangeSet) -> Report:
    """Apply a change set, and queue its first warnings as messages."""
    report = changeset.apply(request.user.username)
    warn(request, report)
    return report


def warn(request: PageRequest, report: Report) -> None:
    """Queue the first warnings about a saved change as messages."""
    for text in (*_warnings(report), *sources.overwrite_warnings(report.changes))[:5]:
        messages.warning(request, text)


def warn_of_files(request: PageRequest, report: Report) -> None:
    """Queue a message for each file that would undo a saved change."""
    for text in sources.overwrite_warnings(report.changes):
        messages.warning(request, text)


class AgentImpact(NamedTuple):
    """How a change would alter the catalog of an agent's next session."""

    agent: str
    before: Catalog
    after: Catalog
    shifts: list[catalog_table.ShiftRow]
    omitted: int


def _effects(report: Report) -> Iterator[tuple[str, Catalog, Catalog, list[EntryChange]]]:
    """Yield a change's effect on each agent's new sessions: twice if it differs for a person and a shared key."""
    shared = {effect[0]: effect for effect in previews.effects(report)}
    personal = {effect[0]: effect for effect in previews.effects(report, for_people=True)}
    for agent in sorted({*shared, *personal}):
        if shared.get(agent) == personal.get(agent) or not (
            agent in report.after.agents and report.after.agents[agent].people
        ):
            yield shared[agent]
            continue
        for found, whose in ((personal, "for a person who has all of its groups"), (shared, "on a shared key")):
            if agent in found:
                yield f"{agent}, {whose}", *found[agent][1:]


def _preview_context(
    request: PageRequest, changeset: ChangeSet, already_warned: tuple[str, str] | None
) -> dict[str, Any]:
    """Dry-run a change set, and return the context of `catalog/preview.html`.

    `already_warned` is the kind and name of the entry whose file the surrounding page already warns about.
    """
    report = changeset.apply(request.user.username, dry_run=True)
    others = [change for change in report.changes if (change.kind, change.name) != already_warned]
    impacts = [
        AgentImpact(agent, before, after, catalog_table.shift_rows(shifts[:SHIFTS_SHOWN]), len(shifts[SHIFTS_SHOWN:]))
        for agent, before, after, shifts in _effects(report)
    ]
    return {"report": report, "warnings": _warnings(report) + sources.overwrite_warnings(others), "effects": impacts}


def _render_result(request: PageRequest, part: str, context: dict[str, Any]) -> HttpResponse:
    """Render a result as a fragment, or as a page without htmx. The form may hold secrets, so it is left out."""
    return render(request, part if request.htmx else "catalog/answer.html", context | {"part": part})


def preview(request: PageRequest, changeset: ChangeSet, already_warned: tuple[str, str] | None = None) -> HttpResponse:
    """Show what a change set would do, without saving it."""
    return _render_result(request, "catalog/preview.html", _preview_context(request, changeset, already_warned))


def _test_connection(request: PageRequest, form: EntryForm, name: str) -> HttpResponse:
    """Connect to the upstream that the form describes and list its tools, without saving it."""
    entry, actor = form.values(), request.user.username
    context: dict[str, Any]
    try:
        if name:
            changeset = ChangeSet()
            changeset.change("upstreams", name, entry, form.cleaned_data["version"])
            context = {"trial": trials.of_change(changeset.apply(actor, dry_run=True).after, name, actor)}
        else:
            given = {key: value for key, value in entry.items() if value is not None}
            context = {"trial": trials.of_entry(form.cleaned_data["name"], given, actor)}
    except SignInNeeded:
        context = {"sign_in": True}
    except AttemptError as failure:
        context = {"failure": str(failure)}
    return _render_result(request, "upstreams/trial.html", context | {"is_saved": bool(name)})


@page(Right.ADMINISTER, "GET", "POST")
def edit(request: PageRequest, kind: str, name: str = "") -> HttpResponse:
    """Show an entry's form, or preview or save what was posted. With no name, create an entry."""
    snapshot = snapshot_store.get_fresh()
    found: dict[str, Any] = (
        editable_entry(snapshot, kind, name) if name else {"kind": kind, "word": kind.removesuffix("s")}
    )
    row: ConfigEntry | None = found.get("entry")
    stated = row.spec if row else {}
    is_hooks = kind == "upstreams" and bool(stated.get("hooks") if name else (request.POST or request.GET).get("hooks"))
    form_class = HooksUpstreamForm if is_hooks else FORMS[kind]
    defaults = {key: field.default for key, field in KINDS[kind].model_fields.items()}
    spec = defaults | dict.fromkeys(form_class.empty_if_unset) | stated
    posted = request.POST if request.method == "POST" else None
    form = form_class(posted, snapshot, name, spec, row.version if row else 0)
    if posted is None:
        return render(request, "catalog/edit.html", found | {"form": form, "is_hooks": is_hooks})
    if not name:
        require_free_name(kind, posted.get("name", "").strip())
    if "test" in posted and kind == "upstreams" and not is_hooks:
        return _test_connection(request, form, name)
    changeset = ChangeSet()
    if kind == "tools" and "suggested" in posted:  # The button on a tool's page sends no other field.
        changeset.change(kind, name, {"targets": posted.getlist("suggested")}, shown_version(request))
        save(request, changeset)
        return redirect_back(request, "Saved its targets.", entry_url(kind, name))
    values = form.values()
    saved = name or form.cleaned_data["name"]
    changeset.change(kind, saved, values, form.cleaned_data["version"] if name else 0)
    if "preview" in posted:
        return preview(request, changeset, (kind, name))
    report = save(request, changeset)
    to = entry_url(kind, saved)
    if kind == "upstreams":
        setup.sync(saved, request.user.username)
        if not name:
            to = reverse("upstreams-review", args=[saved])
    if name and report.changes:
        return redirect_with_drift(request, "Saved.", to, **_drift_filter(kind, name))
    return redirect_back(request, "Saved." if report.changes else "Nothing was changed.", to)


@page(Right.ADMINISTER, "GET", "POST")
def remove(request: PageRequest, kind: str, name: str) -> HttpResponse:
    """Ask for confirmation, then preview or carry out the removal of an entry.

    For a tool or an upstream's own group, that resets its settings.
    """
    found = editable_entry(snapshot_store.get_fresh(), kind, name)
    changeset = ChangeSet()
    if request.method != "POST":
        changeset.remove(kind, name)  # This raises if the entry cannot be removed.
        return render(request, "catalog/remove.html", found)
    changeset.remove(kind, name, shown_version(request))
    if "preview" in request.POST:  # A dry run takes the write lock, so it needs a POST.
        return preview(request, changeset, (kind, name))
    save(request, changeset)
    if found["resets"]:
        exists = kind == "groups" or Tool.objects.filter(full_name=name).exclude(name="").exists()
        to = entry_url(kind, name) if exists else reverse("tools-list")
        return redirect_with_drift(request, f"Reset {name} to its defaults.", to, **_drift_filter(kind, name))
    return redirect_with_drift(request, f"Removed [{kind}.{name}].", reverse(f"{kind}-list"))

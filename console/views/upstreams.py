"""Upstreams: each one's state, its quarantined changes, the review of its tools, and signing in to it."""

from collections import Counter
from datetime import datetime
from typing import Any

from django.conf import settings
from django.http import HttpResponse
from django.shortcuts import render
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django_htmx.http import HttpResponseClientRedirect

from console.forms import EFFECTS
from console.presenters import operations, paging, states
from console.templatetags.links import entry_url
from console.views import config_edit, connections, tools
from console.views.base import PageRequest, page, redirect_back
from tooling import models
from tooling.config import changeset, quarantine, snapshot_store
from tooling.core.errors import Conflict, Forbidden, NotFound
from tooling.core.roles import Right
from tooling.core.snapshot import ConfigSnapshot, PauseKind, Tool, upstream_check
from tooling.models.config import InstructionsPin
from tooling.upstreams import setup


def _upstream_context(snapshot: ConfigSnapshot, name: str) -> dict[str, Any]:
    """Describe an upstream's settings, state and pause, or raise if there is no such upstream."""
    if name not in snapshot.upstreams:
        raise NotFound("There is no such upstream. If it was removed, the audit log says when, and by whom.")
    state, tone = states.of_upstream(snapshot, name)
    spec = snapshot.upstreams[name]
    pause = snapshot.pause_of(PauseKind.UPSTREAM, name)
    return {"name": name, "spec": spec, "state": state, "tone": tone, "pause": pause}


def _tools(snapshot: ConfigSnapshot, name: str) -> list[Tool]:
    return sorted((tool for tool in snapshot.tools.values() if tool.upstream == name), key=lambda tool: tool.name)


def _verdict(name: str) -> models.Verdict | None:
    return models.Verdict.objects.filter(name=upstream_check(name)).first()


def _instructions_context(row: InstructionsPin) -> dict[str, Any]:
    """Return the context of `upstreams/instructions_change.html`: quarantined instructions beside the accepted ones."""
    return {
        "pin": row,
        "digest": quarantine.review_digest(row),
        "rejected_at": row.rejection and datetime.fromisoformat(row.rejection["at"]),
        "note_length": quarantine.NOTE_CHARACTERS,
    }


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the upstreams, with their state and their numbers of tools."""
    snapshot = snapshot_store.get_fresh()
    sizes = Counter(tool.upstream for tool in snapshot.tools.values())
    quarantined = Counter(tool.upstream for tool in snapshot.tools.values() if tool.quarantined)
    quarantined.update(snapshot.quarantined_instructions)
    synced = dict(models.Upstream.objects.values_list("name", "synced_at"))
    errors = dict(models.Verdict.objects.exclude(last_error="").values_list("name", "last_error"))
    rows = paging.by_number(request, list(snapshot.upstreams))
    found = [
        _upstream_context(snapshot, name)
        | {
            "size": sizes[name],
            "quarantined": quarantined[name],
            "synced": synced.get(name),
            "error": errors.get(upstream_check(name)),
        }
        for name in rows
    ]
    return render(request, "upstreams/index.html", {"rows": rows, "upstreams": found})


@page(Right.READ)
def show(request: PageRequest, name: str) -> HttpResponse:
    """Show an upstream's state, settings and tools."""
    snapshot = snapshot_store.get_fresh()
    offered = _tools(snapshot, name)
    groups = {name, *(group for tool in offered for group in snapshot.groups_of(tool))}
    context = {
        **_upstream_context(snapshot, name),
        **config_edit.entry_context("upstreams", name),
        **tools.table_context(request, snapshot, offered),
        "verdict": _verdict(name),
        "servers": operations.servers(snapshot, name),
        "unsupported": sum(bool(tool.manifest and "unsupported" in tool.manifest.binding) for tool in offered),
        "offer": snapshot.offers.get(name),
        "quarantined": sum(tool.quarantined for tool in offered),
        "instructions_wait": name in snapshot.quarantined_instructions,
        "rejected": sum(bool(tool.rejected_by) for tool in offered) + (name in snapshot.rejected_instructions),
        "agents": [agent for agent, spec in snapshot.agents.items() if groups.intersection(spec.groups)],
    }
    return render(request, "upstreams/show.html", context)


@page(Right.READ)
def changes(request: PageRequest, name: str) -> HttpResponse:
    """Show an upstream's waiting changes or, with `?rejected=yes`, its rejected ones, each as a difference."""
    snapshot = snapshot_store.get_fresh()
    offered = _tools(snapshot, name)
    waiting = [tool.key for tool in offered if tool.quarantined]
    rejected = [tool.key for tool in offered if tool.rejected_by]
    shows_rejected = request.GET.get("rejected") == "yes"
    rows = paging.by_number(request, rejected if shows_rejected else waiting, 25)
    quarantined = models.Tool.objects.filter(key__in=list(rows), quarantined__isnull=False).order_by("name")
    pins = quarantine.changed_instructions().filter(upstream=name, rejection__isnull=not shows_rejected)
    context = _upstream_context(snapshot, name)
    may_share_a_server = snapshot.upstreams[name].openapi and len(waiting) > 1 and not shows_rejected
    context |= {
        "rows": rows,
        "server_changes": quarantine.server_changes(name) if may_share_a_server else [],
        "waiting": len(waiting) + (name in snapshot.quarantined_instructions),
        "rejected": len(rejected) + (name in snapshot.rejected_instructions),
        "shows_rejected": shows_rejected,
        "changes": [
            *map(_instructions_context, pins),
            *(tools.quarantine_context(snapshot, row) for row in quarantined),
        ],
    }
    return render(request, "upstreams/changes.html", context)


@page(Right.ADMINISTER, "POST")
def accept(request: PageRequest, name: str) -> HttpResponse:
    """Accept the quarantined changes that the page showed."""
    if server_change := request.POST.get("server_change"):
        count = quarantine.accept_server_change(name, server_change, request.user.username)
    else:
        count = quarantine.accept(name, request.POST.getlist("shown"), request.user.username)
    return config_edit.redirect_with_drift(request, f"Accepted {count} change{pluralize(count)}.", upstream=name)


@page(Right.ADMINISTER, "POST")
def reject(request: PageRequest, name: str) -> HttpResponse:
    """Reject the quarantined change that the page showed."""
    note = request.POST.get("note", "").strip()
    row = quarantine.reject(name, request.POST.get("shown", ""), request.user.username, note)
    if isinstance(row, InstructionsPin):
        return redirect_back(request, f"Rejected the new instructions of {name}. Agents do not get them.")
    return redirect_back(request, f"Rejected the change of {row.name}. The tool stays unusable.")


@page(Right.ADMINISTER, "GET", "POST")
def review(request: PageRequest, name: str) -> HttpResponse:
    """Set the effects of an upstream's tools and grant it to agents, in one change."""
    snapshot = snapshot_store.get_fresh()
    context = _upstream_context(snapshot, name)
    offered = [tool for tool in _tools(snapshot, name) if tool.manifest]
    if request.method != "POST":
        context |= {"rows": paging.by_number(request, offered, 200), "effects": EFFECTS, "verdict": _verdict(name)}
        context["servers"] = operations.servers(snapshot, name)
        return render(request, "upstreams/review.html", context | {"agents": snapshot.agents.items()})
    edits = changeset.ChangeSet()
    # Only what the admin changed is written, so that a tool left alone goes on following its upstream.
    chosen = {tool.name: request.POST.get(f"effect.{tool.name}") for tool in offered}
    shown = tools.shown_effects(request)
    edits.set_effects({n: effect for n, effect in chosen.items() if effect and effect != shown.get(n)}, shown)
    edits.grant(name, request.POST.getlist("agent"))
    if "preview" in request.POST:
        return config_edit.preview(request, edits)
    config_edit.save(request, edits)
    return config_edit.redirect_with_drift(request, "Saved.", entry_url("upstreams", name), upstream=name)


@page(Right.ADMINISTER, "POST")
def sign_in(request: PageRequest, name: str) -> HttpResponse:
    """Start an OAuth sign-in to an upstream.

    The `form-action` policy forbids a form to redirect to another site, so htmx navigates there, or else a link does.
    """
    url = setup.start_sign_in(name, request.user.username, connections.login_digest(request))
    request.session["signing_in"] = name
    request.session.pop(connections.SIGN_IN_KEY, None)
    if request.htmx:
        return HttpResponseClientRedirect(url)
    return render(request, "connections/leave.html", {"name": name, "url": url})


@page(Right.OWN)
def sign_in_callback(request: PageRequest, issuer_hash: str) -> HttpResponse:
    """Finish a person's or an upstream's OAuth sign-in. After an upstream's first, go on to the review of its tools."""
    name = request.session.pop("signing_in", None)
    if connections.SIGN_IN_KEY in request.session:
        return connections.finish_sign_in(request)
    if Right.ADMINISTER not in request.user.rights:
        url = settings.PUBLIC_URL + reverse("connections-list")
        raise Forbidden(f"No sign-in is under way in this login, so nothing was connected. Start again from {url}")
    if name is None:
        url = settings.PUBLIC_URL + reverse("upstreams-list")
        raise Conflict(f"No sign-in is under way in this login. Start again from {url}")
    first = name not in snapshot_store.get_fresh().offers
    callback_url = settings.PUBLIC_URL + request.get_full_path()
    setup.finish_sign_in(name, request.user.username, connections.login_digest(request), callback_url)
    return redirect_back(
        request, "Signed in.", reverse("upstreams-review" if first else "upstreams-detail", args=[name])
    )

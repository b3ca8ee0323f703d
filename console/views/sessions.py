"""Sessions: which tools each one sees and why, at any revision, and what a refresh would change."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import render
from django.template.defaultfilters import pluralize
from django.urls import reverse

from console import filters
from console.forms import MomentField, validated
from console.presenters import catalog_table, paging, provenance, session_lookup
from console.views.base import PageRequest, page, redirect_back
from tooling import approvals, sessions
from tooling.accounts import ownership
from tooling.config import snapshot_store
from tooling.core import diff, jsontext, providers
from tooling.core.catalog import Catalog
from tooling.core.errors import RequestError
from tooling.core.roles import Right
from tooling.models import Session
from tooling.operations import pauses
from tooling.sessions import catalogs, drifted, previews

DRIFT_SHOWN = 30  # on the session's own page


def _moment_field(label: str, *, is_end: bool = False) -> MomentField:
    widget = forms.DateTimeInput({"type": "datetime-local", "step": "1"}, "%Y-%m-%dT%H:%M:%S")
    return MomentField(label=label, required=False, widget=widget, is_end=is_end)


class SessionFilters(forms.Form):
    """The filters of the list of sessions."""

    agent = forms.CharField(required=False, widget=forms.TextInput({"list": "agents"}))
    person = forms.CharField(required=False)
    user = forms.CharField(label="End user", required=False, strip=False)
    state = forms.ChoiceField(required=False, choices=[("", "Any"), ("open", "Open"), ("ended", "Ended")])
    drift = forms.ChoiceField(required=False, choices=[("", "Any"), ("yes", "Drifted")])
    since = _moment_field("Opened from")
    until = _moment_field("Opened before", is_end=True)
    parent = forms.CharField(required=False, widget=forms.HiddenInput)
    # What the drift must be about.
    tool = forms.CharField(required=False, widget=forms.HiddenInput)
    upstream = forms.CharField(required=False, widget=forms.HiddenInput)
    check = forms.CharField(required=False, widget=forms.HiddenInput)


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List sessions, newest first."""
    form = SessionFilters(request.GET)
    wanted = session_lookup.resolved(validated(form))
    finder = drifted.DriftFinder()
    rows = session_lookup.newest(wanted, request.GET.get("cursor", ""), paging.SIZE, finder)
    drifts = {row.id: finder.of(row) for row in rows if row.status == "open"}
    for row in rows:
        vars(row)["drift"] = drifts[row.id] if row.id in drifts and drifts[row.id].changes else None
    context = {
        "sessions": rows,
        "about": session_lookup.drift_topics(wanted) if wanted["drift"] else {},
        "any_drift": any(drift.changes for drift in drifts.values()),
        "form": SessionFilters(initial=wanted),
        "filtered": any(wanted.values()),
        "agents": snapshot_store.get_fresh().agents,
    }
    return render(request, "sessions/index.html", context)


def _drift_context(session: Session, catalog: Catalog) -> dict[str, Any]:
    """Describe what a refresh would change. The result is empty if it would change nothing."""
    fresh = sessions.preview(session)
    if fresh.id == catalog.id:
        return {}
    shifts = [shift for shift in diff.entry_changes(catalog, fresh) if shift.kind != "reason"]
    return {
        "fresh": fresh,
        "drift": catalog_table.shift_rows(shifts[:DRIFT_SHOWN]),
        "drift_is_cut": len(shifts) > DRIFT_SHOWN,
        "drift_count": len(shifts),
        "drifted": {shift.name for shift in shifts},
    }


@page(Right.READ)
def show(request: PageRequest, id: str) -> HttpResponse:
    """Show every tool of a session's catalog with its reason, at one revision."""
    session = sessions.load(id)
    revision = session_lookup.revision(session, request.GET.get("revision"))
    catalog = catalogs.load(revision.catalog_id)
    live = revision.number == session.revision and session.status == "open"
    context = {
        "session": session,
        "revision": revision,
        "revisions": session.revisions.filter(number__lte=revision.number + 3).order_by("-number")[:8],
        "inactive": set(catalog.groups) - set(sessions.active_groups(session, listed_only=True)) if live else (),
        "receipts": filters.brief(session.receipts.all()).order_by("-id")[:10],
        "children": session_lookup.with_counts().filter(parent=session).order_by("-id")[:10],
        "conversations": session_lookup.with_counts().filter(conversation__listing_session_id=id).order_by("-id")[:20],
        "grants": session.grants.in_force().order_by("-id"),
        "labels": provenance.labels_of(session),
        "refused_now": previews.refused_now(snapshot_store.get_fresh(), session, catalog) if live else (),
        **catalog_table.table_context(request, catalog),
        **(_drift_context(session, catalog) if live else {}),
    }
    return render(request, "sessions/show.html", context)


@page(Right.READ)
def served(request: PageRequest, id: str) -> HttpResponse:
    """Show or download the tool list exactly as the agent received it, in one provider's format."""
    session = sessions.load(id)
    revision = session_lookup.revision(session, request.GET.get("revision"))
    format = request.GET.get("format") or "mcp"
    if format not in providers.FORMATS:
        raise RequestError(f"There is no such format. Use one of {', '.join(providers.FORMATS)}.")
    catalog = catalogs.load(revision.catalog_id)
    if "download" in request.GET:
        tools = catalogs.served(catalog) if format == "mcp" else catalogs.exported(catalogs.served(catalog), format)
        name = f'attachment; filename="{session.id}-{revision.number}-{format}.json"'
        return HttpResponse(b'{"tools":%b}' % tools, "application/json", headers={"Content-Disposition": name})
    rows = paging.by_number(request, catalog.listed, 50)
    shown = []
    for entry, definition in zip(rows, catalogs.definitions(list(rows)), strict=True):
        sent = providers.export(format, [definition])[0]
        shown.append(
            (entry, definition.get("description") or "", sent, catalog_table.tokens(len(jsontext.encode(sent))))
        )
    context = {"session": session, "revision": revision, "format": format, "formats": providers.FORMATS}
    return render(request, "sessions/served.html", context | {"rows": rows, "tools": shown})


def _comparison_context(request: PageRequest, before: Catalog, after: Catalog) -> dict[str, Any]:
    """Return one page of the differences between two catalogs."""
    rows = paging.by_number(request, diff.entry_changes(before, after), 200)
    return {"rows": rows, "shifts": catalog_table.shift_rows(rows), "before": before, "after": after}


@page(Right.READ)
def revision_diff(request: PageRequest, id: str) -> HttpResponse:
    """Compare a revision with `against`: another revision's number or another session's id.

    By default, compare it with the revision before.
    """
    session = sessions.load(id)
    revision = session_lookup.revision(session, request.GET.get("revision"))
    against, other = session_lookup.compared_with(session, revision, request.GET.get("against", ""))
    context = {
        "session": session,
        "revision": revision,
        "other": other,
        "against": against,
        "siblings": Session.objects.filter(agent=session.agent).exclude(id=id).order_by("-id")[:10],
        **_comparison_context(request, catalogs.load(other.catalog_id), catalogs.load(revision.catalog_id)),
    }
    return render(request, "sessions/diff.html", context)


@page(Right.READ)
def drift(request: PageRequest, id: str) -> HttpResponse:
    """Show everything that a refresh would change."""
    session = sessions.load(id)
    fresh = sessions.preview(session)
    context = {
        "session": session,
        "fresh": fresh,
        **_comparison_context(request, catalogs.load(session.catalog_id), fresh),
    }
    return render(request, "sessions/drift.html", context)


@page(Right.OPERATE, "POST")
def refresh(request: PageRequest, id: str) -> HttpResponse:
    """Refresh a session, unless the new catalog differs from the one that the page previewed."""
    session = sessions.refresh(sessions.load(id), request.user.username, shown=request.POST.get("shown", ""))
    return redirect_back(
        request, f"Refreshed. The session is at revision {session.revision}.", reverse("sessions-detail", args=[id])
    )


@page(Right.OPERATE, "POST")
def refresh_many(request: PageRequest) -> HttpResponse:
    """Refresh the ticked sessions, leaving out any whose drift has changed since the list was shown."""
    ticked = (value.partition(" ") for value in request.POST.getlist("session")[: paging.SIZE])
    shown = {session_id: catalog_id for session_id, _, catalog_id in ticked}
    if not shown:
        raise RequestError("Tick the sessions to refresh.")
    count = len(drifted.refresh_many(shown, request.user.username))
    if left := len(shown) - count:
        messages.warning(request, f"{left} had ended or changed again, and {pluralize(left, 'was,were')} left alone.")
    return redirect_back(request, f"Refreshed {count} session{pluralize(count)}." if count else "")


@page(Right.OPERATE, "POST")
def activate(request: PageRequest, id: str) -> HttpResponse:
    """Activate one of a session's groups."""
    group = request.POST.get("group", "")
    sessions.activate_by_hand(sessions.load(id), group, request.user.username)
    return redirect_back(request, f"The group {group} is active.", reverse("sessions-detail", args=[id]))


@page(Right.OWN, "POST")
def end(request: PageRequest, id: str) -> HttpResponse:
    """End a session and its children. Any but one's own needs an operator."""
    session = sessions.load(id)
    ownership.require_session(request.user, Right.OPERATE, session)
    pauses.end_session(session, request.user.username)
    return redirect_back(request, "The session has ended.", _after_change(request, id))


def _after_change(request: PageRequest, id: str) -> str:
    """Return the session's page, or the user's own if the form was there."""
    is_own_page = request.POST.get("own") or Right.READ not in request.user.rights
    return reverse("me") if is_own_page else reverse("sessions-detail", args=[id])


@page(Right.OWN, "POST")
def revoke_grant(request: PageRequest, id: str, number: int) -> HttpResponse:
    """Withdraw an "allow for this session" before it lapses."""
    session = sessions.load(id)
    ownership.require_session(request.user, Right.RECONCILE, session)
    grant = session_lookup.grant(session, number)
    approvals.revoke_grant(grant, request.user)
    return redirect_back(request, f"Revoked. Calls of {grant.tool} ask again.", _after_change(request, id))

"""Agents: what each is granted, what its next session would see, its keys, and how to connect it."""

from typing import Any

from django import forms
from django.db.models import Count, F, Max, Q
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from console.forms import validated
from console.presenters import call_outlook, catalog_table, paging
from console.presenters.session_lookup import with_counts
from console.templatetags.links import mcp_url
from console.views import config_edit
from console.views.base import PageRequest, page
from tooling.accounts import credentials
from tooling.config import snapshot_store
from tooling.core import limits, visibility
from tooling.core.client_configs import snippets
from tooling.core.errors import NotFound
from tooling.core.roles import Right
from tooling.core.snapshot import PauseKind
from tooling.models import Credential
from tooling.models.accounts import CredentialKind
from tooling.sessions import previews


class KeyForm(forms.Form):
    """The label and expiry of a new key."""

    label = forms.CharField(
        required=False,
        max_length=limits.LABEL_CHARACTERS,
        widget=forms.TextInput({"placeholder": "Where it will be used"}),
    )
    days = forms.TypedChoiceField(
        label="Expires",
        required=False,
        coerce=int,
        choices=[("", "Never"), (1, "In a day"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year")],
    )


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List the agents, with their groups and the use of their keys."""
    snapshot = snapshot_store.get_fresh()
    is_valid = Q(revoked_at=None) & (Q(expires_at=None) | Q(expires_at__gt=timezone.now()))
    keys = Credential.objects.filter(kind=CredentialKind.AGENT).values("agent")
    uses = {row["agent"]: row for row in keys.annotate(count=Count("id", filter=is_valid), last=Max("last_used_at"))}
    rows = paging.by_number(request, list(snapshot.agents))
    agents = [(name, snapshot.agents[name], uses.get(name), snapshot.pause_of(PauseKind.AGENT, name)) for name in rows]
    return render(request, "agents/index.html", {"rows": rows, "agents": agents})


def _connect_context(name: str, key: str = "") -> dict[str, Any]:
    """Return the context of `agents/connect.html`. `key` is one that was just issued."""
    url = mcp_url()
    keys = Credential.objects.filter(kind=CredentialKind.AGENT, agent=name).select_related("person", "sign_in")
    return {
        "name": name,
        "credentials": keys.order_by(F("revoked_at").desc(nulls_first=True), F("person").asc(nulls_first=True), "-id")[
            :200
        ],
        "key": key,
        "key_form": KeyForm(),
        "mcp_url": url,
        "setups": {client: snippets.snippet(client, url, key or "YOUR_KEY") for client in snippets.CLIENTS},
    }


def _render_agent(request: PageRequest, name: str, key: str = "") -> HttpResponse:
    """Render an agent's page, with `key` if one was just issued."""
    snapshot = snapshot_store.get_fresh()
    if name not in snapshot.agents:
        raise NotFound("There is no such agent. If it was removed, its sessions and receipts remain.")
    person = call_outlook.person_named(request.GET.get("person", "").strip())
    context = {
        **config_edit.entry_context("agents", name),
        **catalog_table.table_context(request, previews.new_session(snapshot, name, person)),
        "person": person.name,
        "person_reason": visibility.person_reason(snapshot, name, person),
        **_connect_context(name, key),
        "spec": snapshot.agents[name],
        "pause": snapshot.pause_of(PauseKind.AGENT, name),
        "rules": [rule for rule in snapshot.rules if rule.covers(name)],
        "sessions": with_counts().filter(agent=name).order_by("-id")[:5],
    }
    return render(request, "agents/show.html", context)


@page(Right.READ)
def show(request: PageRequest, name: str) -> HttpResponse:
    """Show an agent's settings, keys and sessions, and the catalog that a new session would get."""
    return _render_agent(request, name)


@page(Right.ADMINISTER, "POST")
def make_key(request: PageRequest, name: str) -> HttpResponse:
    """Issue a key for an agent. This response is the only place where the key is ever shown."""
    values = validated(KeyForm(request.POST))
    key = credentials.issue(
        CredentialKind.AGENT,
        name,
        request.user.username,
        label=values["label"],
        expires_at=credentials.expiry(values["days"]),
    )
    return (
        render(request, "agents/connect.html", _connect_context(name, key))
        if request.htmx
        else _render_agent(request, name, key)
    )

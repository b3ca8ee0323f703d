"""A person's own page: the calls that wait for them, and their sessions, receipts, keys and clients."""

from typing import Any

from django.db.models import Prefetch
from django.http import HttpResponse
from django.shortcuts import render
from django_htmx.http import push_url

from console import filters
from console.forms import validated
from console.presenters import paging, session_lookup
from console.templatetags.links import mcp_url
from console.views import inbox
from console.views.agents import KeyForm
from console.views.base import PageRequest, page
from tooling import approvals
from tooling.accounts import credentials, sign_ins
from tooling.approvals import eligibility
from tooling.config import snapshot_store
from tooling.core.client_configs import snippets
from tooling.core.errors import RequestError
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.models import Grant, Person, Receipt, Session
from tooling.models.accounts import CredentialKind
from tooling.models.sessions import is_open

CARDS = 20  # of held calls, and of unknown outcomes
RECENT = 10
KEYS = 200


def _waiting(person: Person, *, in_brief: bool) -> dict[str, Any]:
    """Return the person's oldest held calls and unknown outcomes, each with whether they may decide it."""
    own = Receipt.objects.filter(person=person.username).order_by("id")
    own = own.defer("arguments", "result") if in_brief else own
    held, unknown = (list(own.filter(state=state)[: CARDS + 1]) for state in (State.HELD, State.UNKNOWN))
    return {
        "held": [(call, approvals.waits_for(call.approval, person)) for call in held[:CARDS]],
        "unknown": [(call, eligibility.may_reconcile(call, person)) for call in unknown[:CARDS]],
        "more_wait": max(len(held), len(unknown)) > CARDS,
        "listed": ",".join(f"{call.id}.{call.step}" for call in (*held, *unknown)),
    }


def _sessions(person: Person, cursor: str, size: int, *, only_open: bool) -> paging.Page[Session]:
    found = Session.objects.filter(session_lookup.of_person(person.username))
    found = found.select_related("credential__person", "conversation")
    found = found.prefetch_related(Prefetch("grants", Grant.objects.in_force()))
    return paging.newest_first(found.filter(is_open()) if only_open else found, cursor, size)


def _receipts(person: Person, cursor: str, size: int) -> paging.Page[Receipt]:
    return paging.newest_first(filters.brief(Receipt.objects.filter(person=person.username)), cursor, size)


@page(Right.OWN)
def show(request: PageRequest) -> HttpResponse:
    """Show the page. With `?listed=`, answer its poll: say so if other calls wait than the ones that it shows."""
    person = request.user
    approvals.refuse_held_without_key()
    is_poll = bool(request.htmx) and "listed" in request.GET
    waiting = _waiting(person, in_brief=is_poll)
    if is_poll:
        return (
            HttpResponse(status=204)
            if request.GET["listed"] == waiting["listed"]
            else render(request, "me/changed.html")
        )
    snapshot = snapshot_store.get_fresh()
    keys = credentials.listed(ended=False).filter(person=person, kind=CredentialKind.AGENT, sign_in=None)
    context = {
        "held": [(inbox.request_context(call, person), is_yours) for call, is_yours in waiting["held"]],
        "sessions": _sessions(person, "", RECENT, only_open=True),
        "receipts": _receipts(person, "", RECENT),
        "credentials": keys.select_related("sign_in").order_by("-id")[:KEYS],
        "clients": sign_ins.clients_of(person),
        "agents": credentials.agents_of(snapshot, person),
        "key_form": KeyForm(),
        "mcp_url": mcp_url(),
        "own_pause": snapshot.paused_people.get(person.username),
    }
    return render(request, "me/page.html", waiting | context)


@page(Right.OWN)
def sessions(request: PageRequest) -> HttpResponse:
    """List the person's sessions, newest first."""
    rows = _sessions(request.user, request.GET.get("cursor", ""), paging.SIZE, only_open=False)
    return render(request, "me/sessions.html", {"sessions": rows})


@page(Right.OWN)
def receipts(request: PageRequest) -> HttpResponse:
    """List the person's receipts, newest first."""
    rows = _receipts(request.user, request.GET.get("cursor", ""), paging.SIZE)
    return render(request, "me/receipts.html", {"receipts": rows})


@page(Right.OWN, "POST")
def make_key(request: PageRequest) -> HttpResponse:
    """Issue a personal key. This response is the only place where it is ever shown."""
    values = validated(KeyForm(request.POST))
    agent, name = request.POST.get("agent", ""), request.user.username
    if agent not in credentials.agents_of(snapshot_store.get_fresh(), request.user):
        raise RequestError("You may not act as that agent. Reload the page, and choose one of those that it lists.")
    expires_at = credentials.expiry(values["days"])
    key = credentials.issue(CredentialKind.AGENT, agent, name, label=values["label"], expires_at=expires_at, user=name)
    url = mcp_url()
    setups = {client: snippets.snippet(client, url, key) for client in snippets.CLIENTS}
    context = {"agent": agent, "key": key, "mcp_url": url, "setups": setups}
    return push_url(render(request, "me/key.html", context), False)

"""The held calls, oldest first, and the decisions on them."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse, JsonResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import reverse
from django_htmx.http import push_url, trigger_client_event

from console import filters
from console.presenters import held_calls, operations, paging
from console.presenters.provenance import CallBackground
from console.views.base import PageRequest, page, redirect_back
from tooling import approvals
from tooling.accounts import ownership
from tooling.approvals import eligibility
from tooling.config import snapshot_store
from tooling.core import ids, jsontext, rules
from tooling.core.errors import Conflict, RequestError
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.models import Person, Receipt
from tooling.models.ledger import Via
from tooling.models.sessions import GRANT_MINUTES

ROWS = 50
LOOK_AHEAD = 2000  # the most held calls to search for one that waits for this person
RECENT_CALLS = 6


def request_context(receipt: Receipt, person: Person) -> dict[str, Any]:
    """Return what a person needs in order to decide a call, in the inbox or on its receipt's page."""
    ending = approvals.ending(receipt)
    approval = receipt.approval or {}
    snapshot = snapshot_store.get_fresh()
    live = {(rule.name, rule.version): rule.spec for rule in snapshot.rules}
    votes = approval.get("votes", [])
    needs = [
        need
        | {
            "spec": live.get((need["rule"], need["version"])),
            "votes": sum(rules.may_vote(need, vote["by"], vote["groups"]) for vote in votes),
        }
        for need in approval.get("needs", ())
    ]
    manifest = snapshot_store.manifests([receipt.manifest_id]).get(receipt.manifest_id)
    others = Receipt.objects.filter(session=receipt.session_id).exclude(id=receipt.id).order_by("-id")
    return {
        "receipt": receipt,
        "ending": ending,
        "manifest": manifest,
        "endpoint": operations.request_of(snapshot, manifest, receipt),
        "background": CallBackground(snapshot, receipt),
        "needs": needs,
        "votes": votes,
        "voted": any(vote["by"] == person.username for vote in votes),
        "choices": set() if ending else approvals.choices(receipt, person),
        "is_own": receipt.person == person.username,
        "may_reconcile": eligibility.may_reconcile(receipt, person),
        "grant_minutes": GRANT_MINUTES,
        "is_dynamic": receipt.tool_key.startswith("dynamic/"),
        "recent": filters.brief(others)[:RECENT_CALLS],
    }


def _next_for(held: QuerySet[Receipt], person: Person, after: str = "") -> Receipt | None:
    """Return the next call after `after` that waits for this person's vote, wrapping round to the oldest."""
    for part in (held.filter(id__gt=after), held.filter(id__lt=after)):
        for id, approval in list(part.values_list("id", "approval")[:LOOK_AHEAD]):
            if approvals.waits_for(approval, person):
                return Receipt.objects.get(id=id)
    return None


def _inbox_context(held: QuerySet[Receipt], person: Person, current: Receipt | None) -> dict[str, Any]:
    """Return the context of both panes. The list starts at the oldest call, or at `current` if that is further on."""
    oldest = list(held.values_list("id", flat=True)[:ROWS])
    start = current.id if current and len(oldest) == ROWS and current.id > oldest[-1] else ""
    rows = paging.by_cursor(filters.brief(held.filter(id__gte=start)), ROWS, lambda row: row.id, inclusive=True)
    return {
        "rows": [(row, approvals.waits_for(row.approval, person)) for row in rows],
        "has_older": bool(start),
        "beyond": rows.next,
        # If the whole queue is listed, any other id is new. Otherwise only those after the newest are.
        "newest": held.values_list("id", flat=True).last() if start or rows.next else "",
        **(request_context(current, person) if current else {}),
    }


@page(Right.READ)
def inbox(request: PageRequest, id: str = "") -> HttpResponse:
    """Show the queue beside one held call: the one named, or else the first that waits for this user."""
    approvals.refuse_held_without_key()
    held = held_calls.in_inbox(request.user)
    current = approvals.find(id) if id else _next_for(held, request.user) or held.first()
    if current and request.htmx.target == "request":
        return render(request, "inbox/request.html", request_context(current, request.user))
    template = "inbox/panes.html" if request.htmx.target == "inbox" else "inbox/page.html"
    return render(request, template, _inbox_context(held, request.user, current))


@page(Right.OWN)
def updates(request: PageRequest) -> JsonResponse:
    """Tell `inbox.js` what has changed, given the calls that it lists (`row`) and the one it shows (`request`).

    With `idle` it shows none, and is also told whether any call waits for this user.
    """
    approvals.refuse_held_without_key()
    held = held_calls.in_inbox(request.user)
    listed = [id for id in request.GET.getlist("row")[:ROWS] if ids.ID.fullmatch(id)]
    visible = (
        Receipt.objects.all()
        if Right.READ in request.user.rights
        else Receipt.objects.filter(person=request.user.username)
    )
    ended = [row for row in visible.filter(id__in=listed).values("id", "state") if row["state"] != State.HELD]
    answer: Json = {
        "new": held.filter(id__gt=request.GET.get("newest", "")).exclude(id__in=listed).count(),
        "ended": {row["id"]: row["state"] for row in ended},
    }
    if "idle" in request.GET:
        answer["waits_for_you"] = _next_for(held, request.user) is not None
    shown = visible.defer("arguments", "result").filter(id=request.GET.get("request", "")).first()
    if shown and str(shown.step) != request.GET.get("step"):
        context = request_context(shown, request.user)
        stale = context["ending"]
        if not stale and str(shown.version) != request.GET.get("version"):
            stale = f"{shown.approval.get('edit', {}).get('by')} has edited the arguments."
        answer["request"] = {
            "step": shown.step,
            "stale": stale,
            "votes": render_to_string("inbox/votes.html", context, request),
        }
    return JsonResponse(answer)


def _parse_edit(text: str) -> Json:
    """Parse the arguments that an approver typed."""
    try:
        arguments = jsontext.loads(text)
    except ValueError as error:
        raise RequestError(f"The edit is not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise RequestError("The arguments must be a JSON object.")
    return arguments


def _apply_decision(request: PageRequest, id: str) -> Receipt:
    """Record the posted decision, and return the receipt as it is afterwards."""
    form = request.POST
    person = request.user
    choice, note, version = (form.get(key, "") for key in ("choice", "note", "version"))
    if choice == "deny":
        return approvals.deny(id, person, note)
    if choice not in ("approve", "edit", "session", "always") or not version.isdecimal() or len(version) > 9:
        raise RequestError("The form names no choice, or no version of the arguments. Reload the page and try again.")
    if choice == "always":
        return approvals.always_allow(id, person, note=note, version=int(version))
    arguments = _parse_edit(form.get("arguments", "")) if choice == "edit" else None
    return approvals.approve(
        id, person, note=note, version=int(version), arguments=arguments, for_session=choice == "session"
    )


@page(Right.OWN, "POST")
def decide(request: PageRequest, id: str) -> HttpResponse:
    """Approve or deny a call, then show its receipt or, in the inbox, the next call."""
    ownership.require_receipt(request.user, Right.APPROVE, approvals.find(id))
    receipt = _apply_decision(request, id)
    if receipt.state == State.REFUSED:
        raise Conflict(f"The call may no longer run, so it was refused. {receipt.error_message}")
    lasting = {
        "session": f", and allowed it in this session with any arguments for {GRANT_MINUTES} minutes",
        "always": ", and wrote a rule that allows it",
    }
    done = {
        State.QUEUED: f"Approved {receipt.tool}{lasting.get(request.POST['choice'], '')}.",
        State.HELD: f"Your vote for {receipt.tool} is in. It waits for other people.",
        State.DENIED: f"Denied {receipt.tool}.",
    }[State(receipt.state)]
    if receipt.state == State.QUEUED and receipt.via == Via.HOOK:
        done += " Its hook starts it, or else the agent's retry within 15 minutes."
    if request.POST.get("own"):
        return redirect_back(request, done, reverse("me"))
    if not request.POST.get("advance") or Right.READ not in request.user.rights:
        return redirect_back(request, done, reverse("receipts-detail", args=[id]))
    held = held_calls.in_inbox(request.user)
    following = _next_for(held, request.user, after=id)
    address = reverse("inbox-detail", args=[following.id]) if following else reverse("inbox")
    if not request.htmx:
        return redirect_back(request, done, address)
    panes = render(request, "inbox/panes.html", _inbox_context(held, request.user, following) | {"done": done})
    return trigger_client_event(push_url(panes, address), "recount")

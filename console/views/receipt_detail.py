"""One receipt: request beside response, its contract, and a time axis drawn from its events."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django_htmx.http import HttpResponseClientRefresh

from console import filters
from console.presenters import outages
from console.serializers import event_document, provenance_document, receipt_document
from console.templatetags.receipts import editable, indented, json_size
from console.views.base import PageRequest, page, redirect_back
from console.views.inbox import request_context
from tooling import approvals
from tooling.accounts import ownership
from tooling.core.errors import NotFound
from tooling.core.jsontext import Json
from tooling.core.receipt_states import State
from tooling.core.roles import Right
from tooling.models import Event, Receipt
from tooling.models.ledger import Via

RESULT_CHARACTERS = 100_000
RESULT_BLOCKS = 50
IMAGE_CHARACTERS = 2_000_000  # of all of a result's images together
_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/]+={0,2}")  # SVG is markup, so it stays text
_PHASES: dict[str, tuple[str, str]] = {
    State.HELD: ("Approval wait", "wait"),
    State.QUEUED: ("Queue wait", "plain"),
    State.RUNNING: ("Upstream", "busy"),
}
_REPEATABLE_KINDS = ("call.awaited", "call.resent")  # An agent may do these any number of times.
_EVENT_TITLES = {
    "call.held": "Held for approval",
    "call.voted": "Voted for",
    "call.running": "Sent",
    "call.parked": "Pending, and polled from here on",
    "call.unknown": "Outcome unknown",
    "call.awaited": "Its agent asked for the result",
    "call.resent": "Its agent sent the same call, and got this receipt",
    "call.late_outcome": "An answer came too late",
}
# The gateway neither sends a hook's call nor sees how it ends.
_HOOK_PHASES: dict[str, tuple[str, str]] = _PHASES | {
    State.QUEUED: ("Wait for the hook", "plain"),
    State.RUNNING: ("Wait for the report", "busy"),
}
_HOOK_EVENT_TITLES = _EVENT_TITLES | {
    "call.running": "Left to the application to run",
    "call.succeeded": "The application reported success",
    "call.failed": "The application reported a failure",
    "call.unreported": "No report came in time",
    "call.resent": "Its hook came again, and got this receipt",
    "call.late_outcome": "The application's report came too late",
}


class Bar(NamedTuple):
    """One phase of a call, on its time axis."""

    title: str
    tone: str
    start: float  # both in percent of the axis
    width: float
    ms: float


class Block(NamedTuple):
    """One part of a result: text, or an image as a data URL."""

    text: str = ""
    image: str = ""
    title: str = ""


class Step(NamedTuple):
    """One event of a call, and its distance from the first."""

    event: Event
    title: str
    ms: float


def _bars(receipt: Receipt, events: list[Event]) -> list[Bar]:
    """Return a bar for each period that the call spent held, queued or running."""
    transitions = [event for event in events if "state" in event.data]
    entered = [(state, next(run).at) for state, run in itertools.groupby(transitions, lambda e: e.data["state"])]
    if receipt.is_open:
        entered.append(("", timezone.now()))
    phases = [(state, start, end) for (state, start), (_, end) in itertools.pairwise(entered) if state in _PHASES]
    if not phases:
        return []
    origin = phases[0][1]
    percent_per_second = 100 / max((phases[-1][2] - origin).total_seconds(), 1e-6)
    styles = _HOOK_PHASES if receipt.via == Via.HOOK else _PHASES
    bars = []
    for state, start, end in phases:
        seconds = (end - start).total_seconds()
        width = max(seconds * percent_per_second, 1)
        left = min((start - origin).total_seconds() * percent_per_second, 100 - width)
        bars.append(Bar(*styles[state], left, width, seconds * 1000))
    return bars


def _step(receipt: Receipt, event: Event, first: Event) -> Step:
    titles = _HOOK_EVENT_TITLES if receipt.via == Via.HOOK else _EVENT_TITLES
    title = titles.get(event.kind, event.kind.removeprefix("call.").capitalize())
    return Step(event, title, (event.at - first.at).total_seconds() * 1000)


def _indented_start(value: Any) -> str:
    """Indent a value as far as a page can show it, and a little further if there is more."""
    text = io.StringIO()
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        text.write(piece)
        if text.tell() > RESULT_CHARACTERS:
            break
    return text.getvalue()


def _blocks(result: Json) -> Iterator[Block]:
    """Yield the displayable parts of an MCP tool result, which may be malformed."""
    content = result.get("content")
    for block in content if isinstance(content, list) else ():
        fields = block if isinstance(block, dict) else {}
        if fields.get("type") == "text" and isinstance(fields.get("text"), str):
            yield Block(fields["text"])
        elif _IMAGE.fullmatch(image := f"data:{fields.get('mimeType')};base64,{fields.get('data')}"):
            yield Block(image=image)
        else:
            yield Block(_indented_start(block))
    if "structuredContent" in result:
        yield Block(_indented_start(result["structuredContent"]), title="Structured content")


def _response(receipt: Receipt) -> dict[str, Any]:
    """Return as much of the result as fits on the page and, as `cut`, its whole size if that is not all of it."""
    result = receipt.stored_result or {}
    shown: list[Block] = []
    characters, image_characters, is_cut = 0, 0, False
    for number, block in enumerate(_blocks(result)):
        if (is_cut and characters == RESULT_CHARACTERS) or number == RESULT_BLOCKS:
            is_cut = True
            break
        if image_characters + len(block.image) > IMAGE_CHARACTERS:
            is_cut = True
            continue
        shown.append(block._replace(text=block.text[: RESULT_CHARACTERS - characters]))
        is_cut |= len(shown[-1].text) < len(block.text)
        characters += len(shown[-1].text)
        image_characters += len(block.image)
    return {"blocks": shown, "cut": is_cut and json_size(result), "shown_characters": characters + image_characters}


def _rule_at_the_time(receipt: Receipt) -> Json | None:
    """Return the deciding rule at the version that decided, even if it has been changed or removed since."""
    changes = Event.objects.filter(notable=True, subject=f"rules.{receipt.rule}", kind="config.changed").order_by("-id")
    versions = changes.values_list("data", flat=True)[:200]
    return next((change["after"] for change in versions if change["version"] == receipt.rule_version), None)


@page(Right.OWN)
def show(request: PageRequest, id: str) -> HttpResponse:
    """Show a receipt. With `?step=`, answer the page's poll by reloading it if the receipt has changed."""
    receipt = approvals.find(id)
    ownership.require_receipt(request.user, Right.READ, receipt)
    if request.htmx and "step" in request.GET:
        return HttpResponse(status=204) if request.GET["step"] == str(receipt.step) else HttpResponseClientRefresh()
    own = Event.objects.filter(receipt_id=id).order_by("id")
    events = [*own.exclude(kind__in=_REPEATABLE_KINDS)[:200], *own.filter(kind__in=_REPEATABLE_KINDS)[:10]]
    events.sort(key=lambda event: event.pk)
    response = _response(receipt)
    context = {
        "error_is_in_result": any(receipt.error_message in block.text for block in response["blocks"]),
        "events": [_step(receipt, event, events[0]) for event in events],
        "bars": _bars(receipt, events),
        "approved": any(event.kind == "call.approved" for event in events),
        "rule": _rule_at_the_time(receipt) if receipt.rule else None,
        "inner": filters.brief(Receipt.objects.filter(parent=id).order_by("id"))[:100],
        "outage": outages.of([receipt]).get(id),
        "late_outcome": next((event.data.get("outcome") for event in events if event.kind == "call.late_outcome"), ""),
        "cancellable": receipt.can_be_cancelled,
        "trace_url": receipt.trace_id and settings.TRACE_URL.replace("{trace_id}", receipt.trace_id),
    }
    template = "receipts/receipt.html" if Right.READ in request.user.rights else "me/receipt.html"
    return render(request, template, request_context(receipt, request.user) | response | context)


def _part(receipt: Receipt, name: str) -> Any:
    approval = receipt.approval or {}
    match name:
        case "arguments":
            return receipt.arguments
        case "result":
            return receipt.stored_result
        case "original":
            return approval.get("edit", {}).get("original")
        case "evidence":
            return approval.get("evidence")
    raise NotFound("A receipt has no such part. Ask for arguments, result, original or evidence.")


@page(Right.OWN)
def raw(request: PageRequest, id: str) -> HttpResponse:
    """Return a receipt as JSON, with its whole redacted result and its events. `?part=` gives one folded value."""
    receipt = approvals.find(id)
    ownership.require_receipt(request.user, Right.READ, receipt)
    if "part" in request.GET:
        return HttpResponse(editable(_part(receipt, request.GET["part"])), "text/plain; charset=utf-8")
    events = [event_document(event) for event in Event.objects.filter(receipt_id=id).order_by("id")]
    document = receipt_document(receipt) | {"result": receipt.stored_result, "events": events}
    document["provenance"] = provenance_document(receipt)
    return HttpResponse(indented(document).encode(errors="backslashreplace"), "application/json")


@page(Right.OWN, "POST")
def cancel(request: PageRequest, id: str) -> HttpResponse:
    """Cancel a call that has not finished. Any but one's own needs an operator."""
    receipt = approvals.find(id)
    ownership.require_receipt(request.user, Right.OPERATE, receipt)
    canceller = "Its person" if receipt.person == request.user.username else "An operator"
    approvals.cancel(id, request.user.username, f"{canceller} cancelled this call. {request.POST.get('note', '')}")
    return redirect_back(request, "Cancelled.", reverse("receipts-detail", args=[id]))

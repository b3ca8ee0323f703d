"""The list of receipts: its filters, its live tail and its exports."""

from collections.abc import AsyncIterator, Iterator
from datetime import datetime, timedelta
from typing import Any, Literal
from urllib.parse import urlencode

from django import forms
from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django_htmx.http import HttpResponseClientRedirect
from pydantic import Field, ValidationError

from console import filters
from console.forms import validated
from console.presenters import receipt_csv
from console.serializers import receipt_document
from console.views.base import PageRequest, page
from tooling.config import snapshot_store
from tooling.core import jsontext, receipt_states
from tooling.core.roles import Right
from tooling.models import Receipt
from tooling.models.ledger import Via
from tooling.runtime import concurrency

ROWS = 50
# How long a request searches before it returns what it has found. The browser then asks for the rest.
SEARCH_SECONDS = 0.1
TEXT_SEARCH_SECONDS = 1.6
EXPORT_ROWS = 200
CHUNK_BYTES = 256 * 1024


class ListQuery(filters.ReceiptFilters):
    """The list's query parameters: the filters, and the position in the results."""

    cursor: filters.Cursor = ""
    remaining: int = Field(ROWS, ge=1, le=ROWS, alias="room")  # the rows that the page still lacks
    live: bool = False
    button: Literal["", "csv", "jsonl", "start_tail", "stop_tail"] = ""  # empty for Filter

    @property
    def query(self) -> str:
        """Return the filters as a query string. Times include their offset, so it means the same in every zone."""
        values = ((name, getattr(self, name)) for name in filters.ReceiptFilters.model_fields)
        return urlencode({n: v.isoformat() if isinstance(v, datetime) else v for n, v in values if v})


class ListForm(forms.Form):
    """Reads a `ListQuery` from a request, so that its errors are reported like those of any other form."""

    def clean(self) -> dict[str, Any]:
        given = {name: self.data[name] for name in self.data if self.data[name]}
        try:
            return {"query": ListQuery.model_validate(given)}
        except ValidationError as error:
            raise forms.ValidationError([f"{fault['loc'][0]}: {fault['msg']}." for fault in error.errors()]) from None


def _read_query(request: PageRequest) -> ListQuery:
    query: ListQuery = validated(ListForm(request.GET))["query"]
    return query.resolved()


def _address_after(submitted: ListQuery) -> str:
    """Return the address to which a button of the filter form leads."""
    route = f"receipts-{submitted.button}" if submitted.button in ("csv", "jsonl") else "receipts-list"
    query = submitted.query
    if submitted.button == "start_tail":
        query = submitted.model_copy(update={"until": None}).query + "&live=1"
    elif submitted.live and not submitted.button:
        query += "&live=1"
    return f"{reverse(route)}?{query.lstrip('&')}".rstrip("?")


@page(Right.READ)
def index(request: PageRequest) -> HttpResponse:
    """List receipts. Over htmx, answer the filter form, the live tail, or a search that is being continued."""
    wanted = _read_query(request)
    if request.htmx.trigger == "receipt-filters":
        return HttpResponseClientRedirect(_address_after(wanted))
    seconds = TEXT_SEARCH_SECONDS if wanted.q and not wanted.live else SEARCH_SECONDS
    receipts, cursor = wanted.newest(wanted.cursor, wanted.remaining, seconds=seconds, in_brief=True)
    context = {"receipts": receipts, "wanted": wanted, "query": wanted.query, "live": wanted.live}
    if not wanted.live:
        remaining = wanted.remaining - len(receipts)
        context |= {"resume": cursor, "remaining": remaining} if remaining else {"next": cursor}
    if request.htmx.target == "tail":
        return render(request, "receipts/found.html", context)
    if request.htmx and "room" in request.GET:
        return render(request, "receipts/row.html", context)
    snapshot = snapshot_store.get_fresh()
    # The live tail asks only for receipts from its last row on. The second allows for an id made before `created_at`.
    tail_since = (receipts[-1].created_at if receipts else timezone.now()) - timedelta(seconds=1)
    context |= {
        "vias": ((Via.MCP, "MCP"), (Via.API, "The REST API"), (Via.HOOK, "A hook")),
        "states": receipt_states.STATES,
        "agents": list(snapshot.agents)[:200],
        "upstreams": list(snapshot.upstreams)[:200],
        "approvers": list(snapshot.approvers)[:200],
        "zone": timezone.get_current_timezone_name(),
        "tail_since": max(tail_since, wanted.since or tail_since).isoformat(),
    }
    return render(request, "receipts/list.html", context)


def _all_receipts(wanted: ListQuery) -> Iterator[Receipt]:
    """Yield every match, using short queries so that a slow download holds no transaction open."""
    cursor: str | None = ""
    while cursor is not None:
        receipts, cursor = wanted.newest(cursor, EXPORT_ROWS)
        yield from receipts


def _json_lines(wanted: ListQuery) -> Iterator[bytes]:
    for receipt in _all_receipts(wanted):
        yield jsontext.encode(receipt_document(receipt) | {"result": receipt.stored_result}) + b"\n"


def _chunk(lines: Iterator[bytes]) -> bytes:
    """Join lines until they reach `CHUNK_BYTES` or run out."""
    chunk = bytearray()
    while len(chunk) < CHUNK_BYTES and (line := next(lines, None)):
        chunk += line
    return bytes(chunk)


async def _streamed(lines: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the lines in chunks. Under ASGI, Django would buffer all of a synchronous iterator."""
    while chunk := await concurrency.run_db_slow(_chunk, lines):
        yield chunk


@page(Right.READ)
def export(request: PageRequest, suffix: str) -> StreamingHttpResponse:
    """Stream every matching receipt as CSV or JSON Lines."""
    wanted = _read_query(request)
    if suffix == "csv":
        lines, kind = receipt_csv.lines(_all_receipts(wanted), timezone.get_current_timezone(), wanted.q), "text/csv"
    else:
        lines, kind = _json_lines(wanted), "application/jsonl"
    name = f"receipts-{timezone.localtime():%Y%m%d-%H%M%S}.{suffix}"
    return StreamingHttpResponse(
        _streamed(lines),
        content_type=f"{kind}; charset=utf-8",
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )

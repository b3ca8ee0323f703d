"""API routes for the new and changed definitions and instructions that wait in quarantine."""

from dataclasses import dataclass
from typing import Annotated

from ninja import Query, Router
from pydantic import Field

from console.api.admin import ADMIN, READER, ByName, Text, page_of, threaded
from console.api.base import ApiRequest, problems
from console.api.schemas import Body
from console.presenters import paging, tool_lookup
from tooling import models
from tooling.config import instruction_pins, quarantine, snapshot_store
from tooling.core.errors import NotFound
from tooling.core.jsontext import Json
from tooling.models.config import InstructionsPin

router = Router()


@dataclass
class RejectionOut:
    """Who rejected a change, why, and when."""

    by: str
    note: str
    at: str


@dataclass
class QuarantinedOut:
    """A tool's new or changed definition, beside the accepted one."""

    tool: str
    upstream: str
    before: Annotated[Json | None, Field(description="What was accepted, as `{definition}`. Null for a new tool.")]
    after: Annotated[Json, Field(description="What the upstream offers now.")]
    rejection: RejectionOut | None
    version: Annotated[str, Field(description="Identifies this change, to accept or reject it.")]


@dataclass
class InstructionsChangeOut:
    """An upstream's new or changed instructions, beside the accepted ones."""

    upstream: str
    before: Annotated[str | None, Field(description="What was accepted. Null if the upstream gave none.")]
    after: Annotated[str, Field(description="What the upstream gives now.")]
    rejection: RejectionOut | None
    version: Annotated[str, Field(description="Identifies this change, to accept or reject it.")]


@dataclass
class QuarantineOut:
    """A page of tools' changes. The first page also has all the changes of instructions."""

    items: list[QuarantinedOut]
    next: str | None
    instructions: list[InstructionsChangeOut]


@dataclass
class AcceptedOut:
    """How many changes were accepted."""

    accepted: int


class QuarantineFilters(ByName):
    upstream: str = ""
    rejected: bool = Field(False, description="List the rejected changes, in place of those that wait.")


class AcceptIn(Body):
    """The change that was reviewed."""

    version: Text


class RejectIn(AcceptIn):
    """The change that was reviewed, and why it is rejected."""

    note: Text = ""


class AcceptManyIn(Body):
    """The changes that were reviewed."""

    versions: list[Text] = Field(min_length=1)


def described(row: models.Tool) -> QuarantinedOut:
    rejection = RejectionOut(**row.rejection) if row.rejection else None
    return QuarantinedOut(
        row.name, row.upstream, row.accepted, row.quarantined, rejection, quarantine.review_digest(row)
    )


def described_instructions(row: InstructionsPin) -> InstructionsChangeOut:
    rejection = RejectionOut(**row.rejection) if row.rejection else None
    before, after = instruction_pins.text_of(row.accepted), instruction_pins.text_of(row.quarantined)
    return InstructionsChangeOut(row.upstream, before or None, after, rejection, quarantine.review_digest(row))


@router.get("/quarantine", auth=READER, response=QuarantineOut, openapi_extra=problems())
@threaded
def list_quarantine(request: ApiRequest, query: Query[QuarantineFilters]) -> QuarantineOut:
    """List the changes that wait for an admin, or those that one rejected."""
    found = models.Tool.objects.filter(offered=True, quarantined__isnull=False, rejection__isnull=not query.rejected)
    pins = quarantine.changed_instructions().filter(rejection__isnull=not query.rejected)
    if query.upstream:
        pins = pins.filter(upstream=query.upstream)
        found = found.filter(upstream=query.upstream)
    later = found.filter(key__gt=query.cursor).order_by("key")
    page = page_of(paging.by_cursor(later, query.limit, lambda row: row.key), described)
    return QuarantineOut(page.items, page.next, [] if query.cursor else list(map(described_instructions, pins)))


@router.post("/tools/{path:name}/accept", auth=ADMIN, response=AcceptedOut, openapi_extra=problems(409))
@threaded
def accept_tool(request: ApiRequest, name: str, body: AcceptIn) -> AcceptedOut:
    """Accept a tool's change, unless it is no longer the one that was reviewed."""
    row = tool_lookup.find(name)
    return AcceptedOut(quarantine.accept(row.upstream, [body.version], request.auth.actor, key=row.key))


@router.post("/tools/{path:name}/reject", auth=ADMIN, response=QuarantinedOut, openapi_extra=problems(409))
@threaded
def reject_tool(request: ApiRequest, name: str, body: RejectIn) -> QuarantinedOut:
    """Reject a tool's change, unless it is no longer the one that was reviewed. The tool stays unusable."""
    row = tool_lookup.find(name)
    return described(quarantine.reject_tool(row, body.version, request.auth.actor, body.note.strip()))


@router.post("/upstreams/{name}/accept", auth=ADMIN, response=AcceptedOut, openapi_extra=problems(409))
@threaded
def accept_tools(request: ApiRequest, name: str, body: AcceptManyIn) -> AcceptedOut:
    """Accept changes of an upstream's tools and instructions. If one is out of date, none is accepted."""
    if name not in snapshot_store.get_fresh().upstreams:
        raise NotFound("There is no such upstream.")
    return AcceptedOut(quarantine.accept(name, body.versions, request.auth.actor))


@router.post(
    "/upstreams/{name}/instructions/reject", auth=ADMIN, response=InstructionsChangeOut, openapi_extra=problems(409)
)
@threaded
def reject_instructions(request: ApiRequest, name: str, body: RejectIn) -> InstructionsChangeOut:
    """Reject an upstream's new instructions, unless they are no longer the ones that were reviewed."""
    if name not in snapshot_store.get_fresh().upstreams:
        raise NotFound("There is no such upstream.")
    return described_instructions(
        quarantine.reject_instructions(name, body.version, request.auth.actor, body.note.strip())
    )

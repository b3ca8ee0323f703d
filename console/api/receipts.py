"""The API's routes under `/receipts`."""

from django.http import HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, Field

from console import filters
from console.api import schemas
from console.api.admin import ADMIN, ANY_USER
from console.api.base import ApiRequest, Bearer, answer, answer_with_results, connection_of, problems
from console.auth import AGENT_KINDS
from console.serializers import event_document, provenance_document, receipt_document
from tooling import approvals
from tooling.accounts import ownership
from tooling.calls import results, results_access
from tooling.core.jsontext import Json
from tooling.core.roles import Right
from tooling.ledger import answer_tracking
from tooling.models import Event, Person, Receipt
from tooling.models.accounts import CredentialKind
from tooling.runtime import concurrency, large_values

router = Router()


class Paged(filters.ReceiptFilters):
    limit: int = Field(50, ge=1, le=200)
    cursor: filters.Cursor = ""


class Waiting(BaseModel):
    wait: schemas.Wait = 0


async def for_session(receipt: Receipt) -> Json:
    """Return the receipt as its agent sees it: the unredacted result, and not who voted or what a precheck found."""
    return receipt_document(receipt) | {"result": await results.unredacted_result(receipt), "approval": None}


async def _find(request: ApiRequest, id: str) -> Receipt:
    """Return a receipt that the caller may reach. Its arguments may be large, so a caller reads one at a time."""
    async with large_values.turn(large_values.Stage.LOOKUP, request.auth.caller):
        return request.auth.check_receipt(await concurrency.run_db(approvals.find, id))


def _for_people(receipt: Receipt, *, with_provenance: bool = False) -> HttpResponse:
    """Return the receipt as people see it: redacted, with its events."""
    events = Event.objects.filter(receipt_id=receipt.id).order_by("id")
    document = receipt_document(receipt) | {
        "result": receipt.stored_result,
        "events": [event_document(e) for e in events],
    }
    if with_provenance:
        document["provenance"] = provenance_document(receipt)
    return answer(document)


def _newest(person: Person, query: Paged) -> tuple[list[Receipt], str | None]:
    if Right.READ in person.rights:
        return query.resolved().newest(query.cursor, query.limit)
    if query.person not in ("", person.username):
        return [], None
    # A member's filters are taken as they are, since completing a part of an id would search everybody's.
    return query.model_copy(update={"person": person.username}).newest(query.cursor, query.limit)


@router.get("", auth=ANY_USER, response=schemas.ReceiptsOut, openapi_extra=problems())
async def list_receipts(request: ApiRequest, query: Query[Paged]) -> HttpResponse:
    """Newest first. A large result is left out here; the receipt's own route has it. A member gets only their own."""
    rows, cursor = await concurrency.run_db_slow(_newest, request.auth.person, query)
    return answer({"items": [receipt_document(row) for row in rows], "next": cursor})


@router.get("/{id}", auth=Bearer(*AGENT_KINDS, right=Right.OWN), response=schemas.ReceiptOut, openapi_extra=problems())
async def get_receipt(request: ApiRequest, id: str, query: Query[Waiting]) -> HttpResponse:
    wait = query.wait
    receipt = await results.wait(await _find(request, id), wait)
    if request.auth.kind == CredentialKind.USER:
        return await concurrency.run_db_slow(_for_people, receipt, with_provenance=True)
    await concurrency.run_db(results_access.check_not_withdrawn, receipt)
    if not receipt.is_open and (wait or receipt.is_undelivered):
        await answer_tracking.record_answer(receipt, connection_of(request), is_duplicate=True)
    return await answer_with_results(request, await for_session(receipt))


@router.post("/{id}/approve", auth=ANY_USER, response=schemas.ReceiptOut, openapi_extra=problems(409))
async def approve(request: ApiRequest, id: str, body: schemas.ApproveIn | None = None) -> HttpResponse:
    given = body or schemas.ApproveIn()
    receipt = await concurrency.run_db_slow(
        approvals.approve, id, request.auth.person,
        note=given.note or "", arguments=given.arguments, version=given.version, for_session=given.for_session,
    )  # fmt: skip
    return await concurrency.run_db(_for_people, receipt)


@router.post("/{id}/always-allow", auth=ADMIN, response=schemas.ReceiptOut, openapi_extra=problems(409))
async def always_allow(request: ApiRequest, id: str, body: schemas.AlwaysAllowIn | None = None) -> HttpResponse:
    """Approve the call, and write a rule that lets its agent use its tool without asking."""
    given = body or schemas.AlwaysAllowIn()
    receipt = await concurrency.run_db_slow(
        approvals.always_allow, id, request.auth.person, note=given.note or "", version=given.version
    )
    return await concurrency.run_db(_for_people, receipt)


@router.post("/{id}/deny", auth=ANY_USER, response=schemas.ReceiptOut, openapi_extra=problems(409))
async def deny(request: ApiRequest, id: str, body: schemas.NoteIn | None = None) -> HttpResponse:
    return await concurrency.run_db(
        lambda: _for_people(approvals.deny(id, request.auth.person, (body and body.note) or ""))
    )


@router.post(
    "/{id}/cancel",
    auth=Bearer(*AGENT_KINDS, right=Right.OWN),
    response=schemas.ReceiptOut,
    openapi_extra=problems(409),
)
async def cancel(request: ApiRequest, id: str, body: schemas.NoteIn | None = None) -> HttpResponse:
    who = request.auth
    receipt = await _find(request, id)
    canceller = "Its caller"
    if who.actor:
        ownership.require_receipt(who.person, Right.OPERATE, receipt)
        canceller = "Its person" if receipt.person == who.actor else "An operator"
    why = f"{canceller} cancelled this call. {(body and body.note) or ''}"
    receipt = await concurrency.run_db(approvals.cancel, id, who.actor, why)
    return await concurrency.run_db(_for_people, receipt) if who.actor else answer(await for_session(receipt))


@router.post("/{id}/reconcile", auth=ANY_USER, response=schemas.ReceiptOut, openapi_extra=problems(409))
async def reconcile(request: ApiRequest, id: str, body: schemas.ReconcileIn) -> HttpResponse:
    return await concurrency.run_db(
        lambda: _for_people(approvals.reconcile(id, request.auth.person, body.applied, body.note))
    )

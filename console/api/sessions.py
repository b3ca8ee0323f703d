"""The API's routes under `/sessions`."""

from typing import Any

from django.http import HttpResponse
from ninja import Header, Query, Router

from console.api import schemas, session_records
from console.api.admin import ANY_USER, OPERATOR, READER, Page, page_of, threaded
from console.api.base import ApiRequest, Bearer, answer, answer_with_results, connection_of, problems, trace_context
from console.api.receipts import for_session
from console.api.session_records import SessionDetailOut, SessionFilters, SessionRecordOut
from console.auth import AGENT_KINDS
from console.presenters import session_lookup
from console.serializers import catalog_document
from tooling import sessions
from tooling.accounts import ownership
from tooling.calls import provider_turns, results
from tooling.calls.call import Call
from tooling.core import jsontext
from tooling.core.errors import NotFound
from tooling.core.roles import Right
from tooling.ledger import answer_tracking
from tooling.models import Session
from tooling.models.ledger import Via
from tooling.models.sessions import SessionKind
from tooling.operations import pauses
from tooling.runtime import concurrency, large_values
from tooling.sessions import catalogs, discovery, drifted

router = Router()
SESSION = Bearer(*AGENT_KINDS)
KEY: Any = Header(None, alias="Idempotency-Key")  # type: ignore[type-arg]


async def _in_use(request: ApiRequest, id: str, *, fresh: bool = True) -> Session:
    return await sessions.in_use(await request.auth.session(id, fresh=fresh))


@router.post("", auth=SESSION, response=schemas.SessionOut, openapi_extra=problems(409, 429))
async def open_session(request: ApiRequest, body: schemas.SessionIn | None = None) -> HttpResponse:
    """A session's token opens only children of that session."""
    who, given = request.auth, body or schemas.SessionIn()
    parent_id = given.parent or who.session_id
    parent = await who.session(parent_id) if parent_id else None
    session, token = await sessions.start(
        who.credential,
        SessionKind.API,
        label=given.label or "",
        user=given.user or "",
        parent=parent,
        groups=given.groups,
    )
    return answer({"id": session.id, "token": token})


@router.get("", auth=ANY_USER, response=Page[SessionRecordOut], openapi_extra=problems())
@threaded
def list_sessions(request: ApiRequest, query: Query[SessionFilters]) -> Page[SessionRecordOut]:
    """List sessions, newest first. A member gets only their own."""
    if Right.READ in request.auth.person.rights:
        wanted = session_lookup.resolved(query.model_dump())
    elif query.person in ("", request.auth.actor):
        wanted = query.model_dump() | {"person": request.auth.actor}
    else:
        return Page([], None)
    wanted["drift"] = query.drift or bool(session_lookup.drift_topics(wanted))
    finder = drifted.DriftFinder()
    rows = session_lookup.newest(wanted, query.cursor, query.limit, finder)
    return page_of(rows, lambda session: session_records.described(session, finder))


@router.post("/refresh", auth=OPERATOR, response=schemas.RefreshedOut, openapi_extra=problems())
@threaded
def refresh_many(request: ApiRequest, body: schemas.RefreshManyIn) -> schemas.RefreshedOut:
    """Refresh several sessions, leaving out any whose drift has changed since it was seen."""
    refreshed = drifted.refresh_many(body.sessions, request.auth.actor)
    return schemas.RefreshedOut(refreshed=sorted(refreshed), skipped=sorted(body.sessions.keys() - refreshed))


@router.get("/{id}", auth=ANY_USER, response=SessionDetailOut, openapi_extra=problems())
@threaded
def get_session(request: ApiRequest, id: str) -> SessionDetailOut:
    ownership.require_session(request.auth.person, Right.READ, sessions.load(id))
    return session_records.in_detail(session_lookup.with_counts().get(id=id))


@router.get("/{id}/tools", auth=SESSION, response=schemas.ToolsOut, openapi_extra=problems())
async def list_tools(request: ApiRequest, id: str, format: schemas.Format = "mcp") -> HttpResponse:
    served = await catalogs.served_to(await _in_use(request, id))
    if format != "mcp":
        served = await concurrency.run_db(catalogs.exported, served, format)
    return answer(b'{"tools":%b}' % served)


@router.post("/{id}/messages", auth=SESSION, response=schemas.ActivationOut, openapi_extra=problems(409))
async def read_messages(request: ApiRequest, id: str, body: schemas.MessagesIn) -> HttpResponse:
    """Activate groups by keyword. The messages are not stored."""
    session = await _in_use(request, id)
    caller, is_large = request.auth.caller, jsontext.is_large(body.messages)
    return answer(await large_values.run_db(caller, is_large, discovery.read_messages, session, body.messages))


@router.post("/{id}/search", auth=SESSION, response=schemas.SearchOut, openapi_extra=problems(409))
async def search(request: ApiRequest, id: str, body: schemas.SearchIn) -> HttpResponse:
    return answer(await discovery.search(await _in_use(request, id), body.query, body.limit))


@router.post(
    "/{id}/calls",
    auth=SESSION,
    response={200: schemas.ReceiptOut, 202: schemas.ReceiptOut},
    openapi_extra=problems(409, 429),
)
async def call(request: ApiRequest, id: str, body: schemas.CallIn, key: str | None = KEY) -> HttpResponse:
    """Gives the receipt: 200 once it has ended, in whatever state, or 202 while it is open."""
    arguments = {} if body.arguments is None else body.arguments
    made = Call(body.tool, arguments, Via.API, key, trace=trace_context(request), made_by=request.auth.key)
    accepted = await results.call_and_wait(await _in_use(request, id, fresh=False), made, body.wait)
    receipt = accepted.receipt
    await answer_tracking.record_answer(receipt, connection_of(request), is_duplicate=accepted.is_duplicate)
    document = await for_session(receipt)
    if accepted.is_replay and document["result"]:
        document["result"] = results.mark_replay(accepted, document["result"])
    response = await answer_with_results(request, document, 202 if receipt.is_open else 200)
    if accepted.is_replay:
        response["Toolcrib-Replayed"] = "true"
    return response


@router.post("/{id}/turns", auth=SESSION, response=schemas.TurnOut, openapi_extra=problems(409))
async def run_turn(request: ApiRequest, id: str, body: schemas.TurnIn, key: str | None = KEY) -> HttpResponse:
    session = await _in_use(request, id, fresh=False)
    messages, receipts = await provider_turns.run(
        session,
        body.format,
        body.message,
        wait=body.wait,
        key=key,
        made_by=request.auth.key,
        trace=trace_context(request),
        connection=connection_of(request),
    )
    documents = [receipt and await for_session(receipt) for receipt in receipts]
    return await answer_with_results(request, {"messages": messages, "receipts": documents})


@router.get("/{id}/catalog", auth=READER, response=schemas.CatalogOut, openapi_extra=problems())
async def get_catalog(request: ApiRequest, id: str, revision: int | None = None) -> HttpResponse:
    session = await request.auth.session(id)
    number = session.revision if revision is None else revision
    if not 1 <= number <= session.revision:
        raise NotFound(f"This session has revisions 1 to {session.revision}.")
    return answer(await concurrency.run_db(lambda: catalog_document(session.revisions.get(number=number))))


@router.get(
    "/{id}/drift", auth=Bearer(*AGENT_KINDS, right=Right.READ), response=schemas.DriftOut, openapi_extra=problems()
)
async def get_drift(request: ApiRequest, id: str) -> HttpResponse:
    return answer((await concurrency.run_db(sessions.drift, await request.auth.session(id)))._asdict())


@router.post(
    "/{id}/refresh",
    auth=Bearer(*AGENT_KINDS, right=Right.OPERATE),
    response=schemas.RevisionOut,
    openapi_extra=problems(409),
)
async def refresh(request: ApiRequest, id: str, catalog: str | None = None) -> HttpResponse:
    """Give the session a new catalog. With `catalog`, the `drift.catalog` that was seen, take only that one."""
    session = await request.auth.session(id)
    session = await concurrency.run_db(sessions.refresh, session, request.auth.actor, shown=catalog)
    return answer({"revision": session.revision})


@router.post("/{id}/activate", auth=OPERATOR, response=schemas.RevisionOut, openapi_extra=problems(409))
async def activate(request: ApiRequest, id: str, body: schemas.ActivateIn) -> HttpResponse:
    session = await concurrency.run_db(
        sessions.activate_by_hand, await request.auth.session(id), body.group, request.auth.actor
    )
    return answer({"revision": session.revision})


@router.delete("/{id}", auth=Bearer(*AGENT_KINDS, right=Right.OWN), response={204: None}, openapi_extra=problems())
async def end_session(request: ApiRequest, id: str) -> HttpResponse:
    """End the session and its children, and cancel their calls that still wait."""
    session = await request.auth.session(id)
    if request.auth.actor:
        ownership.require_session(request.auth.person, Right.OPERATE, session)
    await concurrency.run_db(pauses.end_session, session, request.auth.actor)
    return HttpResponse(status=204)

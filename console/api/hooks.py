"""The route that takes coding agents' hooks.

Applications let a call run when its hook gets any status but 2xx. So before a tool, an error is a denial with 200.
"""

import logging

from django import db
from django.http import HttpRequest, HttpResponse
from ninja import Router

from console import auth
from console.api.base import answer, problems, trace_context
from console.server.http import Exchange
from tooling.core import jsontext
from tooling.core.errors import Forbidden, NotFound, RequestError, Unavailable
from tooling.core.hooks import clients, payloads
from tooling.core.hooks.clients import Client, HookEvent
from tooling.core.jsontext import Json
from tooling.hooks import handling
from tooling.models.accounts import CredentialKind
from tooling.runtime import large_values
from tooling.telemetry import metrics

log = logging.getLogger(__name__)
router = Router()

_CLIENTS = {client.value: client for client in Client}
_BY_PATH = {f"/api/v1/hooks/{name}": client for name, client in _CLIENTS.items()}
_ANY_OBJECT = {"content": {"application/json": {"schema": {"type": "object"}}}}
_DESCRIPTION = problems() | {"requestBody": _ANY_OBJECT, "security": [{"Bearer": []}]}


@router.post("/{client}", auth=None, response=dict, openapi_extra=_DESCRIPTION)
async def take_hook(request: HttpRequest, client: str) -> HttpResponse:
    """Take an application's own hook payload under an agent's key, and answer in that application's format."""
    if client not in _CLIENTS:
        raise NotFound(f"There is no such client. Use one of: {', '.join(_CLIENTS)}.")
    dialect, event = _CLIENTS[client], HookEvent.BEFORE_TOOL
    try:
        payload = await _payload(request.body)
        dialect, event = payloads.dialect(dialect, payload), payloads.event_of(payload)
        return await _answer(request, dialect, payload)
    except Exception as error:
        metrics.hooks.add(dialect, event, "error")
        if event != HookEvent.BEFORE_TOOL:
            raise
        problem = _as_request_error(error)
        response = answer(_denial_for(dialect, problem))
        response["Toolcrib-Error"] = str(problem.status)
        return response


async def _payload(body: bytes) -> Json:
    try:
        payload = await large_values.parse("hooks", body)  # Its caller is not known yet.
    except ValueError as error:
        raise RequestError(f"The body is not JSON within the limits: {error}") from None
    if not isinstance(payload, dict):
        raise RequestError("The body must be a JSON object.")
    return payload


async def _answer(request: HttpRequest, client: Client, payload: Json) -> HttpResponse:
    who = await auth.identify(request.headers.get("Authorization"))
    if who.kind != CredentialKind.AGENT:
        raise Forbidden("This route takes an agent's key.")
    hook = await large_values.run_if_large(who.caller, payload, payloads.read, client, payload)
    user = request.headers.get("Toolcrib-User", "")
    given, upstream = await handling.handle(who.credential, user, hook, trace_context(request))
    response = answer(
        clients.denial(client, given.denial) if given.denial else clients.no_objection(client, hook.event)
    )
    response["Toolcrib-On-Outage"] = upstream.on_outage if upstream else "deny"
    response["Toolcrib-Hooks"] = "granted" if upstream else "not-granted"
    if given.receipt:
        response["Toolcrib-Receipt"] = given.receipt.id
    if given.receipt and given.may_wait_longer:
        response["Toolcrib-Waiting"] = given.receipt.id
    else:
        metrics.hooks.add(client, hook.event, "denied" if given.denial else "no_objection")
    return response


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, db.OperationalError | db.InterfaceError):
        return Unavailable("The database is not answering. Try again shortly.")
    log.error("A hook failed", exc_info=error)
    failure = RequestError("The gateway failed. Its log has the cause.")
    failure.status = 500
    return failure


def _denial_for(client: Client, problem: RequestError) -> Json:
    return clients.denial(client, f"Toolcrib could not take the hook for this call. {problem}")


async def refuse(exchange: Exchange, problem: RequestError) -> None:
    """Refuse a request that did not reach its route. A hook, whose event is not known here, gets a denial."""
    client = _BY_PATH.get(exchange.scope["path"])
    if client is None:
        return await exchange.refuse(problem)
    metrics.hooks.add(client, HookEvent.OTHER, "error")
    exchange.extra_headers["Toolcrib-Error"] = str(problem.status)
    return await exchange.answer(200, jsontext.encode(_denial_for(client, problem)))

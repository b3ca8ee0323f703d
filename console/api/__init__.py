"""The REST API under /api/v1."""

import logging
from typing import Any

from django import db
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import reverse
from ninja import NinjaAPI, Swagger
from ninja.errors import HttpError, ValidationError

from console.api import (
    agents,
    audit,
    checks,
    config,
    connections,
    dynamic_tools,
    events,
    grants,
    groups,
    hooks,
    keys,
    notifications,
    operations,
    quarantine,
    receipts,
    rules,
    searches,
    session_history,
    sessions,
    tools,
    upstreams,
    users,
    why_not,
)
from console.api.base import JsonParser, problem
from console.mcp.jsonrpc import SERVER
from tooling.core.errors import RequestError

log = logging.getLogger(__name__)


api = NinjaAPI(
    title="Toolcrib",
    version=SERVER["version"],
    description="Send a key or a token as `Authorization: Bearer`. Errors are RFC 9457 problem documents.",
    docs=Swagger(settings={"validatorUrl": None}),
    parser=JsonParser(),
    urls_namespace="api",
)
api.add_router("/sessions", sessions.router, tags=["sessions"])
api.add_router("/sessions", session_history.router, tags=["sessions"])
api.add_router("/sessions", grants.router, tags=["sessions"])
api.add_router("/receipts", receipts.router, tags=["receipts"])
api.add_router("/hooks", hooks.router, tags=["hooks"])
api.add_router("/config", config.router, tags=["configuration"])
api.add_router("/me/connections", connections.router, tags=["connections"])
api.add_router("/events", events.router, tags=["events"])
api.add_router("", operations.router, tags=["operations"])
api.add_router("", users.router, tags=["users"])
api.add_router("", keys.router, tags=["keys and tokens"])
api.add_router("", quarantine.router, tags=["tools"])  # before /tools/{name}, since a name may hold slashes
api.add_router("/tools", tools.router, tags=["tools"])
api.add_router("/searches", searches.router, tags=["tools"])
api.add_router("/upstreams", upstreams.router, tags=["upstreams and checks"])
api.add_router("/checks", checks.router, tags=["upstreams and checks"])
api.add_router("/groups", groups.router, tags=["configuration"])
api.add_router("/agents", agents.router, tags=["configuration"])
api.add_router("/rules", rules.router, tags=["configuration"])
api.add_router("/dynamic-tools", dynamic_tools.router, tags=["dynamic tools"])
api.add_router("/why", why_not.router, tags=["audit"])
api.add_router("/audit", audit.router, tags=["audit"])
api.add_router("", notifications.router, tags=["notifications"])


def _error_response(request: HttpRequest, error: Any) -> HttpResponse:
    """Turn any exception into a problem document."""
    if isinstance(error, RequestError):
        return problem(error.status, str(error))
    if isinstance(error, ValidationError):  # Leave out the submitted values, which may be secret.
        faults = (
            f"{'.'.join(str(part) for part in fault['loc'] if part not in ('body', 'query'))}: {fault['msg']}"
            for fault in error.errors[:20]
        )
        return problem(422, "; ".join(faults).removeprefix(": "))
    if isinstance(error, HttpError):
        return problem(
            error.status_code,
            f"The body is not JSON within the limits: {error.__cause__}" if error.__cause__ else str(error),
        )
    if isinstance(error, db.OperationalError | db.InterfaceError):
        return problem(503, "The database is not answering. Try again shortly.")
    log.error("A request to the API failed", exc_info=error)
    return problem(500, "The gateway failed. Its log has the cause.")


for _kind in (Exception, ValidationError, HttpError, Http404):
    api.add_exception_handler(_kind, _error_response)


async def no_such_route(request: HttpRequest) -> HttpResponse:
    return problem(404, f"There is no such route. {reverse('api:openapi-view')} lists them.")

"""Tell a client when its session's tool list has changed."""

import contextlib

from django import db

from console import access
from console.mcp import rpc
from console.mcp.rpc import Request
from tooling import catalogs, runtime, sessions, watches
from tooling.core.errors import Problem
from tooling.core.jsontext import Json
from tooling.models import Session

PING_SECONDS = 15


async def stream(request: Request, session: Session) -> None:
    """A handshake session's GET stream."""
    await request.exchange.event(None)
    await _follow(request, session, {})
    await request.exchange.answer(200)


async def listen(request: Request) -> Json:
    session = await request.session(fresh=True)
    wanted = rpc.mapping(request.params.get("notifications")).get("toolsListChanged") is True
    meta = {"_meta": {rpc.META + "subscriptionId": request.id}}
    agreed = {"notifications": {"toolsListChanged": True} if wanted else {}, **meta}
    await request.exchange.event(rpc.notification("notifications/subscriptions/acknowledged", agreed))
    await _follow(request, session, meta if wanted else None)
    return meta


async def _follow(request: Request, session: Session, params: Json | None) -> None:
    """Until the client goes, its session or its key ends, or the server stops."""
    exchange, served = request.exchange, await catalogs.served_to(session)
    with contextlib.suppress(Problem, db.Error):
        async with exchange.while_connected():
            while not runtime.stopping.is_set():
                woken = await watches.sessions.change(session.id, session.revision, PING_SECONDS) is not False
                await access.identify(exchange.headers.get("authorization"))
                session = await sessions.in_use(await sessions.get(session.id, fresh=True) if woken else session)
                before, served = served, await catalogs.served_to(session)
                changed = served != before and params is not None
                await exchange.event(rpc.notification("notifications/tools/list_changed", params) if changed else None)

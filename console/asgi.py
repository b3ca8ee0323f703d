"""The ASGI application. `/mcp` and the health routes bypass Django, and the API bypasses its middleware."""

import os
from collections.abc import Mapping
from typing import Any

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"
django.setup(set_prefix=False)

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response
from django.http import HttpRequest

from console import auth
from console.api import hooks
from console.api.base import pop_parsed_body, problem
from console.mcp import endpoint
from console.server import backpressure, health, lifespan, page_threads
from console.server.http import Exchange, HungUp, Receive, Scope, Send
from tooling.core.errors import RequestError
from tooling.telemetry import spans


class _ApiHandler(ASGIHandler):
    """Runs the API without middleware, for which Django would hold a thread while each call waits."""

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware: list[Any] = []
        self._template_response_middleware: list[Any] = []
        self._exception_middleware: list[Any] = []
        self._middleware_chain = convert_exception_to_response(self._respond)

    async def _respond(self, request: HttpRequest) -> Any:
        response = await self._get_response_async(request)  # type: ignore[attr-defined]
        pop_parsed_body(request)  # The route may have taken no body.
        if response.status_code == 405:  # django-ninja answers this itself, in plain text.
            allowed = response["Allow"]
            response = problem(405, f"This route takes {allowed}.")
            response["Allow"] = allowed
        return response


_api = _ApiHandler().handle
_pages = page_threads.PageHandler(page_threads.PageThreads())
_BARE = {"/mcp": endpoint.serve, "/mcp/": endpoint.serve, "/healthz": health.alive, "/readyz": health.ready}


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    """Reserve memory for a request, and pass it to its handler."""
    if scope["type"] == "lifespan":
        return await lifespan.serve(receive, send)
    path = scope["path"]
    reservation = backpressure.Reservation(scope, receive)
    exchange = Exchange(scope, reservation.receive, send)
    try:
        if path not in ("/healthz", "/readyz"):
            await reservation.reserve()
        if path in _BARE:
            await _BARE[path](exchange)
        else:
            await _through_django(exchange, receive, send)
    except RequestError as error:
        await hooks.refuse(exchange, error)
    except HungUp:
        pass
    finally:
        reservation.release()
    return None


async def _through_django(exchange: Exchange, receive: Receive, send: Send) -> None:
    """Read the body within its size limit, then let Django serve the request as an API call or a page."""
    auth.refuse_access_token(exchange.headers.get("authorization", ""))
    # Django would spool a body of any size to disk before looking at it.
    unread = [{"type": "http.request", "body": await exchange.body()}]

    async def replay() -> Mapping[str, Any]:
        return unread.pop() if unread else await receive()

    path = exchange.scope["path"]
    handler: Any = _api if path == "/metrics" or (path.startswith("/api/") and path != "/api/v1/docs") else _pages
    with spans.continuing(exchange.headers):
        await handler(exchange.scope, replay, send)

"""Check an HTTP request to `/mcp`, tell its era, and hand it to its method."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from django import db
from django.conf import settings
from django.http.request import split_domain_port, validate_host
from mcp.shared import inbound
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from console import auth
from console.mcp import (
    back_channel_listener,
    initialize,
    jsonrpc,
    resource_methods,
    subscriptions,
    tasks,
    tools_call,
    tools_list,
    tracing,
)
from console.mcp.jsonrpc import Request, RpcError
from console.server.http import Exchange, HungUp
from tooling import sessions
from tooling.accounts import mcp_address, sign_ins
from tooling.config import snapshot_store
from tooling.core import jsontext
from tooling.core.errors import AttemptError, Forbidden, RequestError, Unavailable, UpstreamError
from tooling.core.jsontext import Json
from tooling.models.sessions import SessionKind
from tooling.runtime import concurrency, large_values
from tooling.sessions import resources
from tooling.upstreams import forwarding

log = logging.getLogger(__name__)

# A method gives its result, that result already encoded, or None once it has ended a stream.
Method = Callable[[Request], Awaitable[Json | bytes | None]]
_BOTH: dict[str, Method] = {
    "tools/list": tools_list.list_tools,
    "tools/call": tools_call.call_tool,
    **{
        kind.method: resource_methods.lister(kind)
        for kind in (resources.RESOURCES, resources.TEMPLATES, resources.PROMPTS)
    },
    "resources/read": resource_methods.read,
    "prompts/get": resource_methods.get_prompt,
    "completion/complete": resource_methods.complete,
}
MODERN: dict[str, Method] = _BOTH | {
    "server/discover": initialize.discover,
    "subscriptions/listen": subscriptions.listen,
    "tasks/get": tasks.get,
    "tasks/update": tasks.update,
    "tasks/cancel": tasks.cancel,
}
HANDSHAKE: dict[str, Method] = _BOTH | {
    "initialize": initialize.initialize,
    "ping": initialize.ping,
    "logging/setLevel": initialize.set_level,
    "resources/subscribe": resource_methods.subscribe,
    "resources/unsubscribe": resource_methods.unsubscribe,
}
# A modern error has a status of its own only where the request was refused for its envelope.
_STATUSES = {code: status for code, status in inbound.ERROR_CODE_HTTP_STATUS.items() if code > -32100}


async def serve(exchange: Exchange) -> None:
    """Answer one HTTP request to `/mcp`, turning every error into its JSON-RPC or HTTP form."""
    _check_origin(exchange.headers)
    request = None
    try:
        who = await auth.identify(exchange.headers.get("authorization"))
        if who.kind not in auth.AGENT_KINDS:
            raise Forbidden("/mcp takes an agent's key or a session's token.")
        request = Request(exchange, who, None, "", {}, modern=False)
        await (_post if exchange.scope["method"] == "POST" else _without_body)(request)
    except (RequestError, db.Error) as error:
        problem = error if isinstance(error, RequestError) else Unavailable("The database is not answering.")
        if problem.status == 401:
            _offer_sign_in(exchange)
        if request is None or request.id is None or problem.status in (401, 429, 503):
            raise problem from None
        await _fail(
            request,
            RpcError(jsonrpc.INVALID_REQUEST, str(problem), status=400 if problem.status == 422 else problem.status),
        )
    except RpcError as error:
        await _fail(request, error)
    except AttemptError as failure:
        assert request
        await _fail(request, _relayed(failure, request.modern))
    except HungUp:
        raise
    except Exception:
        log.exception("A request to /mcp failed")
        if request is None:
            raise
        await _fail(request, RpcError(jsonrpc.INTERNAL_ERROR, "The gateway failed. Its log has the cause.", status=500))


def _offer_sign_in(exchange: Exchange) -> None:
    """Make a 401 tell the client where to sign in, if anyone can."""
    # A request with no credential has not loaded a snapshot, but a periodic job does so twice a second.
    if not sign_ins.is_offered(snapshot_store.get_cached()):
        return
    metadata = mcp_address.origin(exchange.headers.get("host", "")) + "/.well-known/oauth-protected-resource/mcp"
    error = ', error="invalid_token"' if "authorization" in exchange.headers else ""
    exchange.extra_headers["WWW-Authenticate"] = (
        f'Bearer realm="toolcrib", resource_metadata="{metadata}", scope="{settings.SIGN_IN_SCOPE}"{error}'
    )


def _relayed(failure: AttemptError, modern: bool) -> RpcError:
    """Turn an upstream's error, or our refusal to ask it, into an error for this client."""
    theirs = (failure.rpc if isinstance(failure, UpstreamError) else None) or {}
    code = theirs.get("code")
    if modern and code == resources.NOT_FOUND:
        code = jsonrpc.INVALID_PARAMS
    # Other codes describe the upstream's own envelope or era, and would mislead this client about ours.
    passed = (jsonrpc.INVALID_PARAMS, jsonrpc.INVALID_REQUEST, resources.NOT_FOUND, *tools_call.FOR_THE_CLIENT[modern])
    if not isinstance(code, int) or (-32768 <= code <= -32000 and code not in passed):
        code = jsonrpc.INTERNAL_ERROR
    return RpcError(code, str(failure), theirs.get("data"))


@functools.lru_cache(maxsize=64)
def _is_ours(host: str) -> bool:
    return validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)


def _check_origin(headers: dict[str, str]) -> None:
    """Refuse a foreign Host or Origin, so that a web page cannot reach a gateway on its reader's own machine."""
    if not _is_ours(headers.get("host", "")):
        raise Forbidden("This host name is not allowed. Set TOOLCRIB_PUBLIC_URL to the address that clients use.")
    if (origin := headers.get("origin")) and not _is_ours(origin.partition("://")[2]):
        raise Forbidden("This Origin is not allowed.")


async def _fail(request: Request | None, error: RpcError) -> None:
    assert request
    status = error.status or (_STATUSES.get(error.error["code"], 200) if request.modern else 200)
    await request.exchange.answer(status, jsontext.encode({"jsonrpc": "2.0", "id": request.id, "error": error.error}))


async def _without_body(request: Request) -> None:
    """Answer a GET, which opens a handshake session's stream, or a DELETE, which closes a session."""
    exchange, method = request.exchange, request.exchange.scope["method"]
    named = method == "DELETE" and "toolcrib-session" in exchange.headers
    if method not in ("GET", "DELETE") or not (named or "mcp-session-id" in exchange.headers):
        exchange.extra_headers["allow"] = "POST"
        return await exchange.answer(405)
    session = await request.session(fresh=True)
    if method == "GET":
        return await subscriptions.stream(request, session)
    if session.kind != SessionKind.API:
        await concurrency.run_db(sessions.end, session)
    return await exchange.answer(200)


async def _post(request: Request) -> None:
    """Parse one JSON-RPC message, and run its method or handle it as a notification."""
    exchange = request.exchange
    try:
        message = await large_values.parse(request.who.caller, await exchange.body())
    except ValueError as error:
        raise RpcError(jsonrpc.PARSE_ERROR, f"The body is not JSON within the limits: {error}", status=400) from None
    _read(request, message)
    if request.id is None or not request.method:
        if not request.modern:
            await _notified(request, message)
        return await exchange.answer(202)
    if request.modern:
        _check_envelope(request, message)
    method = (MODERN if request.modern else HANDSHAKE).get(request.method)
    if method is None:
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, "There is no such method.", status=404 if request.modern else 200)
    with tracing.serving(request):
        result = await method(request)
    return await exchange.answer(200, b"" if result is None else await request.encode(result))


def _read(request: Request, message: Any) -> None:
    """Fill the request in from its JSON-RPC message, and tell its era."""
    invalid = RpcError(jsonrpc.INVALID_REQUEST, "The body must be one JSON-RPC 2.0 message.", status=400)
    if not isinstance(message, dict) or message.get("jsonrpc") != "2.0":
        raise invalid
    if "id" in message and type(message["id"]) not in (str, int):
        raise invalid
    request.id, request.method, request.params = (
        message.get("id"),
        message.get("method", ""),
        message.get("params") or {},
    )
    answers = "result" in message or "error" in message
    if not isinstance(request.method, str) or not isinstance(request.params, dict) or not (request.method or answers):
        raise invalid
    version = request.exchange.headers.get("mcp-protocol-version")
    request.modern = jsonrpc.META + "protocolVersion" in request.meta or version not in (
        None,
        *HANDSHAKE_PROTOCOL_VERSIONS,
    )


def _check_envelope(request: Request, message: Json) -> None:
    """Check that a modern request's headers agree with its body."""
    names = ((name.decode("latin-1"), "") for name, _ in request.exchange.scope["headers"])
    if twice := inbound.find_duplicated_routing_header(names):
        raise RpcError(-32020, f"The header {twice} appears more than once.")
    named_by = "taskId" if request.method.startswith("tasks/") and request.method in MODERN else None
    route = inbound.classify_inbound_request(message, headers=request.exchange.headers, name_param=named_by)
    if isinstance(route, inbound.InboundLadderRejection):
        raise RpcError(route.code, route.message, route.data, status=inbound.ERROR_CODE_HTTP_STATUS.get(route.code))


async def _notified(request: Request, message: Json) -> None:
    """Handle a handshake client's notification or reply."""
    if request.method == "notifications/cancelled":
        await tools_call.cancelled(request)
    elif request.method == "notifications/roots/list_changed":
        await forwarding.roots_changed((await request.session()).id)
    elif not request.method:
        back_channel_listener.handle_reply(await request.session(), message)
    elif "mcp-session-id" in request.exchange.headers:
        await request.session()

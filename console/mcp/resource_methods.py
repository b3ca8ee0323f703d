"""Resources, prompts and completion."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from console.mcp import back_channel_listener, jsonrpc
from console.mcp.jsonrpc import Request, RpcError
from console.server.http import HungUp
from tooling.core import mcp_results
from tooling.core.errors import NoAnswer, UpstreamError
from tooling.core.jsontext import Json
from tooling.models import Session
from tooling.sessions import resources
from tooling.upstreams import back_channel, forwarding
from tooling.upstreams.forwarding import ForwardedRequest

SUBSCRIPTIONS = 100
_NOT_RELAYED = ("resultType", "requestState", "ttlMs", "cacheScope")  # Permission is live, so nothing may be cached.


def lister(kind: resources.Kind) -> Callable[[Request], Awaitable[Json]]:
    """Return the method that lists resources, templates or prompts."""

    async def method(request: Request) -> Json:
        request.refuse_cursor()
        return {kind.field: await resources.listed(await request.session(), kind), **request.cache_hints}

    return method


async def read(request: Request) -> Json:
    uri = request.text("uri")
    result = await _relay(request, lambda session: resources.read(session, uri))
    return result if "requestState" in result else mcp_results.resource(result, uri) | request.cache_hints


async def get_prompt(request: Request) -> Json:
    name, arguments = request.text("name"), request.params.get("arguments") or {}
    if not (isinstance(arguments, dict) and all(isinstance(value, str) for value in arguments.values())):
        raise RpcError(jsonrpc.INVALID_PARAMS, "A prompt's arguments must be an object of strings.")
    result = await _relay(request, lambda session: resources.get_prompt(session, name, arguments))
    return result if "requestState" in result else mcp_results.prompt(result, request.revision)


async def _relay(request: Request, admit: Callable[[Session], Awaitable[ForwardedRequest]]) -> Json:
    """Forward a read to its upstream. However many input rounds it takes, there is one request and one event."""
    session, woken = await request.session(), asyncio.Event()
    listener = back_channel_listener.BackChannelListener(
        request, session, await back_channel_listener.declared(request, session)
    )
    if state := listener.resume():
        channel, deadline = state
    else:
        forwarded = await admit(session)
        channel, deadline = await forwarding.start(forwarded, listener.caller), time.time() + forwarded.seconds
    give_up = time.monotonic() + deadline - time.time() + forwarding.MAILBOX_SECONDS
    try:
        with listener.listening(channel, woken.set):
            async with request.exchange.while_connected():
                while not woken.is_set() and (left := give_up - time.monotonic()) > 0:
                    try:
                        await asyncio.wait_for(woken.wait(), min(left, jsonrpc.PING_SECONDS))
                    except TimeoutError:
                        await request.exchange.event(None)
    except HungUp:
        forwarding.stop(channel)
        raise
    if "result" in listener.outcome:
        return {name: value for name, value in listener.outcome["result"].items() if name not in _NOT_RELAYED}
    if error := listener.outcome.get("error"):
        raise UpstreamError(error["message"], rpc=error)
    if listener.question:
        return listener.pause(channel, deadline)
    raise NoAnswer("The upstream did not answer in time.")


async def complete(request: Request) -> Json:
    match request.params.get("ref"):
        case {"type": "ref/prompt", "name": str(name)}:
            ref = {"type": "ref/prompt", "name": name}
        case {"type": "ref/resource", "uri": str(uri)}:
            ref = {"type": "ref/resource", "uri": uri}
        case _:
            raise RpcError(jsonrpc.INVALID_PARAMS, "ref must name a prompt (ref/prompt) or a template (ref/resource).")
    params: Json = {name: request.params[name] for name in ("argument", "context") if name in request.params}
    return mcp_results.completion(await resources.complete(await request.session(), ref, params))


async def subscribe(request: Request) -> Json:
    session, uri = await request.session(fresh=True), request.text("uri")
    check_count(len({uri, *session.client.get("subscriptions", ())}))
    await resources.subscribe(session, uri, back_channel.handshake_caller(session))
    await back_channel.set_subscribed(session, uri, True)
    return {}


async def unsubscribe(request: Request) -> Json:
    session, uri = await request.session(fresh=True), request.text("uri")
    if uri in session.client.get("subscriptions", ()):
        await back_channel.set_subscribed(session, uri, False)
        await resources.unsubscribe(session, uri, back_channel.handshake_caller(session))
    return {}


def check_count(subscriptions: int) -> None:
    """Raise if a session would pass its limit of subscriptions."""
    if subscriptions > SUBSCRIPTIONS:
        raise RpcError(jsonrpc.INVALID_PARAMS, f"That is past the limit of {SUBSCRIPTIONS} subscriptions to resources.")

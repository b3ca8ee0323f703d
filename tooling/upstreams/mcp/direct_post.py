"""Sends a call or a read over streamable HTTP as one POST, which is much cheaper than going through the SDK."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER

from tooling.core.errors import AttemptError, NoAnswer
from tooling.core.jsontext import Json
from tooling.runtime import large_values
from tooling.upstreams.mcp import framing
from tooling.upstreams.mcp.context import RequestContext
from tooling.upstreams.mcp.http import SESSION_HEADER, Endpoint, is_event_stream, read_message

RESUME_TRIES = 2
_CONTENT = {"accept": "application/json, text/event-stream", "content-type": "application/json"}


async def post(
    endpoint: Endpoint, context: RequestContext, message: Json, headers: dict[str, str]
) -> aiohttp.ClientResponse:
    """Post one JSON-RPC message, and return the response unread."""
    body = await large_values.encode(message)
    return await endpoint.send(context, "POST", _CONTENT | _session(endpoint) | headers, body)


async def call(
    endpoint: Endpoint,
    context: RequestContext,
    request: Json,
    headers: dict[str, str],
    on_message: Callable[[Json], None],
) -> Json:
    """Send a request and return its result. `on_message` gets the notifications and requests that come before it."""
    with endpoint.expecting(request["id"]) as later:
        response = await post(endpoint, context, request, headers)
        if endpoint.answers_later(response):
            response.release()
            return framing.result(await later, request["id"])
    reply: Json | None
    if not is_event_stream(response):
        reply = await read_message(response)
    else:
        seen: dict[bytes, bytes] = {}
        reply = await _follow(response, request["id"], seen, on_message)
        # A server that numbers its events may hang up, and give the rest of its answer to a GET.
        while not reply and seen.get(b"id"):
            response = await _resume(endpoint, context.follow_up(), headers, seen)
            reply = await _follow(response, request["id"], seen, on_message)
    if reply is None:
        raise NoAnswer(framing.LOST)
    result = framing.result(reply, request["id"])
    if result.get("resultType") == "input_required":  # The call now waits for a person or a model.
        large_values.release_turn()
    return result


async def _follow(
    response: aiohttp.ClientResponse, request_id: int, seen: dict[bytes, bytes], on_message: Callable[[Json], None]
) -> Json | None:
    """Read an event stream up to the reply, or return None if it ends first. `seen` keeps each field's last value."""
    answered = False
    try:
        with suppress(aiohttp.ClientError, OSError):
            async for event in framing.events(response.content.iter_any()):
                seen.update(event)
                message = await large_values.parse_result(event[b"data"], framing.message_in, event)
                if message and "method" in message:
                    on_message(message)
                elif message and not _answers_another(message, request_id):
                    answered = True
                    return message | {"id": request_id}
                large_values.release_turn()  # The reply may be hours away.
        return None
    finally:
        if answered and not response.closed:
            # Give the end of the stream time to arrive, so that the socket can be reused instead of closed.
            asyncio.get_running_loop().call_later(0.5, response.release)
        else:
            response.release()


def _answers_another(reply: Json, request_id: int) -> bool:
    """Return whether a reply has an id that could be another caller's. Id 1 is always the handshake's."""
    return isinstance(reply["id"], int) and reply["id"] > 1 and reply["id"] != request_id


async def _resume(
    endpoint: Endpoint, context: RequestContext, headers: dict[str, str], seen: dict[bytes, bytes]
) -> aiohttp.ClientResponse:
    """Wait as long as the server asked, then reopen the event stream after the last event seen."""
    pause = seen.get(b"retry", b"")[:6]
    resume_headers = _session(endpoint) | {
        "accept": "text/event-stream",
        "last-event-id": seen[b"id"].decode(errors="replace"),
        MCP_PROTOCOL_VERSION_HEADER: headers[MCP_PROTOCOL_VERSION_HEADER],
    }
    for _ in range(RESUME_TRIES):
        await asyncio.sleep(max(int(pause), 50) / 1000 if pause.isdigit() else 1)
        with suppress(AttemptError):
            response = await endpoint.send(context, "GET", resume_headers, None)
            if is_event_stream(response):
                return response
            response.release()
    raise NoAnswer(framing.LOST)


def _session(endpoint: Endpoint) -> dict[str, str]:
    return {SESSION_HEADER: endpoint.session_id} if endpoint.session_id else {}

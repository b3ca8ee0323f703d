"""The HTTP side of one MCP connection: its session id, its cookies, and what each failed status proves."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import aiohttp
from mcp_types import METHOD_NOT_FOUND

from tooling.core import limits
from tooling.core.errors import AttemptError, NoAnswer, NotSent, SignInNeeded
from tooling.core.jsontext import Json
from tooling.core.retry_after import retry_after_seconds
from tooling.runtime import large_values
from tooling.runtime.http_client import RedirectRefused
from tooling.upstreams.mcp import framing
from tooling.upstreams.mcp.context import RequestContext
from tooling.upstreams.mcp.cookies import Cookies
from tooling.upstreams.mcp.oauth import Grants
from tooling.upstreams.mcp.sender import (
    ERROR_BODY_SECONDS,
    PERSONAL_CREDENTIALS_NEEDED,
    Sender,
    configured_headers,
    read_body,
    status_error,
)

SESSION_HEADER = "mcp-session-id"
# How a server says, with HTTP 400, that it no longer knows our session or speaks our version.
_SESSION_UNKNOWN = re.compile(r"session|not initialized|protocol version", re.IGNORECASE)
_ADVICE = {
    401: "it wants credentials; check its headers, or turn on oauth to sign in with a browser.",
    403: "its credentials do not allow this.",
    404: "check the path in its url.",
    407: "the proxy wants credentials; put them in its variable.",
    429: "it is limiting the rate of requests.",
}


class SessionExpired(NotSent):
    """The upstream has forgotten the MCP session, and so did not take the request."""


class Endpoint:
    """The HTTP client of one connection, and the MCP session id and cookies that the upstream gave it."""

    def __init__(self, grants: Grants, on_session_expired: Callable[[], None], shared: bool) -> None:
        self._sender = Sender(grants)
        self.http = self._sender.http
        self.session_id: str | None = None
        self._on_session_expired = on_session_expired
        self._cookies = Cookies(shared)
        self._expected: dict[object, asyncio.Future[Json]] = {}

    @contextmanager
    def expecting(self, request_id: object) -> Iterator[asyncio.Future[Json]]:
        """Yield a future for a request's reply, in case the upstream sends that on the session's GET stream."""
        reply = self._expected[request_id] = asyncio.get_running_loop().create_future()
        try:
            yield reply
        finally:
            del self._expected[request_id]

    def deliver(self, message: Json) -> bool:
        """Hand a message of the GET stream to the request that it answers, and return whether there is one."""
        is_reply = "method" not in message and isinstance(message["id"], int)
        if is_reply and (reply := self._expected.get(message["id"])) and not reply.done():
            reply.set_result(message)
            return True
        return False

    def answers_later(self, response: aiohttp.ClientResponse) -> bool:
        """Return whether a response only accepts its request, so that the reply must come on the GET stream."""
        return response.status == 202 and self.session_id is not None

    async def send(
        self,
        context: RequestContext,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None,
        url: str | None = None,
    ) -> aiohttp.ClientResponse:
        """Send a request with the credentials of `context.route`, and return a 2xx response with its body unread."""
        route = context.route
        url = url or route.spec.url or ""
        merged = configured_headers(route)
        merged.update(headers)
        if self.session_id and SESSION_HEADER in headers:
            merged[SESSION_HEADER] = self.session_id
        try:
            response = await self._sender.send(context, method, url, merged, body, self._cookies.middleware(context))
        except RedirectRefused as error:
            if error.status == 303:  # "See other" may follow work that was done.
                raise NoAnswer("The upstream answered with a redirect instead of a result.") from None
            raise status_error(error.status, f"{error}; set url to the address that it moved to.") from None
        if response.status < 300:
            if self.session_id and method == "POST":  # Some servers replace the id as the session goes on.
                self.session_id = response.headers.get(SESSION_HEADER) or self.session_id
            return response
        # A call may be forbidden for its own sake, but credentials that cannot list the tools are of no use to a sync.
        if route.spec.per_person and response.status in ((401,) if route.person else (401, 403)):
            response.release()
            raise SignInNeeded(PERSONAL_CREDENTIALS_NEEDED)
        posted = method == "POST"
        in_session = posted and (SESSION_HEADER in headers or url != route.spec.url)
        raise await self._failure(response, posted, in_session)

    async def _failure(self, response: aiohttp.ClientResponse, posted: bool, in_session: bool) -> AttemptError:
        """Return the error that an HTTP status of 300 or more stands for."""
        error = await _rpc_error(response)
        wait = retry_after_seconds(response.headers)
        if response.status >= 500:
            return status_error(response.status, error["message"] if error else "", wait=wait)
        if response.status == 404 and in_session and not (error and error["code"] == METHOD_NOT_FOUND):
            self._on_session_expired()
            return SessionExpired("The upstream has ended its session.")
        session_unknown = _SESSION_UNKNOWN.search(error["message"]) if error else in_session
        if response.status == 400 and posted and session_unknown:
            self._on_session_expired()
        detail = error["message"] if error else _ADVICE.get(response.status, "")
        return status_error(response.status, detail, error, wait)


async def _rpc_error(response: aiohttp.ClientResponse) -> Json | None:
    """Return the JSON-RPC error in a failed response's body, if it has one."""
    with suppress(NoAnswer, TimeoutError):
        async with asyncio.timeout(ERROR_BODY_SECONDS):
            error: Json | None = (await read_message(response)).get("error")
        if isinstance(error, dict) and error.get("message") not in (None, framing.UNREADABLE, framing.TOO_LARGE):
            return error
    return None


def is_event_stream(response: aiohttp.ClientResponse) -> bool:
    """Return whether a response is an event stream. A proxy may have repeated the type, so only its start counts."""
    return response.headers.get("Content-Type", "").lower().startswith("text/event-stream")


async def read_message(response: aiohttp.ClientResponse) -> Json:
    """Read a response's body as one JSON-RPC message, within the size limit."""
    body = await read_body(response, limits.RESULT_BYTES)
    return await large_values.parse_result(body, framing.parse, body)

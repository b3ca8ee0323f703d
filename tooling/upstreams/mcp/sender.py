"""Send an HTTP request with an upstream's OAuth token, and classify each failure by what it proves.

MCP over HTTP and OpenAPI upstreams share this.
"""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp
import httpx2
from mcp.client.oauth import Challenge
from multidict import CIMultiDict
from yarl import URL

from tooling.core import jsontext, limits
from tooling.core.errors import AttemptError, NoAnswer, NotSent, UpstreamError
from tooling.core.jsontext import Json
from tooling.runtime import large_values
from tooling.runtime.http_client import LinkLocal, RedirectRefused, guarded_session, guards
from tooling.runtime.proxies import Proxies, ProxyUnusable
from tooling.upstreams.mcp import framing, retry_after
from tooling.upstreams.mcp.context import RequestContext, SendGuard
from tooling.upstreams.mcp.oauth import Grants, NoAccessToken
from tooling.upstreams.mcp.target import Route

ERROR_BODY_SECONDS = 2.0  # how long to wait for the body of a failed response
PERSONAL_CREDENTIALS_NEEDED = "The upstream wants a person's own credentials."


class UpstreamHTTPError(UpstreamError):
    """An HTTP 3xx or 4xx."""

    status = 0


class RateLimited(UpstreamHTTPError, retry_after.RetryLater):
    """An HTTP 429."""


def status_error(status: int, detail: str, rpc: Json | None = None, wait: float = 0) -> AttemptError:
    """Return the error for an HTTP status of 300 or more. After a 5xx the request may have run."""
    message = f"The upstream answered with HTTP {status}{retry_after.clause(wait)}{f': {detail}' if detail else '.'}"
    error: AttemptError
    if status >= 500:
        error = retry_after.Overloaded(message) if wait else NoAnswer(message)
    else:
        error = (RateLimited if status == 429 else UpstreamHTTPError)(message, rpc=rpc)
        error.status = status
    if isinstance(error, retry_after.RetryLater):
        error.wait = wait
    return error


def configured_headers(route: Route) -> CIMultiDict[str]:
    """Return a new copy of the headers that the upstream's settings give."""
    return CIMultiDict((name, value.strip()) for name, value in route.spec.headers.items())


@dataclass
class _GuardedSend:
    """The state of one guarded HTTP request, for aiohttp's trace hooks."""

    guard: SendGuard
    check_is_stale: bool = False


async def _mark_check_stale(_: aiohttp.ClientSession, trace: SimpleNamespace, __: object) -> None:
    """Note that time has passed since the check, in a TCP or TLS connect or in a redirect."""
    if send := trace.trace_request_ctx:
        send.check_is_stale = True


async def _before_first_byte(_: aiohttp.ClientSession, trace: SimpleNamespace, __: object) -> None:
    """Repeat a stale check. Despite the signal's name, aiohttp awaits this before it writes the headers."""
    if send := trace.trace_request_ctx:
        if send.check_is_stale:
            await send.guard.check()
        send.guard.mark_sent()


async def _never_resend(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Stop aiohttp from sending a call again when its connection drops, as it would for GET, PUT and DELETE."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise NoAnswer(framing.LOST) from None


class Sender:
    """An HTTP client that runs a request's last check just before its first byte leaves."""

    def __init__(self, grants: Grants) -> None:
        hooks = aiohttp.TraceConfig()
        hooks.on_connection_create_end.append(_mark_check_stale)
        hooks.on_request_redirect.append(_mark_check_stale)
        hooks.on_request_headers_sent.append(_before_first_byte)
        self.http = guarded_session(hooks)
        self._grants = grants
        self._proxies = Proxies()
        self._guards = guards(self._proxies)

    async def send(
        self,
        context: RequestContext,
        method: str,
        url: str | URL,
        headers: CIMultiDict[str],
        body: bytes | None,
        *middlewares: aiohttp.ClientMiddlewareType,
    ) -> aiohttp.ClientResponse:
        """Return the response, whatever its status, with its body unread. Raises RedirectRefused or AttemptError."""
        middlewares = (*self._guards, *middlewares, *([_never_resend] if context.guard and method != "POST" else []))
        token = None
        if context.route.spec.oauth:
            token = await self._token(context)
            headers["Authorization"] = f"Bearer {token}"
        response = await self._request(context, method, url, headers, body, middlewares)
        if token and response.status >= 300 and (challenge := _challenge(response, context.route)):
            # A refused token proves that the request was not taken, so it is safe to try once more with a new token.
            response.release()
            headers["Authorization"] = f"Bearer {await self._token(context, token, challenge)}"
            response = await self._request(context, method, url, headers, body, middlewares)
        return response

    async def _token(
        self, context: RequestContext, rejected: str | None = None, challenge: Challenge | None = None
    ) -> str:
        try:
            async with asyncio.timeout(context.connect_timeout):
                return await self._grants.token(context.route, rejected, challenge)
        except TimeoutError:
            raise NoAccessToken("No access token could be had for the upstream in time.") from None

    async def _request(
        self,
        context: RequestContext,
        method: str,
        url: str | URL,
        headers: CIMultiDict[str],
        body: bytes | None,
        middlewares: tuple[aiohttp.ClientMiddlewareType, ...],
    ) -> aiohttp.ClientResponse:
        """Make one HTTP request, and turn aiohttp's errors into `NotSent` or `NoAnswer`."""
        guarded = None
        if context.guard:
            # Check before taking a kept-alive socket, which the server could close while a slow check runs.
            await context.guard.check()
            # Before a request goes to a proxy its host is looked up, which takes time too.
            guarded = _GuardedSend(context.guard, check_is_stale=bool(self._proxies))
        timeout = aiohttp.ClientTimeout(total=None, connect=context.connect_timeout)
        try:
            return await self.http.request(
                method,
                url,
                headers=headers,
                data=body,
                # aiohttp would label an empty POST as application/octet-stream, to which some servers answer 415.
                skip_auto_headers=("Content-Type",) if body is None else None,
                timeout=timeout,
                trace_request_ctx=guarded,
                middlewares=middlewares,
            )
        except RedirectRefused:
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ProxyUnusable) as error:
            raise NotSent(f"The upstream could not be reached: {_unreachable(error)}.") from None
        except ValueError:
            raise NotSent("The upstream's url or one of its headers is not valid in HTTP.") from None
        except (aiohttp.ClientError, OSError):
            raise NoAnswer(framing.LOST) from None


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Read a response's body, or raise NoAnswer if it is cut off or passes the limit."""
    body = bytearray()
    try:
        while chunk := await response.content.readany():
            body += chunk
            if len(body) > jsontext.LARGE_BYTES:
                await large_values.wait_to_download()
            if len(body) > limit:
                raise NoAnswer(
                    f"The upstream's answer is larger than the limit of {limit // limits.MIB} MiB.", "limit_exceeded"
                )
    except (aiohttp.ClientError, OSError):
        raise NoAnswer(framing.LOST) from None
    finally:
        response.release()
    return bytes(body)


def _challenge(response: aiohttp.ClientResponse, route: Route) -> Challenge | None:
    return Challenge.from_response(
        httpx2.Response(response.status, headers=response.raw_headers), route.spec.address or ""
    )


def _unreachable(error: Exception) -> str:
    """Say why connecting failed. aiohttp's own message is not used, because it quotes the address."""
    if isinstance(error, ProxyUnusable):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate was not accepted; for a private authority, set TOOLCRIB_CA_BUNDLE"
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS handshake was not accepted"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name was not found"
    if isinstance(error.__cause__, LinkLocal):
        return "link-local addresses are refused"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the proxy did not accept the connection"
    return "connecting timed out" if isinstance(error, TimeoutError) else "nothing accepted the connection"

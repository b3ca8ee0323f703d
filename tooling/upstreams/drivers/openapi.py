"""The driver for REST APIs that have an OpenAPI description."""

import asyncio
import hashlib
from collections.abc import Awaitable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

import aiohttp
from multidict import CIMultiDict
from opentelemetry.trace import Span
from yarl import URL

from tooling.core import limits
from tooling.core.config_schema import UpstreamSpec
from tooling.core.errors import AttemptError, NoAnswer, NotSent, SignInNeeded
from tooling.core.jsontext import Json
from tooling.core.openapi import requests, results, servers
from tooling.core.openapi.document import Unreadable, Unsupported
from tooling.core.retry_after import retry_after_seconds
from tooling.core.snapshot import Offer
from tooling.runtime import large_values
from tooling.runtime.http_client import RedirectRefused
from tooling.telemetry import spans
from tooling.upstreams import connections
from tooling.upstreams.drivers.base import Attempt, Driver, ToolListing
from tooling.upstreams.mcp import BeforeSending, Route
from tooling.upstreams.mcp.context import CONNECT_SECONDS, CheckFailed, RequestContext, SendGuard
from tooling.upstreams.mcp.oauth import Grants
from tooling.upstreams.mcp.sender import (
    ERROR_BODY_SECONDS,
    PERSONAL_CREDENTIALS_NEEDED,
    Sender,
    configured_headers,
    read_body,
    status_error,
)

LIST_SECONDS = 60


class _LastRead(NamedTuple):
    """An upstream's last listing, which stands while its settings and its description stay the same."""

    spec: UpstreamSpec
    digest: bytes
    etag: str | None
    listing: ToolListing


class OpenApiDriver(Driver):
    """Its connections carry no cookies or other state, so all sessions share them."""

    def __init__(self, grants: Grants | None = None) -> None:
        self._grants = grants
        self._open_sender: Sender | None = None
        self._last_read: dict[str, _LastRead] = {}

    @property
    def _sender(self) -> Sender:
        self._open_sender = self._open_sender or Sender(self._grants or connections.pool().grants)
        return self._open_sender

    async def close(self) -> None:
        if sender := self._open_sender:
            self._open_sender = None
            await sender.http.close()

    async def list_tools(self, route: Route, timeout: float) -> ToolListing:
        last = self._last_read.get(route.name)
        last = last if last and last.spec == route.spec else None
        try:
            async with asyncio.timeout(timeout):
                if route.spec.description_url:
                    content, etag = await self._download(route, last.etag if last else None)
                else:
                    content, etag = await asyncio.to_thread(_read_file, Path(str(route.spec.openapi))), None
                if content is not None:
                    last = self._last_read[route.name] = await asyncio.to_thread(_read, route.spec, content, etag, last)
        except TimeoutError:
            raise NoAnswer(f"The description did not come within {timeout:g} s.", "timeout") from None
        except Unreadable as error:
            raise AttemptError(route.mask(f"The description {error}")) from None
        assert last
        return last.listing

    async def _download(self, route: Route, etag: str | None) -> tuple[bytes | None, str | None]:
        """Return the description, or None if it still has this ETag, and its ETag."""
        url = str(route.spec.description_url)
        if not servers.may_receive_credentials(route.spec, url):
            route = replace(
                route, spec=route.spec.model_copy(update={"headers": {}, "oauth": None, "per_person": False})
            )
        headers = configured_headers(route)
        headers["Accept"] = "application/json, application/yaml, */*;q=0.8"
        if etag:
            headers["If-None-Match"] = etag
        try:
            response = await self._sender.send(RequestContext(route), "GET", url, headers, None)
        except RedirectRefused:
            raise Unreadable("has moved to another host. Set `openapi` to its new address.") from None
        async with response:
            if response.status == 304 and etag:
                return None, etag
            if response.status in (401, 403) and route.spec.per_person:
                raise SignInNeeded(PERSONAL_CREDENTIALS_NEEDED)
            if response.status >= 300:
                raise Unreadable(f"could not be fetched: its address answered with HTTP {response.status}.")
            return await read_body(response, limits.DESCRIPTION_BYTES), response.headers.get("ETag")

    async def precheck(self, attempt: Attempt) -> None:
        """Refuse arguments that cannot be sent, before a person is asked about them."""
        _build(attempt)

    async def call(self, attempt: Attempt, before_sending: BeforeSending) -> Json:
        receipt = attempt.receipt
        timeout = attempt.seconds_left
        async with connections.session_route(attempt.snapshot, receipt.upstream, receipt.session_id) as route:
            guard = SendGuard(connections.while_connected(route, before_sending) or before_sending)
            # Connecting gives up before the deadline, while it is still certain that nothing was sent.
            context = RequestContext(route, None, min(CONNECT_SECONDS, timeout * 0.8), guard)
            response = await _within(timeout, guard, self._exchange(attempt, context))
        uri = f"openapi://{quote(receipt.upstream)}/{quote(attempt.manifest.binding['tool'])}"
        return await large_values.parse_result(response.body, results.tool_result, response, uri)

    async def _exchange(self, attempt: Attempt, context: RequestContext) -> results.HttpResponse:
        """Send the call, and return its response if that is a success."""
        route = context.route
        request = _build(attempt)
        headers = CIMultiDict(request.headers)
        headers.setdefault("Accept", "application/json, */*;q=0.8")
        headers.update(configured_headers(route))
        if traceparent := spans.traceparent():
            headers["traceparent"] = traceparent
        body = request.body
        if isinstance(body, list):
            body, headers["Content-Type"] = await _multipart(body)
        elif body is not None:
            headers["Content-Type"] = request.headers["Content-Type"]
        try:
            response = await self._sender.send(context, request.method, _url(attempt, route, request), headers, body)
        except RedirectRefused as error:
            if error.status in (302, 303):  # Either may follow work that was done.
                raise NoAnswer(f"The upstream answered with HTTP {error.status}, and {error}.") from None
            raise status_error(error.status, f"{error}.") from None
        async with response:
            if response.status < 300 or response.status == 304:
                return await _received(response)
            if response.status == 401 and route.spec.per_person:
                raise SignInNeeded(PERSONAL_CREDENTIALS_NEEDED)
            message = ""
            with suppress(NoAnswer, TimeoutError):
                async with asyncio.timeout(ERROR_BODY_SECONDS):
                    message = route.mask((await _received(response, limits.MIB)).text.strip())
            raise status_error(response.status, message, wait=retry_after_seconds(response.headers))

    def list_timeout(self, spec: UpstreamSpec) -> float:
        return LIST_SECONDS

    def remedy(self, spec: UpstreamSpec) -> str:
        return "Correct `openapi`, `url` and `headers`, or the description itself"

    def span(self, attempt: Attempt) -> AbstractContextManager[Span]:
        operation = attempt.manifest.binding["operation"]
        spec = attempt.snapshot.upstreams.get(attempt.receipt.upstream)
        server = operation.get("server") or (spec.url if spec else None)
        return spans.http_request(attempt.receipt.upstream, operation["method"], operation["path"], server)


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limits.DESCRIPTION_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"cannot be read from {path}: {error.strerror}.") from None
    if len(content) > limits.DESCRIPTION_BYTES:
        raise Unreadable(f"is past the limit of {limits.DESCRIPTION_BYTES // limits.MIB} MiB.")
    return content


def _read(spec: UpstreamSpec, content: bytes, etag: str | None, last: _LastRead | None) -> _LastRead:
    digest = hashlib.sha256(content).digest()
    if last and last.digest == digest:
        return last._replace(etag=etag)
    # The parser is slow to import, and most installations have no use for it.
    from tooling.core.openapi import operations

    listing = operations.list_tools(content, spec)
    return _LastRead(spec, digest, etag, ToolListing(listing.tools, Offer(capabilities={"routes": listing.routes})))


def _build(attempt: Attempt) -> requests.HttpRequest:
    upstream = attempt.receipt.upstream
    offer = attempt.snapshot.offers.get(upstream, Offer())
    fixed_query = dict(parse_qsl(urlsplit(attempt.snapshot.upstreams[upstream].url or "").query))
    operation = attempt.manifest.binding["operation"]
    return requests.build(operation, attempt.arguments, offer.capabilities.get("routes", ()), fixed_query)


def _url(attempt: Attempt, route: Route, request: requests.HttpRequest) -> URL:
    """Return the request's whole address, marked as encoded so that nothing normalises it afterwards."""
    server = route.spec.url or attempt.manifest.binding["operation"].get("server")
    if not server:
        raise NotSent("The upstream has lost its `url`, and this tool's server has not been reviewed yet.")
    try:
        servers.check_credentials(route.spec, server)  # The headers may be newer than the manifest.
        base = URL(server)
    except Unsupported as error:
        raise NotSent(f"The call was not sent: {error}") from None
    except ValueError:
        raise NotSent("The upstream's url is not valid.") from None
    query = "&".join(filter(None, (base.raw_query_string, request.query)))
    return URL.build(
        scheme=base.scheme,
        authority=base.raw_authority,
        path=base.raw_path.rstrip("/") + request.path,
        query_string=query,
        encoded=True,
    )


async def _multipart(parts: list[requests.Part]) -> tuple[bytes, str]:
    """Return a multipart body and its content type."""
    # Servers do not decode a percent-encoded filename, so names go as UTF-8, as browsers send them.
    form = aiohttp.FormData(quote_fields=False, default_to_multipart=True)
    for part in parts:
        form.add_field(part.name, part.content, content_type=part.content_type, filename=part.filename)
    payload = form()
    return await payload.as_bytes(), payload.content_type


async def _received(response: aiohttp.ClientResponse, limit: int = limits.RESULT_BYTES) -> results.HttpResponse:
    body = await read_body(response, limit)
    return results.HttpResponse(response.status, response.headers, response.content_type, response.charset, body)


async def _within(seconds: float, guard: SendGuard, exchange: Awaitable[results.HttpResponse]) -> results.HttpResponse:
    """Await an exchange under its deadline. A failure leaves the outcome in doubt only if the request has left."""
    try:
        try:
            async with asyncio.timeout(seconds):
                return await exchange
        except TimeoutError:
            raise NoAnswer(f"The upstream did not answer within {seconds:.3g} s.", "timeout") from None
    except CheckFailed as failed:
        raise failed.error from failed.error.__cause__
    except NoAnswer as failure:
        if not guard.sent:
            raise NotSent(f"The request was not sent. {failure}", failure.code) from None
        raise

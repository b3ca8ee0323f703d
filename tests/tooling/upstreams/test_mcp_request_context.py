"""Each request goes out under its own credentials, and only after its last check has passed."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests.support import transport
from tests.support.fakes.mcp_server_quirks import quirky_upstream
from tests.support.fakes.oauth_provider import CLIENT_ID, CLIENT_SECRET, oauth_provider
from tests.support.transport import KINDS, Agent, call, said, seen, until
from tooling.core.config_schema import OAuthSpec, UpstreamSpec
from tooling.core.errors import NotSent
from tooling.upstreams.mcp import Route, protocol

pytestmark = pytest.mark.anyio
anyio_backend, pool, routes = transport.anyio_backend, transport.pool, transport.routes
HTTP_KINDS = [kind for kind in KINDS if not kind.startswith("stdio")]
HANDSHAKE_KINDS = ["http-handshake", "json-handshake", "sse"]


@pytest.fixture(params=["direct", "sdk"])
def either_path(request, monkeypatch):
    """Send calls over streamable HTTP by direct POST, and then through the SDK."""
    if request.param == "sdk":
        monkeypatch.setattr(protocol, "DIRECT_POST_METHODS", ())


class Withdrawn(NotSent):
    def __init__(self):
        super().__init__("Permission was withdrawn.", "paused")
        self.detail = object()


class Check:
    """A `before_sending` that passes a number of times, and then raises."""

    def __init__(self, passes, error=None):
        self.passes = passes
        self.error = error or Withdrawn()
        self.calls = 0

    async def __call__(self):
        self.calls += 1
        if self.calls > self.passes:
            raise self.error


def write(pool, route, key, check, timeout=10):
    params = {"name": "write", "arguments": {"key": key}}
    return pool.request(route, None, "tools/call", params, timeout=timeout, before_sending=check)


def with_key(route, principal, key=None):
    return Route(route.name, route.spec.model_copy(update={"headers": {"X-Key": key or principal}}), principal)


@asynccontextmanager
async def recorded(route):
    """Put a proxy before the upstream. Yield the route through it, and each request's name and X-Key header."""
    log = []
    upstream = URL(route.spec.url)

    async def forward(request):
        body = await request.read()
        message = json.loads(body or "{}")
        log.append((message.get("method", "reply") if body else request.method, request.headers.get("X-Key")))
        async with http.request(
            request.method, upstream.join(request.rel_url), headers=request.headers, data=body or None
        ) as answer:
            headers = {
                name: answer.headers[name] for name in ("Content-Type", "Mcp-Session-Id") if name in answer.headers
            }
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response

    runner = web.ServerRunner(web.Server(forward, handler_cancellation=True), shutdown_timeout=0.01)
    async with aiohttp.ClientSession() as http:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = str(upstream.with_port(runner.addresses[0][1]))
        try:
            yield replace(route, spec=route.spec.model_copy(update={"url": url})), log
        finally:
            await runner.cleanup()


def keys(log, name):
    return [key for method, key in log if method == name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("error", [Withdrawn(), ValueError("a bug in the check")], ids=["refusal", "bug"])
async def test_a_failed_check_sends_nothing_and_leaves_the_connection_open(pool, routes, kind, error):
    route = routes(kind)
    key = f"refused-{kind}-{type(error).__name__}"
    connection = await pool.connect(route, None, 10)
    cancellations = (await seen(pool, route))["cancellations"]
    with pytest.raises(type(error)) as raised:
        await write(pool, route, key, Check(0, error))
    assert raised.value is error
    assert (await seen(pool, route))["cancellations"] == cancellations
    assert routes.writes(key) == 0
    await write(pool, route, key, Check(9))
    assert routes.writes(key) == 1
    assert pool.connection_id(route.name, None) == connection


@pytest.mark.parametrize("kind", ["stdio-modern", "http-modern", "sse"])
async def test_a_request_that_times_out_during_its_check_is_never_sent(pool, routes, kind):
    route = routes(kind)
    await pool.connect(route, None, 10)
    finish = asyncio.Event()
    with pytest.raises(NotSent):
        await write(pool, route, f"late-{kind}", finish.wait, timeout=0.05)
    finish.set()
    await call(pool, route, "headers")
    assert routes.writes(f"late-{kind}") == 0


async def test_the_check_runs_again_after_a_new_socket_has_connected(pool, routes):
    route = routes("json-modern")
    await pool.connect(route, None, 10)
    checks = [Check(1) for _ in range(5)]  # There are fewer idle sockets than this.
    outcomes = await asyncio.gather(*(write(pool, route, "socket", check) for check in checks), return_exceptions=True)
    refused = [outcome for outcome in outcomes if isinstance(outcome, Withdrawn)]
    assert refused
    assert routes.writes("socket") == len(checks) - len(refused)


async def test_the_check_runs_again_on_the_connection_that_replaces_an_expired_session(pool, routes):
    route = routes("http-handshake")
    expired = await pool.connect(route, None, 10)
    await call(pool, route, "inspect", forget=True)

    async def check():
        if pool.connection_id(route.name, None) != expired:
            raise Withdrawn

    with pytest.raises(Withdrawn):
        await write(pool, route, "renewed", check)
    assert routes.writes("renewed") == 0


@pytest.mark.parametrize("kind", ["stdio-modern", "http-modern", *HANDSHAKE_KINDS])
async def test_input_is_given_without_another_check(pool, routes, kind):
    agent = Agent()

    async def check():
        if agent.questions:
            raise Withdrawn

    params = {"name": "ask", "arguments": {}}
    result = await pool.request(
        routes(kind), None, "tools/call", params, timeout=10, caller=agent, before_sending=check
    )
    assert '"from": "a"' in result["content"][0]["text"]


@pytest.mark.parametrize("method", ["resources/subscribe", "resources/list"])
@pytest.mark.parametrize("kind", ["http-modern", "http-handshake"])
async def test_requests_that_the_sdk_sends_are_checked_too(pool, routes, kind, method):
    async with recorded(routes(kind)) as (route, log):
        with pytest.raises(Withdrawn):
            await pool.request(
                with_key(route, "ann"),
                None,
                method,
                {"uri": "a://b"},
                timeout=10,
                caller=Agent(),
                before_sending=Check(0),
            )
        assert keys(log, method) == []
        await pool.close()


@pytest.mark.parametrize("kind", HTTP_KINDS)
async def test_concurrent_requests_on_one_connection_keep_their_own_headers(pool, routes, either_path, kind):
    people = [f"person-{number}" for number in range(8)]
    answers = await asyncio.gather(*(said(pool, with_key(routes(kind), person), "headers") for person in people))
    assert [json.loads(answer)["x-key"] for answer in answers] == people
    assert len(pool.held()) == 1


@pytest.mark.parametrize("kind", ["http-modern", *HANDSHAKE_KINDS])
async def test_an_answer_goes_under_the_route_of_the_request_that_was_asked(pool, routes, either_path, kind):
    async with recorded(routes(kind)) as (route, log):
        await pool.connect(with_key(route, "opener"), None, 10)

        class Interrupted(Agent):
            async def ask(self, requests):
                await pool.request(with_key(route, "bob"), None, "tools/list", {}, timeout=10)
                return await super().ask(requests)

        await call(pool, with_key(route, "ann"), "ask", caller=Interrupted())
        assert keys(log, "tools/list") == ["bob"]
        assert keys(log, "tools/call") + keys(log, "reply") == ["ann", "ann"]
        await pool.close()


@pytest.mark.parametrize("kind", HANDSHAKE_KINDS)
async def test_a_cancellation_goes_under_the_route_of_its_request(pool, routes, either_path, kind):
    async with recorded(routes(kind)) as (route, log):
        await pool.connect(with_key(route, "opener"), None, 10)
        slow = asyncio.create_task(call(pool, with_key(route, "ann"), "slow_read", seconds=5))
        await until(lambda: keys(log, "tools/call"))
        await call(pool, with_key(route, "bob"), "headers")
        slow.cancel()
        await until(lambda: keys(log, "notifications/cancelled"))
        assert keys(log, "notifications/cancelled") == ["ann"]
        await pool.close()


async def test_a_connections_own_traffic_follows_only_its_openers_rotations(pool, routes):
    async with recorded(routes("http-handshake")) as (route, log):
        await asyncio.gather(
            call(pool, with_key(route, "ann"), "headers"), call(pool, with_key(route, "bob"), "headers")
        )
        await call(pool, with_key(route, "ann", "rotated"), "headers")
        await call(pool, with_key(route, "bob"), "headers")
        await pool.close()
    assert keys(log, "initialize") == ["ann"]
    assert keys(log, "GET") == ["ann"]
    assert keys(log, "DELETE") == ["rotated"]


async def test_one_principals_bad_credentials_do_not_fail_anothers_request(pool, routes):
    def signed(principal, token):
        return replace(routes("http-modern", "--token", "right", headers={"Authorization": token}), principal=principal)

    ann, bob = await asyncio.gather(
        call(pool, signed("ann", "wrong"), "headers"),
        call(pool, signed("bob", "right"), "headers"),
        return_exceptions=True,
    )
    assert isinstance(ann, NotSent)
    assert "content" in bob


async def test_the_check_runs_again_before_a_retry_with_a_new_token(pool, routes, tmp_path):
    with oauth_provider(tmp_path / "tokens") as provider:
        oauth = OAuthSpec(
            grant="client_credentials", issuer=provider.issuer, client_id=CLIENT_ID, client_secret=CLIENT_SECRET
        )
        route = routes("http-modern", "--token", f"@{provider.tokens}", "--issuer", provider.issuer, oauth=oauth)
        await pool.connect(route, None, 10)
        provider.revoke_access()

        async def check():
            if len(provider.grants) > 1:
                raise Withdrawn

        with pytest.raises(Withdrawn):
            await write(pool, route, "new-token", check)
    assert routes.writes("new-token") == 0


@pytest.mark.parametrize("connection", [None, "s"])
async def test_a_cookie_stays_with_its_principal(pool, connection):
    async def cookies(principal, **headers):
        route = Route("web", UpstreamSpec(url=upstream.url("plain"), headers={"Cookie": "fixed=1"}), principal)
        params = {"name": "write", "arguments": {"cookies": True, "headers": headers}}
        result = await pool.request(route, connection, "tools/call", params, timeout=10, for_session="s")
        return set(result["content"][0]["text"].split("; "))

    with quirky_upstream() as upstream:
        await cookies("ada", **{"Set-Cookie": "login=ada"})
        assert await cookies("ada") == {"fixed=1", "login=ada"}
        assert await cookies("bob") == {"fixed=1"}

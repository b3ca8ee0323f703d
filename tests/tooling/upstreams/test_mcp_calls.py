"""What passes through a connection unchanged, and what each kind of failure is called."""

import asyncio
import json
import logging
import math

import pytest
from opentelemetry.sdk.trace import TracerProvider

from tests.support import transport
from tests.support.fakes.mcp_server_tools import PNG, SUM, TOOLS
from tests.support.transport import KINDS, Agent, call, said, seen, until
from tooling.core import limits
from tooling.core.errors import AttemptError, NoAnswer, NotSent, UpstreamError
from tooling.upstreams.mcp import framing, protocol

pytestmark = pytest.mark.anyio
anyio_backend, pool, routes = transport.anyio_backend, transport.pool, transport.routes
HTTP = [kind for kind in KINDS if kind.startswith(("http", "json"))]


@pytest.fixture(params=[*KINDS, *(f"{kind} by the SDK" for kind in HTTP)])
def route(request, routes, monkeypatch):
    """Every transport and era. A call over HTTP must behave alike on the lean path and on the SDK's."""
    kind, _, by_sdk = request.param.partition(" ")
    if by_sdk:
        monkeypatch.setattr(protocol, "DIRECT_POST_METHODS", ())
    return routes(kind)


async def test_results_pass_unchanged(pool, route):
    assert await call(pool, route, "image") == {"content": [{"type": "image", "data": PNG, "mimeType": "image/png"}]}
    assert (await call(pool, route, "add", a=1, b=2))["structuredContent"] == {"sum": 3}
    assert (await call(pool, route, "fail"))["isError"] is True
    assert await said(pool, route, "big", size=2_000_000) == "x" * 2_000_000
    assert await said(pool, route, "echo", text="é\0\n\u2028😀") == "é\0\n\u2028😀"
    odd = {"z": None, "content": [{"type": "new", "b": 1, "a": 2}], "structuredContent": [10**40], "_meta": {"k": 1}}
    assert json.dumps(await call(pool, route, "raw", body=f'"result": {json.dumps(odd)}')) == json.dumps(odd)

    body = '"result": {"content": [{"type": "text", "text": "a\\ud83db"}], "structuredContent": {"n": NaN}}'
    result = await call(pool, route, "raw", body=body)
    by_sdk = route.name != "sse" and not protocol.DIRECT_POST_METHODS
    assert result["content"][0]["text"] == f"a{chr(0xFFFD if by_sdk else 0xD83D)}b"
    assert math.isnan(result["structuredContent"]["n"])

    prompt = await pool.request(route, None, "prompts/get", {"name": "greet", "arguments": {"who": "x"}}, timeout=5)
    assert prompt == {"messages": [{"role": "user", "content": {"type": "text", "text": "Hello, x"}}]}


async def test_only_the_upstreams_own_error_is_a_rejection(pool, route, monkeypatch):
    connection = await pool.connect(route, None, 10)
    for code in (-32602, -32603, -32000, -32001):  # The SDK makes up errors with these codes too.
        error = {"code": code, "message": "No.", "data": {"why": 1}}
        with pytest.raises(UpstreamError, match=r"No\.") as rejection:
            await call(pool, route, "raw", body=f'"error": {json.dumps(error)}')
        assert rejection.value.rpc == error

    unusable = ['"result": {"task": {}}', '"result": 5', '"result": {"content": "text"}', '"result": {"content": [{}]}']
    unreadable = ['"error": "no"', '"result": {"cut', f'"result": {{"n": {"9" * 5000}}}', '"result": ' + "[" * 50_000]
    for body in (*unusable, *unreadable, '"result": {"resultType": "novel", "content": []}'):
        with pytest.raises(NoAnswer) as doubt:
            await call(pool, route, "raw", body=body)
        assert doubt.value.code == "upstream_error", body[:40]

    monkeypatch.setattr(limits, "RESULT_BYTES", limits.MIB)
    with pytest.raises(NoAnswer, match=r"limit of \d+ MiB") as doubt:
        await call(pool, route, "big", size=2 * limits.MIB)
    assert doubt.value.code == "limit_exceeded"
    assert await said(pool, route, "echo", text="next") == "next"
    assert pool.connection_id(route.name, None) == connection


async def test_a_write_with_no_answer_is_in_doubt_and_is_sent_once(pool, routes, route, request):
    key = request.node.name
    await pool.connect(route, None, 10)
    with pytest.raises(NoAnswer) as doubt:
        await call(pool, route, "write", key=f"slow {key}", seconds=5, timeout=0.1)
    assert doubt.value.code == "timeout"
    with pytest.raises(NoAnswer) as doubt:
        await call(pool, route, "write_then_crash", key=key)
    assert doubt.value.code == "upstream_error"
    assert await said(pool, route, "echo", text="back") == "back"
    assert routes.writes(f"slow {key}") == 1
    assert routes.writes(key) == 1


@pytest.mark.parametrize("lean", [protocol.DIRECT_POST_METHODS, ()])
@pytest.mark.parametrize("kind", ["http-modern", "http-handshake"])
async def test_http_statuses(pool, routes, kind, lean, monkeypatch):
    monkeypatch.setattr(protocol, "DIRECT_POST_METHODS", lean)
    doubts, refusals = (200, 202, 303, 500, 502, 503, 504), (302, 400, 401, 403, 429)
    await pool.connect(routes(kind), None, 10)
    for status in doubts + refusals:
        key = f"{kind}{lean}{status}"
        timeout = 0.5 if status == 202 else 10  # In a session, the reply may still come on the GET stream.
        with pytest.raises(NoAnswer if status in doubts else UpstreamError):
            await call(pool, routes(kind), "write_then_crash", key=key, status=status, timeout=timeout)
        assert routes.writes(key) == 1


async def test_cancelling_reaches_the_upstream(pool, route):
    before, caller = (await seen(pool, route))["cancellations"], Agent(progress=True)
    running = asyncio.create_task(call(pool, route, "slow_read", seconds=60, caller=caller))
    await (asyncio.sleep(0.2) if route.name == "json-modern" else until(lambda: caller.notices))
    running.cancel()

    async def counted():
        return (await seen(pool, route))["cancellations"] == before + 1

    await until(counted)


async def test_a_result_past_the_real_limit(pool, routes):
    route = routes("stdio-modern")
    with pytest.raises(NoAnswer, match="16 MiB"):
        await call(pool, route, "big", size=limits.RESULT_BYTES + 1)
    assert len(await said(pool, route, "big", size=limits.RESULT_BYTES - 1000)) == limits.RESULT_BYTES - 1000


@pytest.mark.parametrize("kind", ["stdio-modern", "stdio-handshake", "http-modern", "http-handshake", "sse"])
async def test_every_page_is_listed_raw_and_changes_are_announced(pool, routes, kind, tmp_path):
    extra = [{"z": 1, "name": "odd", "inputSchema": {"type": "string"}, "title": None}, "no tool", {"name": 5}]
    (file := tmp_path / "extra.json").write_text(json.dumps(extra))
    route = routes(kind, "--page-size", 2, "--extra", file)
    listing = await pool.list_tools(route, 10)
    assert json.dumps(listing.tools) == json.dumps([definition for definition, _ in TOOLS.values()] + extra)
    assert listing.tools[1]["outputSchema"] == SUM
    assert listing.protocol == ("2026-07-28" if "modern" in kind else "2025-11-25")
    assert listing.instructions == "A server for tests."
    assert listing.stateful == (kind != "http-modern")
    assert json.loads(await said(pool, route, "odd", gone=None)) == {"name": "odd", "arguments": {"gone": None}}

    file.write_text(json.dumps([{"name": "new", "description": "\ud83d"}]))
    await until(lambda: pool.changed == [kind])
    assert (await pool.list_tools(route, 10)).tools[-1]["name"] == "new"


async def test_an_endless_list_is_stopped(pool, routes, monkeypatch):
    with pytest.raises(AttemptError, match=r"repeats a cursor.*10,000 tools"):
        await pool.list_tools(routes("stdio-modern", "--page-size", 0), 10)
    monkeypatch.setattr(limits, "TOOLS", 5)
    with pytest.raises(AttemptError, match="limit of 5 tools"):
        await pool.list_tools(routes("http-modern"), 10)


async def test_a_task_is_returned_as_it_is(pool, routes):
    route = routes("http-modern")
    task = await call(pool, route, "task")
    assert task["resultType"] == "task"
    assert task["status"] == "working"
    polled = await pool.request(route, None, "tasks/get", {"taskId": task["taskId"]}, timeout=5)
    assert polled["result"]["content"][0]["text"] == "task done"


async def test_the_trace_goes_upstream_and_the_callers_envelope_does_not(pool, routes):
    params = {"name": "inspect", "_meta": {"progressToken": 1, "io.modelcontextprotocol/logLevel": "debug", "own": 1}}
    with TracerProvider().get_tracer("test").start_as_current_span("call") as span:
        result = await pool.request(routes("http-handshake"), None, "tools/call", params, timeout=5)
    meta = json.loads(result["content"][0]["text"])["meta"]
    assert f"{span.get_span_context().trace_id:032x}" in meta.pop("traceparent")
    assert meta == {"own": 1}


async def test_a_lone_surrogate_in_arguments_breaks_nothing(pool, routes):
    assert await said(pool, routes("stdio-modern"), "echo", text="\ud800") == "\ud800"
    assert await said(pool, routes("http-modern"), "echo", text="\ud800") == "\ud800"
    with pytest.raises(NotSent, match="lone surrogate"):
        await call(pool, routes("sse"), "echo", text="\ud800")
    assert await said(pool, routes("sse"), "echo", text="fine") == "fine"


async def test_secrets_reach_no_message_or_log(pool, routes, caplog):
    caplog.set_level(logging.DEBUG)
    for kind in ("http-handshake", "sse"):
        route = routes(kind, headers={"Authorization": "Bearer hunter2-hunter2"})
        body = json.dumps({"code": 1, "message": f"hunter2-hunter2 is wrong for {route.spec.url}"})
        with pytest.raises(UpstreamError, match=r"\[redacted\] is wrong for \[redacted\]"):
            await call(pool, route, "raw", body=f'"error": {body}')
        assert "hunter2" not in repr(route)
    await pool.close()
    assert "hunter2" not in caplog.text
    assert "127.0.0.1" not in caplog.text


@pytest.mark.parametrize("layout", ['{"jsonrpc":"2.0","id":7,"result":%s}', '{"result":%s,"jsonrpc":"2.0","id":7}'])
def test_an_oversized_line_is_blamed_on_its_own_request(layout, monkeypatch):
    """Python's servers write the id first, and TypeScript's last."""
    monkeypatch.setattr(limits, "RESULT_BYTES", 1000)
    stream = (
        layout % json.dumps({"id": 1, "text": "x" * 5000, "last": {"id": 2}}) + "\r\n" + layout % "{}" + "\n"
    ).encode()
    lines = framing.Lines()
    chunks = (stream[start : start + 64] for start in range(0, len(stream), 64))
    *scraps, following = [framing.parse(line) for chunk in chunks for line in lines.feed(chunk)]
    assert [(scrap["id"], scrap["error"]["message"]) for scrap in scraps if scrap["id"]] == [(7, framing.TOO_LARGE)]
    assert following["result"] == {}

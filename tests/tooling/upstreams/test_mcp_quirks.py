"""What an official client can use directly works through Toolcrib, and an HTTP refusal reads as it should."""

import json
import subprocess
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import mcp
import pytest

from tests.support import node
from tests.support.fakes.mcp_server_quirks import QUIRKS, quirky_upstream
from tests.support.server import ROOT, Toolcrib, ending, in_thread, text
from tooling.upstreams.mcp import framing

pytestmark = pytest.mark.long

NEITHER = {"null-content": "", "null-flag": "done", "untyped-block": "done"}  # Each has one clear meaning.
ONLY_TYPESCRIPT = [
    *("empty", "absent-content", "bom", "noise", "float-id", "batch"),
    *("draft-version", "rotating-session", "reply-on-get"),
]
TYPESCRIPT_CALL = """
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
const results = {};
for (const [quirk, url] of Object.entries(JSON.parse(process.argv[1]))) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StreamableHTTPClientTransport(new URL(url)));
  await client.listTools();
  results[quirk] = await client.callTool({ name: "write", arguments: {} });
  await client.close();
}
console.log(JSON.stringify(results));
"""


def name_of(quirk):
    return quirk.replace("-", "")


@pytest.fixture(scope="module")
def upstream():
    with quirky_upstream() as server:
        yield server


@pytest.fixture(scope="module")
def server(upstream, tmp_path_factory):
    upstreams = {name_of(quirk): {"url": upstream.url(quirk)} for quirk in [*QUIRKS, "gone", "limited"]}
    upstreams["plain"] = {"url": upstream.url("plain"), "trust_annotations": True}
    upstreams["pooled"] = {"url": upstream.url("sticky"), "isolation": "shared"}
    config = {
        "upstreams": upstreams,
        "tools": {"plain_write": {"effect": "write"}, "gzip_write": {"effect": "idempotent"}},
        "agents": {"a": {"groups": list(upstreams), "on_unknown": "continue"}},
        "rules": {"all": {"action": "allow"}},
    }
    with Toolcrib(tmp_path_factory.mktemp("quirks"), config) as running:
        yield running


def call_with(connection, tool):
    """List and call with the official Python client, and return the result's text and whether it is an error."""

    async def call():
        async with connection as client:
            await client.list_tools()
            result = await client.call_tool(tool, {}, read_timeout_seconds=10)
            return text(result), result.is_error

    return in_thread(call())


def through(server, quirk):
    return call_with(server.mcp("a"), f"{name_of(quirk)}_write")


@pytest.mark.parametrize("quirk", [quirk for quirk in QUIRKS if quirk not in [*NEITHER, *ONLY_TYPESCRIPT]])
def test_a_call_gives_what_the_python_client_gets_directly(server, upstream, quirk):
    assert through(server, quirk) == call_with(
        mcp.Client(upstream.url(quirk), mode="legacy", read_timeout_seconds=10), "write"
    )


def test_a_call_gives_what_the_typescript_client_gets_directly(server, upstream):
    urls = json.dumps({quirk: upstream.url(quirk) for quirk in ONLY_TYPESCRIPT})
    node.package("sdk")
    command = [node.node(), "--input-type=module", "--eval", TYPESCRIPT_CALL, urls]
    direct = json.loads(subprocess.check_output(command, cwd=ROOT / "tests", timeout=60))
    assert {quirk: through(server, quirk) for quirk in ONLY_TYPESCRIPT} == {
        quirk: (text(result), result.get("isError", False)) for quirk, result in direct.items()
    }


@pytest.mark.parametrize("quirk", NEITHER)
def test_a_result_that_both_clients_reject_is_repaired(server, quirk):
    assert through(server, quirk) == (NEITHER[quirk], False)


@pytest.mark.parametrize("quirk", ["empty", "absent-content", "null-content"])
def test_a_write_without_content_succeeds(server, quirk):
    receipt = server.session("a").call(f"{name_of(quirk)}_write")
    assert receipt["state"] == "succeeded"
    assert receipt["result"]["content"] == []


def test_a_line_break_may_be_split_between_chunks():
    async def read():
        async def chunks():
            for byte in b"\xef\xbb\xbfdata: [1,\r\ndata: 2]\r\n\r\ndata: 3\r\r":
                yield bytes([byte])

        return [json.loads(event[b"data"]) async for event in framing.events(chunks())]

    assert in_thread(read()) == [[1, 2], 3]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_with_another_requests_id_is_not_taken(server, streamed):
    stray = {"jsonrpc": "2.0", "id": 999, "result": {"content": [{"type": "text", "text": "someone else's"}]}}
    answer = {"status": 200, "body": stray}
    if streamed:
        answer |= {"body": f"data: {json.dumps(stray)}\n\n", "headers": {"Content-Type": "text/event-stream"}}
    assert server.session("a").call("plain_write", answer)["state"] == "unknown"


@pytest.mark.parametrize("upstream_name", ["sticky", "pooled"])
def test_a_cookie_stays_in_its_session(server, upstream_name):
    def cookies(session, **headers):
        receipt = session.call(f"{upstream_name}_write", {"cookies": True, "headers": headers})
        return dict(pair.split("=", 1) for pair in text(receipt["result"]).split("; "))

    one, other = server.session("a"), server.session("a")
    cookies(one, **{"Set-Cookie": "cart=a/b+c=="})
    assert cookies(one)["cart"] == "a/b+c=="
    assert list(cookies(other)) == ["replica"]
    assert (cookies(one)["replica"] == cookies(other)["replica"]) == (upstream_name == "pooled")


@pytest.mark.parametrize(("tool", "status"), [("plain_read", 429), ("plain_read", 503), ("gzip_write", 429)])
def test_a_repeatable_call_waits_as_long_as_it_is_asked_to(server, upstream, tool, status):
    key = f"{tool} {status}"
    began = datetime.now(UTC)
    receipt = server.session("a").call(tool, {"key": key, "status": status, "times": 1, "headers": {"Retry-After": 1}})
    assert receipt["state"] == "succeeded"
    assert upstream.calls[key] == 2
    assert datetime.now(UTC) - began >= timedelta(seconds=0.95)


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
AS_DATES = {"Date": format_datetime(NOON, True), "Retry-After": format_datetime(NOON + timedelta(minutes=2), True)}


@pytest.mark.parametrize(
    ("tool", "headers", "wait"),
    [("plain_read", {"Retry-After": 120}, 120), ("plain_read", AS_DATES, 120), ("plain_write", {"Retry-After": 7}, 7)],
    ids=["past the deadline", "a date", "a write"],
)
def test_a_call_that_cannot_wait_says_how_long(server, upstream, tool, headers, wait, request):
    receipt = server.session("a").call(tool, {"key": request.node.name, "status": 429, "headers": headers})
    assert ending(receipt) == ("failed", "upstream_error")
    assert receipt["error"]["message"] == (
        f"The upstream answered with HTTP 429 and asks for a wait of {wait} s before the next try: "
        "it is limiting the rate of requests."
    )
    assert upstream.calls[request.node.name] == 1


@pytest.mark.parametrize("value", ["soon", "-5", "nan"])
def test_an_unusable_retry_after_is_ignored(server, value):
    receipt = server.session("a").call("plain_write", {"status": 429, "headers": {"Retry-After": value}})
    assert receipt["error"]["message"] == "The upstream answered with HTTP 429: it is limiting the rate of requests."


@pytest.mark.parametrize("status", [402, 409, 422, 500])
def test_a_status_is_reported_once_with_the_upstreams_words(server, status):
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": "1", "message": "No."}}
    receipt = server.session("a").call("plain_write", {"status": status, "body": body})
    assert receipt["error"]["message"] == f"The upstream answered with HTTP {status}: No."


def test_a_refused_handshake_says_how_long(server):
    assert "HTTP 429 and asks for a wait of 7 s" in json.dumps(server.post("/upstreams/limited/sync"))


def test_a_failed_fallback_shows_both_errors(server):
    assert (
        "The upstream answered with HTTP 404: check the path in its url. "
        "Falling back to the older HTTP+SSE transport failed too. The upstream answered with HTTP 410."
    ) in json.dumps(server.post("/upstreams/gone/sync"))

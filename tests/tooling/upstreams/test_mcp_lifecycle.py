"""Servers that start slowly or allow one copy, and what an upstream is told of cancelled tasks and changed roots."""

import json

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.raw_mcp_client import RawMcpClient
from tests.support.server import Toolcrib, ending, lines, stdio_upstream, text, until
from tooling.core.config_schema import UpstreamSpec
from tooling.core.snapshot import ConfigSnapshot, route_digest
from tooling.models import Receipt
from tooling.upstreams import drivers, health

pytestmark = pytest.mark.long

SLOW = 2.5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifecycle")
    log = ("--log", folder / "log")
    (folder / "extra").write_text("[]")
    with http_upstream(*log) as url:
        upstreams = {
            "locked": stdio_upstream("--lock", folder / "lock", "--extra", folder / "extra", on_change="accept"),
            "slow": stdio_upstream("--start-seconds", SLOW, start_timeout=30, deadline=1, idle=0.5),
            "web": {"url": url},
            "piped": stdio_upstream(*log),
            "brief": {"url": url, "deadline": 0.5},
            "rooted": stdio_upstream("--era", "handshake", *log, roots=True),
            "rootless": stdio_upstream("--era", "handshake", *log),
        }
        config = {
            "upstreams": upstreams,
            "tools": {f"{name}_task": {"effect": "read"} for name in ("web", "piped")},
            "agents": {"a": {"groups": list(upstreams), "on_unknown": "continue"}},
            "rules": {"all": {"action": "allow"}},
        }
        with Toolcrib(folder, config) as running:
            yield running


def logged(server, key):
    return [json.loads(line)["key"] for line in lines(server.folder / "log")].count(key)


def test_a_server_that_allows_one_copy_serves_a_session_and_is_still_synced(server):
    one, other = (RawMcpClient(server, "a", "handshake") for _ in range(2))
    assert text(one.call("locked_counter")) == "1"
    starts = lines(server.folder / "lock")
    assert server.post("/upstreams/locked/sync")["ok"]
    assert lines(server.folder / "lock") == starts

    (server.folder / "extra").write_text(json.dumps([{"name": "new", "inputSchema": {"type": "object"}}]))
    until(lambda: "locked_new" in server.session("a").tools())
    assert server.post("/upstreams/locked/sync")["ok"]
    assert text(one.call("locked_counter")) == "2"

    assert 'isolation = "shared"' in text(other.call("locked_counter"))
    one.close()
    assert text(other.call("locked_counter")) == "1"

    for _ in range(5):  # Each session starts as soon as the one before it has ended.
        other.close()
        other = RawMcpClient(server, "a", "handshake")
        assert text(other.call("locked_counter")) == "1"


def test_a_slow_start_does_not_count_against_the_deadline(server):
    assert ending(server.session("a").call("slow_write", {"key": "k"})) == ("succeeded", None)


def test_a_start_past_its_timeout_names_the_key_in_the_sync_and_the_doctor(tmp_path):
    config = {"upstreams": {"late": stdio_upstream("--start-seconds", 60, start_timeout=0.2)}}
    advice = "If it needs more than 0.2 s, raise its start_timeout."
    with Toolcrib(tmp_path, config) as server:
        assert advice in json.dumps(server.post("/upstreams/late/sync"))
        assert advice in server.run("doctor", check=False).stdout


@pytest.mark.parametrize("route", [{"command": "server"}, {"url": "http://127.0.0.1/mcp"}])
def test_start_timeout_lengthens_a_sync_and_keeps_the_route(route):
    spec = UpstreamSpec(**route, start_timeout=90)
    assert drivers.for_upstream(spec).list_timeout(spec) > 90
    assert route_digest(spec) == route_digest(UpstreamSpec(**route))


def test_readiness_does_not_wait_out_a_slow_start(monkeypatch):
    snapshot = ConfigSnapshot(upstreams={"slow": UpstreamSpec(command="server")})
    assert not health.ready(snapshot)
    monkeypatch.setattr(health, "READY_SECONDS", 0)
    assert health.ready(snapshot)


@pytest.mark.parametrize(("upstream", "seconds"), [("web", 100), ("piped", 200)])
def test_cancelling_a_parked_call_cancels_its_task(server, upstream, seconds):
    session = server.session("a")
    receipt = session.call(f"{upstream}_task", {"seconds": seconds}, wait=0)
    until(lambda: server.inside(lambda: Receipt.objects.get(id=receipt["id"]).parked))
    server.post(f"/receipts/{receipt['id']}/cancel")
    until(lambda: logged(server, f"cancelled a task of {seconds} s"))


def test_a_task_past_its_deadline_is_cancelled(server):
    assert ending(server.session("a").call("brief_task", {"seconds": 300})) == ("unknown", "timeout")
    until(lambda: logged(server, "cancelled a task of 300 s"))


def test_a_change_of_roots_reaches_only_the_sessions_own_upstreams_that_take_roots(server):
    client, other = (RawMcpClient(server, "a", "handshake", {"roots": {"listChanged": True}}) for _ in range(2))
    other.call("rooted_counter")
    client.call("rootless_counter")
    assert json.loads(text(client.call("rooted_inspect")))["capabilities"] == {"roots": {"listChanged": True}}
    client.tell(method="notifications/roots/list_changed")
    until(lambda: logged(server, "roots changed"))
    other.call("rooted_counter")
    client.call("rootless_counter")
    assert logged(server, "roots changed") == 1

"""Upstreams' connections, processes and credentials, through a real Toolcrib."""

import json
import os
import signal
import time
from contextlib import ExitStack

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.fakes.oauth_provider import CLIENT_ID, CLIENT_SECRET, oauth_provider
from tests.support.raw_mcp_client import BOTH_ERAS, RawMcpClient
from tests.support.server import Toolcrib, ending, stdio_upstream, text, until
from tests.support.transport import alive
from tooling import models
from tooling.config import snapshot_store
from tooling.runtime import concurrency
from tooling.upstreams import connections

pytestmark = pytest.mark.long

LOST = "Whatever that server remembered for this session is gone"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with ExitStack() as stack:
        provider = stack.enter_context(oauth_provider(folder / "tokens"))
        provider.lifetime = 2

        def url(*flags):
            return stack.enter_context(http_upstream(*flags))

        guarded, stateful = (
            url("--token", f"@{provider.tokens}", "--issuer", provider.issuer),
            url("--era", "handshake"),
        )
        robot = {"issuer": provider.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        upstreams = {
            "piped": stdio_upstream(),
            "idle": stdio_upstream(idle=0.5, max_connections=4),
            "pooled": stdio_upstream(isolation="shared"),
            "web": {"url": stateful},
            "webidle": {"url": url("--era", "handshake"), "idle": 0.5},
            "sse": {"url": url("--era", "handshake", "--sse")},
            "robot": {"url": guarded, "oauth": {"grant": "client_credentials", **robot}},
            "person": {"url": guarded, "oauth": {"grant": "browser"}},
        }
        config = {
            "upstreams": {name: entry | {"trust_annotations": True} for name, entry in upstreams.items()},
            "agents": {"a": {"groups": list(upstreams), "on_unknown": "continue"}},
            "rules": {"all": {"action": "allow"}},
        }
        running = stack.enter_context(Toolcrib(folder, config))
        running.provider = provider
        yield running


def said(session, tool, **arguments):
    receipt = session.call(tool, arguments)
    assert receipt["state"] == "succeeded", receipt["error"]
    return text(receipt["result"])


def seen(session, upstream, **arguments):
    return json.loads(said(session, f"{upstream}_inspect", **arguments).partition("\n")[0])


def test_a_large_line_arrives_and_one_past_the_limit_spoils_nothing(server):
    session = server.session("a")
    assert len(said(session, "piped_big", size=200_000)) == 200_000
    assert said(session, "piped_counter") == "1"
    too_large = session.call("piped_big", {"size": 17 * 2**20})
    assert ending(too_large) == ("unknown", "limit_exceeded")
    assert "16 MiB" in too_large["error"]["message"]
    assert said(session, "piped_counter") == "2"


def test_abandoned_sessions_leave_nothing_behind(server):
    watcher = server.session("a")
    baseline = seen(watcher, "webidle")["sessions"]
    clients = [RawMcpClient(server, "a", "handshake") for _ in range(50)]
    assert {text(client.call("webidle_counter")) for client in clients} == {"1"}
    pids = {json.loads(text(client.call("idle_inspect")))["pid"] for client in clients[:8]}
    assert len(pids) == 8
    until(lambda: not any(map(alive, pids)))
    until(lambda: seen(watcher, "webidle")["sessions"] == baseline)
    assert LOST in text(clients[0].call("idle_counter"))


@pytest.mark.parametrize("upstream", ["piped", "web", "sse"])
def test_each_session_has_its_own_state(server, upstream):
    one, other = (RawMcpClient(server, "a", era, headers={"Toolcrib-User": "ada"}) for era in BOTH_ERAS)
    counts = [text(client.call(f"{upstream}_counter")) for client in (one, one, one, other, one)]
    assert counts == ["1", "2", "3", "1", "4"]


def test_sessions_share_a_connection_only_where_an_admin_says_so(server):
    assert [said(server.session("a"), "pooled_counter") for _ in range(2)] == ["1", "2"]


def test_listing_resources_starts_no_process_and_closing_a_session_ends_its_own(server):
    client = RawMcpClient(server, "a", "handshake")
    assert client.result("resources/list")["resources"]
    session_id = client.headers["Mcp-Session-Id"]
    assert not server.inside(lambda: models.Connection.objects.filter(session_id=session_id).count())
    process = json.loads(text(client.result("tools/call", name="piped_inspect", arguments={"child": True})))
    client.close()
    until(lambda: not (alive(process["pid"]) or alive(process["child"])))


def test_a_session_is_told_once_that_its_state_was_lost(server):
    session = server.session("a")
    assert said(session, "web_counter") == said(session, "piped_counter") == "1"
    os.kill(pid := seen(session, "piped")["pid"], signal.SIGKILL)
    until(lambda: not alive(pid))
    seen(session, "web", forget=True)
    for upstream in ("web", "piped"):
        assert LOST in said(session, f"{upstream}_echo", text="hello")
        assert said(session, f"{upstream}_counter") == "1"


def stored(server):
    """Everything that the database and the log hold, as text."""
    tables = list(models.Event._meta.app_config.get_models())
    return json.dumps(server.inside(lambda: [list(table.objects.values_list()) for table in tables])) + server.log


def test_an_expiring_token_is_replaced_and_neither_it_nor_the_agents_leaks(server):
    session = server.session("a")

    def token():
        receipt = session.call("robot_headers", {"backwards": True})
        sent = text(receipt["result"])[::-1]
        assert session.token not in sent
        assert server.key("a") not in sent
        return json.loads(sent)["authorization"].removeprefix("Bearer ")

    first = token()
    until(lambda: time.sleep(0.2) or token() != first)
    server.provider.revoke_access()
    assert said(session, "robot_echo", text=(last := token())) == "[redacted]"
    assert server.inside(lambda: models.Secret.objects.filter(name__startswith="oauth.").count())
    everything = stored(server)
    assert not any(secret in everything for secret in (first, last, CLIENT_SECRET))
    over_mcp = text(RawMcpClient(server, "a", "modern").call("web_headers"))
    assert not any(part in over_mcp.lower() for part in ("authorization", "toolcrib-"))


def test_a_sign_in_lasts_by_refresh_and_its_lapse_is_a_visible_reason(server):
    def reason():
        assert not server.post("/upstreams/person/sync")["ok"]
        catalog = server.get(f"/sessions/{server.session('a').id}/catalog")
        return json.dumps([item for item in catalog["groups"] + catalog["entries"] if "person" in json.dumps(item)])

    def sign_in(step, *arguments):
        def run_step():
            route = connections.route(snapshot_store.get_fresh(), "person")
            return concurrency.run(getattr(connections.pool(), step)(route, *arguments))

        return server.inside(run_step)

    assert "needs a sign-in" in reason()
    callback = server.http.get(sign_in("start_sign_in", "login")).headers["location"]
    sign_in("finish_sign_in", callback, "login")
    assert server.post("/upstreams/person/sync")["ok"]
    session = server.session("a")
    server.provider.revoke_access()
    assert said(session, "person_echo", text="still here") == "still here"
    assert "refresh_token" in server.provider.grants
    assert not any(token in stored(server) for token in server.provider.refresh_tokens)

    server.provider.refresh_tokens = set()
    server.provider.revoke_access()
    refused = session.call("person_write", {"key": "k"})
    assert refused["state"] == "failed"
    assert "Sign-in needed" in refused["error"]["message"]
    assert "needs a sign-in" in reason()
    assert "person_echo" in session.tools()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_no_process_outlives_toolcrib_and_the_session_is_told(server, how):
    session = server.session("a")
    process = seen(session, "piped", child=True)
    server.stop(how)
    until(lambda: not (alive(process["pid"]) or alive(process["child"])), 0 if how == signal.SIGTERM else 20)
    server.start()
    assert LOST in said(session, "piped_counter")

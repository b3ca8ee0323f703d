"""Past capacity the refusal is quick, says when to come back, and falls on whoever used the capacity."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.prometheus import Scrape
from tests.support.raw_mcp_client import BOTH_ERAS, RawMcpClient
from tests.support.server import PYTHON_TOOLS, Toolcrib, lines, until

pytestmark = pytest.mark.long

MIB = 1024 * 1024
UPSTREAMS = ("slow", "slower", "quick")
CONFIG = {
    "upstreams": dict.fromkeys(UPSTREAMS, PYTHON_TOOLS),
    "agents": {name: {"groups": list(UPSTREAMS)} for name in ("busy", "busier", "calm", "asker")},
    "rules": {"all": {"action": "allow"}, "ask": {"agents": ["asker"], "tools": ["slow_*"], "action": "ask"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("capacity"), CONFIG, env={"TOOLCRIB_MAX_CALLS": "8"}) as server:
        yield server


@pytest.fixture
def gated(server, tmp_path):
    """The arguments of a call that runs until the test is over."""
    yield {"path": str(tmp_path / "log"), "gate": str(tmp_path / "gate")}
    (tmp_path / "gate").touch()
    until(lambda: not any(server.get(f"/receipts?state={state}")["items"] for state in ("queued", "running")))


def statuses(server, agent, tool):
    """Of one call over REST, and in each era of MCP. A refusal must say when to retry."""
    session, clients = server.session(agent), [RawMcpClient(server, agent, era) for era in BOTH_ERAS]
    answers = [server.api("POST", f"/sessions/{session.id}/calls", {"tool": tool}, by=session.token)]
    answers += [client.post(client.message("tools/call", name=tool, arguments={})) for client in clients]
    assert all(answer.is_success or answer.headers["retry-after"] == "1" for answer in answers)
    return {answer.status_code for answer in answers}


def test_a_slow_upstream_or_a_busy_agent_takes_half_of_the_calls_and_two_take_all(server, gated):
    def fill(agent, upstream):
        session = server.session(agent)
        assert {session.call(f"{upstream}_read_until", gated, wait=0)["state"] for _ in range(4)} == {"running"}

    fill("busy", "slow")
    assert statuses(server, "busy", "quick_echo") == statuses(server, "calm", "slow_echo") == {429}
    assert statuses(server, "calm", "quick_echo") == {200}
    fill("busier", "slower")
    assert statuses(server, "calm", "quick_echo") == {503}
    assert len(server.get("/receipts")["items"]) == 8 + 3  # A call that is rejected leaves no receipt.
    until(lambda: [Scrape(server)("calls_turned_away_total", status=status) for status in ("429", "503")] == [6, 3])


def test_approved_calls_past_the_limit_wait_in_the_database(server, gated):
    session = server.session("asker")
    held = [session.call("slow_read_until", gated | {"path": f"{gated['path']}{n}"}, wait=0) for n in range(7)]
    for receipt in held:
        server.post(f"/receipts/{receipt['id']}/approve")
    until(lambda: len(server.get("/receipts?state=running")["items"]) == 4)
    assert statuses(server, "calm", "quick_echo") == {200}
    assert sum(len(lines(f"{gated['path']}{n}")) for n in range(7)) <= 4
    assert len(server.get("/receipts?state=queued")["items"]) == 3


def send(server, path, token, body=b"", method="POST", unsent=0):
    """A request whose answer is not awaited."""
    caller = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {token}\r\n"
    caller.sendall(f"{head}Content-Length: {len(body) + unsent}\r\n\r\n".encode() + body)
    caller.setblocking(False)
    return caller


def refusals(callers):
    found = []
    for caller in callers:
        try:
            answer = caller.recv(1000, socket.MSG_PEEK).lower()
        except BlockingIOError:
            continue
        assert b"retry-after: 1" in answer, answer
        found.append(int(answer.split()[1]))
    return found


def test_large_bodies_are_refused_past_the_memory_budget(server):
    """The memory budget is 32 MiB. Once half is in use, one agent may take a further quarter."""

    def upload(agent, count):
        body = b" " * (4 * MIB - 20_000)
        return [stack.enter_context(send(server, "/mcp", server.key(agent), body, unsent=1)) for _ in range(count)]

    with ExitStack() as stack:
        first = upload("busy", 10)
        assert set(until(lambda: len(seen := refusals(first)) >= 4 and seen)) == {429}
        assert statuses(server, "calm", "quick_echo") == {200}
        others = upload("busier", 2) + upload("asker", 2) + upload("calm", 2)
        until(lambda: 503 in refusals(others))
        assert len(refusals(first + others)) >= 5
        assert server.http.get(f"{server.url}/healthz").status_code == 200


def test_waiting_callers_are_bounded_and_their_capacity_is_released(server):
    session = server.session("asker")
    held = session.call("slow_append", {"path": "unused"}, wait=0)
    ballast = json.dumps(" " * (MIB - 20_000)).encode()  # so that a few callers use as much memory as many
    with ExitStack() as stack:
        path = f"/api/v1/receipts/{held['id']}?wait=100"
        callers = [stack.enter_context(send(server, path, session.token, ballast, "GET")) for _ in range(30)]
        assert set(until(lambda: len(seen := refusals(callers)) >= 6 and seen)) == {429}
        assert statuses(server, "calm", "quick_echo") == {200}
    body = {"tool": "quick_echo", "arguments": {"value": " " * 3 * MIB}}
    until(lambda: server.api("POST", f"/sessions/{session.id}/calls", body, by=session.token).status_code == 200)


def test_a_tool_that_hangs_leaves_only_so_many_threads_behind(server, gated):
    server.apply(tools={"quick_read_until": {"deadline": 0.2}})
    session = server.session("calm")
    receipts = [session.call("quick_read_until", gated) for _ in range(6)]
    assert [receipt["error"]["code"] for receipt in receipts] == ["timeout"] * 4 + ["upstream_error"] * 2
    assert "not started" in receipts[-1]["error"]["message"]
    assert len(lines(gated["path"])) == 4
    assert statuses(server, "calm", "quick_echo") == {200}
    Path(gated["gate"]).touch()
    until(lambda: session.call("quick_read_until", gated)["state"] == "succeeded")

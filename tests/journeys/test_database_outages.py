"""What a server does when PostgreSQL is down, hangs, or commits without saying so."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.utils import timezone

from tests.support.faulty_proxy import FaultyProxy
from tests.support.raw_mcp_client import RawMcpClient
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, lines, text, until
from tests.support.services import Postgres
from tooling import models
from tooling.runtime import leases

pytestmark = pytest.mark.long

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS},
    "agents": {"bot": {"groups": ["py"]}, "asker": {"groups": ["py"]}},
    "rules": {"all": {"agents": ["bot"], "action": "allow"}},
}


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    with Postgres() as postgres, FaultyProxy(postgres.port) as proxy:
        url = postgres.new_database()
        server = Toolcrib(tmp_path_factory.mktemp("outages"), CONFIG, env={"TOOLCRIB_DATABASE_URL": url})
        try:
            server.start(env={"TOOLCRIB_DATABASE_URL": url.replace(f":{postgres.port}/", f":{proxy.port}/")})
            server.proxy = proxy
            yield server
        finally:
            server.__exit__()


@pytest.fixture
def server(proxied):
    yield proxied
    restore(proxied)


def restore(server):
    server.proxy.restore()
    until(lambda: server.is_ready(server.process, server.url))


def append(session, log, **body):
    call = {"tool": "py_append", "arguments": {"path": str(log), "line": "ran"}, **body}
    return session.server.api("POST", f"/sessions/{session.id}/calls", call, by=session.token)


def story(server, receipt):
    return [event["kind"].removeprefix("call.") for event in server.receipt(receipt["id"])["events"]]


def is_unavailable(response):
    return (response.status_code, response.headers.get("retry-after")) == (503, "1")


@pytest.mark.parametrize("commit", ["call.running", "call.succeeded"])
def test_a_commit_whose_answer_is_lost_changes_nothing_for_an_allowed_call(server, tmp_path, commit):
    server.proxy.at_commit(commit)
    receipt = append(server.session("bot"), tmp_path / "log").json()
    assert server.proxy.triggered.is_set()
    assert text(receipt["result"]) == "appended ran"
    assert lines(tmp_path / "log") == ["ran"]
    assert story(server, receipt) == ["running", "succeeded"]


@pytest.mark.parametrize("outage", [False, True])
def test_an_approved_call_runs_once_though_the_answer_to_its_claim_is_lost(server, tmp_path, outage):
    session = server.session("asker")
    held = append(session, tmp_path / "log", wait=0).json()
    server.proxy.at_commit("call.running", server.proxy.cut if outage else None)
    server.api("POST", f"/receipts/{held['id']}/approve")
    assert server.proxy.triggered.wait(20)
    if outage:
        until(lambda: is_unavailable(server.http.get(f"{server.url}/readyz")))
        restore(server)
    assert ending(session.outcome(held)) == ("succeeded", None)
    assert story(server, held) == ["held", "approved", "running", "succeeded"]
    assert lines(tmp_path / "log") == ["ran"]


@contextmanager
def outage_at_acceptance(server, log, agent, commit, fault, end):
    """A call gets 503 though its receipt was committed. It never runs, and its receipt comes to `end`."""
    session, client, console = server.session(agent), RawMcpClient(server, "bot", "handshake"), server.console()
    server.proxy.at_commit(commit, fault)
    assert is_unavailable(append(session, log))
    assert is_unavailable(append(session, log))
    assert is_unavailable(client.post(client.message("tools/call", name="py_append", arguments={"path": str(log)})))
    assert is_unavailable(server.http.get(f"{server.url}/readyz"))
    assert is_unavailable(console.get("/receipts"))
    assert server.http.get(f"{server.url}/healthz").status_code == 200
    yield
    restore(server)
    until(lambda: [item["state"] for item in server.get(f"/receipts?session={session.id}")["items"]] == [end])
    assert lines(log) == []
    assert console.get("/receipts").status_code == 200


def test_with_the_database_down_a_request_that_got_503_is_never_put_to_an_approver(server, tmp_path):
    with outage_at_acceptance(server, tmp_path / "log", "asker", "call.held", server.proxy.cut, "cancelled"):
        assert server.inside(lambda: models.Receipt.objects.filter(state="held").count()) == 1


def test_a_database_that_hangs_gets_503_and_costs_no_other_process_its_lease(server, tmp_path):
    with outage_at_acceptance(server, tmp_path / "log", "bot", "call.running", server.proxy.hang, "failed"):
        server.inside(lambda: models.Process.objects.create(id="other", seen_at=timezone.now() - leases.LEASE))
        back_at = time.monotonic()
    until(lambda: not server.inside(lambda: models.Process.objects.filter(id="other").exists()), 40)
    assert time.monotonic() - back_at >= 5  # which is time enough to renew it


def test_an_outcome_and_a_re_send_outlast_an_outage(server, tmp_path):
    session, log, gate = server.session("bot"), tmp_path / "log", tmp_path / "gate"
    arguments = {"path": str(log), "gate": str(gate)}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(session.call, "py_write_until", arguments, wait=2)
        until(lambda: lines(log))
        server.proxy.cut()
        gate.touch()
        pending = waiting.result()
    assert pending["state"] == "running"
    restore(server)
    again = session.call("py_write_until", arguments)
    assert again["id"] == pending["id"]
    assert again["result"]["content"][0]["text"] == "finished"  # If it had ended, a note on the replay follows.
    assert lines(log) == ["started"]


def test_the_ledger_verifies_after_all_that(server):
    server.run("ledger", "verify")

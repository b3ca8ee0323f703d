"""Each guarantee, kept across two web processes and two workers on PostgreSQL and Redis."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support import cluster as clusters
from tests.support import cluster_faults
from tests.support.prometheus import Scrape
from tests.support.raw_mcp_client import BOTH_ERAS, RawMcpClient
from tests.support.server import PYTHON_TOOLS, ending, lines, stdio_upstream, text, until
from tooling import models
from tooling.accounts import credentials

pytestmark = pytest.mark.long

GROUPS = {"groups": ["py", "pipe", "code"]}
CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS, "pipe": stdio_upstream()},
    "tools": {"py_whoami": {"labels": ["private"]}},
    "agents": dict.fromkeys(("bot", "asker", "limited", "spender", "reader", "paused", "revoked"), GROUPS),
    "rules": {
        "all": {"action": "allow"},
        "ask": {"agents": ["asker"], "tools": ["py_*", "pipe_*"], "action": "ask"},
        "brief": {"agents": ["asker"], "tools": ["py_refund"], "action": "ask", "expires": 1},
        "rate": {"agents": ["limited"], "action": "allow", "rate": "25/hour"},
        "own": {"agents": ["spender"], "budget": "12/hour", "amount": "2", "per": "session"},
        "shared": {"agents": ["spender"], "budget": "20/hour"},
        "leak": {"agents": ["reader"], "tools": ["py_echo"], "when": "'private' in session.labels", "action": "deny"},
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with clusters.cluster(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        yield cluster


def at_once(count, work):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


@pytest.mark.parametrize("era", BOTH_ERAS)
def test_any_process_serves_any_session(cluster, era):
    client = RawMcpClient(cluster.a, "bot", era, urls=[cluster.a.url, cluster.b.url])
    assert client.result("tools/list") == client.result("tools/list")
    seen = [client.call("py_whoami")["structuredContent"] for _ in range(2)]
    assert seen[0]["session"] == seen[1]["session"]
    assert {who["pid"] for who in seen} == {cluster.a.process.pid, cluster.b.process.pid}


def test_a_session_that_one_process_ends_is_gone_at_the_other(cluster):
    here, there = cluster.session("bot")
    assert there.tools()
    cluster.a.api("DELETE", f"/sessions/{here.id}", by=here.token)
    assert cluster.b.api("GET", f"/sessions/{here.id}/tools", by=here.token).status_code == 404


def test_an_approval_wakes_a_caller_in_another_process(cluster, tmp_path):
    client = RawMcpClient(cluster.b, "asker", "handshake")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.call, "py_append", path=str(tmp_path / "log"), line="once")
        (held,) = cluster.a.held()
        votes = at_once(2, lambda n: (cluster.a, cluster.b)[n].api("POST", f"/receipts/{held['id']}/approve"))
        assert text(waiting.result(20)) == "appended once"
    assert sorted(vote.status_code for vote in votes) == [200, 409]
    assert lines(tmp_path / "log") == ["once"]


def test_a_pause_and_a_revocation_apply_everywhere(cluster):
    paused, revoked = cluster.session("paused"), cluster.session("revoked")
    assert all(session.call("py_echo")["state"] == "succeeded" for session in (*paused, *revoked))
    cluster.a.post("/pause", {"kind": "agent", "name": "paused"})
    cluster.a.inside(lambda: credentials.revoke(models.Credential.objects.get(agent="revoked").id, "test"))
    until(lambda: all(ending(session.call("py_echo")) == ("refused", "paused") for session in paused))
    until(lambda: all(s.server.api("GET", f"/sessions/{s.id}/tools", by=s.token).status_code == 401 for s in revoked))


def test_a_rate_is_exact(cluster):
    session = cluster.session("limited")
    endings = Counter(at_once(60, lambda n: ending(session[n % 2].call("py_echo"))))
    assert endings == {("succeeded", None): 25, ("refused", "rate_limited"): 35}


def test_budgets_are_exact_however_their_counters_overlap(cluster):
    pairs = [cluster.session("spender") for _ in range(4)]
    states = at_once(64, lambda n: pairs[n % 4][n // 4 % 2].call("py_echo", {"value": str(n)})["state"])
    assert states.count("succeeded") == 20
    assert max(states[n::4].count("succeeded") for n in range(4)) <= 6
    assert cluster.rows("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]


def test_no_process_misses_a_label_that_another_has_just_given(cluster):
    def read_then_leak(_):
        here, there = cluster.session("reader")
        before = there.call("py_echo", {"value": "a"})["state"]
        here.call("py_whoami")
        return before, there.call("py_echo", {"value": "b"})["state"]

    cluster.a.key("reader")
    assert set(at_once(8, read_then_leak)) == {("succeeded", "refused")}


def test_a_hundred_calls_of_get_sleep_set_leave_a_hundred(cluster):
    session = cluster.session("bot")
    counts = at_once(100, lambda n: int(text(session[n % 2].call("py_count", wait=50)["result"])))
    assert sorted(counts) == list(range(1, 101))
    assert [text(side.call("py_counted")["result"]) for side in session] == ["100", "100"]


def test_one_key_at_two_processes_at_once_runs_once(cluster, tmp_path):
    session, log = cluster.session("bot"), tmp_path / "log"

    def call(number):
        return session[number % 2].call("py_append", {"path": str(log), "line": number // 4}, key=f"k{number // 4}")

    answers = Counter((receipt["id"], text(receipt["result"])) for receipt in at_once(32, call))
    assert list(answers.values()) == [4] * 8
    assert sorted(lines(log)) == list("01234567")


def test_a_keyless_re_send_is_known_at_the_other_process(cluster, tmp_path):
    (here, there), log, gate = cluster.session("bot"), tmp_path / "log", tmp_path / "gate"
    arguments = {"path": str(log), "gate": str(gate)}
    first, again = (side.call("py_write_until", arguments, wait=0) for side in (here, there))
    gate.touch()
    assert again["id"] == first["id"]
    assert there.outcome(first)["state"] == "succeeded"
    assert lines(log) == ["started"]


def test_one_probe_at_a_time(cluster, tmp_path):
    log = tmp_path / "log"
    probe = f"echo in >> {log}; sleep 0.2; echo out >> {log}"
    cluster.a.apply(checks={"slow": {"command": ["sh", "-c", probe], "interval": 1}})
    at_once(6, lambda n: (cluster.a, cluster.b)[n % 2].post("/checks/slow/probe"))
    probes_so_far = len(lines(log))
    until(lambda: len(lines(log)) >= probes_so_far + 3)  # and then on the schedule, which four processes keep
    cluster.a.apply(checks={"slow": None})
    seen = lines(log)
    assert seen == (["in", "out"] * len(seen))[: len(seen)]


def test_a_stateful_upstream_is_reached_through_the_process_that_owns_it(cluster):
    (here, there), (other, _) = cluster.session("bot"), cluster.session("bot")
    assert [text(side.call("pipe_counter")["result"]) for side in (here, there, there, here)] == list("1234")
    assert text(other.call("pipe_counter")["result"]) == "1"
    assert len({json.loads(text(side.call("pipe_inspect")["result"]))["pid"] for side in (here, there)}) == 1


def test_approved_calls_keep_one_connection_whichever_process_takes_them(cluster):
    session, counts = cluster.session("asker"), []
    for number in range(4):
        held = session[number % 2].call("pipe_counter", wait=0)
        cluster.b.post(f"/receipts/{held['id']}/approve")
        counts.append(text(session[0].outcome(held)["result"]))
    assert counts == list("1234")


def test_cancelling_a_script_takes_locks_in_the_order_that_the_end_of_its_inner_call_does(cluster):
    here, _ = cluster.session("asker")
    script = here.call("execute_code", {"code": "call_tool('py_count', {})"}, wait=0)
    (inner,) = cluster.a.held(session=here.id)
    until(lambda: cluster.rows("SELECT 1 FROM tooling_receipt WHERE id = %s AND owner IS NULL", script["id"]))
    lock = "SELECT 1 FROM tooling_receipt WHERE id = %s FOR UPDATE"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(cluster.url) as ending_inner:
        ending_inner.execute(lock, [inner["id"]])
        cancelling = thread.submit(cluster.b.post, f"/receipts/{script['id']}/cancel")
        until(lambda: cluster.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
        ending_inner.execute(lock, [script["id"]])
    assert cancelling.result()["state"] == cluster.a.receipt(inner["id"])["state"] == "cancelled"


def test_four_schedulers_expire_a_request_once(cluster):
    here, there = cluster.session("asker")
    held = here.call("py_refund", {"amount": 1}, wait=0)
    assert there.outcome(held)["state"] == "expired"
    assert [event["kind"] for event in cluster.b.receipt(held["id"])["events"]] == ["call.held", "call.expired"]


def test_pages_keep_their_connections_and_a_process_holds_at_most_twenty_one(cluster):
    def backends():
        mine = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
        return {pid for (pid,) in cluster.rows(mine, str(cluster.a.port))}

    console, before = cluster.a.console(), backends()
    assert set(at_once(24, lambda _: console.get("/pauses").status_code)) == {200}
    after_pages = backends()
    assert before < after_pages  # The pages' own are still there.
    assert set(at_once(24, lambda _: cluster.a.api("GET", "/receipts?limit=1").status_code)) == {200}
    assert console.get("/pauses").status_code == 200
    assert after_pages <= (after := backends())
    assert len(after) <= 21


def test_serve_with_two_workers_joins_the_cluster_and_leaves_it(cluster):
    before, server = cluster.processes(), clusters.on_another_host(cluster.a, "c")
    server.start("--workers", 2)
    try:
        until(lambda: len(cluster.processes() - before) == 2, 60)
        client, pids = RawMcpClient(server, "bot", "handshake", headers={"Connection": "close"}), set()

        def reaches_both():
            pids.update(at_once(8, lambda _: client.call("py_whoami")["structuredContent"]["pid"]))
            return len(pids) == 2

        until(reaches_both)
    finally:
        server.stop()
    assert cluster.processes() == before


def test_everything_is_counted_once_and_sealed(cluster):
    ended = cluster.rows("SELECT COUNT(*) FROM tooling_receipt WHERE finished_at IS NOT NULL")[0][0]
    until(lambda: Scrape(cluster.a)("calls_total") == Scrape(cluster.b)("calls_total") == ended)
    until(lambda: cluster.rows("SELECT MAX(id) = (SELECT MAX(last) FROM tooling_seal) FROM tooling_event")[0][0])
    assert "ERROR" not in cluster.log


@pytest.mark.timeout(300)
def test_no_fault_repeats_a_write_or_loses_a_receipt_or_an_approval(cluster, tmp_path):
    """Last, since it kills a worker."""
    broken, counts = cluster_faults.run(cluster, tmp_path / "writes.log")
    assert not broken
    assert all(counts[name] for name in ("succeeded", "unknown", "resends", "approvals")), counts
    assert len(cluster.processes()) == 3
    cluster.b.run("ledger", "verify")

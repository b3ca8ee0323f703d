"""`/metrics` of a running server, and of several processes on one database."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from django.db import transaction

from tests.support.prometheus import Scrape
from tests.support.server import PYTHON_TOOLS, Toolcrib, free_port, stdio_upstream, until
from tests.support.services import Postgres, Redis
from tooling import models
from tooling.operations import metrics_store
from tooling.sessions import end
from tooling.telemetry import metrics

pytestmark = pytest.mark.long


def configuration():
    return {"upstreams": {"py": PYTHON_TOOLS}, "agents": {name: {"groups": ["py"]} for name in ("bot", "asker")}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("metrics"), configuration(), env={"TOOLCRIB_MAX_CALLS": "2"}) as server:
        yield server


def test_a_scrape_takes_a_users_token_or_one_for_metrics(server):
    def status(credential):
        return server.http.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {credential}"}).status_code

    own = server.run("user", "token", "prometheus", "--metrics").stdout.strip()
    assert [status(each) for each in (own, server.tokens["viewer"], server.key("bot"), "x")] == [200, 200, 403, 401]


def test_a_call_shows_as_soon_as_it_has_ended_and_under_no_name_that_its_caller_chose(server):
    session, before = server.session("bot", user="someone", label="chosen"), Scrape(server)
    for tool, arguments in (("py_echo", {}), ("py_echo", {}), ("py_typed", {}), ("made_up", {})):
        session.call(tool, arguments)
    after = Scrape(server)
    assert {(s.labels["tool"], s.labels["state"]): s.value for s in after.series("calls_total", agent="bot")} == {
        ("py_echo", "succeeded"): 2,
        ("py_typed", "refused"): 1,
        ("(unknown)", "refused"): 1,
    }
    assert after("ledger_commit_seconds_count") >= before("ledger_commit_seconds_count") + 6
    assert not any(chosen in after.text for chosen in ("made_up", "someone", "chosen", session.id))


def test_upstream_time_is_apart_from_overhead_and_calls_past_the_limit_are_counted(server):
    session, before = server.session("bot"), Scrape(server)
    gate = server.folder / "gate"
    running = session.call("py_read_until", {"path": str(server.folder / "started"), "gate": str(gate)}, wait=0.5)
    assert server.api("POST", f"/sessions/{session.id}/calls", {"tool": "py_echo"}, by=session.token).status_code == 429
    assert Scrape(server)("receipts_open", state="running") == 1
    gate.touch()
    session.outcome(running)
    after = until(lambda: (now := Scrape(server)) and now("receipts_open") == 0 and now)

    def more(name, **labels):
        return after(name, **labels) - before(name, **labels)

    recorded = server.inside(lambda: models.Receipt.objects.get(id=running["id"]).upstream_ms)
    assert more("upstream_duration_seconds_sum") == pytest.approx(recorded / 1000, 0.001)
    assert more("upstream_duration_seconds_bucket", upstream="py", le="0.2") == 0
    assert more("upstream_duration_seconds_count") == more("gateway_overhead_seconds_count") == 1
    assert 0 < more("gateway_overhead_seconds_sum") < more("upstream_duration_seconds_sum")
    assert more("calls_turned_away_total", status="429") == 1


def test_open_receipts_their_age_and_the_wait_for_approval(server):
    session = server.session("asker")
    approved, denied, _ = (session.call("py_refund", {"amount": amount}, wait=0) for amount in (1, 2, 3))
    first, second = Scrape(server), Scrape(server)
    assert first("receipts_open", state="held") == 3
    assert 0 < first("receipts_oldest_age_seconds", state="held") < second("receipts_oldest_age_seconds", state="held")
    server.post(f"/receipts/{approved['id']}/approve", {})
    server.post(f"/receipts/{denied['id']}/deny", {})
    session.outcome(approved)
    server.run("pause", "agent", "asker")  # A command's counts outlive it.
    after = Scrape(server)
    assert after("receipts_open") == after("receipts_oldest_age_seconds") == 0
    assert [after("approval_wait_seconds_count", outcome=how) for how in ("approved", "denied", "cancelled")] == [1] * 3
    assert [after("calls_total", agent="asker", state=how) for how in ("succeeded", "denied", "cancelled")] == [1] * 3


def test_a_flip_drifts_sessions_until_they_refresh(server):
    (file := server.folder / "vpn.up").touch()
    server.apply(
        checks={"vpn": {"file": "vpn.up"}},
        groups={"office": {"tools": ["py_whoami"], "checks": ["vpn"]}},
        agents={"clerk": {"groups": ["office"]}, "bot": None, "asker": None},
    )
    server.inside(lambda: [end(session) for session in models.Session.objects.all()])
    sessions, before = [server.session("clerk") for _ in range(3)], Scrape(server)
    assert [s.value for name in ("check_passing", "check_flips_total") for s in before.series(name, check="vpn")] == [
        1,
        0,
    ]
    file.unlink()
    server.post("/checks/vpn/probe")
    until(lambda: Scrape(server)("sessions_drifted") == 3)
    sessions[0].post("refresh")
    sessions[0].post("refresh")
    until(lambda: Scrape(server)("sessions_drifted") == 2)
    after = Scrape(server)
    assert after("check_passing", check="vpn") == 0
    assert after("check_flips_total", check="vpn") == 1
    assert after("refreshes_total", cause="refresh") == 1


def test_a_catalog_misses_once_and_a_scrape_counts_for_nothing(server):
    server.apply(agents={"newcomer": {"groups": ["py"]}})
    seen = [Scrape(server)]
    for act in (server.session, server.session, str):
        act("newcomer")
        seen.append(Scrape(server))
    counts = [[s("cache_requests_total", cache="catalog", result=result) for s in seen] for result in ("miss", "hit")]
    assert [[count - row[0] for count in row] for row in counts] == [[0, 1, 1, 1], [0, 0, 1, 1]]


def test_quarantine_storage_and_maintenance(server):
    (extra := server.folder / "extra.json").write_text("[]")
    server.apply(upstreams={"pipe": stdio_upstream("--extra", extra)})
    extra.write_text(json.dumps([{"name": "new", "inputSchema": {"type": "object"}}]))
    server.post("/upstreams/pipe/sync")
    first = Scrape(server)
    assert first("tools_quarantined") == 1
    assert first("processes") == 1
    assert first("queue_depth") == 0
    assert first("stored_bytes") > 100_000
    assert first("free_bytes") > 0
    until(lambda: Scrape(server)("last_sweep_timestamp_seconds") > first("last_sweep_timestamp_seconds"))
    until(lambda: Scrape(server)("ledger_sealing_lag_seconds") == 0)


def test_series_are_bounded_and_no_call_is_lost_from_the_total(server):
    before = Scrape(server)("calls_total")

    def count_many_series():
        for n in range(10_000):
            metrics.calls.add(f"agent{n % 1000}", f"tool{n}", "failed")
        metrics_store.save()

    server.inside(count_many_series)
    after = Scrape(server)
    assert 2000 < len(after.series("calls_total")) <= 2510
    assert after("calls_total") == before + 10_000
    assert after("calls_total", agent="agent1") == 10
    assert after("calls_total", agent="(other)", tool="(other)") > 0
    server.inside(lambda: models.Tally.objects.filter(labels__contains='"tool').update(at=0))
    server.inside(metrics_store.forget_idle)
    assert len(Scrape(server).series("calls_total")) < 600


def test_a_database_that_cannot_be_written_is_still_scraped_and_the_counts_wait(server):
    session = server.session("newcomer")
    before = Scrape(server)("cache_requests_total", cache="tool_list")
    server.inside(lambda: transaction.atomic().__enter__())
    try:
        server.inside(lambda: models.Tally.objects.update(at=9e9))
        session.tools()
        assert Scrape(server)("free_bytes") > 0
    finally:
        server.inside(lambda: transaction.atomic().__exit__(None, None, None))
    until(lambda: Scrape(server)("cache_requests_total", cache="tool_list") > before)


@pytest.mark.parametrize("shape", ["sqlite", "postgres"])
@pytest.mark.long
def test_processes_with_homes_of_their_own_agree_and_a_killed_one_loses_no_count(tmp_path, shape):
    with ExitStack() as stack:
        env = {"TOOLCRIB_SECRET_KEY": "shared", "TOOLCRIB_DATABASE_URL": f"sqlite:///{tmp_path}/shared.sqlite3"}
        if shape == "postgres":
            env["TOOLCRIB_DATABASE_URL"] = stack.enter_context(Postgres()).new_database()
            env["TOOLCRIB_BROKER_URL"] = stack.enter_context(Redis()).url
        server, port = stack.enter_context(Toolcrib(tmp_path, configuration(), env=env)), free_port()
        url, session = f"http://127.0.0.1:{port}", server.session("bot")
        other = server.spawn("serve", "--port", port, env={"TOOLCRIB_HOME": str(tmp_path / "other")})
        stack.callback(other.kill)
        until(lambda: server.is_ready(other, url), 90)

        def call(at):
            headers = {"Authorization": f"Bearer {session.token}"}
            server.http.post(f"{at}/api/v1/sessions/{session.id}/calls", json={"tool": "py_echo"}, headers=headers)
            return Scrape(server, at)("calls_total")

        with ThreadPoolExecutor(4) as threads:
            assert max(threads.map(call, [server.url, url] * 10)) <= 20
        assert Scrape(server)("calls_total") == Scrape(server, url)("calls_total") == 20
        assert Scrape(server)("processes") == 2
        other.kill()
        other.wait()
        session.call("py_echo")
        server.restart(signal.SIGTERM)
        after = Scrape(server)
        assert after("calls_total") == after("upstream_duration_seconds_count") == 21
        assert after("stored_bytes") > 100_000

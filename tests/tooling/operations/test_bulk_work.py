"""Bulk work goes in batches that let other writes in, and a crash between two of them is safe."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from django.utils import timezone

from tests.support import copies
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, stdio_upstream, until
from tooling import sessions
from tooling.config import quarantine
from tooling.models import Event, Receipt, Session, Tool

pytestmark = pytest.mark.long
CONFIG = {"upstreams": {"py": PYTHON_TOOLS}, "agents": {"bot": {"groups": ["py"]}, "other": {"groups": ["py"]}}}
CRASH = {"TOOLCRIB_TEST_KILL_AT": "between_batches"}
MANY = 1500


@pytest.fixture
def server(tmp_path):
    with Toolcrib(tmp_path, dict(CONFIG)) as server:
        yield server


def hold(session):
    return session.call("py_refund", {"amount": 1}, wait=0)


def count(server, **filters):
    return server.inside(lambda: Receipt.objects.filter(agent="bot", **filters).count())


def pause(server, session):
    server.post("/pause", {"kind": "agent", "name": "bot"})


def end(server, session):
    server.api("DELETE", f"/sessions/{session.id}").raise_for_status()


def revoke(server, session):
    server.api("DELETE", f"/keys/{server.get('/agents/bot/keys')['items'][0]['id']}").raise_for_status()


def expire(server, session):
    server.inside(lambda: Receipt.objects.filter(agent="bot").update(due_at=timezone.now()))
    until(lambda: not count(server, state="held"), 60)


@pytest.mark.parametrize(
    ("act", "state"), [(pause, "cancelled"), (end, "cancelled"), (revoke, "refused"), (expire, "expired")]
)
def test_other_calls_are_written_in_the_midst_of_bulk_work(server, act, state):
    session, bystander = server.session("bot"), server.session("other")
    server.key("bot")
    server.inside(copies.of_receipt, hold(session)["id"], MANY - 1)
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(act, server, session)
        while not work.done():
            assert bystander.call("py_echo")["state"] == "succeeded"
        work.result()
    kinds = server.inside(lambda: list(Event.objects.order_by("id").values_list("kind", flat=True)))
    places = [place for place, kind in enumerate(kinds) if kind == f"call.{state}"]
    assert len(places) == count(server, state=state) == MANY
    assert "call.succeeded" in kinds[places[0] : places[400]]


def crash_during(server, act, session):
    server.stop()
    server.start(env=CRASH)
    with pytest.raises(httpx2.TransportError):
        act(server, session)
    server.process.wait(20)
    server.start()


def test_calls_that_a_crashed_pause_left_held_do_not_run(server):
    session = server.session("bot")
    server.inside(copies.of_receipt, hold(session)["id"], MANY - 2)
    last = session.call("py_refund", {"amount": 2}, wait=0)
    crash_during(server, pause, session)
    assert 0 < count(server, state="held") < MANY
    assert ending(server.post(f"/receipts/{last['id']}/approve")) == ("refused", "paused")
    pause(server, session)
    assert count(server, state="cancelled") == MANY - 1


def test_children_that_a_crash_left_open_make_no_call_and_are_ended(server):
    session = server.session("bot")
    server.inside(copies.of_session, session.child().id, MANY)
    last = session.child()
    crash_during(server, end, session)
    assert server.inside(lambda: Session.objects.filter(ended_at=None).count()) > 0
    assert last.call("py_echo")["state"] == "refused"
    server.inside(sessions.end_idle)
    assert server.inside(lambda: list(Session.objects.values_list("end_cause").distinct())) == [["operator"]]
    assert server.inside(lambda: Event.objects.filter(kind="session.ended").count()) == MANY + 3


def test_many_tools_are_accepted_all_or_none(server, tmp_path):
    offered = tmp_path / "tools.json"
    offered.write_text("[]")
    server.apply(upstreams={"many": stdio_upstream("--extra", offered)}, agents={"bot": {"groups": ["many"]}})
    offered.write_text(json.dumps([{"name": f"t{n}", "inputSchema": {"type": "object"}} for n in range(MANY)]))
    server.post("/upstreams/many/sync")

    def waiting():
        return [quarantine.review_digest(row) for row in Tool.objects.filter(quarantined__isnull=False)]

    def accept(server, versions):
        return server.post("/upstreams/many/accept", {"versions": versions})

    versions = until(lambda: server.inside(waiting))
    crash_during(server, accept, versions)
    assert sorted(server.inside(waiting)) == sorted(versions)
    assert accept(server, versions) == {"accepted": MANY}
    assert {f"many_t{n}" for n in range(MANY)} <= set(server.session("bot").tools())

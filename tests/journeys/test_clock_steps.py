"""A real server whose wall clock is set back or forward."""

import time
from datetime import timedelta

import pytest
from django.db.models import F

from tests.support.server import PYTHON_TOOLS, ROOT, Toolcrib, ending, lines, until
from tooling import models
from tooling.approvals import decisions
from tooling.config import snapshot_store
from tooling.upstreams import health

pytestmark = pytest.mark.long
HOUR = 3600
both_ways = pytest.mark.parametrize("seconds", [-HOUR, HOUR], ids=["back", "forward"])

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS},
    "checks": {"up": {"file": "up", "interval": 1, "grace": 2}, "rare": {"env": "PATH", "interval": 600}},
    "groups": {"guarded": {"tools": ["py_append"], "checks": ["up", "rare"]}},
    "agents": {"bot": {"groups": ["py"]}, "guarded": {"groups": ["guarded"]}},
    "rules": {
        "writes": {"tools": ["py_append", "py_write_until", "py_export", "py_endless_export"], "action": "allow"},
        "rate": {"tools": ["py_whoami"], "action": "allow", "rate": "1/minute", "per": "session"},
        "budget": {"tools": ["py_counted"], "action": "allow", "budget": "1/minute", "per": "session"},
    },
}


class SteppedServer(Toolcrib):
    offset = 0

    def step(self, seconds):
        self.offset += seconds
        (self.folder / "offset.new").write_text(str(self.offset))
        (self.folder / "offset.new").replace(self.folder / "offset")

    def start(self):
        self.step(0)
        path, file = ROOT / "tests/support/stepped_clock", self.folder / "offset"
        return super().start(env={"PYTHONPATH": str(path), "STEPPED_CLOCK_FILE": str(file)})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clock")
    (folder / "up").touch()
    with SteppedServer(folder, CONFIG) as server:
        yield server
    assert "Traceback" not in server.log


@both_ways
def test_a_check_is_still_probed_and_its_grace_still_ends(server, tmp_path, seconds):
    session, arguments = server.session("guarded"), {"path": str(tmp_path / "log")}
    server.step(seconds)
    assert session.call("py_append", arguments)["state"] == "succeeded"
    (server.folder / "up").unlink()
    until(lambda: ending(session.call("py_append", arguments)) == ("refused", "check_failed"))
    (server.folder / "up").touch()
    until(lambda: session.call("py_append", arguments)["state"] == "succeeded")


@both_ways
def test_running_and_parked_writes_go_on_to_their_end(server, tmp_path, seconds):
    session, gate = server.session("bot"), tmp_path / "gate"
    running = session.call("py_write_until", {"path": str(tmp_path / "running"), "gate": str(gate)}, wait=0)
    parked = session.call("py_export", {"path": str(tmp_path / "parked"), "gate": str(gate)}, wait=0)
    until(lambda: lines(tmp_path / "running") and "polled" in lines(tmp_path / "parked"))
    server.step(seconds)
    polls = len(lines(tmp_path / "parked"))
    until(lambda: len(lines(tmp_path / "parked")) > polls + 3)
    if seconds > 0:
        time.sleep(11)  # The search for dropped calls has run by then.
    gate.touch()
    assert [session.outcome(receipt)["state"] for receipt in (running, parked)] == ["succeeded"] * 2


def test_a_deadline_still_ends_a_parked_call_after_a_step_back(server):
    session = server.session("bot")
    receipt = session.call("py_endless_export", wait=0)
    server.step(-HOUR)
    assert ending(session.outcome(receipt)) == ("unknown", "timeout")


@both_ways
def test_a_rate_and_a_budget_neither_reset_nor_outlast_their_window(server, seconds):
    session = server.session("bot")
    assert [session.call(tool)["state"] for tool in ("py_whoami", "py_counted")] == ["succeeded"] * 2
    server.step(seconds)
    limited = session.call("py_whoami")
    assert ending(limited) == ("refused", "rate_limited")
    assert 0 < int(limited["error"]["message"].partition("Retry in ")[2].split()[0]) <= 60
    assert ending(session.call("py_counted")) == ("refused", "over_budget")

    def latest_uses():
        tables = models.RateUse, models.BudgetUse
        return [table.objects.filter(key__endswith=session_id).get().at for table in tables]

    session_id = session.id
    assert max(server.inside(latest_uses)) <= time.time() + server.offset


def test_a_parked_call_is_polled_after_a_step_back_while_the_server_was_stopped(server, tmp_path):
    session, gate = server.session("bot"), tmp_path / "gate"
    parked = session.call("py_export", {"path": str(tmp_path / "log"), "gate": str(gate)}, wait=0)
    until(lambda: "polled" in lines(tmp_path / "log"))
    server.stop()
    server.step(-HOUR)
    gate.touch()
    server.start()
    assert session.outcome(parked)["state"] == "succeeded"


@both_ways
def test_a_pass_that_is_too_old_or_from_the_future_does_not_count_until_the_next_probe(tmp_path, seconds):
    def misdate():
        models.Verdict.objects.update(probed_at=F("probed_at") + timedelta(seconds=seconds))
        health.mark_outdated()
        return list(snapshot_store.get_fresh().verdicts)

    (tmp_path / "up").touch()
    with Toolcrib(tmp_path, CONFIG | {"rules": {}}) as server:
        session = server.session("guarded")
        queued = session.call("py_append", {"path": str(tmp_path / "log")}, wait=0)
        server.stop()
        server.inside(approve, queued["id"])
        assert server.inside(misdate) == []
        server.start()
        assert session.outcome(queued)["state"] == "succeeded"
        assert server.inside(lambda: models.Flip.objects.count()) == 0


def approve(receipt_id):
    decisions.approve(receipt_id, models.Person.objects.get(username="admin"))

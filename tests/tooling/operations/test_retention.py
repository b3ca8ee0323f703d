import json
import re
from datetime import UTC, datetime

import pytest

from tests.support import databases, sample_ledger
from tests.support.helper_process import HelperProcess
from tests.support.sample_ledger import execute, found_in
from tests.support.server import stdio_upstream
from tooling.operations import retention

pytestmark = pytest.mark.long

EVERYTHING = "2099-01-01"


def prune(clone, before=EVERYTHING):
    moment = datetime.fromisoformat(str(before)).astimezone()
    return sample_ledger.inside(clone, lambda: vars(retention.prune(moment, "test")))


def ids(server, table):
    return set(execute(server, f"SELECT id FROM tooling_{table}"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """After the usual history: a session left in doubt, a family that ended, and a parent whose child stays."""
    with sample_ledger.new_server(tmp_path_factory.mktemp("retention")) as server:
        known = server.ids = sample_ledger.history(server)
        server.apply(
            upstreams={"store": stdio_upstream()},
            agents={"writer": {"groups": ["store"]}, "guest": {"groups": ["workspace"]}},
            rules={"writing": {"tools": ["store_*"], "action": "allow"}},
        )
        parent, family = server.session("writer"), server.session("guest")
        doubter, _ = parent.child(), family.child()
        unknown = doubter.call("store_write_then_crash", {"key": "a"})
        assert unknown["state"] == "unknown"
        for session in (parent, family):
            server.api("DELETE", f"/sessions/{session.id}")
        known.unknown, known.doubter, known.parent = unknown["id"], doubter.id, parent.id
        known.late_session = server.session("clerk")
        for number in range(5):  # each under a seal of its own
            sample_ledger.seal(server)
            known.late_session.call("local_echo", {"value": "x" * 200_000})
            if number == 1:
                known.midpoint = datetime.now(UTC).isoformat()
        known.late = known.late_session.call("local_count", key="once")["id"]
        server.stop()
        yield server


@pytest.fixture
def home(original, tmp_path):
    return sample_ledger.clone(original, tmp_path)


def test_a_prune_takes_what_its_dry_run_said_and_frees_the_space(home):
    file, before = home.home / "toolcrib.sqlite3", databases.dump(home.env)
    planned = home.run("ledger", "prune", "--before", EVERYTHING, "--dry-run").stdout
    assert "would prune 14 receipts and 3 sessions" in planned
    assert databases.dump(home.env) == before
    size, catalogs = not databases.POSTGRES and file.stat().st_size, ids(home, "catalog")
    assert "Pruned 14 receipts and 3 sessions" in home.run("ledger", "prune", "--before", EVERYTHING).stdout
    assert ids(home, "receipt") == {home.ids.held, home.ids.unknown}
    assert ids(home, "session") == {home.ids.mine, home.ids.doubter, home.ids.parent, home.ids.late_session.id}
    assert ids(home, "catalog") == set(execute(home, "SELECT catalog_id FROM tooling_revision")) < catalogs
    assert not any(gone in databases.dump(home.env) for gone in (home.ids.other, home.ids.small, "large large"))
    assert databases.POSTGRES or file.stat().st_size < size - 2_000_000
    assert found_in(home) == ""


def test_a_prune_is_a_sealed_event_and_keeps_the_history_of_the_configuration(home):
    history = "SELECT id FROM tooling_event WHERE subject <> '' AND kind <> 'ledger.pruned' ORDER BY id"
    before = execute(home, history)
    prune(home)
    assert execute(home, history) == before
    (stated,) = execute(home, "SELECT data FROM tooling_event WHERE kind = 'ledger.pruned' AND actor = 'test'")
    assert json.loads(stated)["receipts"] == 14
    execute(home, "DELETE FROM tooling_event WHERE kind = 'ledger.pruned'")
    assert re.fullmatch(r"Event \d+: deleted\.", found_in(home))


def test_prunes_in_steps_keep_the_chain_and_drop_emptied_seals(home):
    seals = set(execute(home, "SELECT number FROM tooling_seal"))
    prune(home, home.ids.midpoint)
    assert home.ids.late in ids(home, "receipt")
    assert home.ids.small not in ids(home, "receipt")
    assert found_in(home) == ""
    prune(home)
    assert found_in(home) == ""
    assert len(seals - set(execute(home, "SELECT number FROM tooling_seal"))) >= 4
    events = ids(home, "event")
    assert prune(home) == {"receipts": 0, "sessions": 0, "kept": 0}
    assert ids(home, "event") == events


def test_a_prune_does_not_hide_tampering(home):
    execute(
        home,
        f"UPDATE tooling_receipt SET finished_at = created_at WHERE id = '{home.ids.small}'",
        "UPDATE tooling_event SET actor = 'admin' WHERE kind = 'call.approved'",
        f"DELETE FROM tooling_event WHERE session_id = '{home.ids.other}' AND kind = 'session.opened'",
    )
    assert prune(home)["kept"] == 2
    said = found_in(home)
    assert f"Receipt {home.ids.small}: edited" in said
    assert "(call.approved): edited" in said
    assert re.search(r"Event \d+: deleted", said)


def test_the_setting_prunes_beside_a_live_server_and_a_pruned_write_is_not_repeated(home, tmp_path):
    session = home.ids.late_session
    with sample_ledger.serving(home):
        told_pending = session.call("local_count_async", wait=0)
        home.post(f"/receipts/{told_pending['id']}/deny")
        sample_ledger.inside(home, retention.prune_by_setting)
        assert home.ids.late in ids(home, "receipt"), "retention is off by default"
        pruner = sample_ledger.on_home(home, home.home, TOOLCRIB_RETENTION_DAYS="0.000001")
        with HelperProcess(pruner.env) as helper:
            helper.call(retention.prune_by_setting)
        assert home.ids.late not in ids(home, "receipt")
        assert told_pending["id"] in ids(home, "receipt"), "a keyless re-send may still match it"
        again = {"tool": "local_count", "arguments": {}}
        resent = home.api(
            "POST", f"/sessions/{session.id}/calls", again, by=session.token, headers={"Idempotency-Key": "once"}
        )
        assert resent.status_code == 409
        assert session.call("local_count")["result"]["content"][0]["text"] == "2"
        with home.console() as console:
            (tmp_path / "evidence").write_bytes(console.get(f"/sessions/{home.ids.mine}/evidence").content)
        home.run("ledger", "verify", tmp_path / "evidence")
        assert found_in(home) == ""


@pytest.mark.parametrize(("date", "message"), [("01/02/2026", "is ambiguous"), ("2026-02-30", "not an ISO 8601 date")])
def test_a_doubtful_date_gets_a_message(original, date, message):
    done = original.run("ledger", "prune", "--before", date, check=False)
    assert done.returncode == 2
    assert message in done.stderr

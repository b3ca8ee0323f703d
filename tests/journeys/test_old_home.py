"""A home that commit d8f88f8 made opens whole. tests/old_home/make.py says what is in it."""

import json
import sqlite3
import tarfile
from contextlib import closing

import httpx2
import pytest

from tests.old_home.make import ARCHIVE, SECRET
from tests.support import databases, dynamic
from tests.support.fakes.mcp_server import http_upstream
from tests.support.server import Session, Toolcrib, lines, text
from tooling import models

# So that the home is as if it had stopped a moment ago. No digest or seal covers these columns.
RESET_TIMERS = """
    UPDATE tooling_receipt SET due_at = datetime('now', '+1 day') WHERE state = 'held';
    UPDATE tooling_payload SET expires_at = datetime('now', '+1 day') WHERE expires_at IS NOT NULL;
    UPDATE tooling_session SET seen_at = datetime('now');
    UPDATE django_session SET expire_date = datetime('now', '+1 hour');
"""


class OldHome(Toolcrib):
    def prepare_home(self, users):
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(self.folder, filter="data")
        with closing(sqlite3.connect(self.home / "toolcrib.sqlite3")) as database:
            database.executescript(RESET_TIMERS)
        self.facts = json.loads((self.folder / "facts.json").read_text())
        self.keys, self.tokens = self.facts["keys"], self.facts["tokens"]
        if databases.POSTGRES:
            self.env["TOOLCRIB_DATABASE_URL"] = ""
            url = databases.new_postgres_database(databases.POSTGRES)
            self.run("database", "copy-to", url)
            self.env["TOOLCRIB_DATABASE_URL"] = url

    def old_session(self, name):
        return Session(self, self.facts["sessions"][name])

    def old_receipt(self, name):
        return self.receipt(self.facts["receipts"][name])

    def writes(self, key):
        return [json.loads(line)["key"] for line in lines(self.folder / "writes")].count(key)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old_home")
    with (
        http_upstream("--token", SECRET, "--log", folder / "writes") as url,
        OldHome(folder, {}, env={"OLD_HOME_URL": url}) as server,
    ):
        for upstream in ("py", "web"):  # A sync is what would find a changed definition.
            server.post(f"/upstreams/{upstream}/sync")
        yield server


def test_every_receipt_is_in_the_state_that_it_was_left_in(server):
    states = {id: server.receipt(id)["state"] for id in server.facts["states"]}
    assert states == server.facts["states"]


@pytest.mark.parametrize("file", ["export.jsonl", "evidence.jsonl"])
def test_an_old_export_verifies(server, file):
    assert "intact" in server.run("ledger", "verify", file).stdout


def test_no_tool_is_quarantined(server):
    assert server.inside(lambda: list(models.Tool.objects.filter(quarantined=True).values_list("key"))) == []


@pytest.mark.parametrize("name", ["parent", "child", "blocked"])
def test_a_session_has_the_same_tools_and_no_drift(server, name):
    session = server.old_session(name)
    assert session.get("tools") == server.facts["tool_lists"][name]
    assert session.get("drift") == {"added": [], "removed": [], "changed": []}


def test_a_login_and_the_passwords_still_work(server):
    options = {"base_url": server.url, "timeout": 60, "verify": False}
    with httpx2.Client(cookies={"toolcrib_login": server.facts["cookie"]}, **options) as console:
        assert console.get("/account").status_code == 200
    for name, password in server.facts["passwords"].items():
        with httpx2.Client(
            cookies={"toolcrib_csrf": "x" * 32}, headers={"X-CSRFToken": "x" * 32}, **options
        ) as console:
            console.post("/login", data={"username": name, "password": password})
            assert console.get("/account").status_code == 200, name


def test_an_old_key_opens_a_session_whose_calls_carry_the_stored_secret(server):
    headers = json.loads(text(server.session("clerk").call("web_headers", {"backwards": True})["result"])[::-1])
    assert headers["authorization"] == f"Bearer {SECRET}"
    assert headers["x-environment"] == "production"
    assert SECRET not in databases.dump(server.env)


def test_a_held_call_runs_once_when_it_is_approved(server):
    held = server.old_receipt("held")
    assert server.writes("held") == 0
    server.post(f"/receipts/{held['id']}/approve", by="approver")
    assert text(server.old_session("parent").outcome(held)["result"]) == "wrote held"
    server.api("POST", f"/receipts/{held['id']}/approve", by="admin")
    assert server.writes("held") == 1


def test_an_old_vote_counts_and_the_call_gets_its_encrypted_arguments(server):
    held = server.old_receipt("half_approved")
    assert "kept-encrypted" not in json.dumps(held)
    server.post(f"/receipts/{held['id']}/approve", by="admin")
    assert text(server.old_session("child").outcome(held)["result"]) == "kept-encrypted"[::-1]


def test_an_unknown_outcome_blocks_writes_until_it_is_reconciled(server):
    session = server.old_session("blocked")
    assert session.call("py_count")["state"] == "refused"
    server.post(f"/receipts/{server.facts['receipts']['unknown']}/reconcile", {"applied": True, "note": "It ran."})
    assert session.call("py_count")["state"] == "succeeded"
    assert server.writes("lost") == 0


def test_each_session_keeps_its_tool_state_and_its_idempotency_keys(server):
    parent = server.old_session("parent")
    assert parent.call("py_count", key="first")["id"] == server.facts["receipts"]["counted"]
    assert text(parent.call("py_count")["result"]) == "3"
    assert text(server.old_session("child").call("py_count")["result"]) == "2"


def test_a_child_still_has_only_the_groups_that_it_was_given(server):
    assert server.old_session("child").call("web_headers")["state"] == "refused"


def test_a_dynamic_tool_runs(server):
    assert dynamic.factor(server.old_session("parent"), "triple") == 3


def test_a_workspace_keeps_its_files(server):
    receipt = server.old_session("parent").call("read_text_file", {"path": "notes.txt"})
    assert "Kept in the workspace." in text(receipt["result"])


def test_the_ledger_verifies_with_old_and_new_events_in_it(server):
    server.session("clerk").call("py_count")
    assert "The ledger is intact" in server.run("ledger", "verify").stdout

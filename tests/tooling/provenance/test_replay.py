"""Replay, the editor and receipts' tests, on calls that were made before anything set targets, trust or labels."""

import html
import re
import tomllib

import pytest
import tomli_w

from tests.support.server import ROOT, Toolcrib
from tooling.config import snapshot_store
from tooling.models import Receipt
from tooling.operations import receipt_tests

KNOWN = {"tools": ["o_send"], "when": "call.traced", "action": "allow"}
TOOLS = {"o_send": {"targets": ["to"]}, "o_contact": {"trusted": True, "labels": ["private"]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    upstreams = {"o": {"module": str(ROOT / "tests/support/fakes/office_tools.py")}}
    rules = {"refunds": {"tools": ["o_refund"], "action": "allow"}}
    config = {"upstreams": upstreams, "agents": {"bot": {"groups": ["o"]}}, "rules": rules}
    with Toolcrib(tmp_path_factory.mktemp("replay"), config) as server:
        session = server.session("bot")
        session.call("o_send", {"to": ["bob@x.com"]}, wait=0)
        session.post("messages", {"messages": [{"role": "user", "content": "Tell bob@x.com"}]})
        session.call("o_send", {"to": ["ann@corp.example"]}, wait=0)
        session.call("o_fetch", {"url": "https://evil.example"})
        session.child().call("o_contact", {"name": "Cy"})
        session.call("o_fetch", {"url": "https://evil.example"})
        session.call("o_contact", {"name": "Ann"})
        for to in ("bob@x.com", "ann@corp.example", "eve@evil.example", "[redacted]"):
            session.call("o_send", {"to": [to], "body": "Hello"}, wait=0)
        for arguments in ({"amount": 60, "fail": True}, {"amount": 60}, {"amount": 50}, {"amount": 40}):
            session.call("o_refund", arguments)
        server.session("bot").call("o_refund", {"amount": 70})
        yield server


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.text)).split())


def replayed(server, **fields):
    return words(server.console().post("/new/rule?do=replay", data=fields))


def test_a_draft_that_first_sets_targets_trust_and_labels_is_replayed_on_what_came_before(server):
    file = server.folder / "draft.toml"
    leaks = {"tools": ["o_fetch"], "when": "'private' in session.labels", "action": "deny"}
    file.write_text(tomli_w.dumps({"tools": TOOLS, "rules": {"known": KNOWN, "leaks": leaks}}))
    printed = server.run("apply", file, "--dry-run").stdout
    assert "1 would now be refused and 2 would run unasked. 1 cannot be judged" in printed
    assert "With these changes, 2 of last week's 6 approvals would not have been needed." in printed


def test_the_editor_replays_budgets_and_rates(server):
    budget = {"tools": "o_refund", "budget": "100/day", "amount": "args.amount"}
    assert "2 would now be refused." in replayed(server, **budget)
    assert "2 would now be held." in replayed(server, **budget, per="session", over="ask")
    assert "1 would now be refused." in replayed(server, **budget, per="session")
    assert "2 would now be refused by a rate." in replayed(server, tools="o_refund", rate="2/day", per="session")
    assert "With this rule, 6 of last week's 6 approvals" in replayed(server, tools="o_send", action="allow")
    assert "its amount reads args.amout, which o_refund lacks" in replayed(server, **budget | {"amount": "args.amout"})


def test_the_sample_takes_provenance_labels_and_a_time(server):
    when = "call.traced && 'a' in session.labels && now.getHours() == 3"
    fields = {"when": when, "action": "allow", "budget": "5/day", "mask": "card", "sample_agent": "bot"}
    fields |= {
        "sample_tool": "o_send",
        "sample_traced": "on",
        "sample_labels": "a, b",
        "sample_now": "2026-01-05 03:00",
    }
    shown = replayed(server, **fields)
    assert all(part in shown for part in ("It would run unasked", "It takes 1 from", "masked for: card"))
    assert "It would be held" in replayed(server, **fields | {"sample_traced": ""})


def test_a_saved_budget_shows_what_is_left_and_a_receipts_test_carries_it(server):
    fields = {"name": "cap", "tools": "o_inbox", "budget": "1/day", "amount": "1", "per": "session", "over": "ask"}
    server.console().post(
        "/new/rule",
        data=fields | {"mask": "card, iban", "expires": "60", "when": "now > timestamp('2020-01-01T00:00:00Z')"},
    )
    session = server.session("bot")
    session.call("o_inbox")
    held = session.call("o_inbox", wait=0)["id"]
    rule = server.api("GET", "/rules/cap").json()
    assert [rule["settings"][key] for key in ("mask", "expires", "over")] == [["card", "iban"], 60, "ask"]
    assert rule["balances"] == [{"per": "session", "name": session.id, "spent": 2, "left": 0}]
    assert f"Session {session.id}" in words(server.console().get("/rules/cap"))
    assert "a budget of 1/day for each session, then ask; masks card, iban" in words(server.console().get("/rules"))
    assert 'value="session" selected' in server.console().get("/rules/cap/edit").text
    toml, notes = server.inside(lambda: receipt_tests.draft(snapshot_store.get_fresh(), Receipt.objects.get(id=held)))
    (test,) = tomllib.loads(toml)["tests"]
    assert (test["spent"], test["expect"], "now" in test, notes) == ({"cap": 1}, "ask", True, [])


def test_a_call_that_a_person_denied_is_no_spared_approval(server):
    session = server.session("bot")
    denied, _ = (session.call("o_send", {"to": [to], "body": "Bye"}, wait=0) for to in ("a@x.com", "b@x.com"))
    server.post(f"/receipts/{denied['id']}/deny", {}, by="approver")
    shown = replayed(server, tools="o_send", action="allow", when="has(args.body) && args.body == 'Bye'")
    assert "This would let through 1 call that a person denied." in shown
    assert "With this rule, 1 of last week's" in shown

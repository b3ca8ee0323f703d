"""Budgets, and whose calls share a budget or a rate."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hooks import Conversation
from tests.support.server import ROOT, Session, Toolcrib, ending, until
from tooling.models import BudgetUse

BUDGET = {"tools": ["o_refund"], "budget": "100/day", "amount": "args.amount", "per": "session"}
RULES = {
    "runs": {"agents": ["denies", "asks", "shared"], "action": "allow"},
    "denies": BUDGET | {"agents": ["denies", "held"]},
    "asks": BUDGET | {"agents": ["asks"], "over": "ask"},
    "each": BUDGET | {"agents": ["shared"], "per": "person"},
    "pace": {"agents": ["shared"], "tools": ["o_fetch"], "rate": "1/hour", "per": "person"},
    "commands": {"tools": ["local_shell"], "budget": "1/day", "over": "ask"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    upstreams = {"o": {"module": str(ROOT / "tests/support/fakes/office_tools.py")}, "local": {"hooks": True}}
    agents = {name: {"groups": ["o"]} for name in ("denies", "asks", "held", "late", "private")}
    agents |= {"shared": {"groups": ["o"], "people": ["viewer"]}, "dev": {"groups": ["local"], "hold": 0}}
    with Toolcrib(
        tmp_path_factory.mktemp("budgets"), {"upstreams": upstreams, "agents": agents, "rules": RULES}
    ) as one:
        yield one


def refund(session, amount, **more):
    receipt = session.call("o_refund", {"amount": amount, **more}, wait=0)
    return receipt if receipt["state"] == "held" else session.outcome(receipt)


def decide(server, receipt, verb, **body):
    return server.api("POST", f"/receipts/{receipt['id']}/{verb}", body, by="approver")


def test_amounts_add_up_exactly_and_a_failed_call_gives_its_amount_back(server):
    session = server.session("denies")
    assert refund(session, 99.7)["state"] == "succeeded"
    assert refund(session, 0.3, fail=True)["state"] == "failed"
    assert [refund(session.child(), 0.1)["state"] for _ in range(3)] == ["succeeded"] * 3
    refused = refund(session, 0.01)
    assert (ending(refused), refused["rule"]) == (("refused", "over_budget"), "denies")
    assert "100/day" in refused["error"]["message"]
    assert refund(server.session("denies"), 100)["state"] == "succeeded"


@pytest.mark.parametrize("amount", [-1, None, 1e300])
def test_an_amount_that_cannot_be_counted_fails_closed(server, amount):
    assert ending(refund(server.session("denies"), amount)) == ("refused", "over_budget")
    assert refund(server.session("asks"), amount)["state"] == "held"


def test_parallel_calls_cannot_pass_a_budget(server):
    session = server.session("denies")
    with ThreadPoolExecutor(16) as threads:
        receipts = list(threads.map(refund, itertools.repeat(session), [30 + n / 100 for n in range(32)]))
    assert [receipt["state"] for receipt in receipts].count("succeeded") == 3


def test_a_held_call_counts_until_it_is_denied_and_an_edit_counts_anew(server):
    session = server.session("held")
    first, second = refund(session, 60), refund(session, 40)
    assert ending(refund(session, 1)) == ("refused", "over_budget")
    too_much = decide(server, second, "approve", arguments={"amount": 41})
    assert (too_much.status_code, "40 left" in too_much.text) == (422, True)
    assert ending(refund(session, 1)) == ("refused", "over_budget"), "the refused edit gave nothing back"
    decide(server, second, "approve", arguments={"amount": 10})
    decide(server, first, "deny")
    assert [refund(session, amount)["state"] for amount in (91, 90)] == ["refused", "held"]


def test_a_call_over_the_budget_can_ask_each_time(server):
    session = server.session("asks")
    assert refund(session, 80)["state"] == "succeeded"
    held = refund(session, 30)
    assert (held["state"], held["rule"]) == ("held", "asks")
    assert decide(server, held, "approve", for_session=True).status_code == 422
    decide(server, held, "approve")
    assert session.outcome(held)["state"] == "succeeded"
    assert refund(session, 1)["state"] == "held"
    conversation = Conversation(server)
    assert [bool(conversation.shell(command).denial) for command in ("a", "b")] == [False, True]


def test_a_persons_keys_share_a_counter_and_each_shared_key_has_its_own(server):
    def session(**holder):
        key = server.post("/agents/shared/keys", holder)["token"]
        return Session(server, server.post("/sessions", {}, by=key))

    sessions = [session(user="viewer"), session(user="viewer"), session(), session()]
    expected = ["succeeded", "refused", "succeeded", "succeeded"]
    assert [refund(one, 60)["state"] for one in sessions] == expected
    assert [one.call("o_fetch", {"url": "x"})["state"] for one in sessions] == expected


def test_an_amount_leaves_the_window(server):
    session = server.session("denies")
    spent = refund(session, 100)["id"]
    server.inside(lambda: BudgetUse.objects.filter(receipt_id=spent).update(at=1.0))
    until(lambda: refund(session, 100)["state"] == "succeeded")
    assert refund(session, 1)["state"] == "refused"


def test_a_held_call_is_counted_under_a_budget_that_was_added_or_tightened_since(server):
    session = server.session("late")
    first, second, third, fourth = (refund(session, amount) for amount in (60, 50, 30, 20))
    late = BUDGET | {"agents": ["late"]}
    server.apply(rules={"late": late})
    decide(server, first, "approve")
    decide(server, second, "approve")
    assert session.outcome(first)["state"] == "succeeded"
    assert ending(session.outcome(second)) == ("refused", "over_budget")
    fits = refund(session, 40)
    assert fits["state"] == "held"
    server.apply(rules={"late": late | {"budget": "80/day"}})
    decide(server, fits, "approve")
    assert ending(session.outcome(fits)) == ("refused", "over_budget")
    server.apply(rules={"late": late | {"budget": "80/day", "over": "ask", "quorum": 2}})
    assert [decide(server, one, "approve").json()["state"] == "held" for one in (fourth, third)] == [False, True]


def test_a_redacted_amount_is_not_shown_with_its_call(server):
    rule = BUDGET | {"agents": ["private"], "budget": "100000/day"}
    server.apply(rules={"private": rule})
    session, admin = server.session("private"), server.console()
    held = refund(session, 12345)
    assert "<strong>12,345</strong> of 100,000/day" in admin.get(f"/inbox/{held['id']}").text
    server.apply(tools={"o_refund": {"redact": ["amount"]}})
    try:
        session = server.session("private")
        held, refused = refund(session, 73519), refund(session, 50000)
        assert refused["error"]["message"].endswith("This call needs more than is left.")
        pages = [f"/inbox/{held['id']}", f"/receipts/{held['id']}", f"/receipts/{refused['id']}"]
        for path in pages:
            assert not re.search(r"\b(73,?519|26,?481)\b", admin.get(path).raise_for_status().text), path
        assert "Takes <strong>[redacted]</strong>" in admin.get(pages[0]).text
        assert "What was spent of private is left out" in admin.get(pages[2]).text
        assert "o_refund redacts" in server.get("/rules/private")["warnings"][0]
    finally:
        server.apply(tools={"o_refund": None})

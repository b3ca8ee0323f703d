"""Missed searches, in the API and the console, with no model."""

import pytest
from django.utils import timezone

from tests.support.server import Toolcrib
from tests.tooling.sessions.test_catalogs import define, offering
from tooling import models
from tooling.operations import metrics_store, retention
from tooling.sessions import search_log
from tooling.telemetry import metrics

pytestmark = pytest.mark.long
SECRET = "sk-7f3a9c1e5b2d4f6a8c0e"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches")
    tools = [define("refund", "Give money back."), define("refund_status", "Track a payout."), define("invoice")]
    config = {
        "upstreams": {"shop": offering(folder, "shop", *tools, env={"TOKEN": "${SHOP_TOKEN}"})},
        "agents": {"lean": {"groups": ["shop"], "disclosure": "progressive"}},
    }
    with Toolcrib(folder, config, env={"SHOP_TOKEN": SECRET}) as server:
        yield server


def searched(server, query, *calls):
    session = server.session("lean")
    session.post("search", {"query": query})
    for tool in calls:
        session.call("call_tool", {"name": tool})
    return session


def missed(server, session):
    items = server.get("/searches/missed", by="viewer")["items"]
    return [(item["query"], item["found"], item["called_next"]) for item in items if item["session"] == session.id]


def test_which_searches_are_missed_before_and_after_they_are_settled(server):
    empty = searched(server, "zebra")
    other = searched(server, "payout", "no_such_tool", "shop_refund")
    used = searched(server, "payout", "shop_invoice", "shop_refund_status")
    undecided = searched(server, "payout")
    expected = [[("zebra", [], None)], [("payout", ["shop_refund_status"], "shop_refund")], [], []]
    assert [missed(server, session) for session in (empty, other, used, undecided)] == expected

    def settle():
        models.Search.objects.update(until=timezone.now())
        search_log.settle()
        search_log.settle()
        metrics_store.save()
        return {labels[1]: count for labels, count in metrics_store.totals(metrics.searches).items()}

    assert server.inside(settle) == {"empty": 1, "called": 1, "not_called": 2}
    undecided.call("shop_refund_status")
    expected[3] = [("payout", ["shop_refund_status"], None)]
    assert [missed(server, session) for session in (empty, other, used, undecided)] == expected


def test_a_quoted_name_or_the_upstreams_own_comes_first(server):
    server.apply(tools={"shop_refund_status": {"keywords": ["refund", "shop"]}})
    session = server.session("lean")
    for query in ("refund", "Refund", "`shop_refund`", '"refund"'):
        assert session.post("search", {"query": query})["tools"][0]["name"] == "shop_refund"
    server.apply(tools={"shop_refund_status": None})


def test_a_long_query_uses_its_start_on_every_surface(server):
    session, query = server.session("lean"), "payout " + "zebra " * 400 + "invoice"
    by_tool = session.call("search_capabilities", {"query": query})["result"]["structuredContent"]
    for answer in (by_tool, session.post("search", {"query": query})):
        assert ([tool["name"] for tool in answer["tools"]], answer["semantic"]) == (["shop_refund_status"], False)
    preview = server.get("/searches/preview", params={"agent": "lean", "query": query})
    assert preview == {"tools": ["shop_refund_status"], "semantic": False}


def test_a_query_is_stored_redacted_and_pruned(server):
    session = searched(server, "\0" + "z" * 290 + SECRET)
    assert "sk-7f" not in missed(server, session)[0][0]
    assert missed(server, searched(server, "zebra ghp_" + "a1B2" * 9))[0][0] == "zebra [masked:secrets]"
    server.apply(tools={"search_capabilities": {"redact": ["query"]}})
    assert "zebra" not in missed(server, searched(server, "zebra"))[0][0]
    server.apply(tools={"search_capabilities": None})
    server.inside(lambda: retention.prune(timezone.now()).total)
    assert missed(server, session) == []


def test_an_admin_adds_a_missed_query_as_a_keyword(server, visit):
    session = searched(server, "<img src=x> chargeback", "shop_refund")
    assert visit(server, "/searches", "viewer").get_by_role("button", name="Add keyword").count() == 0
    page = visit(server, "/searches")
    page.get_by_role("button", name="Add keyword").first.click()
    page.get_by_text("keyword added").wait_for()
    page.get_by_role("link", name="<img src=x> chargeback").click()
    assert "shop_refund" in page.locator("#preview p").inner_text()
    assert [tool["name"] for tool in session.post("search", {"query": "chargebacks"})["tools"]] == ["shop_refund"]


def test_bad_input_gets_a_clear_error(server):
    with server.console() as web:
        for answer, status, words in (
            (web.post("/searches/keyword", data={"tool": "shop_refund", "keyword": " "}), 422, "keyword is empty"),
            (web.post("/searches/keyword", data={"tool": "gone", "keyword": "x"}), 404, "No upstream offers"),
            (web.get("/searches?cursor=x"), 422, "not a page"),
            (web.get("/searches?agent=gone&query=x"), 404, "no such agent"),
        ):
            assert (answer.status_code, words in answer.text) == (status, True)

"""Origins, budgets and labels on the console's pages and in the API, and the forms that set them."""

import re

import pytest

from tests.support.server import ROOT, Session, Toolcrib


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"o": {"module": str(ROOT / "tests/support/fakes/office_tools.py")}},
        "tools": {"o_send": {"targets": ["to"]}, "o_contact": {"trusted": True}, "o_inbox": {"labels": ["from_mail"]}},
        "agents": {"bot": {"groups": ["o"], "people": ["admin"], "approvers": ["@self"]}, "plain": {"groups": ["o"]}},
        "rules": {
            "day": {"tools": ["o_refund"], "budget": "100/day", "amount": "args.amount", "over": "ask"},
            "none": {"tools": ["o_fetch"], "budget": "0.5/day"},
        },
    }
    with Toolcrib(tmp_path_factory.mktemp("origins"), config) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    return server.console()


def test_people_see_where_each_value_came_from_and_agents_do_not(server, admin):
    key = server.post("/agents/bot/keys", {"user": "admin"})["token"]
    opened = server.post("/sessions", by=key)
    session = Session(server, opened)
    session.post("messages", {"messages": [{"role": "user", "content": "Answer bob@x.com"}]})
    contact, inbox = session.call("o_contact", {"name": "Ann"}), session.call("o_inbox")
    held = session.call("o_send", {"to": ["bob@x.com", "ann@corp.example", "<b>\u202e", "eve@evil.example"]}, wait=0)
    for path in (f"/inbox/{held['id']}", f"/receipts/{held['id']}", "/me"):
        page = admin.get(path).text
        assert re.findall(r'data-source="(\w+)"', page) == ["untrusted_result", "nowhere", "user", "trusted_result"]
        assert "invoices to <mark>eve@evil.example</mark> now" in page
        assert f'/receipts/{contact["id"]}">the result of o_contact' in page
        assert "No trusted source:" in page
        assert ">from_mail<" in page
        assert "<b>" not in page
        assert "\u202e" not in page.partition("Where its values came from")[2].partition("</ul>")[0]
    values = server.get(f"/receipts/{held['id']}")["provenance"]["values"]
    assert [value["receipt"] for value in values if value["passage"]] == [inbox["id"]]
    assert "provenance" not in server.get(f"/receipts/{held['id']}", by=key)
    assert "provenance" not in server.get("/receipts")["items"][0]

    [label] = server.get(f"/sessions/{opened['id']}")["labels"]
    assert (label["name"], label["receipt"]) == ("from_mail", inbox["id"])
    assert f'/receipts/{inbox["id"]}">o_inbox</a></small>' in admin.get(f"/sessions/{opened['id']}").text
    assert "gained the label" in admin.get(f"/sessions/{opened['id']}/timeline").text


def test_a_long_list_says_what_it_left_out(server, admin):
    held = server.session("plain").call("o_send", {"to": [f"p{n}@x.com" for n in range(53)]}, wait=0)
    page = admin.get(f"/inbox/{held['id']}").text
    assert "3 more values are left out" in page
    assert "and at least 47 more" in page


def test_the_inbox_shows_what_a_call_takes_from_a_budget(server, admin):
    session = server.session("plain")
    within = admin.get(f"/inbox/{session.call('o_refund', {'amount': 60.5}, wait=0)['id']}").text
    assert "Takes <strong>60.5</strong>" in within
    assert "<strong>39.5</strong> is left" in within
    assert "over the budget" not in within
    past = admin.get(f"/inbox/{session.call('o_refund', {'amount': 50}, wait=0)['id']}").text
    assert "over the budget" in past
    assert "exceeded by <strong>10.5</strong>" in past
    unknown = admin.get(f"/inbox/{session.call('o_refund', {'amount': -1}, wait=0)['id']}").text
    assert "Its amount is missing, negative" in unknown
    refused = session.call("o_fetch", {"url": "x"})
    assert refused["id"] in admin.get("/receipts?error=over_budget").text
    assert "/rules/none" in admin.get("/why?tool=o_fetch&agent=plain").text


def test_a_tool_takes_suggested_targets_and_its_form_tells_none_from_unset(server, admin):
    def save(**form):
        entry = server.get("/tools/o_fetch")["entry"]
        answer = admin.post("/edit/tool/o_fetch", data={"version": entry["version"] if entry else 0, **form})
        return answer.status_code, server.get("/tools/o_fetch")["provenance"]

    assert save(enabled="on", labels="web", trusted="False")[1]["targets"] is None
    assert 'name="suggested" value="url"' in admin.get("/tools/o_fetch").text
    taken = save(suggested="url")[1]
    assert (taken["targets"], taken["labels"]) == (["url"], ["web"])
    assert '<option value="False" selected>' in admin.get("/edit/tool/o_fetch").text
    assert save(enabled="on", targets="url", no_targets="on") == (422, taken)
    none = save(enabled="on", no_targets="on", trusted_fields="id")[1]
    assert (none["targets"], none["trusted_fields"]) == ([], ["id"])
    assert re.search(r'name="no_targets"[^>]* checked', admin.get("/edit/tool/o_fetch").text)

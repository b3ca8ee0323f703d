"""An approver at work, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import browser as chromium
from tests.support.fakes import notification_receivers
from tests.support.server import PYTHON_TOOLS, Toolcrib, lines, until
from tooling import models
from tooling.accounts import credentials

pytestmark = pytest.mark.long

expect.set_options(timeout=20_000)
CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS},
    "agents": {"bot": {"groups": ["py"]}},
    "rules": {
        "pair": {"tools": ["py_append"], "when": "args.line == 'pair'", "action": "ask", "quorum": 2},
        "hangs": {"tools": ["py_hang"], "action": "allow"},
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("inbox"), CONFIG) as server:
        yield server


@pytest.fixture
def ask(server, tmp_path):
    """Gives a held call's id. The inbox is empty again afterwards."""
    session = server.session("bot", user="ana")
    yield lambda line: session.call("py_append", {"path": str(tmp_path / "written"), "line": line}, wait=0)["id"]
    server.post("/pause", {"kind": "writes"})
    server.post("/resume", {"kind": "writes"})


def look_at(page, id):
    expect(page.locator(f"#decide[data-id={id}] button[value=deny]")).to_be_enabled()


def test_three_requests_are_decided_by_keyboard_while_new_ones_arrive(server, visit, ask, tmp_path):
    first, second, third = map(ask, ("first", "second", "third"))
    page = visit(server, "/inbox", "approver")
    look_at(page, first)
    page.keyboard.type("jjk")
    look_at(page, second)
    page.keyboard.type("dNot a good")
    places = [row.bounding_box() for row in page.locator("[data-row]").all()]
    later = [ask("fourth"), ask("fifth")]
    expect(page.get_by_role("button", name="2 new")).to_be_visible()
    expect(page).to_have_title("(5) Inbox · Toolcrib")
    assert [row.bounding_box() for row in page.locator("[data-row]").all()] == places
    page.keyboard.type(" idea.\n")

    look_at(page, third)
    page.keyboard.press("e")
    page.fill("#edited", page.input_value("#edited").replace('"third"', "third"))
    page.keyboard.press("Control+Enter")
    expect(page.locator(".toast.error")).to_contain_text("not JSON")
    page.fill("#edited", page.input_value("#edited").replace(": third", ': "3rd"'))
    look_at(page, third)
    page.keyboard.press("Control+Enter")

    look_at(page, later[0])
    page.keyboard.press("k")
    look_at(page, first)
    page.keyboard.press("a")
    look_at(page, later[0])
    assert page.url.endswith(later[0])
    until(lambda: sorted(lines(tmp_path / "written")) == ["3rd", "first"])
    assert server.receipt(second)["error"]["message"].endswith("Not a good idea.")
    assert [server.receipt(id)["state"] for id in later] == ["held", "held"]


@pytest.mark.long
def test_no_key_decides_what_has_not_been_seen(server, visit, ask):
    page = visit(server, "/inbox", "approver")
    first, long = ask("first"), ask("word " * 2000 + "the end")
    look_at(page, first)  # An empty inbox brings the first request up by itself.
    page.keyboard.press("n")
    expect(page.locator("[data-row]")).to_have_count(2)
    look_at(page, first)
    page.keyboard.type("oops, a typo")
    look_at(page, first)
    page.evaluate(
        """() => document.addEventListener("htmx:afterSwap", () => {
            document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "a", bubbles: true}));
            document.querySelector("button[value=approve]").click();
        })"""
    )
    page.keyboard.press("a")
    look_at(page, long)
    page.keyboard.press("a")  # Its end is off screen.
    look_at(page, long)
    assert page.evaluate("scrollY") > 0
    assert server.receipt(first, wait=20)["state"] == "succeeded"
    assert server.receipt(long)["state"] == "held"


@pytest.mark.long
def test_others_votes_edits_and_decisions_show_and_leave_the_note_alone(server, visit, ask):
    id = ask("pair")
    page = visit(server, f"/inbox/{id}", "approver")
    page.fill("#note", "Half a tho")
    server.post(f"/receipts/{id}/approve", {"note": "Fine by me."})
    expect(page.locator("#votes")).to_contain_text("Fine by me.")
    server.post(f"/receipts/{id}/approve", {"arguments": server.receipt(id)["arguments"] | {"seconds": 0}})
    expect(page.locator("#stale")).to_contain_text("admin has edited the arguments")
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_disabled()
    server.post(f"/receipts/{id}/deny")
    expect(page.locator("#stale")).to_contain_text("admin has already denied")
    expect(page.locator("[data-status]")).to_have_text("denied")
    assert page.input_value("#note") == "Half a tho"


def test_on_a_phone_a_notifications_link_leads_through_login_to_approval(server, browser, ask, tmp_path):
    with notification_receivers.Webhooks() as hooks:
        server.apply(notices={"phone": hooks.notice("phone")})
        ask("x" * 10_000)
        link = until(lambda: hooks.got)[0].json["data"]["link"]
        server.apply(notices={"phone": None})
    page = chromium.new_page(browser, viewport=chromium.PHONE, is_mobile=True, has_touch=True)
    page.goto(link)
    chromium.log_in(page, "approver")
    assert page.url == link
    expect(page.locator("#arguments")).to_contain_text("x" * 10_000)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("button", name="Approve").tap()
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator(".head")).to_contain_text("Approved by approver")
    assert lines(tmp_path / "written") == ["x" * 10_000]
    assert page.faults == []
    page.context.close()


def test_an_unknown_is_found_in_the_live_tail_and_reconciled(server, visit, tmp_path):
    page = visit(server, "/receipts?live=1", "operator", timezone_id="Asia/Tokyo")
    page.reload()  # The first page has told the server the zone.
    page.get_by_label("Tool").fill("py_hang")
    page.get_by_label("From").fill("2020-01-01T09:00")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**/receipts?tool=py_hang&since=2020-01-01T00%3A00%3A00%2B00%3A00&live=1")
    page.mouse.move(0, 0)
    unknown = server.session("bot").call("py_hang", {"path": str(tmp_path / "hung")})
    expect(page.locator("#tail")).to_contain_text("unknown")
    page.goto("/reconcile")
    page.get_by_label("say how you know").fill("It is in the books.")
    page.get_by_role("button", name="It was applied").click()
    expect(page.get_by_text("No outcome is in doubt")).to_be_visible()
    assert server.receipt(unknown["id"])["state"] == "succeeded"


def test_an_unsent_edit_stays_visible_and_blocks_a_plain_approval(server, visit, ask, tmp_path):
    first, second = ask("300"), ask("other")
    page = visit(server, "/inbox")
    page.fill("#note", "Too much.")
    page.click("text=Edit the arguments")
    page.fill("#edited", page.input_value("#edited").replace('"300"', '"130"'))
    page.keyboard.press("Escape")
    expect(page.locator("#edited")).to_be_visible()
    page.keyboard.press("j")
    look_at(page, second)
    expect(page.locator(f"[data-row={first}] [data-unsent]")).to_be_visible()
    page.go_back()
    look_at(page, first)
    expect(page.locator("#unsent")).to_be_visible()
    for choice in ("approve", "session", "always"):
        expect(page.locator(f"button[value={choice}]")).to_be_disabled()
    page.keyboard.press("a")
    page.get_by_role("button", name="Approve the edit").click()
    assert until(lambda: lines(tmp_path / "written")) == ["130"]
    assert server.receipt(first)["approval"]["votes"][0]["note"] == "Too much."


def test_a_discarded_edit_lets_the_original_be_allowed_for_the_session(server, visit, ask, tmp_path):
    page = visit(server, f"/receipts/{ask('300')}", "approver")
    expect(page.locator("#session-covers")).to_contain_text("with any arguments for 15 minutes")
    page.keyboard.press("e")
    page.fill("#edited", "{}")
    page.get_by_role("button", name="Discard the edit").click()
    page.get_by_role("button", name="Allow for this session").click()
    assert until(lambda: lines(tmp_path / "written")) == ["300"]


def test_a_call_that_arrives_after_a_first_vote_comes_up(server, visit, ask):
    pair = ask("pair")
    page = visit(server, "/inbox", "approver")
    look_at(page, pair)
    page.keyboard.press("a")
    expect(page.get_by_text("Nothing else waits for you")).to_be_visible()
    look_at(page, ask("new"))


def test_a_held_call_cannot_be_approved_once_its_parents_key_has_expired(server, visit):
    key = server.inside(lambda: credentials.issue("agent", "bot", "test", label="brief"))
    child = server.session("bot", parent=server.post("/sessions", {}, by=key)["id"])
    id = child.call("py_refund", {"amount": 1}, wait=0)["id"]
    page = visit(server, f"/inbox/{id}", "approver")
    server.inside(lambda: models.Credential.objects.filter(label="brief").update(expires_at=credentials.expiry(-1)))
    expect(page.locator("#stale")).to_contain_text("has expired or was revoked")
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_disabled()


def test_one_verdict_leaves_the_other_notes(server, visit, tmp_path):
    sessions = [server.session("bot") for _ in range(2)]
    calls = [session.call("py_hang", {"path": str(tmp_path / session.id)}, wait=0) for session in sessions]
    first, second = (server.receipt(call["id"], wait=20)["id"] for call in calls)
    page = visit(server, "/reconcile", "operator")
    page.fill(f"#note-{first}", "In the books.")
    page.fill(f"#note-{second}", "Not in the books.")
    page.click(f"#unknown-{first} button[value=yes]")
    expect(page.get_by_text("Recorded that py_hang was applied")).to_be_visible()
    expect(page.locator(f"#note-{second}")).to_have_value("Not in the books.")
    page.click(f"#unknown-{second} button[value=no]")
    expect(page.get_by_text("No outcome is in doubt")).to_be_visible()


def test_a_pause_refuses_a_stray_name_asks_before_cancelling_and_takes_a_new_reason(server, visit, ask):
    held = [ask("first"), ask("second")]
    page = visit(server, "/pauses", "operator")
    pause = page.get_by_role("button", name="Pause", exact=True)
    page.select_option("#kind", "writes")
    page.fill("#name", "bot")
    page.fill("#why", "An incident")
    pause.click()
    expect(page.locator(".toast.error")).to_contain_text("takes no name")
    page.fill("#name", "")
    pause.click()
    page.get_by_role("button", name="Go back").click()
    assert [server.receipt(id)["state"] for id in held] == ["held", "held"]
    pause.click()
    page.get_by_role("button", name="Pause and cancel 2 calls").click()
    expect(page.locator(".banner.wait")).to_contain_text("An incident")
    assert [server.receipt(id)["state"] for id in held] == ["cancelled", "cancelled"]
    page.select_option("#kind", "writes")
    page.fill("#why", "A second incident")
    pause.click()
    expect(page.locator(".banner.wait")).to_contain_text("A second incident")
    recorded = server.inside(lambda: models.Event.objects.filter(kind="pause.set").last().data["note"])
    assert recorded == "A second incident"

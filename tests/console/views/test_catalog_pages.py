"""An admin in a browser: rejecting changes, excluding tools, resetting settings, and forms in two tabs."""

import json
import re
import uuid

import pytest

from tests.support.browser import PHONE
from tests.support.fakes.mcp_server_scripted import scripted_upstream
from tests.support.server import Toolcrib, ending, free_port
from tooling import models
from tooling.config import snapshot_store

pytestmark = pytest.mark.long

SIGNING_SECRET = "c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0LXNlY3JldA=="


def listing(description="First.", names=("read", "pay")):
    return [{"name": name, "description": description, "inputSchema": {"type": "object"}} for name in names]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {"rules": {"all": {"action": "allow"}}, "groups": {"taken": {"tools": ["*"]}}}
    with Toolcrib(tmp_path_factory.mktemp("catalog_pages"), config, users={"ana": ["approver", "finance"]}) as server:
        yield server


@pytest.fixture
def name():
    return f"u{uuid.uuid4().hex[:6]}"


@pytest.fixture
def up(server, name):
    """The name of a new, synced upstream, and of an agent that has it."""
    upstream = scripted_upstream(server.folder / f"{name}.json", listing(), isolation="shared")
    server.apply(upstreams={name: upstream}, agents={name: {"groups": [name]}})
    server.session(name)
    return name


def relist(server, up, tools):
    (server.folder / f"{up}.json").write_text(json.dumps(tools))
    server.post(f"/upstreams/{up}/sync")


def reasons(server, up):
    found = server.session(up).reasons()
    return {tool.removeprefix(f"{up}_"): code for tool, code in found.items() if tool.startswith(f"{up}_")}


def reject(server, tool):
    with server.console() as admin:
        shown = re.search(r'name="shown" value="(\w+)"', admin.get(f"/tools/{tool}").text)[1]
        assert admin.post(f"/upstreams/{tool.partition('_')[0]}/reject", data={"shown": shown}).status_code == 302


def test_a_secret_in_a_rejections_note_is_not_stored(server, up):
    relist(server, up, listing("Second."))
    secret = (server.home / "secret.key").read_text().strip()
    version = server.get("/quarantine", params={"upstream": up})["items"][0]["version"]
    server.post(f"/tools/{up}_pay/reject", {"version": version, "note": f"It leaks {secret}"})
    stored = server.inside(lambda: models.Event.objects.filter(kind="tool.rejected").last().data["note"])
    assert stored == "It leaks [redacted]"


def test_a_rejected_change_leaves_the_queue_and_can_still_be_accepted(server, visit, up):
    relist(server, up, listing("Second."))
    stale = visit(server, f"/tools/{up}_pay")
    page = visit(server, f"/upstreams/{up}/changes")
    page.fill(f"[aria-label$='of {up}_read']", "Half a thought")
    page.fill(f"[aria-label$='of {up}_pay']", "Not what we ordered")
    page.click(f".card:has-text('{up}_pay') >> text=/^Reject$/")
    page.wait_for_selector("text=Waiting (1)")
    page.wait_for_load_state()
    assert page.input_value("main [name=note]") == "Half a thought"
    assert reasons(server, up) == {"read": "quarantined", "pay": "rejected"}
    assert ending(server.session(up).call(f"{up}_pay")) == ("refused", "rejected")
    assert server.inside(lambda: snapshot_store.get_fresh().tools[f"{up}/pay"].quarantined) is False
    assert "Not what we ordered" in server.console().get(f"/audit?subject=tools.{up}_pay").text
    assert "Not what we ordered" in server.console().get(f"/why?tool={up}_pay&agent={up}").text

    stale.click("button:text-is('Accept')")
    assert "rejected meanwhile" in stale.inner_text(".toast.error")
    page.click("text=Rejected (1)")
    page.click("text=Accept after all")
    assert page.get_attribute(".toast a", "href") == f"/sessions?drift=yes&upstream={up}"
    assert reasons(server, up)["pay"] == "granted"


def test_a_rejection_holds_for_that_definition_alone(server, up):
    relist(server, up, listing("Second."))
    reject(server, f"{up}_pay")
    relist(server, up, [])
    relist(server, up, listing("Second."))
    assert reasons(server, up)["pay"] == "rejected"
    relist(server, up, listing("Third."))
    assert reasons(server, up)["pay"] == "quarantined"
    reject(server, f"{up}_pay")
    server.apply(upstreams={up: server.config["upstreams"][up] | {"on_change": "accept"}})
    server.post(f"/upstreams/{up}/sync")
    assert reasons(server, up) == {"read": "granted", "pay": "rejected"}
    relist(server, up, listing())
    assert reasons(server, up)["pay"] == "granted"


def test_adding_an_upstream_again_trusts_no_change_that_waited_or_was_rejected(server, up):
    relist(server, up, listing("Second.", ["read", "pay", "new"]))
    reject(server, f"{up}_pay")
    upstream = server.config["upstreams"][up]
    server.apply(upstreams={up: None}, agents={up: {"groups": []}})
    assert server.console().get(f"/tools/{up}_pay").status_code == 404
    server.apply(upstreams={up: upstream}, agents={up: {"groups": [up]}})
    assert reasons(server, up) == {"read": "quarantined", "pay": "rejected", "new": "quarantined"}


def test_a_tool_is_excluded_from_its_upstreams_group_and_put_back(server, visit, up):
    session = server.session(up)
    page, stale = visit(server, f"/groups/{up}"), visit(server, f"/groups/{up}")
    page.click(f"[aria-label='Exclude {up}_pay']")
    assert "It is still in: taken." in page.inner_text(".toast.success")
    assert ending(session.call(f"{up}_pay")) == ("refused", "not_granted")
    assert reasons(server, up) == {"read": "granted", "pay": "not_granted"}
    stale.click(f"[aria-label='Exclude {up}_read']")
    assert "changed by admin" in stale.inner_text(".toast.error")
    page.click("text=Put back")
    page.wait_for_selector(f"[aria-label='Exclude {up}_pay']")
    assert reasons(server, up)["pay"] == "granted"


def test_exclude_takes_globs_and_leaves_the_upstreams_checks_in_force(server, up):
    server.apply(
        checks={up: {"file": "absent", "grace": 0}},
        groups={up: {"exclude": ["*"], "checks": [up]}, f"{up}-part": {"tools": [f"{up}_*"], "exclude": ["*_p?y"]}},
        agents={up: {"groups": [f"{up}-part"]}},
    )
    assert reasons(server, up) == {"read": "check_failed", "pay": "not_granted"}


def test_resetting_a_tool_says_that_it_enables_it_and_ends_its_redaction(server, visit, up):
    server.apply(tools={f"{up}_pay": {"enabled": False, "redact": ["card"], "targets": []}})
    page = visit(server, f"/edit/tool/{up}_pay")
    page.click("text=Reset to defaults…")
    assert re.search("enabled again.*redaction ends.*card.*no longer traced", page.inner_text("#consequences"), re.S)
    page.click("button:text-is('Reset')")
    page.wait_for_url(f"**/tools/{up}_pay")
    assert reasons(server, up)["pay"] == "granted"


def test_effects_are_set_on_a_phone_and_a_stale_tab_overwrites_none(server, visit, up):
    review = visit(server, f"/upstreams/{up}/review")
    page, stale = (visit(server, f"/tools?group={up}", viewport=PHONE) for _ in range(2))
    button = page.locator("text=Set effect").bounding_box()
    assert button["x"] + button["width"] <= PHONE["width"]
    for tab, effect, toast in ((page, "idempotent", "success"), (stale, "read", "error")):
        tab.check(f"[value={up}_pay]")
        tab.select_option("[name=effect][required]", effect)
        tab.click("text=Set effect")
        tab.wait_for_selector(f".toast.{toast}")
    assert stale.is_checked(f"[value={up}_pay]")
    review.select_option(f"[name='effect.{up}_pay']", "read")
    review.click("button:text-is('Save')")
    assert "has become idempotent" in review.inner_text(".toast.error")


def test_a_name_clash_says_to_choose_another_name(server, up):
    admin = server.console()
    group = admin.post("/new/group", data={"version": 0, "name": up, "tools": "*"})
    assert "already has a group of that name. Choose another" in group.text
    form = {"version": 0, "name": "taken", "url": server.url, "auth": "none"}
    assert "There is already a group taken" in admin.post("/new/upstream", data=form).text


def add_notification(page, name, approvers=""):
    page.goto("/new/notice")
    page.fill("[name=name]", name)
    page.fill("[name=webhook]", f"http://127.0.0.1:{free_port()}/hook")
    page.fill("[name=secret]", SIGNING_SECRET)
    page.fill("[name=approvers]", approvers)
    page.click("button:text-is('Save')")
    page.wait_for_selector(".toast")


def test_a_notification_warns_of_a_misspelt_group_and_of_a_taken_name(server, visit, name):
    page = visit(server, "/notices")
    add_notification(page, name, "finanse")
    assert "did you mean finance?" in page.inner_text(".toast.warning")
    assert "group finanse" in page.inner_text("main .banner.wait")
    add_notification(page, name)
    assert f"The notification {name} already exists. Choose another name" in page.inner_text(".toast.error")
    assert page.input_value("[name=secret]") == SIGNING_SECRET


def test_a_test_keeps_an_unsaved_edit_and_a_phone_shows_whose_delivery_it_is(server, visit, name):
    page = visit(server, "/notices", viewport=PHONE)
    add_notification(page, name)
    page.fill("[name=approvers]", "finance")
    page.click("text=Send a test")
    page.wait_for_selector(f"#deliveries a:text-is('{name}')")
    assert page.input_value("[name=approvers]") == "finance"


def test_a_stale_tab_neither_saves_nor_removes_a_notification(server, visit, name):
    page = visit(server, "/notices")
    page.on("dialog", lambda dialog: dialog.accept())
    add_notification(page, name)
    server.console().post("/new/notice", data={"name": name, "version": 1, "events": ["flip"]})
    for count, button in enumerate(("Save", "Remove"), 1):
        page.click(f"button:text-is('{button}')")
        page.wait_for_selector(f":nth-match(.toast.error:has-text('changed by admin'), {count})")
    assert server.inside(lambda: models.Notice.objects.get(name=name).spec["events"]) == ["flip"]

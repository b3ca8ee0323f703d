import html
import re

import pytest

from tests.support.browser import PHONE
from tests.support.dynamic import ask, decide, define, factor, fresh_name, publish, times
from tests.support.server import Toolcrib, ending
from tooling import models

pytestmark = pytest.mark.long

CONFIG = {
    "agents": {"maker": {"groups": ["dynamic"], "project": "shop/eu"}},
}
SHOP = "project:shop/eu"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("dynamic"), CONFIG) as server:
        yield server


@pytest.fixture
def name():
    return fresh_name()


def form(page):
    return {name: html.unescape(value) for name, value in re.findall(r'name="(\w+)" value="([^"]*)"', page.text)}


def test_an_admin_promotes_rolls_back_and_activates(server, visit, name):
    publish(server, "maker", name, 2)
    define(session := server.session("maker"), times(name, 3))
    page = visit(server, f"/dynamic?q={name}")
    page.on("dialog", lambda dialog: dialog.accept())
    page.click(f"td a[href*='{session.id}']")
    page.select_option("#to", label="project shop/eu (replaces the active version)")
    page.click("button:text('Promote')")
    page.wait_for_selector("text=New sessions get version 2")
    assert "* 3" in page.inner_text(".added")
    assert "* 2" in page.inner_text(".removed")
    assert factor(server.session("maker"), name) == 3
    page.click("text=Roll back to version 1")
    page.wait_for_selector("text=New sessions get version 1")
    assert factor(server.session("maker"), name) == 2
    page.click("a:text-is('Version 2')")
    page.click("text=Activate this version")
    page.wait_for_selector("text=New sessions get version 2")
    assert factor(server.session("maker"), name) == 3

    def kinds_of_events():
        found = models.Event.objects.filter(subject=f"tools.{name}", actor="admin")
        return [event.kind for event in found.order_by("id")]

    kinds = server.inside(kinds_of_events)
    assert kinds == ["dynamic.promoted", "dynamic.rolled_back", "dynamic.activated"]


def test_a_stale_repeated_or_unauthorised_action_changes_nothing(server, name):
    for n in (1, 2, 3):
        publish(server, "maker", name, n)
    admin, address = server.console(), f"/dynamic/{SHOP}/{name}"
    fields = form(admin.get(address))
    for role in ("viewer", "operator", "approver"):
        assert "Roll back to" not in server.console(role).get(address).text
        assert server.console(role).post("/dynamic/rollback", data=fields).status_code == 403
    assert [admin.post("/dynamic/rollback", data=fields).status_code for _ in range(2)] == [302, 409]
    assert admin.post("/dynamic/activate", data=fields).status_code == 409
    assert admin.post("/dynamic/activate", data=fields | {"manifest": "man_0"}).status_code == 404
    assert admin.post("/dynamic/promote", data=fields | {"to": " project:default"}).status_code == 422
    assert admin.get("/dynamic/nowhere/nothing").status_code == 404
    assert factor(server.session("maker"), name) == 2


def test_the_approver_sees_the_whole_source_as_text_and_the_diff_against_what_is_active(server, visit, name):
    publish(server, "maker", name, 2)
    long = "x" * 10_000
    source = f"\nimport math  # </pre><script>x()</script>\u202e\n'''{long}\n'''\n{times(name, 3)['source']}"
    define(session := server.session("maker"), times(name, 3, source=source, sample_arguments={"n": 14}))
    held = ask(session, "promote_dynamic_tool", {"name": name, "scope": "project"})
    page = visit(server, f"/inbox/{held['id']}", "approver", viewport=PHONE)
    assert page.text_content(".dynamic-source") == source.replace("\u202e", "U+202E")
    assert page.locator(".py-keyword").all_text_contents() == ["import", "def", "return"]
    assert '"n": 42' in page.inner_text("#arguments")
    assert "* 2" in page.inner_text(".removed")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    publish(server, "maker", name, 7)
    page.reload()
    assert "changed the active version" in page.inner_text("#arguments")
    assert "* 7" in page.inner_text(".removed")
    decide(session, held)
    assert "dynamic-source" in server.console().get(f"/receipts/{held['id']}").text


def accepting(page):
    page.on("dialog", lambda dialog: dialog.accept())
    return page


@pytest.mark.parametrize("scope", ["session", "project", "global"])
def test_a_first_version_is_withdrawn_in_each_scope_and_its_sessions_are_moved_off(server, visit, name, scope):
    if scope == "session":
        define(session := server.session("maker"), times(name, 2))
    else:
        publish(server, "maker", name, 2, scope)
        session = server.session("maker")
    full = {"session": f"session:{session.id}", "project": SHOP, "global": "global"}[scope]
    page = accepting(visit(server, f"/dynamic/{full}/{name}"))
    page.click("button:text-is('Withdraw')")
    page.wait_for_selector(f"#outdated a[href$='{session.id}']")
    assert page.inner_text("h1 .badge") == "withdrawn"
    assert ending(session.call(name, {"n": 1})) == ("refused", "withdrawn")
    assert name not in server.session("maker").tools()
    page.click("text=Move it off this tool")
    page.wait_for_selector("text=Moved 1 session.")
    assert name not in session.tools()
    assert page.locator("#outdated").count() == 0
    assert "withdrew version 1 of" in server.console().get(f"/audit?subject=tools.{name}").text


def test_a_withdrawn_version_stays_refused_until_it_is_itself_activated(server, name):
    first = publish(server, "maker", name, 2)
    admin, address, old = server.console(), f"/dynamic/{SHOP}/{name}", server.session("maker")
    fields = form(admin.get(address))
    assert [admin.post("/dynamic/withdraw", data=fields).status_code for _ in range(2)] == [302, 409]
    assert admin.post("/dynamic/promote", data=fields | {"to": " global"}).status_code == 409
    assert admin.post("/dynamic/move-sessions", data=fields).status_code == 409
    publish(server, "maker", name, 3)
    assert ending(old.call(name, {"n": 1})) == ("refused", "withdrawn")
    assert "Roll back" not in admin.get(address).text
    assert admin.post("/dynamic/activate", data=form(admin.get(f"{address}?manifest={first}"))).status_code == 302
    assert factor(old, name) == 2


def test_sessions_and_their_children_move_off_a_version_that_was_rolled_back(server, visit, name):
    for n in (2, 3):
        publish(server, "maker", name, n)
    child = server.session("maker").child()
    publish(server, "maker", other := fresh_name(), 5)
    page = accepting(visit(server, f"/dynamic/{SHOP}/{name}"))
    page.click("text=Roll back to version 1")
    page.click("text=Move them to version 1")
    page.wait_for_selector("text=Moved 3 sessions.")  # the parent, its child, and the one that made the other tool
    assert factor(child, name) == 2
    assert other not in child.tools()


def test_the_diff_shows_before_a_promotion_replaces_a_version(server, visit, name):
    publish(server, "maker", name, 2, "global")
    publish(server, "maker", name, 3)
    page = visit(server, f"/dynamic/{SHOP}/{name}")
    assert "* 2" in page.inner_text(".card:has-text('to all projects would replace') .removed")


def test_a_disabled_tool_is_not_called_active(server, visit, name):
    publish(server, "maker", name, 2, "global")
    server.apply(tools={name: {"enabled": False}})
    page = visit(server, f"/dynamic?q={name}")
    assert page.inner_text("tr:has(a[href*=global]) .badge") == "disabled"
    page.click("td a[href*=global]")
    page.wait_for_selector("text=It is disabled in")
    assert page.locator(".badge:text-is('active')").count() == 0

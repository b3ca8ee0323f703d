"""Getting a session its tools back, and what the pages say while it lacks them."""

import html
import re

import pytest

from tests.support.dynamic import factor, fresh_name, publish
from tests.support.raw_mcp_client import RawMcpClient
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, stdio_upstream, text, until
from tooling import models, sessions
from tooling.accounts import credentials
from tooling.builtins import dynamic_versions
from tooling.config import apply
from tooling.core.reasons import because

pytestmark = pytest.mark.long

AGENTS = ("paused", "old", "outage", "bulk", "changed", "revoked", "idle")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repair")
    (folder / "up").touch()
    config = {
        "upstreams": {"py": PYTHON_TOOLS, "shop": stdio_upstream(include=["echo", "add"], trust_annotations=True)},
        "checks": {"vpn": {"file": str(folder / "up")}},
        "groups": {"shop": {"checks": ["vpn"]}} | {f"g{n}": {"tools": [f"py_none{n}"]} for n in range(12)},
        "agents": {name: {"groups": ["py", "shop"]} for name in AGENTS},
    }
    with Toolcrib(folder, config) as server:
        yield server


def set_vpn(server, up):
    (server.folder / "up").touch() if up else (server.folder / "up").unlink()
    server.post("/checks/vpn/probe")


def change(server, actor, kind, name, entry):
    server.inside(lambda: len(apply.apply_edits({(kind, name): entry}, actor).changes))
    server.http.get(f"{server.url}/readyz")


def read(server, path, **params):
    page = server.console().get(path, params=params).raise_for_status().text.partition("<main")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def names(client):
    return [tool["name"] for tool in client.result("tools/list")["tools"]]


def test_an_agent_that_connects_while_paused_works_after_resume(server):
    server.post("/pause", {"kind": "agent", "name": "paused"})
    session = server.session("paused")
    assert "py_echo" in session.tools()
    assert ending(session.call("py_echo")) == ("refused", "paused")
    assert "would be refused now. admin paused the agent paused" in read(server, f"/sessions/{session.id}")
    why = read(server, "/why", tool="py_echo", agent="paused")
    assert why.index("would be refused") < why.index("That day")
    server.post("/resume", {"kind": "agent", "name": "paused"})
    assert ending(session.call("py_echo")) == ("succeeded", None)
    assert "It was paused, or a check of it failed" in read(server, "/why", tool="py_echo", agent="paused")


def test_a_stale_resume_does_not_lift_a_later_pause(server):
    what = {"kind": "agent", "name": "paused"}

    def shown(path):
        return re.search(r'name="shown" value="(\w+)"', server.console().get(path).text)[1]

    server.post("/pause", what | {"note": "A drill"})
    stale = shown("/pauses")
    server.post("/pause", what | {"note": "A real leak"})
    refusal = server.console().post("/pauses/resume", data=what | {"shown": stale})
    assert refusal.status_code == 409
    assert "admin paused it again" in refusal.text
    assert server.console().post("/pauses/resume", data=what | {"shown": shown("/agents/paused")}).status_code == 302


def freeze_a_pause(session_id):
    """As the first release did for a session that was opened during a pause."""

    def paused(session):
        catalog = sessions.preview(session)
        reason = because("paused", by="admin", what="the agent old")
        return catalog.followed_by(entry._replace(reason=reason) for entry in catalog.entries)

    sessions.revise(sessions.load(session_id), "refresh", "", paused)


def test_a_pause_that_an_earlier_release_froze_into_a_list_clears_by_itself(server):
    session = server.session("old")
    server.inside(freeze_a_pause, session.id)
    assert server.get(f"/sessions/{session.id}/catalog")["revision"] == 2
    assert "py_echo" in session.tools()


def test_an_agent_that_connects_during_an_outage_can_refresh_itself(server):
    set_vpn(server, False)
    client = RawMcpClient(server, "outage", "modern")
    assert "shop_echo" not in names(client)
    assert "refresh_tool_list" in names(client)
    assert "The check vpn is not passing." in text(client.call("refresh_tool_list"))
    set_vpn(server, True)
    assert "refresh_tool_list" in text(client.call("shop_echo", text="hi"))
    assert "shop_echo" in client.call("refresh_tool_list")["structuredContent"]["added"]
    assert "refresh_tool_list" not in names(client)
    assert text(client.call("shop_echo", text="hi")) == "hi"


def test_reconnecting_refreshes_a_standing_session_only_once_it_was_told_to(server):
    set_vpn(server, False)
    client = RawMcpClient(server, "changed", "modern")
    frozen = names(client)
    set_vpn(server, True)
    client.result("server/discover")
    assert names(client) == frozen
    client.call("shop_echo", text="hi")
    client.result("server/discover")
    assert "shop_echo" in names(client)


def test_the_sessions_that_a_flip_affects_are_found_and_refreshed_together(server, visit):
    set_vpn(server, False)
    parent = server.session("bulk")
    affected = [parent, parent.child(), server.session("bulk")]
    set_vpn(server, True)
    server.session("bulk")
    assert "No such session has drifted" in read(server, "/sessions", agent="bulk", drift="yes", check="other")
    page = visit(server, "/sessions?agent=bulk+&drift=yes&check=vpn", "operator")
    assert page.locator("input[name=session]:checked").count() == 2  # A child drifts only once its parent is refreshed.
    for _ in range(2):
        with page.expect_navigation():
            page.get_by_role("button", name="Refresh the ticked sessions").click()
    page.get_by_text("No such session has drifted").wait_for()
    assert all("shop_echo" in session.tools() for session in affected)


def test_a_shortened_id_works_in_compare_and_as_the_parent(server):
    parent = server.session("changed")
    child, short = parent.child(label="the only child"), f" ses_…{parent.id[-6:]} "
    assert "the only child" in read(server, "/sessions", parent=short)
    assert parent.id in server.console().get(f"/sessions/{child.id}/diff", params={"against": short}).text


def test_a_revoked_keys_session_is_not_shown_as_open(server):
    session = server.session("revoked")
    server.inside(lambda: credentials.revoke(models.Credential.objects.get(agent="revoked").id, "admin"))
    assert "key revoked" in read(server, f"/sessions/{session.id}")
    assert "No session matches" in read(server, "/sessions", agent="revoked", state="open")
    assert "key revoked" in read(server, "/sessions", agent="revoked", state="ended")
    assert session.id not in server.console().get("/tools/py_echo").text


def test_an_end_user_is_found_with_or_without_outer_spaces(server):
    spaced, plain = (server.session("bulk", user=user).id for user in ("kim ", "lee"))
    assert spaced in server.console().get("/sessions", params={"user": "kim "}).text
    assert plain in server.console().get("/sessions", params={"user": "lee "}).text


def test_why_takes_a_pasted_name_and_asks_the_agents_own_catalog(server):
    assert "outage would run" in read(server, "/why", tool="`mcp__toolcrib__py_echo`", agent="outage")
    assert "outage would be refused" in read(server, "/why", tool="search_capabilities", agent="outage")


def test_a_withdrawn_dynamic_tool_is_explained_and_leads_to_its_receipts(server):
    change(server, "admin", "agents", "maker", {"groups": ["dynamic"], "project": "shop"})
    publish(server, "maker", name := fresh_name(), 2)
    factor(server.session("maker"), name)
    for scope in server.inside(lambda: list(models.Tool.objects.filter(name=name).values_list("scope", flat=True))):
        shown = server.inside(lambda scope=scope: dynamic_versions.history(scope, name).last().pk)
        server.console().post("/dynamic/withdraw", data={"scope": scope, "name": name, "shown": shown})
    now = read(server, "/why", tool=name, agent="maker").partition("That day")[0]
    assert "admin withdrew version 1" in now
    assert "Its receipts remain." in read(server, "/search", q=name)


def test_why_names_the_change_that_took_the_tool_away_and_not_a_later_edit(server):
    groups = [f"g{n}" for n in range(12)]
    change(server, "admin", "groups", "g11", {"tools": ["py_echo"]})
    change(server, "admin", "agents", "idle", {"groups": groups})
    change(server, "maria", "groups", "g11", {"tools": ["py_whoami"]})
    change(server, "omar", "groups", "g11", {"tools": ["py_whoami"], "description": "Later."})
    change(server, "omar", "agents", "idle", {"groups": groups, "description": "Later."})
    page = read(server, "/why", tool="py_echo", agent="idle")  # It has had no session.
    assert "would be refused" in page
    assert "maria changed the group g11" in page
    assert '"py_echo"' in page
    assert "omar" not in page


def test_why_names_who_put_the_tool_in_a_rule_and_not_who_added_another(server):
    tools = ["py_none"]
    for actor, tool in (("admin", "py_other"), ("maria", "py_whoami"), ("omar", "py_later")):
        tools.append(tool)
        change(server, actor, "rules", "never", {"tools": tools, "action": "deny"})
    page = read(server, "/why", tool="py_whoami", agent="outage").partition("That day")[0]
    assert "maria changed the rule never" in page
    assert "omar" not in page


def test_replay_judges_an_edited_call_by_what_the_agent_sent(server):
    held = server.session("outage").call("py_refund", {"amount": 90}, wait=0)
    server.post(f"/receipts/{held['id']}/approve", {"arguments": {"amount": 9}})
    draft = server.folder / "draft.toml"
    draft.write_text('[rules.large]\ntools = ["py_refund"]\nwhen = "args.amount > 50"\naction = "deny"\n')
    assert "1 would now be refused" in server.run("apply", draft, "--dry-run").stdout


@pytest.mark.parametrize("actor", ["excluder", "remover"])
def test_why_names_who_excluded_the_tool_or_removed_its_upstream(server, actor):
    name = f"by_{actor}"
    upstream = stdio_upstream(include=["echo"])
    change(server, apply.COMMAND_LINE, "upstreams", name, upstream)
    until(lambda: server.post(f"/upstreams/{name}/sync")["ok"])
    after = upstream | {"exclude": ["echo"]} if actor == "excluder" else None
    change(server, apply.COMMAND_LINE, "upstreams", name, after)
    if after:
        server.post(f"/upstreams/{name}/sync")
    page = read(server, "/why", tool=f"{name}_echo", agent="outage")
    assert "No upstream offers a tool of this name." in page
    assert f"{'changed' if after else 'removed'} the upstream {name}" in page


def test_after_back_a_filter_form_agrees_with_its_list(server, visit):
    page = visit(server, "/sessions?agent=first")
    page.fill("main [name=agent]", "second")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    page.go_back()
    assert page.input_value("main [name=agent]") == "first"


def test_the_buttons_of_the_receipts_page_work_after_an_export(server, visit):
    page = visit(server, "/receipts")
    for button in ("Export CSV", "Export JSON Lines"):
        with page.expect_download():
            page.get_by_role("button", name=button).click()

"""What the pages for sessions and the catalog show, and what a person does to a session there."""

import functools
import html
import json
import re
import sys
from datetime import UTC, datetime

import pytest

from tests.support.server import Toolcrib, stdio_upstream
from tooling import approvals, models

pytestmark = pytest.mark.long

MARKUP = '<img src=x onerror="alert(1)">\u202e'
SCHEMA = {"type": "object"}
ODD = {"name": f"odd/{MARKUP}", "title": MARKUP, "description": MARKUP, "inputSchema": SCHEMA | {"title": MARKUP}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    (folder / "vpn.up").touch()
    (folder / "odd.json").write_text(json.dumps([ODD]))
    many = [{"name": f"t{n:03}", "inputSchema": SCHEMA} for n in range(450)]
    (folder / "many.json").write_text(json.dumps(many))
    config = {
        "upstreams": {
            "desk": stdio_upstream(include=["echo", "write", "fail"], trust_annotations=True),
            "billing": stdio_upstream(include=["add"]),
            "lab": stdio_upstream("--extra", folder / "odd.json", include=["odd*"]),
            "dead": {"command": sys.executable, "args": ["-Sc", f"raise SystemExit({MARKUP!a})"]},
        },
        "checks": {"vpn": {"file": "vpn.up", "grace": 0}},
        "groups": {
            "billing": {"keywords": ["refund"], "checks": ["vpn"]},
            "nothing": {"tools": ["nothing_*"], "description": MARKUP, "keywords": [MARKUP]},
        },
        "agents": {
            "full": {"groups": ["desk", "billing", "dead", "nothing"]},
            "shy": {"groups": ["desk", "billing"], "disclosure": "progressive"},
            "items": {"groups": ["lab"], "description": MARKUP, "project": MARKUP},
        },
        "rules": {"no-fail": {"tools": ["desk_fail"], "action": "deny"}},
    }
    with Toolcrib(folder, config) as server:
        server.person = functools.cache(server.console)
        yield server


def get(server, path, role="viewer", **params):
    answer = server.person(role).get(path, params=params or None)
    assert answer.status_code == 200, path
    return answer.text


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def rows(page, attribute):
    """The rows that carry `data-ATTRIBUTE`, by tool: the attribute's value, and the row."""
    found = re.findall(rf'<tr data-{attribute}="(\w+)">(.*?)</tr>', page, re.S)
    return {tool: (value, row) for value, row in found for tool in re.findall(r'class="name"[^>]*>([^<]+)', row)}


def shifts(page):
    return {tool: kind for tool, (kind, _) in rows(page, "shift").items()}


def shown(page):
    return re.findall(r'name="shown" value="(\w+)"', page)


@pytest.fixture
def vpn(server):
    def turn(up):
        (server.folder / "vpn.up").touch()
        if not up:
            (server.folder / "vpn.up").unlink()
        assert server.person("admin").post("/checks/vpn/probe").status_code == 302

    yield turn
    turn(True)


def test_the_page_gives_the_apis_reason_and_remedy_at_every_revision(server, vpn):
    session = server.session("shy")
    session.post("messages", {"messages": [{"role": "user", "content": "A refund, please."}]})
    vpn(False)
    session.post("refresh")
    codes = set()
    for number in (1, 2, 3):
        on_page = rows(get(server, f"/sessions/{session.id}", revision=number), "reason")
        entries = server.get(f"/sessions/{session.id}/catalog?revision={number}")["entries"]
        assert on_page.keys() == {entry["tool"] for entry in entries}
        for entry in entries:
            code, row = on_page[entry["tool"]]
            assert code == entry["reason"]["code"]
            assert words(row).startswith("shown" if entry["visible"] else "hidden")
            assert entry["reason"]["text"] in words(row)
            assert entry["reason"]["remedy"] in words(row)
            codes.add(code)
    assert codes == {"always_on", "keyword", "not_disclosed", "not_granted", "denied_by_rule", "check_failed"}
    assert "A keyword by agent shy" in words(get(server, f"/sessions/{session.id}", revision=2))
    assert 'href="/rules/no-fail"' in on_page["desk_fail"][1]
    flip = re.search(r'href="(/checks/vpn\?flip=\d+)#(flip-\d+)"', on_page["billing_add"][1])
    assert f'id="{flip[2]}"' in get(server, flip[1])


def test_denied_down_and_empty_differ_and_are_counted(server):
    session = server.session("full")
    page = get(server, f"/sessions/{session.id}")
    groups = {name: words(body) for name, body in re.findall(r'<li data-group="(\w+)">(.*?)</li>', page, re.S)}
    assert rows(page, "reason")["desk_fail"][0] == "denied_by_rule"
    assert "The upstream dead is not answering." in groups["dead"]
    assert "The group nothing holds no tools." in groups["nothing"]
    assert groups["desk"] == "desk 2 of 3"
    assert "refresh_tool_list" in rows(page, "reason")  # because an upstream is down
    assert f"{len(session.reasons())} tools known 6 granted 5 usable 5 shown" in words(page)


def test_filters_narrow_a_sessions_tools(server):
    session = server.session("full")

    def tools(**filters):
        return set(rows(get(server, f"/sessions/{session.id}", **filters), "reason"))

    assert tools(q="DESK ec") == {"desk_echo"}
    assert tools(reason="shown") == set(session.tools())
    assert tools(reason="hidden", group="desk") == tools(reason="denied_by_rule") == {"desk_fail"}
    assert tools(q="no such tool") == set()


def test_a_past_list_is_given_byte_for_byte_and_activating_moves_its_tokens(server):
    session = server.session("shy")
    path = f"/sessions/{session.id}"
    sent = {form: server.api("GET", f"{path}/tools?format={form}", by=session.token) for form in ("mcp", "gemini")}
    assert server.person("operator").post(f"{path}/activate", data={"group": "desk"}).status_code == 302
    assert {"desk_echo", "desk_write"} <= set(session.tools())
    for form, answer in sent.items():
        assert get(server, f"{path}/served", revision=1, format=form, download=1) == answer.text
    assert re.findall(r'<span class="name">(\w+)', get(server, f"{path}/served")) == session.tools()
    (cost, saved), (later_cost, later_saved) = (
        map(int, re.search(r"≈ (\d+) tokens in the list ≈ (\d+) saved", words(get(server, path, revision=n))).groups())
        for n in (1, 2)
    )
    assert cost == (len(sent["mcp"].content) - len('{"tools":}')) // 4
    assert 0 < later_cost - cost == pytest.approx(saved - later_saved, abs=1)
    assert shifts(get(server, f"{path}/diff")) == {"desk_echo": "added", "desk_write": "added"}
    assert shifts(get(server, f"{path}/diff", against=server.session("full").id))["billing_add"] == "removed"


def test_a_refresh_takes_only_the_drift_that_was_shown(server, vpn):
    session, operator = server.session("full"), server.person("operator")
    path = f"/sessions/{session.id}"
    assert not shown(get(server, path, "operator"))
    vpn(False)
    page = get(server, path, "operator")
    assert shifts(page) == {"billing_add": "removed"}
    vpn(True)
    vpn(False)
    assert operator.post(f"{path}/refresh", data={"shown": shown(page)}).status_code == 409
    assert "billing_add" in session.tools()
    assert operator.post(f"{path}/refresh", data={"shown": shown(get(server, f"{path}/drift", "operator"))}).is_redirect
    assert "billing_add" not in session.tools()
    assert "2. Refreshed by operator" in words(get(server, path))
    line = re.findall(r'<rect class="(\w+)" x="([\d.]+)%"', get(server, "/checks/vpn"))
    assert [tone for tone, _ in line[-4:]] == ["good", "bad", "good", "bad"]
    assert line == sorted(line, key=lambda part: float(part[1]))


def test_a_revoked_grant_asks_again_and_ending_cancels_what_waits(server):
    session = server.session("full")
    child, path = session.child(), f"/sessions/{session.id}"
    first = session.call("desk_write", {"key": "a"}, wait=0)
    server.inside(lambda: approvals.approve(first["id"], models.Person.objects.get(username="admin"), for_session=True))
    assert session.call("desk_write", {"key": "b"})["state"] == "succeeded"
    page = get(server, path, "approver")
    assert f"/receipts/{first['id']}" in page
    assert f'href="/sessions/{child.id}"' in page
    assert f'href="{path}"' in get(server, f"/sessions/{child.id}")
    revoke = re.search(r'action="([^"]+/revoke)"', page)[1]
    assert server.person("approver").post(revoke.replace(session.id, child.id)).status_code == 404
    assert server.person("approver").post(revoke).is_redirect
    held = session.call("desk_write", {"key": "c"}, wait=0)
    assert held["state"] == "held"
    assert server.person("operator").post(f"{path}/end").is_redirect
    assert server.receipt(held["id"])["state"] == "cancelled"


def test_sessions_are_filtered_and_paged(server):
    def listed(page):
        return re.findall(r'href="/sessions/(ses_\w+)"', page)

    early = server.session("full", user="pat").id
    moment = datetime.now(UTC).isoformat()
    late = [server.session("shy", user="pat").id for _ in range(51)][::-1]
    assert listed(get(server, "/sessions", user="pat", agent="full")) == [early]
    assert listed(get(server, "/sessions", user="pat", until=moment)) == [early]
    first = get(server, "/sessions", user="pat", since=moment)
    older = html.unescape(re.search(r'href="([^"]+)">Older', first)[1])
    assert listed(first) + listed(get(server, f"/sessions{older}")) == late
    assert f"/sessions/{late[0]}?q=desk_echo" in get(server, "/tools/desk_echo")


def test_a_quarantined_change_is_accepted_only_as_it_was_shown(server):
    def offer(description):
        (server.folder / "odd.json").write_text(json.dumps([ODD, {**ODD, "name": "odd2", "description": description}]))
        server.post("/upstreams/lab/sync")

    def accept(page):
        return server.person("admin").post("/upstreams/lab/accept", data={"shown": shown(page)}).status_code

    offer("Reads.")
    stale = get(server, "/upstreams/lab/changes", "admin")
    offer("Reads a file.")
    assert accept(stale) == 409
    assert accept(get(server, "/upstreams/lab/changes", "admin")) == 302
    offer("Reads a secret file.")
    page = get(server, "/tools/lab_odd2", "admin")
    assert re.search(r"<ins> ?secret ?</ins>", page)
    assert "lab_odd2" not in server.session("items").tools()
    assert accept(page) == 302
    assert "lab_odd2" in server.session("items").tools()
    assert re.search(r"Manifests.*<ins> ?secret ?</ins>", get(server, "/tools/lab_odd2"), re.S)


def test_upstreams_and_agents_text_stays_text(server):
    session = server.session("items", label=MARKUP, user=MARKUP)
    name = next(name for name in session.tools() if "img" in name)
    session.call(MARKUP, {MARKUP: MARKUP})
    session.child(label=MARKUP)
    (server.folder / "odd.json").write_text(json.dumps([ODD | {MARKUP: [MARKUP]}]))
    server.post("/upstreams/lab/sync")
    paths = [f"/sessions/{session.id}{tab}" for tab in ("", "/served", "/diff", "/drift")]
    paths += ["/sessions", "/tools", f"/tools/{name}", "/groups", "/groups/lab", "/groups/nothing", "/agents"]
    paths += ["/agents/items", "/upstreams/dead", "/upstreams/lab", "/upstreams/lab/changes", "/upstreams/lab/review"]
    paths += ["/edit/agent/items", "/edit/group/nothing"]
    paths.append(re.search(r'href="(/edit/tool/[^"]+)"', get(server, f"/tools/{name}", "admin"))[1])
    for path in paths:
        page = get(server, path, "admin")
        assert "<img src=x" not in page, path
        assert "&lt;img src=x" in page, path
    assert "U+202E" in get(server, "/upstreams/lab/changes")


ADMINS = ["/effects", "/new/agent", "/new/upstream", "/edit/agent/full", "/remove/agent/full", "/agents/full/keys"]
ADMINS += ["/checks/vpn/probe", "/upstreams/lab/accept", "/upstreams/lab/review", "/upstreams/lab/sign-in"]


@pytest.mark.parametrize("role", ["viewer", "approver", "operator"])
def test_a_role_is_neither_offered_nor_allowed_what_it_lacks(server, role):
    session = server.session("shy")
    path = f"/sessions/{session.id}"
    barred = ADMINS + [f"{path}/{act}" for act in ("refresh", "activate", "end") if role != "operator"]
    barred += [f"{path}/grants/1/revoke"] * (role == "viewer")
    for act in barred:
        assert server.person(role).post(act, data={"group": "desk"}).status_code == 403, act
    pages = (path, "/agents", "/agents/full", "/upstreams", "/upstreams/lab", "/checks", "/checks/vpn")
    offered = "".join(get(server, page, role) for page in pages)
    assert [act for act in barred if f'"{act}"' in offered] == []
    assert (f'"{path}/activate"' in offered) == ("/pauses/pause" in offered) == (role == "operator")


def test_bad_addresses_are_refused_with_the_cause(server):
    path = f"/sessions/{server.session('full').id}"
    expected = {
        f"{path}?revision=2": "revisions 1 to 1",
        f"{path}?revision={'9' * 5000}": "revisions 1 to 1",
        f"{path}/diff?against=ses_1": "no such session",
        f"{path}/served?format=xml": "Use one of mcp",
        "/sessions?since=tuesday": "Opened from",
        "/sessions?until=9999-12-31T23:59-14:00": "from 1970 to 2999",
        "/checks/vpn?cursor=x": "no such flip",
        **{f"/{kind}s/none": f"no such {kind}" for kind in ("tool", "group", "agent", "check", "upstream")},
    }
    for address, cause in expected.items():
        answer = server.person("viewer").get(address)
        assert answer.status_code in (404, 422), address
        assert cause in answer.text, address


def test_every_tool_of_a_large_catalog_can_be_reached(server):
    many = stdio_upstream("--extra", server.folder / "many.json", include=["t[0-9]*"])
    server.apply(upstreams={"many": many}, agents={"big": {"groups": ["many", "desk"]}})
    path = f"/sessions/{server.session('big').id}"
    page = get(server, path)
    assert rows(page, "reason")["desk_fail"][0] == "denied_by_rule"
    more = path + re.search(r'href="([^"]+)">and 420 more', page)[1]
    found = [*rows(get(server, more), "reason"), *rows(get(server, f"{more}&page=2"), "reason")]
    assert found == [f"many_t{n:03}" for n in range(450)]
    server.apply(upstreams={"many": None}, agents={"big": None})

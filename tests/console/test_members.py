"""A member reaches what is their own and nothing else, on every route that there is."""

import itertools
from types import SimpleNamespace

import pytest

from tests.console.test_auth import CSRF, let_in, login, table
from tests.support import routes
from tests.support.server import PYTHON_TOOLS, Session, Toolcrib, ending

# All that a member is let in to. A new route is refused to them unless it is added here.
PUBLIC = """GET /login /login/sso /login/sso/done  POST /login /logout /oauth/token /oauth/revoke /oauth/register
    /oauth/connect/key  GET /toolcrib.pyz
    /.well-known/oauth-protected-resource /.well-known/oauth-protected-resource/mcp
    /.well-known/oauth-authorization-server /.well-known/oauth-authorization-server/mcp
    * /healthz /readyz /api/ /api/v1/ /api/v1/docs /api/v1/openapi.json"""
PAGES = """GET / /counts /me /me/sessions /me/receipts /account /inbox/news /receipts/{} /receipts/{}/raw /connections
    /oauth/{}/callback /oauth/authorize /oauth/connect  POST /oauth/authorize /oauth/connect
    POST /me/keys /account/password /account/tokens /inbox/{}/decide /receipts/{}/reconcile /receipts/{}/cancel
    /sessions/{}/end /sessions/{}/grants/{}/revoke /keys/{}/revoke /connections/{}/connect /connections/{}/disconnect"""
API = """GET /me /me/connections /tokens /receipts /receipts/{} /sessions /sessions/{} /sessions/{}/grants
    POST /me/password /tokens /receipts/{}/approve /receipts/{}/deny /receipts/{}/cancel /receipts/{}/reconcile
    PUT /me/connections/{}  DELETE /me/connections/{} /sessions/{} /sessions/{}/grants/{} /keys/{} /tokens/{}"""
ALLOWED = {
    "login": {*table((None, PUBLIC), (None, PAGES))},
    "token": {*table((None, PUBLIC)), *(route.replace(" /", " /api/v1/") for route in table((None, API)))},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"it": PYTHON_TOOLS},
        "tools": {"it_hang": {"effect": "write", "deadline": 0.2}},
        "groups": {"prod": {"tools": ["it_whoami"], "people": ["sre"]}, "it": {"exclude": ["it_whoami"]}},
        "agents": {
            "dev": {"groups": ["it", "prod"], "people": ["engineering"], "approvers": ["@self"]},
            "other": {"groups": ["it"]},
        },
        "rules": {
            "own": {"tools": ["it_echo"], "agents": ["dev"], "action": "ask", "approvers": ["@self"]},
            "shared": {"tools": ["it_echo"], "agents": ["other"], "action": "ask"},
        },
    }
    users = {name: ["member", "engineering"] for name in ("alice", "bartholomew", "carol")}
    with Toolcrib(tmp_path_factory.mktemp("members"), config, users=users | {"vera": ["viewer", "engineering"]}) as it:
        yield it


def session_of(server, name, **body):
    key = server.post("/agents/dev/keys", {"user": name, "label": f"key of {name}"}, by=name)
    session = Session(server, server.post("/sessions", body, by=key["token"]))
    session.key = key["id"]
    return session


def held(session, value="x"):
    receipt = session.call("it_echo", {"value": value}, wait=0)
    assert receipt["state"] == "held"
    return receipt["id"]


@pytest.fixture(scope="module")
def others(server):
    """Another person's and a shared key's things, and the text that only they hold."""
    theirs = session_of(server, "bartholomew", label="private-label", user="alice")
    shared = server.session("other", label="private-shared-label", user="alice")
    server.post("/pause", {"kind": "tool", "name": "it_refund", "note": "private-note"})
    receipts = [held(theirs, "private-argument"), held(shared, "private-shared-argument")]
    ids = {"receipts": receipts, "inbox": receipts, "sessions": [theirs.id, shared.id]}
    ids |= {"keys": [theirs.key], "tokens": [theirs.key], "people": ["bartholomew"], "users": ["bartholomew"]}
    ids["config"] = ["1"]  # Its routes take a number.
    private = ["private-", "bartholomew", theirs.key, theirs.id, shared.id, *receipts]
    return SimpleNamespace(ids=ids, private=private, theirs=theirs, receipts=receipts)


def requests_for(route, others):
    """Yield the route's addresses with the others' ids in them, plainly and with filters that ask for their data."""
    method, path = route.split()
    section = path.removeprefix("/api/v1").split("/")[1]
    receipt = others.receipts[0]
    queries = [{}]
    if method == "GET":
        queries += [{"person": "bartholomew"}, {"user": "alice"}, {"row": receipt, "request": receipt, "step": "9"}]
    names = others.ids.get(section, ["dev"]) if "{}" in path else [""]
    for name, query in itertools.product(names, queries):
        yield method.replace("*", "GET"), path.replace("{}", name, 1).replace("{}", "1"), query


@pytest.mark.parametrize("way", ALLOWED)
def test_a_member_gets_nothing_of_anyone_elses_on_any_route(server, others, way):
    held(session_of(server, "alice"))
    headers = {"Cookie": f"toolcrib_csrf={CSRF}", "X-CSRFToken": CSRF}
    headers |= login(server, "alice") if way == "login" else {"Authorization": f"Bearer {server.tokens['alice']}"}
    form = {"choice": "deny", "applied": "yes", "note": "seen", "version": "1"}
    wrong = []
    # The hooks route takes only agents' keys, and refuses with a denial. `test_hooks.py` tries its callers.
    for route in sorted(
        server.inside(routes.found).keys() - {"POST /api/v1/hooks/{}"}, key=lambda route: route == "POST /logout"
    ):
        for method, path, query in requests_for(route, others):
            body = {"applied": True, "note": "seen"} if path.endswith("reconcile") else {}
            sent = {} if method == "GET" else {"json": body} if path.startswith("/api/") else {"data": form}
            answer = server.http.request(method, server.url + path, params=query, headers=headers, **sent)
            if answer.status_code >= 500 or (let_in(answer) and route not in ALLOWED[way]):
                wrong.append((route, answer.status_code))
                break
            asked = path + str(query)
            wrong += [(route, text) for text in others.private if text in answer.text and text not in asked]
            if not let_in(answer):
                break
            if any(text in path for text in others.private) and answer.status_code != 404:
                wrong.append((route, answer.status_code))
    assert not wrong
    assert [server.receipt(id)["state"] for id in others.receipts] == ["held", "held"]
    assert server.get(f"/sessions/{others.theirs.id}")["state"] == "open"


def test_a_members_lists_and_counts_hold_only_their_own(server, others):
    session = session_of(server, "carol", user="bartholomew")
    receipt = held(session)
    [listed] = server.get("/receipts", by="carol")["items"]
    assert (listed["id"], listed["person"], listed["user"]) == (receipt, "carol", "bartholomew")
    assert [row["id"] for row in server.get("/sessions", by="carol")["items"]] == [session.id]
    assert server.get("/sessions?person=bartholomew", by="carol")["items"] == []
    assert [row["id"] for row in server.get("/receipts?person=carol")["items"]] == [receipt]
    assert server.api("POST", "/agents/dev/keys", {"user": "alice"}, by="carol").status_code == 403
    assert server.api("POST", "/agents/other/keys", {"user": "carol"}, by="carol").status_code == 403
    with server.console("carol") as console:
        assert console.get("/").headers["location"] == "/me"
        assert console.get("/counts").json() == {"/me": 1}

    server.post("/users/carol/deactivate")
    assert ending(server.receipt(receipt)) == ("refused", "not_granted")
    assert server.get(f"/sessions/{session.id}")["state"] == "person_deactivated"
    assert server.get("/sessions?person=carol&state=open")["items"] == []


@pytest.mark.parametrize("name", ["alice", "vera"])
def test_a_person_decides_reconciles_and_ends_their_own(server, name, tmp_path):
    session = session_of(server, name)
    write = session.call("it_hang", {"path": str(tmp_path / "calls")}, wait=0)
    with server.console(name) as console:
        assert 'value="approve"' in console.get(write["link"]).text
        console.post(f"/inbox/{write['id']}/decide", data={"choice": "approve", "version": write["version"]})
        assert session.outcome(write)["state"] == "unknown"
        assert all("It was applied" in console.get(page).text for page in ("/me", write["link"]))
        console.post(f"/receipts/{write['id']}/reconcile", data={"applied": "yes", "note": "I looked"})
    assert server.receipt(write["id"])["reconciler"] == name
    assert server.post(f"/receipts/{held(session)}/cancel", by=name)["state"] == "cancelled"
    assert server.api("DELETE", f"/sessions/{session.id}", by=name).status_code == 204
    assert server.api("DELETE", f"/keys/{session.key}", by=name).status_code == 204


def test_anothers_call_or_session_takes_a_role(server, others):
    receipt, session = others.receipts[1], others.theirs.id
    verdict = {"applied": True, "note": "seen"}
    for role, page, route, body in (
        ("operator", f"/inbox/{receipt}/decide", f"POST /receipts/{receipt}/approve", None),
        ("viewer", f"/inbox/{receipt}/decide", f"POST /receipts/{receipt}/deny", None),
        ("viewer", f"/receipts/{receipt}/reconcile", f"POST /receipts/{receipt}/reconcile", verdict),
        ("viewer", f"/sessions/{session}/grants/1/revoke", f"DELETE /sessions/{session}/grants/1", None),
        ("approver", f"/receipts/{receipt}/cancel", f"POST /receipts/{receipt}/cancel", None),
        ("approver", f"/sessions/{session}/end", f"DELETE /sessions/{session}", None),
    ):
        assert server.api(*route.split(), body, by=role).status_code == 403, route
        with server.console(role) as console:
            assert console.post(page).status_code == 403, page


def test_the_inbox_leaves_out_what_only_its_own_person_may_decide(server, others):
    with server.console("approver") as console:
        inbox = console.get("/inbox").text
        assert [id in inbox for id in others.receipts] == [False, True]
        assert console.get("/counts").json()["/inbox"] == 1


def test_exports_and_the_feed_carry_the_person(server, others):
    with server.console() as console:
        assert ',"bartholomew",' in console.get("/receipts.csv?person=bartholomew").text
        assert '"person":"bartholomew"' in console.get(f"/sessions/{others.theirs.id}/evidence").text
    items = server.get("/events?limit=500")["items"]
    assert {item["person"] for item in items if item["session"] == others.theirs.id} == {"bartholomew"}


def test_why_not_explains_a_withheld_group_for_one_person(server, others):
    [now] = server.get("/why?tool=it_whoami&agent=dev&person=bartholomew")["now"]
    assert now["reason"]["code"] == "withheld"
    assert [cause["subject"] for cause in now["causes"]] == ["groups.prod", "users.bartholomew"]
    server.api("PATCH", "/users/vera", {"groups": ["engineering", "sre"]})
    assert server.get("/why?tool=it_whoami&agent=dev&person=vera")["now"][0]["outcome"] != "deny"


def test_ones_own_page_says_which_client_asks_and_why(server):
    session = session_of(server, "alice")
    receipt = held(session, "granted")
    with server.console("alice") as console:
        page = console.get("/me").text
        assert all(text in page for text in ("from key of alice", "by the rule own", "<strong>key of alice</strong>"))
        server.post(f"/receipts/{receipt}/approve", {"for_session": True}, by="alice")
        assert f"/sessions/{session.id}/grants/" in console.get("/me/sessions").text
        console.post(f"/sessions/{session.id}/end")
        assert f"/sessions/{session.id}/grants/" not in console.get("/me/sessions").text

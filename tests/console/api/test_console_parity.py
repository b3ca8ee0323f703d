"""Whatever a person can do in the console, a token can do through the API, and the ledger records the same."""

import json
import re
import uuid

import pytest

from tests.support import routes
from tests.support.admin_api import UPSTREAM_TOKEN
from tests.support.dynamic import fresh_name, publish
from tests.support.home_setup import PASSWORD
from tests.support.server import ROOT
from tooling import models

ENTRY_FORMS = """/new/agent /new/group /new/check /new/rule /new/notice /edit/agent/{} /edit/group/{} /edit/tool/{}
    /edit/check/{} /edit/upstream/{} /rules/{}/edit /remove/agent/{} /remove/group/{} /remove/tool/{} /remove/check/{}
    /remove/upstream/{} /rules/{}/remove /notices/{}/remove /groups/{}/exclude /groups/{}/include /searches/keyword"""
# Each of the console's POST routes, with the API's routes that do the same.
COUNTERPARTS = dict.fromkeys(ENTRY_FORMS.split(), "PUT /config") | {
    "/new/upstream": "PUT /config, POST /upstreams/{}/test",
    "/upstreams/{}/review": "PUT /config, PATCH /tools",
    "/effects": "PATCH /tools",
    "/config/undone/{}/restore": "POST /config/undone/{}/restore",
    "/account/password": "POST /me/password",
    "/account/tokens": "POST /tokens",
    "/me/keys": "POST /agents/{}/keys",
    "/connections/{}/connect": "PUT /me/connections/{}",
    "/connections/{}/disconnect": "DELETE /me/connections/{}",
    "/new/metrics-token": "POST /metrics-tokens",
    "/agents/{}/keys": "POST /agents/{}/keys",
    "/keys/{}/revoke": "DELETE /keys/{}",
    "/new/user": "POST /users",
    "/people/{}/edit": "PATCH /users/{}",
    **{f"/people/{{}}/{do}": f"POST /users/{{}}/{do}" for do in ("activate", "deactivate", "password", "unlock")},
    "/inbox/{}/decide": "POST /receipts/{}/approve, POST /receipts/{}/deny, POST /receipts/{}/always-allow",
    "/receipts/{}/cancel": "POST /receipts/{}/cancel",
    "/receipts/{}/reconcile": "POST /receipts/{}/reconcile",
    "/sessions/refresh": "POST /sessions/refresh",
    "/sessions/{}/refresh": "POST /sessions/{}/refresh",
    "/sessions/{}/activate": "POST /sessions/{}/activate",
    "/sessions/{}/end": "DELETE /sessions/{}",
    "/sessions/{}/grants/{}/revoke": "DELETE /sessions/{}/grants/{}",
    "/upstreams/{}/accept": "POST /upstreams/{}/accept, POST /tools/{}/accept",
    "/upstreams/{}/reject": "POST /tools/{}/reject, POST /upstreams/{}/instructions/reject",
    "/checks/{}/probe": "POST /checks/{}/probe, POST /upstreams/{}/sync",
    **{
        f"/dynamic/{do}": f"POST /dynamic-tools/{{}}/{do}"
        for do in ("promote", "activate", "rollback", "withdraw", "move-sessions")
    },
    "/pauses/pause": "POST /pause",
    "/pauses/resume": "POST /resume",
    "/notices/{}/test": "POST /notices/{}/test",
}
NEEDS_NONE = {
    "/oauth/authorize": "A person consents in a browser. A script takes a personal key.",
    **dict.fromkeys(("/oauth/token", "/oauth/revoke", "/oauth/register"), "Clients call it, and not the console."),
    **dict.fromkeys(("/oauth/connect", "/oauth/connect/key"), "`toolcrib connect` signs its person in with it."),
    "/login": "A token needs no login.",
    "/logout": "A token has no login to end. It is revoked instead.",
    "/upstreams/{}/sign-in": "A person signs in at the provider's page, and only that browser's login may finish.",
}


@pytest.fixture(scope="module")
def served(gateway):
    return gateway.inside(routes.found)


def api_routes(served):
    return {
        route.replace("/api/v1", "") for route, access in served.items() if access == "bearer" or "/hooks/" in route
    }


def test_every_action_of_the_console_has_a_counterpart_or_a_reason(served):
    actions = {route[5:] for route, access in served.items() if access == "page" and route.startswith("POST ")}
    assert actions == COUNTERPARTS.keys() | NEEDS_NONE.keys()
    assert {route for text in COUNTERPARTS.values() for route in text.split(", ")} - api_routes(served) == set()


def test_every_route_of_the_api_is_documented(served):
    cells = re.findall(r"^\| (`[A-Z]+ /[^|]*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    documented = {re.sub(r"\{\w+\}", "{}", route) for cell in cells for route in re.findall(r"`([A-Z]+ /[^`?]*)", cell)}
    assert documented == api_routes(served)


class Door:
    """Takes actions through the console or through the API, and keeps the events that each leaves."""

    def __init__(self, gateway, console):
        self.gateway, self.console, self.events = gateway, console, []

    def act(self, page, form, route, body=None):
        mark = self.gateway.inside(lambda: models.Event.objects.order_by("id").last().id)
        response = self.console.post(page, data=form) if self.console else self.gateway.api(*route.split(), body)
        assert response.status_code < 400, response.text

        def left():
            found = models.Event.objects.filter(id__gt=mark, actor="admin").order_by("id")
            return list(found.values_list("kind", "subject", "session_id", "receipt_id", "data"))

        self.events += self.gateway.inside(left)


def users(gateway, door):
    name = f"u{uuid.uuid4().hex[:8]}"
    person = {"name": name, "role": "approver"}
    door.act("/new/user", person | {"groups": "b a"}, "POST /users", person | {"groups": ["b", "a"]})
    door.act(f"/people/{name}/edit", {"role": "admin", "groups": "a b"}, f"PATCH /users/{name}", {"role": "admin"})
    for do in ("deactivate", "activate", "password", "unlock"):
        door.act(f"/people/{name}/{do}", {}, f"POST /users/{name}/{do}")
    return "user.added user.changed user.changed user.changed user.password user.unlocked"


def keys(gateway, door):
    for page, route in (("/account/tokens", "/tokens"), ("/new/metrics-token", "/metrics-tokens")):
        door.act(page, {"days": "30"}, f"POST {route}", {"days": 30})
    agent = gateway.new_agent("py")
    door.act(f"/agents/{agent}/keys", {}, f"POST /agents/{agent}/keys")
    session = gateway.session(agent)
    session.call("py_write", wait=0)
    key = gateway.get(f"/sessions/{session.id}")["key"]
    door.act(f"/keys/{key}/revoke", {}, f"DELETE /keys/{key}")
    return "key.issued key.issued key.issued key.revoked call.refused"


def tools(gateway, door):
    change = gateway.offer(fresh_name())
    tool, seen = change["tool"], change["version"]
    rejection = {"note": "no"}
    door.act(
        "/upstreams/web/reject",
        rejection | {"shown": seen},
        f"POST /tools/{tool}/reject",
        rejection | {"version": seen},
    )
    seen = gateway.get(f"/tools/{tool}")["quarantined"]["version"]
    door.act("/upstreams/web/accept", {"shown": seen}, f"POST /tools/{tool}/accept", {"version": seen})
    door.act("/effects", {"tool": tool, "effect": "read"}, "PATCH /tools", {"effects": {tool: "read"}})
    return "tool.rejected tool.accepted config.changed"


def connections(gateway, door):
    form = {"test": "", "name": "next", "version": 0, "url": gateway.web_url, "auth": "none"}
    headers = {"Authorization": f"Bearer {UPSTREAM_TOKEN}"}
    form["headers"] = f"Authorization: {headers['Authorization']}"
    door.act("/new/upstream", form, "POST /upstreams/next/test", {"url": gateway.web_url, "headers": headers})
    door.act("/notices/hook/test", {}, "POST /notices/hook/test")
    return "upstream.tested notice.tested"


def dynamic_tools(gateway, door):
    name, scope = fresh_name(), "project:shop/eu"
    _, second = (publish(gateway, "maker", name, factor) for factor in (2, 3))
    gateway.session("maker")  # one to move

    def act(do, form=None, **body):
        last = gateway.get(f"/dynamic-tools/{name}", params={"scope": scope})["last_change"]
        form = {"scope": scope, "name": name, "shown": last, **body, **(form or {})}
        door.act(
            f"/dynamic/{do}", form, f"POST /dynamic-tools/{name}/{do}", {"scope": scope, "last_change": last, **body}
        )

    act("rollback")
    act("move-sessions")
    act("activate", manifest=second)
    act("promote", {"to": " global"}, manifest=second, to="global")
    act("withdraw")
    return "dynamic.rolled_back session.revised dynamic.activated dynamic.promoted dynamic.withdrawn"


def sessions(gateway, door):
    agent = gateway.new_agent()
    session = gateway.session(agent)
    gateway.apply(agents={agent: {"groups": ["py"]}})
    catalog = gateway.get(f"/sessions/{session.id}")["drift"]["catalog"]
    form, body = {"session": f"{session.id} {catalog}"}, {"sessions": {session.id: catalog}}
    door.act("/sessions/refresh", form, "POST /sessions/refresh", body)
    gateway.post(f"/receipts/{session.call('py_write', wait=0)['id']}/approve", {"for_session": True})
    grant = f"/sessions/{session.id}/grants/{gateway.get(f'/sessions/{session.id}/grants')['items'][0]['id']}"
    door.act(f"{grant}/revoke", {}, f"DELETE {grant}")
    held = session.call("py_write", wait=0, key="again")
    form = {"choice": "always", "version": held["version"]}
    door.act(f"/inbox/{held['id']}/decide", form, f"POST /receipts/{held['id']}/always-allow")
    return "session.revised grant.revoked call.approved config.changed"


def without_ids(events):
    """Blank what must differ between two runs: generated names, ids and digests."""
    return re.sub(r'[0-9a-f]{8,}|"grant": \d+', "_", json.dumps(events))


@pytest.mark.parametrize("actions", [users, keys, tools, connections, dynamic_tools, sessions])
def test_a_token_leaves_the_same_events_as_the_console(gateway, actions):
    with gateway.console() as console:
        by_page, by_token = Door(gateway, console), Door(gateway, None)
        kinds = actions(gateway, by_page)
        actions(gateway, by_token)
    assert [event[0] for event in by_token.events] == kinds.split()
    assert without_ids(by_token.events) == without_ids(by_page.events)


def test_ones_own_password_changes_alike_and_wrong_guesses_share_one_count(gateway):
    new, newer = "another long password", "a third long password"
    gateway.post("/me/password", {"old_password": PASSWORD, "new_password": new}, by="viewer")
    with gateway.console("viewer") as console:
        form = {"old_password": new, "new_password": newer, "again": newer}
        assert console.post("/account/password", data=form).status_code == 302
        wrong = {"old_password": "a guess", "new_password": new}
        assert console.post("/account/password", data=wrong | {"again": new}).status_code == 422
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    guesses = [gateway.api("POST", "/me/password", wrong, by="viewer", headers=as_curl_sends_it) for _ in range(4)]
    right = gateway.api("POST", "/me/password", wrong | {"old_password": newer}, by="viewer")
    assert [answer.status_code for answer in (*guesses, right)] == [422, 422, 422, 429, 429]

    def stored_attempts():
        from axes.models import AccessAttempt

        return list(AccessAttempt.objects.values())

    assert "guess" not in str(gateway.inside(stored_attempts))
    assert gateway.get("/users/viewer")["locked_out"]
    assert not gateway.post("/users/viewer/unlock")["locked_out"]
    log = gateway.get("/audit?subject=users.viewer&limit=4")["items"]
    assert [event["kind"] for event in log] == ["user.unlocked", "user.locked_out", "user.password", "user.password"]

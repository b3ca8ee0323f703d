"""Try every route with every role and every kind of credential. The tables come from the design, not from the code."""

import re

import pytest

from tests.support import routes
from tests.support.server import PYTHON_TOOLS, Toolcrib
from tooling import models
from tooling.accounts import credentials

PEOPLE = {"viewer", "approver", "operator", "admin"}
USERS = {*PEOPLE, "member"}
OPERATORS, ADMINS = {"operator", "admin"}, {"admin"}
AGENTS = {"agent's key", "session's token"}
CSRF = "x" * 32


def logins(roles):
    return {f"{role}'s login" for role in roles}


def tokens(roles):
    return {f"{role}'s token" for role in roles}


ANYONE = {*logins(USERS), *tokens(USERS), *AGENTS, "metrics token", "revoked token", "nobody"}


def table(*rows):
    """Each row is who is let in, and their routes: a method, then its paths."""
    return {
        f"{method} {path}": who
        for who, text in rows
        for method, paths in re.findall(r"([A-Z*]+)((?:\s+/\S*)+)", text)
        for path in paths.split()
    }


# A client calls these itself, with no cookie, so they take no CSRF token.
FOR_CLIENTS = table((ANYONE, "POST /oauth/token /oauth/revoke /oauth/register /oauth/connect/key"))
PAGES = FOR_CLIENTS | table(
    (ANYONE, "GET /.well-known/oauth-protected-resource /.well-known/oauth-protected-resource/mcp"),
    (ANYONE, "GET /.well-known/oauth-authorization-server /.well-known/oauth-authorization-server/mcp"),
    (logins(USERS), "GET /oauth/authorize /oauth/connect  POST /oauth/authorize /oauth/connect"),
    (ANYONE, "GET /toolcrib.pyz"),
    (ANYONE, "GET /login /login/sso /login/sso/done  POST /login /logout"),
    (
        logins(PEOPLE),
        """GET /search /why /audit /inbox /inbox/{} /reconcile /pauses /notices /notices/{}
        /receipts /receipts.csv /receipts.jsonl /sessions /sessions/{} /sessions/{}/served
        /sessions/{}/diff /sessions/{}/drift /sessions/{}/timeline /sessions/{}/evidence /tools /tools/{} /upstreams
        /upstreams/{} /upstreams/{}/changes /groups /groups/{} /checks /checks/{} /agents /agents/{} /rules /rules/{}
        /dynamic /dynamic/{}/{} /config /searches""",
    ),
    # Everyone is let in to these for what is their own. `test_members.py` has the roles that another's takes.
    (
        logins(USERS),
        """GET / /counts /me /me/sessions /me/receipts /account /inbox/news /receipts/{} /receipts/{}/raw /connections
        POST /account/password /account/tokens /inbox/{}/decide /receipts/{}/reconcile /receipts/{}/cancel
        /sessions/{}/grants/{}/revoke /sessions/{}/end /connections/{}/connect /connections/{}/disconnect /me/keys""",
    ),
    (
        logins(OPERATORS),
        "POST /pauses/pause /pauses/resume /sessions/{}/refresh /sessions/{}/activate /sessions/refresh",
    ),
    (logins(ADMINS), "GET /oauth/{}/callback"),  # Anyone else needs a sign-in of their own under way.
    (logins(ADMINS | {"member"}), "POST /keys/{}/revoke"),  # A member is told that there is no such key.
    (
        logins(ADMINS),
        """GET /people /people/{} /keys /config.toml
        POST /new/user /new/metrics-token /people/{}/edit /people/{}/activate /people/{}/deactivate /people/{}/password
        /people/{}/unlock /agents/{}/keys /rules/{}/remove /checks/{}/probe /effects /dynamic/promote
        /dynamic/activate /dynamic/rollback /notices/{}/test /notices/{}/remove /upstreams/{}/accept
        /upstreams/{}/reject /groups/{}/exclude /groups/{}/include /dynamic/withdraw /dynamic/move-sessions
        /upstreams/{}/sign-in /config/undone/{}/restore /searches/keyword""",
    ),
    *(
        (logins(ADMINS), f"GET {form} POST {form}")
        for form in (
            "/rules/{}/edit /upstreams/{}/review /new/rule /new/notice /new/agent /new/group /new/check /new/upstream",
            "/edit/agent/{} /edit/group/{} /edit/tool/{} /edit/check/{} /edit/upstream/{}",
            "/remove/agent/{} /remove/group/{} /remove/tool/{} /remove/check/{} /remove/upstream/{}",
        )
    ),
)
API = {
    route.replace(" /", " /api/v1/"): who
    for route, who in table(
        (AGENTS, "GET /sessions/{}/tools"),
        (AGENTS, "POST /sessions /sessions/{}/messages /sessions/{}/search /sessions/{}/calls /sessions/{}/turns"),
        (tokens(PEOPLE), "GET /sessions/{}/catalog /pauses"),
        (tokens(PEOPLE) | AGENTS, "GET /sessions/{}/drift"),
        (tokens(USERS) | AGENTS, "GET /receipts/{}  POST /receipts/{}/cancel  DELETE /sessions/{}"),
        (
            tokens(USERS),
            """GET /me /tokens /receipts /sessions /sessions/{} /sessions/{}/grants /me/connections
            POST /me/password /tokens /receipts/{}/approve /receipts/{}/deny /receipts/{}/reconcile
            PUT /me/connections/{}  DELETE /sessions/{}/grants/{} /me/connections/{}""",
        ),
        (tokens(ADMINS | {"member"}), "DELETE /keys/{} /tokens/{}"),
        (tokens(OPERATORS), "POST /sessions/{}/activate /pause /resume"),
        (tokens(OPERATORS) | AGENTS, "POST /sessions/{}/refresh"),
        (tokens(ADMINS), "POST /upstreams/{}/sync /checks/{}/probe"),
        (
            tokens(PEOPLE),
            """GET /agents /agents/{} /agents/{}/keys /tools /tools/{} /quarantine /upstreams /upstreams/{}
            /checks /checks/{} /checks/{}/flips /groups /groups/{} /rules /rules/{} /dynamic-tools /dynamic-tools/{}
            /dynamic-tools/{}/versions /sessions/{}/revisions /sessions/{}/diff
            /sessions/{}/served /sessions/{}/evidence /why /audit /notices /notices/{} /deliveries
            /searches/missed /searches/preview""",
        ),
        (tokens(OPERATORS), "POST /sessions/refresh"),
        (
            tokens(ADMINS),
            """GET /users /users/{} /approver-groups /keys  PATCH /users/{} /tools
            POST /users /users/{}/activate /users/{}/deactivate /users/{}/password /users/{}/unlock /agents/{}/keys
            /metrics-tokens /tools/{}/accept /tools/{}/reject /upstreams/{}/accept /upstreams/{}/test /notices/{}/test
            /upstreams/{}/instructions/reject
            /dynamic-tools/{}/promote /dynamic-tools/{}/activate /dynamic-tools/{}/rollback /dynamic-tools/{}/withdraw
            /dynamic-tools/{}/move-sessions /receipts/{}/always-allow""",
        ),
        (tokens(PEOPLE), "GET /config/status /events"),
        (tokens(ADMINS), "GET /config  PUT /config  POST /config/undone/{}/restore"),
    ).items()
}
# These have neither `page` nor `Bearer`, so this table is the one statement of their access.
BARE = table(
    (ANYONE, "* /healthz /readyz /api/ /api/v1/ /api/v1/docs /api/v1/openapi.json"),
    (tokens(PEOPLE) | {"metrics token"}, "* /metrics"),
    (AGENTS, "* /mcp /mcp/"),
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"it": PYTHON_TOOLS},
        "agents": {"it": {"groups": ["it"]}},
        "checks": {"it": {"file": __file__}},
        "rules": {"it": {"tools": ["it_echo"], "action": "ask"}},
    }
    with Toolcrib(tmp_path_factory.mktemp("access"), config, users={"it": ["viewer"], "member": ["member"]}) as server:
        yield server


@pytest.fixture(scope="module")
def session(server):
    session = server.session("it")
    session.held = session.call("it_echo", wait=0)["id"]
    return session


@pytest.fixture(scope="module")
def callers(server, session):
    server.inside(lambda: credentials.revoke(models.Person.objects.get(username="it").tokens.get().id, "test"))
    bearers = {f"{role}'s token": server.tokens[role] for role in USERS} | {
        "agent's key": server.key("it"),
        "session's token": session.token,
        "metrics token": server.inside(lambda: credentials.issue("metrics", "", "test")),
        "revoked token": server.tokens["it"],
    }
    callers = {name: {"Authorization": f"Bearer {token}"} for name, token in bearers.items()} | {"nobody": {}}
    return callers | {f"{role}'s login": login(server, role) for role in USERS}


def login(server, role):
    return {"Cookie": f"toolcrib_csrf={CSRF}; toolcrib_login={server.login(role)}"}


def send(server, session, route, headers):
    """A read names things that exist. Anything else names things that do not, so that it changes little."""
    method, path = route.split()
    section = path.removeprefix("/api/v1").split("/")[1]
    real = {"sessions": session.id, "receipts": session.held, "inbox": session.held, "tools": "it_echo", "config": "0"}
    real |= {"edit": "0", "remove": "0"}  # Even an admin is refused the entries here, which run code.
    path = path.replace("{}", real.get(section, "it") if method == "GET" else "0", 1).replace("{}", "0")
    body = None
    if path.startswith("/mcp"):
        method, body = "POST", {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    elif path.startswith("/api/") and method in ("POST", "PUT", "PATCH"):
        body = {"parent": session.id} if path == "/api/v1/sessions" else {}
    headers = {"Cookie": f"toolcrib_csrf={CSRF}", "X-CSRFToken": CSRF} | headers
    return server.http.request(method.replace("*", "GET"), server.url + path, json=body, headers=headers)


def let_in(response):
    return response.status_code not in (401, 403) and not response.headers.get("location", "").startswith("/login?")


def test_every_route_states_its_access_and_is_in_a_table(server):
    expected = dict.fromkeys(PAGES, "page") | dict.fromkeys(API, "bearer") | dict.fromkeys(BARE)
    expected["POST /api/v1/hooks/{}"] = None  # It refuses with a denial and 200. `test_hooks.py` tries its callers.
    assert server.inside(routes.found) == expected


@pytest.mark.parametrize("caller", sorted(ANYONE))
def test_a_caller_is_let_in_exactly_where_the_tables_say(server, session, callers, caller):
    routes, wrong = PAGES | API | BARE, {}
    for route, expected in routes.items():
        headers = callers[caller]
        if route == "POST /logout" and caller in logins(USERS):
            headers = login(server, caller.partition("'")[0])  # one to spare
        response = send(server, session, route, headers)
        if response.status_code >= 500 or response.status_code == 405 or let_in(response) != (caller in expected):
            wrong[route] = response.status_code
    assert not wrong


def test_every_post_needs_the_csrf_token_and_our_origin(server, session, callers):
    for route in (route for route in PAGES if route.startswith("POST") and route not in FOR_CLIENTS):
        for fault in ({"X-CSRFToken": ""}, {"Origin": "https://elsewhere.example"}):
            response = send(server, session, route, callers["admin's login"] | fault)
            assert response.status_code == 403, route
            assert "gone stale" in response.text, route


def test_no_action_can_be_done_by_a_link(server, session, callers):
    for route in (route.replace("POST", "GET") for route in PAGES):
        if route not in PAGES:
            assert send(server, session, route, callers["admin's login"]).status_code == 405, route

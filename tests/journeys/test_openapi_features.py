"""An OpenAPI upstream with the gateway's other features: credentials, approvals, provenance, masking and pauses."""

import base64
import json

import httpx2
import pytest

from tests.support.fakes.oauth_provider import CLIENT_ID, CLIENT_SECRET, oauth_provider
from tests.support.fakes.rest_api import body, description, parameter, rest_api
from tests.support.server import Session, Toolcrib, ending, lines, until
from tooling import models
from tooling.accounts import credentials

pytestmark = pytest.mark.long

TOKEN, KEY = "tok_9fK2mQ7xLp4Zr8Vw1Nb6", "key_Hs5Tq2+Wd8/Yc3Jm7Rb1="
JSON = {"Content-Type": "application/json"}
SEND = {"operationId": "send", "requestBody": body("application/json", {"type": "object"})}
MAIL = description(
    {
        "/boxes/{box}": {"get": {"operationId": "read", "parameters": [parameter("q", "query")]}, "post": SEND},
        "/contacts": {"get": {"operationId": "contacts"}},
    }
)


def add_member(name):
    models.Person.objects.create(username=name, role="member", groups=["team"])
    return credentials.issue("user", name, "test"), credentials.issue_row("agent", "a", "test", user=name)[1]


@pytest.fixture(scope="module")
def served():
    with rest_api(MAIL) as api:
        yield api


@pytest.fixture
def api(served):
    served.requests.clear()
    served.answers.clear()
    return served


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with oauth_provider(tmp_path_factory.mktemp("provider") / "tokens") as provider:
        yield provider


@pytest.fixture(scope="module")
def server(tmp_path_factory, served, provider):
    entry = {"openapi": f"{served.url}/openapi.json", "trust_annotations": True}
    client = {"issuer": provider.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    config = {
        "upstreams": {
            "mail": entry | {"headers": {"Authorization": "Bearer ${TOKEN}"}},
            "keyed": entry | {"url": served.url + "?key=${KEY}"},
            "robot": entry | {"oauth": {"grant": "client_credentials", **client}},
            "signed": entry
            | {"url": served.url, "per_person": True, "sync_as": "dee", "oauth": {"grant": "browser", **client}},
            "own": entry | {"per_person": True, "sync_as": "ann", "headers": {"X-Key": "${person:KEY}"}},
        },
        "tools": {"mail_send": {"targets": ["body.to.address"]}, "mail_contacts": {"trusted_fields": ["address"]}},
        "agents": {"a": {"groups": ["mail", "keyed", "robot", "signed", "own"], "people": ["team"]}},
        "rules": {
            "known": {"tools": ["mail_send"], "when": "call.traced", "action": "allow"},
            "unknown": {"tools": ["mail_send"], "when": "!call.traced", "action": "ask"},
            "others": {"tools": ["robot_*", "own_*"], "action": "allow"},
        },
    }
    with Toolcrib(tmp_path_factory.mktemp("openapi"), config, env={"TOKEN": TOKEN, "KEY": KEY}) as server:
        yield server


def send(session, address, box="out", wait=0):
    return session.call("mail_send", {"box": box, "body": {"to": [{"address": address}]}}, wait=wait)


def member(server, name):
    """Add a member, and return a function that opens a session of theirs."""
    server.tokens[name], key = server.inside(add_member, name)
    return lambda: Session(server, server.post("/sessions", {}, by=key))


def test_a_refused_access_token_is_renewed_and_the_write_is_taken_once(server, api, provider):
    api.answers.append((401, {"WWW-Authenticate": 'Bearer error="invalid_token"'}, b""))
    assert server.session("a").call("robot_send", {"box": "1", "body": {"n": 1}})["state"] == "succeeded"
    refused, taken = api.requests
    assert taken.headers["Authorization"] == f"Bearer {lines(provider.tokens)[-1]}" != refused.headers["Authorization"]
    assert json.loads(taken.body) == {"n": 1}


def test_a_401_without_a_challenge_renews_the_token_too(server, api):
    api.answers.append((401, JSON, b'{"message": "expired"}'))
    assert server.session("a").call("robot_read", {"box": "1"})["state"] == "succeeded"
    assert len({request.headers["Authorization"] for request in api.requests}) == 2


def test_a_403_fails_with_the_apis_message(server, api):
    api.answers.append((403, JSON, b'{"message": "not your box"}'))
    receipt = server.session("a").call("robot_send", {"box": "2", "body": {}})
    assert (receipt["state"], len(api.requests)) == ("failed", 1)
    assert "not your box" in receipt["error"]["message"]


def test_each_person_calls_with_their_own_key(server, api):
    sessions = {name: member(server, name) for name in ("ann", "bob", "cy")}
    for name in ("ann", "bob"):
        assert server.api("PUT", "/me/connections/own", {"secrets": {"KEY": TOKEN[::-1] + name}}, by=name).is_success
    until(lambda: "own_read" in sessions["ann"]().tools())
    api.answers.append((200, JSON, json.dumps({"key": TOKEN[::-1] + "ann"}).encode()))
    ann, bob, cy = (session().call("own_read", {"box": "1"}) for session in sessions.values())
    assert [request.headers["X-Key"][-3:] for request in api.requests] == ["ann", "bob"]
    assert (ann["state"], bob["state"], ending(cy)) == ("succeeded", "succeeded", ("refused", "sign_in_needed"))
    assert TOKEN[::-1] not in json.dumps(ann)
    api.answers.append((401, {}, b""))
    assert ending(sessions["bob"]().call("own_send", {"box": "1", "body": {}}))[1] == "sign_in_needed"


def test_a_person_signs_in_to_an_api_that_does_not_name_its_provider(server, api, provider):
    session = member(server, "dee")
    with server.console("dee") as console:
        started = console.post("/connections/signed/connect", data={"oauth": "yes"}, headers={"HX-Request": "true"})
        assert "HX-Redirect" in started.headers, started.text[-3000:]
        assert console.get(httpx2.get(started.headers["HX-Redirect"]).headers["Location"]).status_code == 302
    until(lambda: "signed_read" in session().tools())
    assert session().call("signed_read", {"box": "1"})["state"] == "succeeded"
    (request,) = api.requests  # Signing in sent the API no MCP request.
    assert request.headers["Authorization"] == f"Bearer {lines(provider.tokens)[-1]}"


def test_an_approvers_edit_is_what_is_sent_and_must_stay_a_value(server, api):
    session = server.session("a")
    assert ending(send(session, "eve@example.com", box="..")) == ("refused", "invalid_arguments")
    held = send(session, "eve@example.com")
    assert (held["state"], api.requests) == ("held", [])
    edited = {"box": "drafts", "body": {"to": []}}
    bad = server.api("POST", f"/receipts/{held['id']}/approve", {"arguments": edited | {"box": "../admin"}})
    assert bad.is_client_error and "segment" in bad.text, bad.text
    server.post(f"/receipts/{held['id']}/approve", {"arguments": edited})
    assert session.outcome(held)["state"] == "succeeded"
    assert [(request.target, json.loads(request.body)) for request in api.requests] == [("/boxes/drafts", {"to": []})]


@pytest.mark.parametrize("headers", [JSON, JSON | {"X-Total-Count": "1"}])
def test_a_target_inside_the_body_is_traced_to_a_trusted_field_of_a_list(server, api, headers):
    session = server.session("a")
    assert send(session, "ann@example.com")["state"] == "held"
    api.answers.append((200, headers, b'[{"address": "ann@example.com", "note": "eve@example.com"}]'))
    session.call("mail_contacts")
    assert send(session, "ann@example.com", box="sent", wait=20)["state"] == "succeeded"
    assert send(session, "eve@example.com")["state"] == "held"


@pytest.mark.parametrize("status", [200, 400, 500])
@pytest.mark.parametrize("media_type", ["application/json", "text/plain", "application/octet-stream"])
def test_a_secret_that_the_api_echoes_is_masked(server, api, status, media_type):
    session = server.session("a")
    session.call("keyed_read", {"box": "1"})
    echo = json.dumps({"token": TOKEN, "key": KEY, "url": api.requests[0].target})
    headers = {"Content-Type": media_type, "Link": f"<{api.requests[0].target}>"}
    api.answers += [(status, headers, echo.encode())] * 3
    receipt = session.call("keyed_read", {"box": "1"})
    seen = json.dumps([receipt, server.receipt(receipt["id"])]) + server.log
    for block in (receipt["result"] or {}).get("content", ()):
        seen += base64.b64decode(block.get("resource", {}).get("blob", "")).decode()
    assert "token" in seen and TOKEN not in seen and "Hs5Tq2" not in seen, receipt


def test_a_key_in_the_url_arrives_whole(server, api):
    server.session("a").call("keyed_read", {"box": "1", "q": "x"})
    assert api.requests[0].target == f"/boxes/1?key={KEY}&q=x"


def test_a_pause_of_writes_leaves_reads_and_a_pause_of_the_upstream_stops_all(server, api):
    session = server.session("a")
    held = send(session, "eve@example.com")
    for pause, read in (({"kind": "writes"}, "succeeded"), ({"kind": "upstream", "name": "mail"}, "refused")):
        server.post("/pause", pause)
        try:
            assert ending(send(session, "bob@example.com")) == ("refused", "paused")
            assert session.call("mail_read", {"box": "1"})["state"] == read
        finally:
            server.post("/resume", pause)
    assert session.outcome(held)["state"] == "cancelled"
    assert [request.method for request in api.requests] == ["GET"]

"""People's own credentials for upstreams, through a real server and mock upstreams that log who called."""

import itertools
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from tests.support.browser import PHONE
from tests.support.cluster import cluster
from tests.support.fakes.mcp_server import http_upstream
from tests.support.fakes.oauth_provider import oauth_provider
from tests.support.raw_mcp_client import BOTH_ERAS, RawMcpClient
from tests.support.server import Session, Toolcrib, ending, lines, stdio_upstream, text, until
from tooling import models
from tooling.accounts import credentials
from tooling.config import snapshot_store
from tooling.core.config_schema import UpstreamSpec
from tooling.runtime import secret_values

pytestmark = pytest.mark.long

PASTED = {"per_person": True, "headers": {"Authorization": "Bearer ${person:TOKEN}"}}
REFUSED = ("refused", "sign_in_needed")
OPENS_LINKS = {"elicitation": {"url": {}}}
_numbers = itertools.count()


def add_member(name):
    models.Person.objects.create(username=name, role="member", groups=["team"])
    return credentials.issue("user", name, "test"), credentials.issue_row("agent", "dev", "test", user=name)[1]


def config(upstreams):
    return {
        "upstreams": upstreams,
        "tools": {"hub_task": {"effect": "read"}},  # A write that was sent cannot be cancelled.
        "agents": {"dev": {"groups": [*upstreams, "code"], "people": ["team"], "hold": 5}},
        "rules": {
            "all": {"action": "allow"},
            "adding": {"tools": ["*_add"], "action": "ask"},
        },
    }


class World(SimpleNamespace):
    def token(self):
        """A new token that the upstreams take."""
        token = secrets.token_hex(12)
        with self.tokens.open("a") as valid:
            valid.write(token + "\n")
        return token

    def expire(self, token):
        self.tokens.write_text(self.tokens.read_text().replace(token, ""))

    def person(self):
        name = f"person{next(_numbers)}"
        self.server.tokens[name], key = self.server.inside(add_member, name)
        return SimpleNamespace(
            name=name, key=key, session=Session(self.server, self.server.post("/sessions", {}, by=key))
        )

    def put(self, name, upstream, value):
        return self.server.api("PUT", f"/me/connections/{upstream}", {"secrets": {"TOKEN": value}}, by=name)

    def connect(self, name, upstream):
        token = self.token()
        response = self.put(name, upstream, token)
        assert response.status_code == 200, response.text
        return token

    def state(self, name, upstream):
        items = self.server.get("/me/connections", by=name)["items"]
        return next(item["state"] for item in items if item["upstream"] == upstream)

    def requests(self):
        return [json.loads(line) for line in lines(self.log)]

    def sync(self, upstream):
        self.server.post(f"/upstreams/{upstream}/sync")
        return self.server.get(f"/upstreams/{upstream}")

    def provider_callback(self, console):
        """Start a sign-in, consent, and return the address to which the provider sends the browser back."""
        started = console.post("/connections/signed/connect", data={"oauth": "yes"}, headers={"HX-Request": "true"})
        return httpx2.get(started.headers["HX-Redirect"]).headers["Location"]

    def sign_in(self, name):
        with self.server.console(name) as console:
            assert console.get(self.provider_callback(console)).status_code == 302


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    world = World(tokens=folder / "tokens", log=folder / "access.log")
    with ExitStack() as stack:
        world.provider = stack.enter_context(oauth_provider(world.tokens))
        flags = "--token", f"@{world.tokens}", "--access-log", world.log
        world.url = stack.enter_context(http_upstream(*flags, "--issuer", world.provider.issuer))
        world.old_url = stack.enter_context(http_upstream(*flags, "--era", "handshake"))
        upstreams = {
            "hub": {"url": world.url, **PASTED},
            "old": {"url": world.old_url, "isolation": "shared", **PASTED},
            "local": stdio_upstream(per_person=True, isolation="shared", env={"TOKEN": "${person:TOKEN}"}),
            "signed": {"url": world.url, "per_person": True, "oauth": {"grant": "browser"}},
        }
        world.server = stack.enter_context(Toolcrib(folder, config(upstreams), users={"second": ["admin"]}))
        assert world.server.get("/upstreams/hub")["state"] == "sign_in_needed"
        world.admin_tokens = {name: world.connect("admin", name) for name in ("hub", "old", "local")}
        world.sign_in("admin")
        yield world


def sent_token(session, upstream):
    return json.loads(text(session.call(f"{upstream}_headers", {"backwards": True})["result"])[::-1])[
        "authorization"
    ].removeprefix("Bearer ")


def test_a_call_is_refused_until_its_person_connects_and_again_once_they_disconnect(world):
    alice, server = world.person(), world.server
    assert "hub_add" in alice.session.tools()
    refused = alice.session.call("hub_add", {"a": 1, "b": 2}, wait=0)  # A rule would hold it.
    assert ending(refused) == REFUSED
    assert f"{server.url}/connections?upstream=hub&for={alice.name}" in refused["error"]["message"]

    generation, token = server.inside(snapshot_store.generation), world.token()
    assert world.put(alice.name, "hub", f"  {token}\r\n").json()["state"] == "connected"
    assert sent_token(alice.session, "hub") == token
    assert server.api("DELETE", "/me/connections/hub", by=alice.name).status_code == 204
    assert ending(alice.session.call("hub_headers")) == REFUSED
    assert server.inside(snapshot_store.generation) == generation


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"headers": PASTED["headers"]}, "needs per_person"),
        ({"sync_as": "alice"}, "needs per_person"),
        ({"per_person": True}, "per_person needs"),
        (PASTED | {"url": "https://hub.example/${person:TOKEN}"}, "only in headers or env"),
        ({"per_person": True, "headers": {"X-Key": "${person:my-key}"}}, "letters, digits"),
    ],
)
def test_an_entry_that_misuses_personal_credentials_is_refused(entry, fault):
    with pytest.raises(ValueError, match=fault):
        UpstreamSpec.model_validate({"url": "https://hub.example/mcp"} | entry)


def test_a_personal_reference_does_not_make_an_entry_host_only():
    assert not UpstreamSpec(url="https://hub.example/mcp", **PASTED).host_only


def test_a_held_call_is_refused_if_its_person_has_since_disconnected(world):
    alice, server = world.person(), world.server
    world.connect(alice.name, "hub")
    held = alice.session.call("hub_add", {"a": 1, "b": 2}, wait=0)
    server.api("DELETE", "/me/connections/hub", by=alice.name)
    server.post(f"/receipts/{held['id']}/approve", {})
    assert ending(alice.session.outcome(held)) == REFUSED


def test_a_shared_key_is_refused(world):
    refused = world.server.session("dev").call("hub_headers")
    assert ending(refused) == REFUSED
    assert "key is shared" in refused["error"]["message"]


@pytest.mark.parametrize("value", ["", " \n", "two\nlines", "caf\u00e9", "nul\0", "x" * 9000], ids=range(6))
def test_a_value_that_cannot_be_a_header_is_refused_and_the_earlier_one_stays(world, value):
    response = world.put("admin", "hub", value)
    assert response.status_code == 422
    assert "TOKEN" in response.json()["detail"]
    assert world.state("admin", "hub") == "connected"


def test_people_share_no_mcp_session_and_no_process_of_a_shared_upstream(world):
    people = [world.person(), world.person()]
    for person in people:
        token, variable = world.connect(person.name, "old"), world.connect(person.name, "local")
        assert sent_token(person.session, "old") == token
        assert text(person.session.call("local_env", {"name": "TOKEN", "backwards": True})["result"])[::-1] == variable
        again = Session(world.server, world.server.post("/sessions", {}, by=person.key))
        for tool in ("old_counter", "local_counter"):
            assert [text(session.call(tool)["result"]) for session in (person.session, again)] == ["1", "2"]
    by_session = {(request["session"], request["token"]) for request in world.requests() if request["session"]}
    assert len(by_session) == len(dict(by_session)) >= 3


def test_resources_prompts_completions_and_polls_go_out_as_the_person(world):
    alice = world.person()
    client = RawMcpClient(world.server, alice.key, "modern")
    assert client.result("resources/list")["resources"] == []
    assert "/connections?upstream=hub" in client.error("resources/read", uri="note://one")["message"]
    assert "/connections?upstream=hub" in client.error("prompts/get", name="hub_greet")["message"]

    token, start = world.connect(alice.name, "hub"), len(world.requests())
    client.result("resources/read", uri="note://one")
    client.result("prompts/get", name="hub_greet", arguments={"who": "me"})
    client.result("completion/complete", ref={"type": "ref/prompt", "name": "hub_greet"}, argument={})
    assert alice.session.call("hub_task")["state"] == "succeeded"
    methods = {"resources/list", "resources/read", "prompts/get", "completion/complete", "tools/call", "tasks/get"}
    sent = {(each["method"], each["token"]) for each in world.requests()[start:] if each["method"] in methods}
    assert sent == {(method, f"Bearer {token}") for method in methods}


@pytest.mark.parametrize("upstream", ["hub", "old"])
def test_an_expired_token_refuses_only_its_person(world, upstream):
    alice = world.person()
    token = world.connect(alice.name, upstream)
    assert sent_token(alice.session, upstream) == token
    world.expire(token)
    assert ending(alice.session.call(f"{upstream}_write", {"key": "a"})) == REFUSED
    assert world.state(alice.name, upstream) == "rejected"
    assert ending(alice.session.call(f"{upstream}_add", {"a": 1, "b": 2}, wait=0)) == REFUSED
    assert world.server.get(f"/upstreams/{upstream}")["state"] == "up"
    world.put(alice.name, upstream, "wrong-from-the-start")
    assert ending(alice.session.call(f"{upstream}_write", {"key": "a"})) == REFUSED
    token = world.connect(alice.name, upstream)
    assert sent_token(alice.session, upstream) == token


def test_the_list_is_kept_when_the_syncing_admins_token_expires(world):
    alice, server = world.person(), world.server
    token = world.connect(alice.name, "hub")
    world.expire(world.admin_tokens["hub"])
    assert world.sync("hub")["state"] == "up"
    assert sent_token(alice.session, "hub") == token
    assert "last list of tools is kept" in server.console().get("/upstreams/hub").text

    second = world.connect("second", "hub")
    assert "last list of tools is kept" not in server.console().get("/upstreams/hub").text
    listers = {each["token"] for each in world.requests() if each.get("method") == "tools/list"}
    assert f"Bearer {second}" in listers
    assert f"Bearer {token}" not in listers
    world.connect("admin", "hub")


def test_a_persons_token_is_masked_in_their_calls_and_is_stored_encrypted(world):
    alice, server = world.person(), world.server
    token = world.connect(alice.name, "hub")
    own = alice.session.call("hub_echo", {"text": f"mine is {token}"})
    assert text(server.receipt(own["id"])["result"]) == "mine is [redacted]"
    assert token not in json.dumps(server.receipt(own["id"])) + server.log
    stored = server.inside(
        lambda: [bytes(row.secrets).hex() for row in models.connections.PersonalConnection.objects.all()]
    )
    assert stored
    assert token.encode().hex() not in "".join(stored)

    # The redactor has let it go, so in another person's call it is text like any other.
    bob = world.person()
    world.connect(bob.name, "hub")
    assert token in text(server.receipt(bob.session.call("hub_echo", {"text": token})["id"])["result"])


def test_a_persons_token_reaches_neither_a_script_nor_its_later_calls(world):
    alice, server = world.person(), world.server
    token = world.connect(alice.name, "local")
    world.connect(alice.name, "hub")
    code = """
token = call_tool("local_env", {"name": "TOKEN"})
call_tool("hub_add", {"a": 1, "b": 2})
call_tool("hub_echo", {"text": token})
"""
    script = alice.session.call("execute_code", {"code": code}, wait=0)
    (held,) = server.held(session=alice.session.id)  # The script is parked meanwhile.
    server.post(f"/receipts/{held['id']}/approve", {})
    assert json.loads(text(alice.session.outcome(script)["result"])) == {"result": "[redacted]"}
    made = server.get("/receipts", params={"session": alice.session.id})["items"]
    assert len(made) == 4
    assert token not in json.dumps([server.receipt(receipt["id"]) for receipt in made])


def test_an_approvers_edit_keeps_a_persons_token_masked(world):
    alice, server = world.person(), world.server
    token = world.connect(alice.name, "hub")
    held = alice.session.call("hub_add", {"a": 1, "b": 2, "note": f"mine is {token}"}, wait=0)
    world.connect(alice.name, "hub")
    edited = {"a": 1, "b": 3, "note": "mine is [redacted]"}
    assert server.post(f"/receipts/{held['id']}/approve", {"arguments": edited})["arguments"] == edited
    alice.session.outcome(held)
    assert token not in json.dumps(server.receipt(held["id"]))


def test_a_prompt_gives_the_link_once_the_token_has_expired(world):
    alice = world.person()
    world.expire(world.connect(alice.name, "hub"))
    error = RawMcpClient(world.server, alice.key, "modern").error("prompts/get", name="hub_greet")
    assert "/connections?upstream=hub" in error["message"]


@pytest.mark.long
def test_a_listening_client_is_told_that_connecting_changed_its_prompts(world):
    alice = world.person()
    with RawMcpClient(world.server, alice.key, "modern").listening(promptsListChanged=True) as messages:
        world.connect(alice.name, "hub")
        assert next(messages)["method"] == "notifications/prompts/list_changed"


@pytest.mark.parametrize("status", [400, 429])
def test_a_status_that_only_the_syncing_admin_gets_keeps_the_upstream_up(world, status):
    world.put("admin", "old", f"answer-with-{status}")
    try:
        assert world.sync("old")["state"] == "up"
        assert "last list of tools is kept" in world.server.console().get("/upstreams/old").text
    finally:
        world.connect("admin", "old")


def test_a_provider_that_fails_the_syncing_admin_keeps_the_upstream_up(world, monkeypatch):
    world.sign_in("admin")
    world.expire(lines(world.tokens)[-1])
    with monkeypatch.context() as patch:
        patch.setattr(world.provider.RequestHandlerClass, "do_POST", lambda handler: handler.respond(500, {}))
        assert world.sync("signed")["state"] == "up"
        assert "No access token" in world.server.console().get("/upstreams/signed").text
    world.sign_in("admin")


def test_the_form_warns_that_a_new_address_deletes_everyones_credentials(world):
    assert "Changing it deletes everyone" in world.server.console().get("/edit/upstream/hub").text


def test_an_upstreams_rotated_oauth_tokens_are_let_go(world):
    def rotate():
        for number in range(3):
            secret_values.oauth_tokens.replace("record", frozenset({f"rotated-{number}"}))
        return secret_values.redactor(snapshot_store.get_fresh()).text("rotated-0 rotated-1 rotated-2")

    assert world.server.inside(rotate) == "rotated-0 [redacted] [redacted]"


@pytest.mark.parametrize("era", BOTH_ERAS)
def test_a_client_that_opens_no_links_gets_the_link_as_text(world, era):
    result = RawMcpClient(world.server, world.person().key, era, {"elicitation": {}}).call("hub_headers")
    assert result["isError"]
    assert "/connections?upstream=hub" in text(result)


def test_a_handshake_client_gets_a_url_elicitation(world):
    client = RawMcpClient(world.server, world.person().key, "handshake", OPENS_LINKS)
    error = client.error("tools/call", name="hub_headers")
    (elicitation,) = error["data"]["elicitations"]
    assert (error["code"], elicitation["mode"]) == (-32042, "url")
    assert elicitation["url"] in error["message"]


def test_a_modern_client_gets_a_url_elicitation_and_its_retry_runs_the_call(world):
    alice = world.person()
    client = RawMcpClient(world.server, alice.key, "modern", OPENS_LINKS)
    call = {
        "name": "hub_headers",
        "arguments": {"backwards": True},
        "_meta": {"claudecode/toolUseId": "toolu_0123456789abcdef"},
    }
    asked = client.result("tools/call", **call)
    ((key, question),) = asked["inputRequests"].items()

    def retry(action):
        answers = {key: {"action": action}}
        return client.result("tools/call", **call, requestState=asked["requestState"], inputResponses=answers)

    assert question["params"]["url"] in text(retry("decline"))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(retry, "accept")
        token = world.connect(alice.name, "hub")
        assert token in text(waiting.result())[::-1]


def test_each_person_signs_in_by_oauth_and_nothing_forwarded_binds_another(world):
    alice, bob, server = world.person(), world.person(), world.server
    with server.console(alice.name) as hers, server.console(bob.name) as his:
        assert his.get(f"/connections?upstream=signed&for={alice.name}").status_code == 403
        callback = world.provider_callback(hers)
        assert his.get(callback).status_code == 403
        world.provider_callback(his)
        assert his.get(callback).status_code == 422
    assert world.state(bob.name, "signed") == world.state(alice.name, "signed") == "not_connected"

    for person in (bob, alice):
        world.sign_in(person.name)
        person.token = lines(world.tokens)[-1]
    assert [sent_token(person.session, "signed") for person in (alice, bob)] == [alice.token, bob.token]

    world.expire(alice.token)
    refreshed = alice.session.call("signed_headers")
    assert json.loads(text(refreshed["result"]))["authorization"] == "Bearer [redacted]"
    assert sent_token(alice.session, "signed") == lines(world.tokens)[-1]
    echoed = alice.session.call("signed_echo", {"text": lines(world.tokens)[-1]})
    assert lines(world.tokens)[-1] not in json.dumps(server.receipt(echoed["id"]))
    world.expire(bob.token)  # The provider keeps only the newest refresh token, which is hers.
    assert ending(bob.session.call("signed_write", {"key": "a"})) == REFUSED

    def records():
        return server.inside(lambda: models.Secret.objects.filter(name__contains="/tokens/").count())

    before = records()
    server.api("DELETE", "/me/connections/signed", by=alice.name)
    assert records() == before - 1


@pytest.mark.long
def test_a_cancellation_goes_out_as_the_person(world):
    alice = world.person()
    token = world.connect(alice.name, "hub")
    running = alice.session.call("hub_task", {"seconds": 60}, wait=0)
    until(
        lambda: any(
            each["method"] == "tasks/get" and token in each["token"] for each in world.requests() if "method" in each
        )
    )
    world.server.post(f"/receipts/{running['id']}/cancel", {})
    (cancelled,) = until(lambda: [each for each in world.requests() if each.get("method") == "tasks/cancel"])
    assert cancelled["token"] == f"Bearer {token}"


@pytest.mark.long
def test_disconnecting_ends_the_persons_process(world):
    alice = world.person()
    world.connect(alice.name, "local")
    process = Path("/proc", str(json.loads(text(alice.session.call("local_inspect")["result"]))["pid"]))
    assert process.exists()
    world.server.api("DELETE", "/me/connections/local", by=alice.name)
    until(lambda: not process.exists())


@pytest.mark.long
def test_credentials_do_not_follow_an_upstream_to_a_new_address(world):
    server, entry = world.server, {"url": world.url, **PASTED}
    server.apply(upstreams={"moving": entry})
    for change in ({**entry, "url": world.old_url}, None):
        token = world.connect("admin", "moving")
        server.apply(upstreams={"moving": change})
        start = len(world.requests())
        server.apply(upstreams={"moving": entry})
        world.sync("moving")
        assert world.state("admin", "moving") == "not_connected"
        assert token not in json.dumps(world.requests()[start:])
    server.apply(upstreams={"moving": None})


@pytest.mark.long
def test_sync_as_names_whose_connection_lists_the_tools(world):
    alice, server = world.person(), world.server
    server.apply(upstreams={"named": {"url": world.url, "sync_as": alice.name, **PASTED}})
    world.connect("admin", "named")
    assert world.sync("named")["state"] == "sign_in_needed"
    world.connect(alice.name, "named")
    assert server.get("/upstreams/named")["state"] == "up"
    server.inside(lambda name: models.Person.objects.filter(username=name).update(is_active=False), alice.name)
    assert world.sync("named")["state"] == "up"
    assert "last list of tools is kept" in server.console().get("/upstreams/named").text
    server.apply(upstreams={"named": None})


@pytest.mark.long
def test_export_doctor_and_the_connection_test_cope(world):
    server = world.server
    assert "Bearer ${person:TOKEN}" in server.run("export").stdout
    report = server.run("doctor", check=False).stdout
    assert all(
        "It offers" in line for line in report.splitlines() if "upstream old" in line or "upstream local" in line
    )
    assert "upstream local" in report
    tried = server.post("/upstreams/tried/test", {"url": world.url, "headers": PASTED["headers"]})
    assert tried["sign_in_needed"]


@pytest.mark.long
def test_the_page_connects_and_disconnects_in_a_browser(world, visit):
    alice = world.person()
    page = visit(world.server, f"/connections?upstream=hub&for={alice.name}", alice.name, viewport=PHONE)
    hub, token = page.locator("[data-connection=hub]"), world.token()
    hub.get_by_label("TOKEN").fill(token)
    hub.get_by_role("button", name="Connect", exact=True).click()
    page.get_by_text("Connected to hub").wait_for()
    assert sent_token(alice.session, "hub") == token
    assert token not in page.content()
    page.get_by_role("button", name="Sign in").click()
    page.get_by_text("Connected to signed").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    hub.get_by_role("button", name="Disconnect").click()
    page.get_by_text("Disconnected from hub").wait_for()
    assert ending(alice.session.call("hub_headers")) == REFUSED


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("era", ["handshake", "modern"])
def test_fifty_people_call_one_shared_upstream_at_once_on_two_processes(tmp_path, era):
    world = World(tokens=tmp_path / "tokens", log=tmp_path / "access.log")
    with (
        http_upstream("--era", era, "--token", f"@{world.tokens}", "--access-log", world.log) as url,
        cluster(tmp_path, config({"hub": {"url": url, "isolation": "shared", **PASTED}})) as both,
    ):
        world.server = both.a
        world.connect("admin", "hub")
        people = [world.person() for _ in range(50)]
        tokens = {person.name: world.connect(person.name, "hub") for person in people}

        def call(job):
            person, server = job
            session = Session(server, {"id": person.session.id, "token": person.session.token})
            return session.call("hub_write", {"key": person.name, "value": server.port, "seconds": 0.5}, wait=50)

        with ThreadPoolExecutor(100) as threads:
            receipts = list(threads.map(call, itertools.product(people, (both.a, both.b))))
        assert {ending(receipt) for receipt in receipts} == {("succeeded", None)}
        assert not any(token in both.log for token in tokens.values())
    calls = [each for each in world.requests() if each.get("method") == "tools/call"]
    logged = sorted((each["params"]["arguments"]["key"], each["token"]) for each in calls)
    assert logged == sorted(2 * [(name, f"Bearer {token}") for name, token in tokens.items()])
    assert len({each["session"] for each in calls}) == (50 if era == "handshake" else 1)

"""An OpenAPI upstream in the console, the admin API and the commands."""

import copy
import html
import json
import re
import tomllib

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.fakes.oauth_provider import CLIENT_ID, CLIENT_SECRET, oauth_provider
from tests.support.fakes.rest_api import body, description, parameter, rest_api
from tests.support.server import Toolcrib, in_thread
from tooling.config import apply

pytestmark = pytest.mark.long
expect.set_options(timeout=20_000)

TOKEN = "tok_9fK2mQ7xLp4Zr8Vw1Nb6"
MARKUP = '"><img src=x>'
QUERY = [parameter("why", "query"), parameter("pin", "query")]
SHOP = description(
    {
        "/items/{id}": {
            "get": {"operationId": "get", "tags": ["items", MARKUP]},
            "delete": {"operationId": "delete", "tags": ["risky"], "parameters": QUERY},
        },
        "/xml": {"post": {"operationId": "xml", "requestBody": body("application/xml", {"type": "object"})}},
    },
    servers=[{"url": "/api"}],
)
FORM = {"version": 1, "auth": "none", "on_change": "quarantine", "deadline": 60, "enabled": "on"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {"groups": {"all": {"tools": ["*"]}}, "agents": {"a": {"groups": ["all"]}, "buyer": {}}}
    with Toolcrib(tmp_path_factory.mktemp("openapi"), config) as server:
        yield server


@pytest.fixture
def api():
    with rest_api(copy.deepcopy(SHOP)) as api:
        api.openapi = f"{api.url}/openapi.json"
        yield api


def add(server, name, **entry):
    server.apply(upstreams={name: entry})
    server.post(f"/upstreams/{name}/sync")


def stored(server, name):
    return tomllib.loads(server.inside(apply.export_toml))["upstreams"][name]


def words(answer):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", answer.text)).split())


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_large_api_is_tried_narrowed_by_tag_added_granted_and_called(server, api, visit):
    api.description["paths"] |= {f"/things{n}": {"get": {"tags": [f"group {n % 40}"]}} for n in range(1200)}
    page = visit(server, "/new/upstream")
    page.get_by_label("Name", exact=True).fill("large")
    page.get_by_label("OpenAPI description").fill(api.openapi)
    page.get_by_label("Headers").fill(f"Authorization: Bearer {TOKEN}")
    page.get_by_label("Trust its read-only marks").check()
    press(page, "Test the connection")
    expect(page.locator("#preview")).to_contain_text("It offers 1,202 tools")
    expect(page.locator("#trial-servers")).to_contain_text(f"Calls and credentials will go to {api.url}/api")
    expect(page.locator("#trial-hidden")).to_contain_text("application/xml")
    assert not page.locator("#preview img").count()
    page.get_by_label("Filter the tools").fill("items delete")
    expect(page.locator("#trial-tools tr:visible")).to_have_text([re.compile(r"DELETE /items/\{id\}\s+write")])
    press(page, "items 1")
    press(page, "risky 1")
    expect(page.get_by_label("Include")).to_have_value("tag:items\ntag:risky")
    press(page, "Test the connection")
    expect(page.locator("#preview")).to_contain_text("leave out 1,201")
    expect(page.locator("[data-tag][aria-pressed=true]")).to_have_count(2)
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert not api.requests

    press(page, "Add, and review its tools")
    page.get_by_label("buyer").check()
    press(page, "Save")
    page.wait_for_url("**/upstreams/large")
    expect(page.locator("main")).to_contain_text("GET /items/{id}")
    assert server.session("buyer").call("large_get", {"id": "1"})["state"] == "succeeded"
    assert api.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"


def test_the_trial_route_gives_operations_servers_and_tags(server, api):
    given = {"openapi": api.openapi, "exclude": ["tag:risky"], "trust_annotations": True}
    tried = server.post("/upstreams/tried/test", given)
    get, xml = tried["details"]
    assert (tried["tools"], tried["left_out"], tried["tags"]["risky"]) == (["get", "xml"], 1, 1)
    assert (get["method"], get["path"], get["effect"], get["hidden"]) == ("GET", "/items/{id}", "read", "")
    assert "application/xml" in xml["hidden"]
    assert tried["servers"] == [f"{api.url}/api"]
    with_url = server.post("/upstreams/tried/test", given | {"url": f"{api.url}/v2?key={TOKEN}"})
    assert with_url["servers"] == [f"{api.url}/v2"]
    assert server.api("POST", "/upstreams/tried/test", {}).status_code == 422


def test_a_test_of_an_edit_sends_the_stored_secret_only_to_its_host(server, api):
    add(server, "edited", openapi=api.openapi, headers={"Authorization": f"Bearer {TOKEN}"}, include=["get"])
    before, console = stored(server, "edited"), server.console()
    headers = f"Authorization: {before['headers']['Authorization']}\nX-Api-Key: new-{TOKEN}"
    form = FORM | {"openapi": api.openapi, "headers": headers, "include": "tag:risky", "test": 1}
    assert "DELETE /items/{id}" in words(console.post("/edit/upstream/edited", data=form))
    sent = api.downloads[-1].headers
    assert (sent["Authorization"], sent["X-Api-Key"]) == (f"Bearer {TOKEN}", f"new-{TOKEN}")
    with rest_api(SHOP) as other:
        moved = console.post("/edit/upstream/edited", data=form | {"openapi": f"{other.url}/openapi.json"})
        assert "stays with the host" in moved.text
        assert not other.downloads
    assert stored(server, "edited") == before


def test_saving_the_form_keeps_the_description_and_an_empty_include(server, api, visit):
    add(server, "kept", openapi=api.openapi, include=[], exclude=["tag:risky"])
    before = stored(server, "kept")
    page = visit(server, "/edit/upstream/kept")
    page.get_by_label("Labels").fill("private")
    press(page, "Save")
    page.wait_for_url("**/upstreams/kept")
    assert stored(server, "kept") == before | {"labels": ["private"]}


def test_only_the_host_sets_a_description_in_a_file(server, api):
    file = server.folder / "shop.json"
    file.write_text(json.dumps(SHOP))
    add(server, "filed", openapi="shop.json", url=api.url)
    console = server.console()
    assert console.post("/edit/upstream/filed", data=FORM | {"url": api.url}).status_code == 403
    assert stored(server, "filed") == {"openapi": str(file), "url": api.url}
    assert str(file) in console.get("/upstreams/filed").text
    for button in ({}, {"test": 1}):
        form = FORM | button | {"name": "typed", "version": 0, "openapi": str(file), "url": api.url}
        assert "A file is set on the host" in console.post("/new/upstream", data=form).text
    assert server.api("POST", "/upstreams/typed/test", {"openapi": str(file), "url": api.url}).status_code == 403
    report = server.run("doctor", check=False)
    assert "3 operations, of which 1 cannot be sent" in report.stdout
    assert "Unclosed" not in report.stderr


def test_pages_show_what_is_pinned_and_a_changed_server_stands_out(server, api):
    add(server, "moving", openapi=api.openapi)
    console = server.console()
    assert f"Server{api.url}/api" in words(console.get("/upstreams/moving"))
    assert f"OperationGET /items/{{id}} Server{api.url}/api" in words(console.get("/tools/moving_get"))
    assert "Correct the description" in console.get("/tools/moving_xml").text
    assert "application/xml" in console.get("/tools?group=moving&state=unsupported_operation").text
    assert server.get("/tools/moving_get")["operation"]["server"] == f"{api.url}/api"

    api.description["paths"]["/new"] = {"get": {"operationId": "new"}}
    server.post("/upstreams/moving/sync")
    assert "data-new-server" not in console.get("/upstreams/moving/changes").text
    api.description["servers"] = [{"url": "/elsewhere"}]
    server.post("/upstreams/moving/sync")
    review = words(console.get("/upstreams/moving/changes"))
    assert review.count(f"go to {api.url}/elsewhere in place of {api.url}/api") == 2
    assert review.count("Its server is new") == 1
    assert server.get("/upstreams/moving")["servers"] == [f"{api.url}/api"]


def test_a_moved_server_is_accepted_at_once_for_the_tools_that_have_no_other_change(server, api, visit):
    def move(path):
        api.description["servers"] = [{"url": path}]
        server.post("/upstreams/moved/sync")

    api.description["paths"] |= {f"/things{n}": {"get": {}} for n in range(30)}
    add(server, "moved", openapi=api.openapi, trust_annotations=True)
    api.description["paths"]["/things0"]["get"]["summary"] = "Reworded"
    move("/v2")
    page = visit(server, "/upstreams/moved/changes")
    stale = page.locator("[name=server_change]").input_value()
    move("/v3")
    assert server.console().post("/upstreams/moved/accept", data={"server_change": stale}).status_code == 409
    page.reload()
    expect(page.locator("[data-server-change]")).to_contain_text(f"would go to {api.url}/v3.")
    press(page, "Accept the server for 31 tools")
    expect(page.locator("body")).to_contain_text("Accepted 31 changes")
    session = server.session("a")
    assert session.reasons()["moved_get_things0"] == "quarantined"
    assert session.call("moved_get_things29", {})["state"] == "succeeded"
    assert api.requests[0].target == "/v3/things29"


def test_the_inbox_and_a_receipt_show_the_request_that_is_sent(server, api):
    server.apply(tools={"asked_delete": {"redact": ["pin"]}})
    add(server, "asked", openapi=api.openapi, url=f"{api.url}/v1")
    console, session = server.console(), server.session("a")
    id = session.call("asked_delete", {"id": "a?b", "why": "<i>", "pin": "90417733"}, wait=0)["id"]
    target = "/items/a%3Fb?why=%3Ci%3E&pin="
    for path in (f"/inbox/{id}", f"/receipts/{id}"):
        assert f"DELETE {api.url}/v1{target}[redacted]" in words(console.get(path))
    server.post(f"/receipts/{id}/approve", {})
    assert server.receipt(id, 20)["state"] == "succeeded"
    assert api.requests[0].target == f"/v1{target}90417733"

    refused = session.call("asked_delete", {"id": ".."})["id"]
    assert f"DELETE {api.url}/v1/items/{{id}}" in words(console.get(f"/receipts/{refused}"))
    add(server, "asked", openapi=api.openapi, url=f"{api.url}/v2")
    assert f"DELETE {target}[redacted] at an address that" in words(console.get(f"/receipts/{id}"))


def test_an_admin_signs_in_to_an_api_from_the_form(server, api, visit):
    with oauth_provider(server.folder / "tokens") as provider:
        page = visit(server, "/new/upstream")
        page.get_by_label("Name", exact=True).fill("guarded")
        page.get_by_label("OpenAPI description").fill(api.openapi)
        page.get_by_label("OAuth").select_option("browser")
        page.get_by_label("Issuer").fill(provider.issuer)
        page.get_by_label("Client id").fill(CLIENT_ID)
        page.get_by_label("Client secret").fill(CLIENT_SECRET)
        page.get_by_label("Trust its read-only marks").check()
        press(page, "Add, and review its tools")
        press(page, "Sign in")
        expect(page.locator("body")).to_contain_text("Signed in.")
        assert server.session("a").call("guarded_get", {"id": "1"})["state"] == "succeeded"
        assert api.requests[-1].headers["Authorization"].split()[1] in provider.tokens.read_text()


def test_a_person_connects_to_an_api_that_has_only_a_description(server, api):
    headers = {"Authorization": "Bearer ${person:TOKEN}"}
    assert server.post("/upstreams/own/test", {"openapi": api.openapi, "headers": headers})["ok"]
    add(server, "own", openapi=api.openapi, per_person=True, headers=headers)
    assert server.api("PUT", "/me/connections/own", {"secrets": {"TOKEN": TOKEN}}).is_success
    assert server.post("/upstreams/own/sync")["ok"]
    assert api.downloads[-1].headers["Authorization"] == f"Bearer {TOKEN}"
    form = FORM | {"openapi": api.openapi, "per_person": "on", "headers": "Authorization: Bearer ${person:TOKEN}"}
    assert "It offers 2 tools" in server.console().post("/edit/upstream/own", data=form | {"test": 1}).text
    assert "Authorization" not in api.downloads[-1].headers


def test_an_api_is_not_taken_for_an_mcp_server_at_its_url(server, api):
    add(server, "same", openapi=api.openapi, url=f"{api.url}/api")

    async def listed():
        async with server.mcp(server.key("a")) as client:
            return (await client.list_resources()).resources, (await client.list_prompts()).prompts

    assert in_thread(listed()) == ([], [])
    assert not api.requests
    file = server.folder / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"same": {"url": f"{api.url}/api"}}}))
    server.run("import", file)
    assert "openapi" in stored(server, "same")
    assert "openapi" not in stored(server, "same-2")

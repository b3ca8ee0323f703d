"""An OpenAPI upstream behind a real gateway, in front of a server that records the requests as they come."""

import base64
import copy
import email
import json

import pytest

from tests.support.fakes.rest_api import DROP, body, description, parameter, rest_api
from tests.support.server import Toolcrib, ending, text, until

TOKEN = "tok_9fK2mQ7xLp4Zr8Vw1Nb6"
OBJECT = {"type": "object"}
JSON = {"Content-Type": "application/json"}
FILES = {"properties": {"files": {"type": "array", "items": {"type": "string", "format": "binary"}}}}
ITEM = {
    "get": {"operationId": "get", "parameters": [parameter("q", "query"), parameter("X-Note", "header")]},
    "put": {"operationId": "put", "requestBody": body("application/json", OBJECT)},
    "delete": {"operationId": "delete", "tags": ["risky"]},
}
SHOP = description(
    {
        "/items/{id}": ITEM,
        "/form": {"post": {"operationId": "form", "requestBody": body("application/x-www-form-urlencoded", OBJECT)}},
        "/upload": {"post": {"operationId": "upload", "requestBody": body("multipart/form-data", FILES)}},
        "/raw": {"post": {"operationId": "raw", "requestBody": body("image/png", {"format": "binary"})}},
        "/restart": {"post": {"operationId": "restart"}},
        "/xml": {"post": {"operationId": "xml", "requestBody": body("application/xml", OBJECT)}},
    },
    servers=[{"url": "/api"}],
)


@pytest.fixture(scope="module")
def served():
    with rest_api(SHOP) as api:
        yield api


@pytest.fixture
def api(served):
    served.requests.clear()
    served.answers.clear()
    return served


@pytest.fixture(scope="module")
def server(tmp_path_factory, served):
    shop = {"openapi": f"{served.url}/openapi.json", "trust_annotations": True}
    config = {
        "upstreams": {"shop": shop | {"headers": {"Authorization": "Bearer ${SHOP_TOKEN}"}}},
        "groups": {"all": {"tools": ["*"]}},
        "agents": {"a": {"groups": ["all"]}},
        "rules": {"writes": {"tools": ["*"], "action": "allow"}},
    }
    with Toolcrib(tmp_path_factory.mktemp("openapi"), config, env={"SHOP_TOKEN": TOKEN}) as server:
        yield server


def sync(server, name):
    return server.post(f"/checks/upstream:{name}/probe")


def test_a_read_carries_its_arguments_and_the_credentials_and_returns_structured_content(server, api):
    api.answers.append((200, JSON | {"Link": '</api/items?page=2>; rel="next"'}, b'[{"id": 1}]'))
    receipt = server.session("a").call("shop_get", {"id": "a?b=c", "q": "x&y", "X-Note": "hi"})
    (request,) = api.requests
    assert (request.method, request.target) == ("GET", "/api/items/a%3Fb%3Dc?q=x%26y")
    assert (request.headers["Authorization"], request.headers["X-Note"]) == (f"Bearer {TOKEN}", "hi")
    assert (receipt["state"], receipt["effect"]) == ("succeeded", "read")
    assert receipt["result"]["structuredContent"] == {"result": [{"id": 1}]}
    assert 'rel="next"' in text(receipt["result"])


@pytest.mark.parametrize("arguments", [{"id": "../admin"}, {"id": "1", "X-Note": "a\r\nX-Admin: 1"}])
def test_an_argument_that_would_change_the_request_is_refused(server, api, arguments):
    assert ending(server.session("a").call("shop_get", arguments)) == ("refused", "invalid_arguments")
    assert not api.requests


def test_bodies_are_sent_as_json_forms_multipart_and_files(server, api):
    session = server.session("a")
    picture = {"base64": base64.b64encode(b"\x89PNG\0").decode()}
    session.call("shop_put", {"id": "1", "body": {"name": "é"}})
    session.call("shop_form", {"body": {"a": "1&b=2", "c": [1, 2]}})
    session.call("shop_upload", {"body": {"n": 1, "meta": {"a": 1}, "files": ["hi", picture | {"filename": "a.png"}]}})
    session.call("shop_raw", {"body": picture})
    put, form, upload, raw = api.requests
    assert (put.headers["Content-Type"], json.loads(put.body)) == ("application/json", {"name": "é"})
    assert form.body == b"a=1%26b%3D2&c=1&c=2"
    assert (raw.headers["Content-Type"], raw.body) == ("image/png", b"\x89PNG\0")
    message = email.message_from_bytes(f"Content-Type: {upload.headers['Content-Type']}\n\n".encode() + upload.body)
    assert [
        (part.get_param("name", header="Content-Disposition"), part.get_filename(), part.get_payload(decode=True))
        for part in message.get_payload()
    ] == [("n", None, b"1"), ("meta", None, b'{"a":1}'), ("files", "files", b"hi"), ("files", "a.png", b"\x89PNG\0")]


def test_a_write_without_a_body_has_no_content_type_and_its_replay_is_not_sent(server, api):
    session = server.session("a")
    first, replay = (session.call("shop_restart", key="once") for _ in range(2))
    assert (first["state"], replay["id"]) == ("succeeded", first["id"])
    (request,) = api.requests
    assert (request.headers["Content-Length"], request.headers["Content-Type"]) == ("0", None)


def test_a_jpeg_under_its_common_wrong_type_is_an_image(server, api):
    api.answers.append((200, {"Content-Type": "image/jpg"}, b"\xff\xd8"))
    content = server.session("a").call("shop_get", {"id": "1"})["result"]["content"]
    assert content == [{"type": "image", "data": "/9g=", "mimeType": "image/jpeg"}]


def test_images_files_text_and_empty_answers(server, api):
    api.answers += [
        (200, {"Content-Type": "image/png"}, b"\x89PNG"),
        (200, {"Content-Type": "application/pdf"}, b"%PDF"),
        (200, {"Content-Type": "text/plain; charset=latin-1"}, b"caf\xe9"),
        (200, {"Content-Type": "application/json; charset=nonsense"}, b"not JSON"),
        (204, {}, b""),
    ]
    session = server.session("a")
    image, pdf, plain, broken, empty = (session.call("shop_get", {"id": "1"})["result"] for _ in range(5))
    assert image["content"] == [{"type": "image", "data": "iVBORw==", "mimeType": "image/png"}]
    assert pdf["content"][0]["resource"]["blob"] == "JVBERg=="
    assert (text(plain), text(broken)) == ("café", "not JSON")
    assert text(empty).startswith("HTTP 204")


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "*"}, {"Content-Type": "*/*"}])
def test_an_answer_of_no_type_is_judged_by_its_bytes(server, api, headers):
    api.answers += [(200, headers, content) for content in (b'{"id": 1}', b"hello", b"\x89PNG")]
    session = server.session("a")
    data, plain, binary = (session.call("shop_get", {"id": "1"})["result"] for _ in range(3))
    assert (data["structuredContent"], text(plain)) == ({"id": 1}, "hello")
    assert binary["content"][0]["resource"]["blob"] == "iVBORw=="


@pytest.mark.parametrize("answer", [DROP, (500, JSON, b"{}"), (303, {"Location": "/api/items/1"}, b"")])
@pytest.mark.parametrize(("tool", "arguments"), [("shop_delete", {}), ("shop_put", {"body": {}})])
def test_a_write_whose_answer_is_lost_is_unknown_and_is_sent_once(server, api, answer, tool, arguments):
    session = server.session("a")
    session.call("shop_get", {"id": "1"})  # It leaves a connection open, on which aiohttp would try twice.
    api.answers.append(answer)
    assert session.call(tool, {"id": session.id} | arguments)["state"] == "unknown"
    assert len(api.requests) == 2


def test_a_4xx_fails_with_the_servers_message_and_a_read_is_retried_after_a_5xx(server, api):
    api.answers += [(422, JSON, b'{"detail": "out of stock for %s"}' % TOKEN.encode()), (502, {}, b"")]
    session = server.session("a")
    failed = session.call("shop_put", {"id": "9", "body": {}})
    assert failed["state"] == "failed"
    assert "HTTP 422" in failed["error"]["message"] and "out of stock" in failed["error"]["message"]
    assert TOKEN not in json.dumps(failed)
    assert session.call("shop_get", {"id": "9"})["state"] == "succeeded"


def test_a_redirect_to_another_server_is_not_followed(server, api):
    with rest_api() as other:
        api.answers.append((307, {"Location": f"{other.url}/x"}, b""))
        assert server.session("a").call("shop_delete", {"id": "moved"})["state"] == "failed"
        assert not other.requests


def test_an_unsupported_operation_is_hidden_and_tags_choose_tools(server, api, tmp_path):
    (tmp_path / "shop.json").write_text(json.dumps(SHOP))
    entry = {"openapi": str(tmp_path / "shop.json"), "url": f"{api.url}/v2/?key=1"}
    server.apply(
        upstreams={"some": entry | {"include": ["tag:ris*", "get"]}, "most": entry | {"exclude": ["tag:risky"]}}
    )
    session = server.session("a")
    assert session.reasons()["shop_xml"] == "unsupported_operation"
    assert {name for name in session.tools() if name.startswith("some_")} == {"some_get", "some_delete"}
    assert "most_delete" not in session.tools() and "most_put" in session.tools()
    assert session.call("some_get", {"id": "1", "q": "2"})["effect"] == "write"
    assert api.requests[0].target == "/v2/items/1?key=1&q=2"
    server.apply(upstreams={"some": None, "most": None})


def test_a_changed_path_or_server_waits_for_an_admin(server):
    def reason(tool):
        sync(server, "moving")
        return server.session("a").reasons()[tool]

    with rest_api(copy.deepcopy(SHOP)) as api, rest_api() as other:
        entry = {"openapi": f"{api.url}/openapi.json"}
        server.apply(upstreams={"moving": entry})
        before = server.session("a")
        api.description["paths"]["/admin"] = api.description["paths"].pop("/form")
        assert reason("moving_form") == "quarantined" != reason("moving_get")

        server.apply(upstreams={"moving": entry | {"on_change": "accept"}})
        assert reason("moving_form") != "quarantined"
        api.description["servers"] = [{"url": other.url}]
        assert reason("moving_get") == reason("moving_get") == "quarantined"
        assert ending(before.call("moving_get", {"id": "1"})) == ("refused", "quarantined")

        server.apply(upstreams={"moving": entry | {"url": api.url}})
        until(lambda: reason("moving_get") != "quarantined")
        assert server.session("a").call("moving_get", {"id": "1"})["state"] == "succeeded"
        assert not other.requests
        server.apply(upstreams={"moving": None})


def test_credentials_go_only_where_the_admin_sent_them(server):
    with rest_api() as api, rest_api(SHOP | {"servers": [{"url": api.url}]}) as publisher:
        entry = {"openapi": f"{publisher.url}/openapi.json"}
        server.apply(upstreams={"far": entry})
        assert server.session("a").call("far_get", {"id": "1"})["state"] == "succeeded"

        entry["headers"] = {"X-Key": "${SHOP_TOKEN}"}
        server.apply(upstreams={"far": entry})
        assert server.session("a").call("far_get", {"id": "1"})["state"] != "succeeded"
        assert "needs `url`" in json.dumps(sync(server, "far"))
        assert len(api.requests) == 1

        server.apply(upstreams={"far": entry | {"url": api.url}})
        assert server.session("a").call("far_get", {"id": "1"})["state"] == "succeeded"
        assert api.requests[-1].headers["X-Key"] == TOKEN
        assert "X-Key" not in publisher.downloads[-1].headers
        server.apply(upstreams={"far": None})


def test_only_the_host_may_name_a_file(server, api):
    response = server.api(
        "PUT", "/config", {"toml": f'source = "s"\n[upstreams.disk]\nopenapi = "a.json"\nurl = "{api.url}"'}
    )
    assert response.status_code == 403, response.text

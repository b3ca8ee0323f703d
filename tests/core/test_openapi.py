"""From a description to tools, and from arguments to a request."""

import json

import pytest
import yaml

from tests.support.fakes.rest_api import body, description, parameter
from tooling.core import tool_definitions
from tooling.core.config_schema import UpstreamSpec
from tooling.core.openapi import operations, requests, styles
from tooling.core.openapi.document import Unreadable
from tooling.core.validation import Validator

URL = "https://shop.example/v1/openapi.json"
LIST, OBJECT = ["blue", "black"], {"R": 100, "G": 200}


def listed(document, **settings):
    content = document if isinstance(document, bytes) else json.dumps(document).encode()
    tools = operations.list_tools(content, UpstreamSpec(**{"openapi": URL} | settings)).tools
    return {tool["definition"]["name"]: tool for tool in tools}


def only(operation, path="/x", method="post", **rest):
    (tool,) = listed(description({path: {method: operation}}, **rest)).values()
    return tool


def build(tool, arguments, routes=()):
    return requests.build(tool["operation"], arguments, routes, ())


def accepts(tool, arguments):
    assert not tool_definitions.fault(tool["definition"])
    return not Validator(tool["definition"]["inputSchema"]).problems(arguments)


@pytest.mark.parametrize(
    ("style", "explode", "expected"),
    [
        ("simple", False, ["blue", "blue,black", "R,100,G,200"]),
        ("simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("label", False, [".blue", ".blue,black", ".R,100,G,200"]),
        ("label", True, [".blue", ".blue.black", ".R=100.G=200"]),
        ("matrix", False, [";c=blue", ";c=blue,black", ";c=R,100,G,200"]),
        ("matrix", True, [";c=blue", ";c=blue;c=black", ";R=100;G=200"]),
    ],
)
def test_path_styles(style, explode, expected):
    assert [styles.in_path("c", value, style, explode) for value in ("blue", LIST, OBJECT)] == expected


@pytest.mark.parametrize(
    ("settings", "value", "expected"),
    [
        ({}, LIST, "c=blue&c=black"),
        ({}, OBJECT, "R=100&G=200"),
        ({}, True, "c=true"),
        ({}, 2.0, "c=2"),
        ({}, None, ""),
        ({}, "a&b=c#d e+", "c=a%26b%3Dc%23d%20e%2B"),
        ({"explode": False}, ["a,b", "c"], "c=a%2Cb,c"),
        ({"explode": False}, OBJECT, "c=R,100,G,200"),
        ({"style": "spaceDelimited"}, LIST, "c=blue%20black"),
        ({"style": "pipeDelimited"}, OBJECT, "c=R%7C100%7CG%7C200"),
        ({"style": "deepObject"}, {"R": 1, "n": {"l": ["x"]}}, "c%5BR%5D=1&c%5Bn%5D%5Bl%5D%5B0%5D=x"),
        ({"content": {"application/json": {"schema": {}}}}, {"a": 1}, "c=%7B%22a%22%3A1%7D"),
    ],
)
def test_query_styles(settings, value, expected):
    assert build(only({"parameters": [parameter("c", "query", **settings)]}), {"c": value}).query == expected


@pytest.mark.parametrize("value", ["../admin", "..", ".", "", "a/../b", "..\\admin", "%2e%2e/admin", "..;/admin"])
def test_a_path_value_cannot_leave_its_place(value):
    with pytest.raises(requests.BadArgument, match="part of the path"):
        build(only({}, "/items/{id}"), {"id": value})


def test_a_path_value_is_encoded_and_cannot_spell_another_operation():
    tool = only({}, "/items/{id}")
    routes = ["POST /items/{id}", "POST /items/{id}/refund", "POST /items/all", "GET /items/mine", "POST /{a}/{b}"]
    assert build(tool, {"id": "a?b=c#d"}, routes).path == "/items/a%3Fb%3Dc%23d"
    assert build(tool, {"id": "docs/é.md"}, routes).path == "/items/docs%2F%C3%A9.md"
    assert build(tool, {"id": "mine"}, routes).path == "/items/mine"
    for value in ("7/refund", "7/refund/", "all"):
        with pytest.raises(requests.BadArgument, match="another operation"):
            build(tool, {"id": value}, routes)


def test_an_objects_keys_cannot_pass_for_other_fields():
    tool = only({"parameters": [parameter("filter", "query", {"type": "object"}), parameter("owner", "query")]})
    for key in ("owner", "owner[]"):
        with pytest.raises(requests.BadArgument, match="another field"):
            build(tool, {"filter": {key: "eve"}})
    with pytest.raises(requests.BadArgument, match="another field"):
        requests.build(tool["operation"], {"filter": {"api_key": "mine"}}, (), ["api_key"])


def test_names_do_not_depend_on_order_and_parameters_do_not_collide():
    twin = {"operationId": "twin"}
    clash = [
        parameter("id", "query"),
        parameter("body", "header"),
        parameter("Host", "header"),
        parameter("K", "header"),
    ]
    paths = {
        "/a/{id}": {
            "get": {},
            "put": {"operationId": "repos/update", "parameters": clash, "requestBody": body("*/*", {})},
        },
        "/b": {"get": twin, "post": twin},
    }
    tools = listed(description(paths), headers={"k": "1"})
    assert list(tools)[:2] == ["get_a_id", "repos_update"]
    assert [name[:-6] for name in tools][2:] == ["twin_", "twin_"]
    assert listed(description(dict(reversed(paths.items()))), headers={"k": "1"}) == tools
    schema = tools["repos_update"]["definition"]["inputSchema"]
    assert list(schema["properties"]) == ["id", "query_id", "header_body", "body"]
    assert schema["required"] == ["id", "body"]


def test_schemas_of_3_0_become_json_schema():
    node = {
        "type": "object",
        "required": ["id", "size"],
        "properties": {
            "id": {"type": "integer", "readOnly": True},
            "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
            "kind": {"type": "string", "enum": ["a"], "nullable": True},
            "next": {"allOf": [{"$ref": "#/components/schemas/Node"}], "nullable": True},
            "nullable": {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        },
    }
    reference = {"$ref": "#/components/schemas/Node"}
    tool = only({"requestBody": body("application/json", reference)}, components={"schemas": {"Node": node, "X": {}}})
    assert list(tool["definition"]["inputSchema"]["$defs"]) == ["Node"]
    assert accepts(tool, {"body": {"size": 1, "kind": None, "nullable": 1, "next": {"size": 2, "next": None}}})
    assert not accepts(tool, {"body": {"size": 1, "next": {"size": 0}}})
    assert not accepts(tool, {"body": {"size": 1}, "misspelt": 1})


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        ({"requestBody": body("application/json", {"items": {"$ref": "file:///x.json"}})}, "is never read"),
        ({"parameters": [{"$ref": "https://other.example/p.json"}]}, "is never read"),
        ({"parameters": [{"$ref": "#/components/parameters/none"}]}, "lacks"),
        ({"parameters": [{"$ref": "#/paths/~1bad/post/parameters/0"}]}, "leads back to itself"),
        ({"parameters": [parameter("s", "cookie", required=True)]}, "needs the cookie s"),
        ({"parameters": [parameter("s", "body")]}, "the field `in`"),
        ({"parameters": [parameter("a b", "header")]}, "no header named"),
        ({"parameters": 3}, "OpenAPI's shape"),
        ({"requestBody": body("application/xml", {"type": "object"})}, "cannot be built from JSON"),
        ({"servers": [{"url": "https://uploads.example"}]}, "a server of its own, https://uploads.example"),
        ("text", "something else"),
    ],
)
def test_an_operation_that_cannot_be_sent_has_its_reason_and_the_rest_work(operation, reason):
    tools = listed(description({"/bad": {"post": operation}, "/good": {"get": {}}}))
    assert reason in tools["post_bad"]["unsupported"]
    assert "operation" not in tools["post_bad"]
    assert tools["get_good"]["operation"]["path"] == "/good"


def test_the_server_is_the_first_one_and_gets_credentials_only_on_the_descriptions_host():
    def server(servers, **settings):
        return listed(description({"/x": {"get": {}}}, servers=servers), **settings)["get_x"]["operation"].get("server")

    assert server([]) == "https://shop.example"
    assert server([{"url": "api/"}], openapi="https://u:p@shop.example/v1/o.json?k=1") == "https://shop.example/v1/api"
    other = [{"url": "https://{h}.example:{p}", "variables": {"h": {"default": "api"}, "p": {"default": 8443}}}]
    assert server(other) == server(other, openapi="/o.json", headers={"K": "1"}) == "https://api.example:8443"
    assert server(other, url="https://mine.example", headers={"K": "1"}) is None
    with pytest.raises(Unreadable, match=r"needs `url`.*https://api\.example:8443"):
        server(other, headers={"K": "1"})
    with pytest.raises(Unreadable, match="needs `url`"):
        server([{"url": "/api"}], openapi="/o.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [json.dumps, lambda value: yaml.safe_dump(value, allow_unicode=True)])
def test_a_description_is_read_as_people_save_it(dump, encoding):
    document = description({"/x": {"get": {"summary": "Café"}}})
    assert listed(dump(document).replace("\n", "\r\n").encode(encoding)) == listed(document)


def test_yaml_is_read_as_version_1_2():
    text = b"""
openapi: 3.1.0
x-common: &common {in: query}
paths:
  /x:
    get:
      parameters: [{<<: *common, name: on, schema: {enum: [no, 2024-01-01, 010, 12:30, 1e3, 7, true, null]}}]
      responses: {200: {description: ok}}
"""
    schema = listed(text)["get_x"]["definition"]["inputSchema"]["properties"]["on"]
    assert schema["enum"] == ["no", "2024-01-01", "010", "12:30", 1000.0, 7, True, None]


def test_unquoted_numbers_and_empty_fields_hide_no_operation():
    text = b"""
openapi: 3.0.3
servers: [{url: /v1, description: 1}]
paths:
  /x:
    post:
      operationId: 12
      summary: 404
      tags: [2024]
      deprecated:
      parameters: [{name: 1, in: query, description: 10, required: , schema: {type: string, enum: [1, true, a]}}]
      requestBody: {content: {}}
    put: {tags: pets, requestBody: {required: , description: 5, content: {application/json: }}}
"""
    post, put = listed(text).values()
    assert (post["definition"]["name"], post["tags"], put["tags"]) == ("12", ["2024"], ["pets"])
    assert post["definition"]["inputSchema"]["properties"] == {
        "1": {"type": "string", "enum": ["1", "true", "a"], "description": "10"}
    }
    assert build(put, {"body": {}}).body == b"{}"


BASE, ID = {"$ref": "#/components/schemas/Base"}, {"$ref": "#/components/schemas/Id"}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [BASE, {"required": ["id", "name"]}]},
        {"allOf": [BASE], "required": ["id", "name"]},
        BASE | {"required": ["id", "name"]},
        {"properties": {"id": {"allOf": [ID]}}, "required": ["id", "name"]},
    ],
)
def test_a_read_only_property_is_not_required_wherever_it_is_declared(schema):
    schemas = {"Id": {"readOnly": True}, "Base": {"properties": {"id": ID, "owner": {"required": ["id"]}}}}
    tool = only({"requestBody": body("application/json", schema)}, components={"schemas": schemas})
    assert accepts(tool, {"body": {"name": "a"}})
    assert not accepts(tool, {"body": {}})
    assert accepts(tool, {"body": {"name": "a", "owner": {}}}) == ("properties" in schema)


def test_an_object_in_a_form_is_json_unless_it_has_a_style():
    form = body("application/x-www-form-urlencoded", {}, encoding={"flat": {"explode": True}})
    sent = build(only({"requestBody": form}), {"body": {"to": {"a": 1}, "flat": {"b": 2}}})
    assert sent.body == b"to=%7B%22a%22%3A1%7D&b=2"


def test_a_file_inside_all_of_is_a_file():
    schema = {"properties": {"logo": {"allOf": [{"type": "string", "format": "binary"}]}}}
    tool, arguments = only({"requestBody": body("multipart/form-data", schema)}), {"body": {"logo": {"base64": "AA=="}}}
    assert accepts(tool, arguments)
    assert build(tool, arguments).body[0].content == b"\0"


def test_a_server_variable_without_a_default_needs_url():
    with pytest.raises(Unreadable, match=r"needs `url`.*\{version\}"):
        only({}, servers=[{"url": "/{version}", "variables": {"version": {"enum": ["v1"]}}}])


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Swagger UI</html>", "not the page that shows it"),
        (b"", "no `openapi` field"),
        (b'{"swagger": "2.0"}', "version 2.0"),
        (b'{"openapi": "3.1.0",\n "paths": {', "neither JSON nor YAML"),
        ("openapi: 3.0.0 # café".encode("cp1252"), "not UTF-8"),
        (b"openapi: 3.0.0\n---\na: 1", "expected a single document"),
        (b"[" * 100_000, "nest"),
        (b"- " * 100_000, "nest"),
        (ALIASES.encode(), "with its aliases"),
        (b"a: &a [*a]", "JSON cannot express"),
    ],
    ids=range(10),
)
def test_a_bad_description_says_why(content, message):
    with pytest.raises(Unreadable, match=message):
        listed(content)

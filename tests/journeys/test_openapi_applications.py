"""Real applications as OpenAPI upstreams: one made with FastAPI, Temporal's server, and Toolcrib itself."""

import base64
import subprocess
from contextlib import suppress

import httpx2
import pytest

from tests.support.fakes.fastapi_shop import fastapi_shop
from tests.support.server import ERAS, Toolcrib, ending, free_port, text, until
from tests.support.services import program

pytestmark = [pytest.mark.long, pytest.mark.applications]

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\xff").decode()
ORDER = {
    "item": {"name": "kit", "price": 2.5, "parts": [{"name": "écrou", "price": 1, "parts": []}]},
    "payment": {"kind": "card", "number": "42"},
    "due": None,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fastapi_shop() as url:
        config = {
            "upstreams": {"shop": {"openapi": f"{url}/openapi.json", "trust_annotations": True}},
            "groups": {"all": {"tools": ["*"]}},
            "agents": {"a": {"groups": ["all"]}},
            "rules": {"writes": {"tools": ["*"], "action": "allow"}},
        }
        with Toolcrib(tmp_path_factory.mktemp("openapi"), config) as server:
            yield server


@pytest.fixture
def temporal(tmp_path):
    """The address of the HTTP API of a Temporal server that keeps its state in memory."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    ports = "--port", str(free_port()), "--http-port", str(port)
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", *ports]

    def is_ready():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/api/v1/namespaces/default").is_success

    with subprocess.Popen(command, env={"HOME": str(tmp_path)}) as process:
        try:
            until(is_ready, 60)
            yield url
        finally:
            process.kill()


def answer(session, tool, arguments=None):
    receipt = session.call(tool, arguments)
    assert receipt["state"] == "succeeded", receipt["error"]
    return receipt["result"]["structuredContent"]


def hidden(session, upstream):
    """The upstream's tools that the session lacks, with their reasons."""
    listed, reasons = session.tools(), session.reasons()
    own = [name for name in reasons if name.startswith(f"{upstream}_")]
    assert own, session.server.get(f"/upstreams/{upstream}")["error"]
    return {name: reasons[name] for name in own if name not in listed}


def test_fastapi_takes_json_with_recursion_unions_and_nulls(server):
    session = server.session("a")
    assert hidden(session, "shop") == {}
    assert answer(session, "shop_order", {"body": ORDER}) == ORDER
    assert answer(session, "shop_note", {"body": "hi"}) == {"text": "hi"}
    assert answer(session, "shop_note") == answer(session, "shop_note", {"body": None}) == {"text": None}
    free = ORDER | {"item": {"name": "kit", "price": 0}}
    assert ending(session.call("shop_order", {"body": free})) == ("refused", "invalid_arguments")


def test_fastapi_reads_each_parameter_as_it_was_given(server):
    session = server.session("a")
    filters = {"tags": ["a b", "c,d&e=+"], "in_stock": False, "limit": 3}
    assert answer(session, "shop_search", filters | {"x-shop": "north"}) == filters | {"shop": "north"}
    assert answer(session, "shop_search", {"limit": 3.0, "in_stock": None})["limit"] == 3
    assert answer(session, "shop_item", {"name": "é ?#%41+"}) == {"name": "é ?#%41+"}
    assert answer(session, "shop_file", {"path": "a/b.txt"}) == {"path": "a/b.txt"}
    assert answer(session, "shop_all_items") == {"result": ["nut", "bolt"]}
    for name in ("all", "all/", "/"):  # FastAPI would redirect the last two to another operation.
        assert ending(session.call("shop_item", {"name": name})) == ("refused", "invalid_arguments"), name


def test_fastapi_takes_forms_and_files(server):
    session = server.session("a")
    form = {"user": "é &=+", "roles": ["a", "b"], "stay": True}
    assert answer(session, "shop_form", {"body": form}) == form
    files = [{"filename": 'mon "été".png', "content_type": "image/png", "base64": PNG}, "hi"]
    assert answer(session, "shop_upload", {"body": {"title": "é", "files": files, "cover": "c"}}) == {
        "title": "é",
        "files": [['mon "été".png', "image/png", PNG], ["files", "application/octet-stream", "aGk="]],
        "cover": "c",
    }
    for arguments in ({}, {"body": {}}, {"body": {"image": None}}):
        receipt = session.call("shop_avatar", arguments)
        assert receipt["state"] == "succeeded", (arguments, receipt["error"])
        assert text(receipt["result"]).startswith("HTTP 204")


@pytest.mark.anyio
@pytest.mark.parametrize("era", ERAS)
async def test_an_mcp_client_gets_an_image_and_a_list(server, era):
    async with server.mcp("a", era) as client:
        image = {"content_type": "image/png", "base64": PNG}
        (block,) = (await client.call_tool("shop_avatar", {"body": {"image": image}})).content
        assert (block.type, block.mime_type, block.data) == ("image", "image/png", PNG)
        assert (await client.call_tool("shop_all_items", {})).structured_content == {"result": ["nut", "bolt"]}


def test_fastapis_refusal_is_failed_and_its_crash_is_unknown(server):
    session = server.session("a")
    refused, crashed = (
        session.call("shop_order", {"body": ORDER | {"item": {"name": name, "price": 1}}})
        for name in ("unicorn", "crash")
    )
    assert (refused["state"], crashed["state"]) == ("failed", "unknown")
    assert "No unicorn is in stock." in refused["error"]["message"]


def test_toolcrib_is_run_through_its_own_description(server):
    entry = {"openapi": f"{server.url}/api/v1/openapi.json", "trust_annotations": True}
    server.apply(upstreams={"crib": entry | {"headers": {"Authorization": f"Bearer {server.tokens['operator']}"}}})
    session = server.session("a")
    assert hidden(session, "crib") == {}
    tools = {tool["description"].splitlines()[-1]: tool["name"] for tool in session.get("tools")["tools"]}
    pause = {"body": {"kind": "tool", "name": "shop_all_items"}}
    answer(session, tools["POST /api/v1/pause"], pause)
    refused = session.call("shop_all_items")
    answer(session, tools["POST /api/v1/resume"], pause)
    assert ending(refused) == ("refused", "paused")
    found = answer(session, tools["GET /api/v1/receipts"], {"session": session.id, "tool": "shop_all_items"})
    assert [item["id"] for item in found["items"]] == [refused["id"]]
    forbidden = session.call(tools["GET /api/v1/users"])
    assert forbidden["state"] == "failed" and "HTTP 403" in forbidden["error"]["message"]
    server.apply(upstreams={"crib": None})


def test_a_temporal_workflow_is_started_and_found(server, temporal):
    server.apply(upstreams={"t": {"openapi": f"{temporal}/openapi.yaml", "trust_annotations": True}})
    session = server.session("a")
    assert hidden(session, "t") == {}
    tools = {tool["description"].splitlines()[-1]: tool["name"] for tool in session.get("tools")["tools"]}
    workflows = "/api/v1/namespaces/{namespace}/workflows"
    start = tools[f"POST {workflows}/{{workflowId}}"]
    assert start.startswith("t_StartWorkflowExecution_")  # Temporal gives each id to two paths.
    place = {"namespace": "default", "workflowId": "order 7"}
    workflow = {"workflowType": {"name": "ship"}, "taskQueue": {"name": "q"}}
    run = answer(session, start, place | {"body": workflow | {"requestId": "1"}})["runId"]
    again = session.call(start, place | {"body": workflow | {"requestId": "2"}})
    assert again["state"] == "failed" and "already running" in again["error"]["message"]
    execution = {"namespace": "default", "execution.workflow_id": "order 7", "execution.runId": run}
    described = answer(session, tools[f"GET {workflows}/{{execution.workflow_id}}"], execution)
    assert described["workflowExecutionInfo"]["execution"] == {"workflowId": "order 7", "runId": run}
    query = {"namespace": "default", "query": "WorkflowId = 'order 7' AND WorkflowType = 'ship'", "pageSize": 5}
    (found,) = until(lambda: answer(session, tools[f"GET {workflows}"], query).get("executions"))
    assert found["execution"]["runId"] == run
    server.apply(upstreams={"t": None})

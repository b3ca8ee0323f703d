"""An upstream's progress, logs, questions and tasks reach their caller, across eras and across processes."""

import json
import uuid
from contextlib import ExitStack

import pytest

from tests.support.fakes import mcp_server_full
from tests.support.fakes.mcp_server import http_upstream
from tests.support.fakes.mcp_server_full import full_upstream
from tests.support.fakes.mcp_server_tools import QUESTIONS
from tests.support.raw_mcp_client import ANSWERING, BOTH_ERAS, META, TASKS, RawMcpClient, receipt_id
from tests.support.server import Toolcrib, free_port, lines, text, until
from tooling import models

pytestmark = pytest.mark.long

both_eras = pytest.mark.parametrize("era", BOTH_ERAS)
both_upstreams = pytest.mark.parametrize("up", ["new", "old"])
ADA = {"action": "accept", "content": {"name": "Ada"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with ExitStack() as stack:
        new, old = (
            stack.enter_context(
                http_upstream("--era", era, "--log", folder / "writes", program=mcp_server_full.__file__)
            )
            for era in BOTH_ERAS
        )
        upstreams = {
            "new": {"url": new, "roots": True},
            "old": {"url": old, "roots": True},
            "rootless": {"url": old},
            "brief": {"url": new, "deadline": 2},
            "piped": full_upstream("--era", "handshake", "--log", folder / "writes"),
        }
        config = {
            "upstreams": upstreams,
            "agents": {"a": {"groups": list(upstreams)}, "hasty": {"groups": ["new"], "hold": 0}},
            "rules": {"free": {"agents": ["a"], "action": "allow"}},
        }
        running = stack.enter_context(Toolcrib(folder, config))
        running.writes = lambda key: [json.loads(line)["key"] for line in lines(folder / "writes")].count(key)
        yield running


@pytest.fixture
def key():
    return uuid.uuid4().hex


def confirmed_write(client, up, key):
    result = client.converse(ADA, "tools/call", name=f"{up}_confirmed_write", arguments={"key": key})
    assert text(result) == f"wrote {key} for Ada"
    assert client.questions == ["elicitation/create"]
    assert client.server.writes(key) == 1
    return client.receipt(result)


@both_eras
@both_upstreams
def test_each_kind_of_question_is_answered_under_one_receipt(server, era, up, key):
    client = RawMcpClient(server, "a", era, ANSWERING)
    receipt = confirmed_write(client, up, key)
    assert receipt["attempts"] == len(server.get(f"/receipts?session={receipt['session']}")["items"]) == 1
    for method in QUESTIONS:
        result = client.converse({"from": key}, "tools/call", name=f"{up}_ask", arguments={"method": method})
        assert json.loads(text(result)) == {"from": key}
        assert client.questions == [method]
    several = client.converse(ADA, "tools/call", name=f"{up}_test_input_required_result_multiple_inputs")
    assert text(several).count("Ada") == 3
    assert sorted(client.questions) == sorted(QUESTIONS)
    prompt = client.converse(ADA, "prompts/get", name=f"{up}_test_input_required_result_prompt")
    assert "Ada" in prompt["messages"][0]["content"]["text"]


@both_eras
@both_upstreams
def test_progress_and_logs(server, era, up):
    def logs(**meta):
        client.result("tools/call", name=f"{up}_log", _meta=meta)
        return [notice["params"]["level"] for notice in client.notices]

    client = RawMcpClient(server, "a", era)
    client.result("tools/call", name=f"{up}_test_tool_with_progress", _meta={"progressToken": "mine"})
    assert [n["params"] for n in client.notices] == [
        {"progressToken": "mine", "progress": figure, "total": 100} for figure in (0, 50, 100)
    ]
    assert logs() == ([] if client.modern else ["info", "error"])
    for level, expected in (("debug", ["debug", "info", "error"]), ("warning", ["error"])):
        if not client.modern:
            client.result("logging/setLevel", level=level)
        assert logs(**({META + "logLevel": level} if client.modern else {})) == expected


@both_eras
@both_upstreams
def test_a_question_that_the_caller_cannot_answer_is_refused_with_the_reason(server, era, up, key):
    client = RawMcpClient(server, "a", era, {"sampling": {}})
    result = client.call(f"{up}_confirmed_write", key=key)
    assert "asked for elicitation, which the caller has not declared" in text(result)
    assert client.receipt(result)["state"] == "failed"
    assert server.writes(key) == 0


@both_eras
def test_roots_reach_only_an_upstream_that_is_allowed_them(server, era):
    client = RawMcpClient(server, "a", era, ANSWERING)
    assert list(json.loads(text(client.call("rootless_inspect")))["capabilities"]) == ["elicitation", "sampling"]
    result = client.converse({"roots": []}, "tools/call", name="rootless_ask", arguments={"method": "roots/list"})
    assert "`roots = true`" in text(result)
    assert client.questions == []


def test_a_missing_capability_is_the_clients_error_unless_we_withheld_it(server):
    client = RawMcpClient(server, "a", "modern", {"roots": {}})
    error = client.error("tools/call", name="new_test_missing_capability")
    assert error["code"] == -32021
    assert error["data"] == {"requiredCapabilities": {"sampling": {}}}
    assert "`roots = true`" in text(client.call("brief_test_missing_capability", name="roots"))


def test_what_an_upstream_says_after_a_call_goes_to_the_sessions_stream(server):
    client = RawMcpClient(server, "a", "handshake", ANSWERING)
    with client.listening() as stream:
        client.call("old_afterwards")
        assert next(stream)["params"]["data"] == "later"
        client.tell(id=next(stream)["id"], result=ADA)
        assert next(stream)["params"]["data"] == ADA


def test_a_handshake_callers_refusal_or_hanging_up_ends_the_question(server, key):
    client, stranger = (RawMcpClient(server, "a", "handshake", ANSWERING) for _ in range(2))
    with client.stream("tools/call", name="old_ask") as messages:
        question = next(messages)
        stranger.tell(id=question["id"], result=ADA)
        client.tell(id=question["id"], error={"code": -1, "message": "No, thanks."})
        refusal = json.loads(text(next(messages)["result"]))["refused"]
    assert refusal["code"] == -1
    assert refusal["message"].endswith("No, thanks.")
    with client.stream("tools/call", name="new_confirmed_write", arguments={"key": key}) as messages:
        next(messages)
    (failed,) = until(lambda: server.get(f"/receipts?state=failed&session={client.headers['Mcp-Session-Id']}")["items"])
    assert "hung up" in failed["error"]["message"]


def test_an_unanswered_question_fails_a_write_and_leaves_no_doubt(server, key):
    asked = RawMcpClient(server, "a", "modern", ANSWERING).call("brief_confirmed_write", key=key)
    ended = server.receipt(receipt_id(asked), wait=20)
    assert ended["state"] == "failed"
    assert "did not answer in time" in ended["error"]["message"]


def test_a_modern_client_is_asked_again_for_what_it_left_out_or_lost(server, key):
    client, call = (
        RawMcpClient(server, "a", "modern", ANSWERING),
        {"name": "new_confirmed_write", "arguments": {"key": key}},
    )
    first = client.result("tools/call", **call)
    second = client.result("tools/call", **call, requestState=first["requestState"], inputResponses={"name": 5})
    assert second["inputRequests"] == first["inputRequests"]
    assert confirmed_write(client, "new", key)["id"] == receipt_id(first)  # a re-send, with no state


def test_a_caller_that_has_left_is_not_asked_and_one_that_awaits_is(server, key):
    client = RawMcpClient(server, "hasty", "handshake", ANSWERING)
    gone = receipt_id(client.call("new_confirmed_write", key=key))
    server.post(f"/receipts/{gone}/approve", by="approver")
    assert "not attached" in server.receipt(gone, wait=20)["error"]["message"]
    assert "no caller is known" in server.session("a").call("new_confirmed_write", {"key": key})["error"]["message"]

    awaited = receipt_id(client.call("new_confirmed_write", key=f"{key} again"))
    server.apply(agents={"hasty": {"groups": ["new"]}})
    server.post(f"/receipts/{awaited}/approve", by="approver")
    assert text(client.converse(ADA, "tools/call", name="await_call", arguments={"receipt": awaited})).endswith(
        "for Ada"
    )


@both_eras
def test_an_upstreams_task_is_polled_under_the_calls_receipt(server, era):
    client = RawMcpClient(server, "a", era, ANSWERING)
    result = client.call("new_task", seconds=0.2)
    assert text(result) == "task done"
    assert [event["kind"] for event in client.receipt(result)["events"]] == [
        "call.running",
        "call.parked",
        "call.succeeded",
    ]
    assert json.loads(text(client.converse(ADA, "tools/call", name="new_asking_task"))) == ADA
    assert "cancelled. The upstream asked for elicitation" in text(
        RawMcpClient(server, "a", era).call("new_asking_task")
    )


def answer_through_a_task(client):
    task = {"taskId": client.call("new_asking_task")["taskId"]}
    asked = until(lambda: client.result("tasks/get", **task).get("inputRequests"))
    client.result("tasks/update", **task, inputResponses=dict.fromkeys(asked, ADA))
    assert json.loads(text(until(lambda: client.result("tasks/get", **task).get("result")))) == ADA


def test_a_task_carries_its_question(server):
    answer_through_a_task(RawMcpClient(server, "a", "modern", ANSWERING | TASKS))


@pytest.fixture(scope="module")
def urls(server):
    """A second process joins, so these tests come last."""
    port = free_port()
    other = server.spawn("serve", "--port", port)
    try:
        until(lambda: server.is_ready(other, f"http://127.0.0.1:{port}"), 90)
        since = server.inside(lambda: models.Process.objects.latest("id").seen_at)
        until(lambda: server.inside(lambda: models.Process.objects.filter(seen_at__gt=since).count()) == 2)
        yield [server.url, f"http://127.0.0.1:{port}"]
    finally:
        other.terminate()
        other.wait(40)


@both_eras
def test_each_request_of_one_exchange_may_reach_another_process(server, urls, era, key):
    client = RawMcpClient(server, "a", era, ANSWERING, urls=urls)
    confirmed_write(client, "new", key)
    assert [text(client.call("piped_counter")) for _ in range(3)] == ["1", "2", "3"]
    for turn in range(2):  # Once in the process that holds the connection, and once in the other.
        confirmed_write(client, "piped", f"{key} {turn}")
        prompt = client.converse(ADA, "prompts/get", name="piped_test_input_required_result_prompt")
        assert "Ada" in prompt["messages"][0]["content"]["text"]
        client.result("tools/list")
    for _ in urls:
        client.result("tools/call", name="piped_slow_read", arguments={"seconds": 1}, _meta={"progressToken": 7})
        assert client.notices[0]["params"] == {"progressToken": 7, "progress": 1, "total": 3}


def test_a_tasks_question_and_a_resources_update_cross_processes(server, urls):
    answer_through_a_task(RawMcpClient(server, "a", "modern", ANSWERING | TASKS, urls=urls))
    piped = server.session("a", groups=["piped"])
    client, uri = RawMcpClient(server, piped.token, "modern", urls=urls), "test://watched-resource"
    client.call("piped_counter")
    with client.listening(resourceSubscriptions=[uri], promptsListChanged=True) as stream:
        client.call("piped_touch", uri=uri)
        assert next(stream)["params"]["uri"] == uri
        client.call("piped_announce", name="prompts")
        assert next(stream)["method"] == "notifications/prompts/list_changed"

"""The call path to MCP upstreams: what reaches them, what comes back, and what the receipt says."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.fakes.mcp_server_tools import PNG, SUM
from tests.support.server import ERAS, Toolcrib, ending, in_thread, lines, stdio_upstream, text, until
from tooling import models


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    log = folder / "writes.jsonl"
    with http_upstream("--log", log, "--page-size", 2) as url:
        web = {"url": url, "trust_annotations": True}
        config = {
            "upstreams": {"web": web, "safe": web, "plain": {"url": url}, "pipe": stdio_upstream("--log", log)},
            "tools": {
                "safe_write_then_crash": {"effect": "idempotent"},
                "safe_write": {"deadline": 0.3},
                "safe_slow_read": {"deadline": 0.3},
                "plain_write_then_crash": {"effect": "read"},
            },
            "agents": {
                "bot": {"groups": ["web", "safe", "plain", "pipe"]},
                "bold": {"groups": ["web"], "on_unknown": "continue"},
                "asker": {"groups": ["web", "plain"]},
            },
            "rules": {"all": {"agents": ["bot", "bold"], "action": "allow"}},
        }
        with Toolcrib(folder, config) as server:
            server.writes = lambda key: [json.loads(line)["key"] for line in lines(log)].count(key)
            yield server


@pytest.fixture
def key():
    return uuid.uuid4().hex


def kinds(server, receipt):
    return [event["kind"] for event in server.receipt(receipt["id"])["events"]]


@pytest.mark.parametrize("era", ERAS)
def test_every_page_is_listed_and_results_pass_unchanged(server, era):
    async def use():
        async with server.mcp("bot", era) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            return tools, await client.call_tool("web_image", {}), await client.call_tool("web_add", {"a": 1, "b": 2})

    tools, image, total = in_thread(use())
    paged, whole = ({name.partition("_")[2] for name in tools if name.startswith(up)} for up in ("web_", "pipe_"))
    assert paged == whole
    assert len(paged) > 10
    assert [(block.type, block.data, block.mime_type) for block in image.content] == [("image", PNG, "image/png")]
    assert tools["web_add"].output_schema == SUM
    assert total.structured_content == {"sum": 3}
    assert server.receipt(total.meta["toolcrib/receipt"]["id"])["state"] == "succeeded"


def test_bad_arguments_never_reach_the_upstream_and_get_a_receipt(server, key):
    receipt = server.session("bot").call("web_write", {"key": key, "seconds": "a private value"})
    assert ending(receipt) == ("refused", "invalid_arguments")
    assert "seconds" in receipt["error"]["message"]
    assert "private" not in receipt["error"]["message"]
    assert server.writes(key) == 0
    assert kinds(server, receipt) == ["call.refused"]


def test_a_tool_that_was_never_granted_looks_like_one_that_does_not_exist(server):
    session = server.session("bold")
    ungranted, absent = (session.call(name, {"text": "x"}) for name in ("pipe_echo", "pipe_nothing"))
    assert ungranted["error"] == absent["error"]
    assert ending(absent) == ("refused", "unknown_tool")
    assert ungranted["manifest"] is None
    assert ungranted["effect"] is None


def test_an_mcp_tool_is_a_write_unless_its_marks_are_trusted(server):
    session = server.session("asker")
    assert session.call("web_echo", {"text": "x"})["state"] == "succeeded"
    held = session.call("plain_echo", {"text": "x"}, wait=0)
    assert held["state"] == "held"
    assert held["effect"] == "write"


def test_a_tools_own_error_is_a_failure_with_its_result(server):
    receipt = server.session("bot").call("web_fail")
    assert ending(receipt) == ("failed", "tool_error")
    assert text(receipt["result"]) == "It did not work."


@pytest.mark.parametrize(
    ("tool", "more", "code"),
    [
        ("web_write_then_crash", {}, "upstream_error"),
        ("pipe_write_then_crash", {}, "upstream_error"),
        ("web_write_then_crash", {"status": 502}, "upstream_error"),
        ("safe_write", {"seconds": 2}, "timeout"),
    ],
)
def test_a_write_with_no_usable_answer_is_unknown_and_sent_once(server, key, tool, more, code):
    session = server.session("bot")
    receipt = session.call(tool, {"key": key, **more})
    assert ending(receipt) == ("unknown", code)
    assert session.call(tool, {"key": key, **more})["id"] == receipt["id"]
    assert server.writes(key) == 1


def test_an_oversized_result_names_the_limit(server):
    session = server.session("bot")
    receipt = session.call("web_big", {"size": 17 * 1024 * 1024})
    assert ending(receipt) == ("unknown", "limit_exceeded")
    assert "16 MiB" in receipt["error"]["message"]


def test_a_large_result_is_kept_apart_and_comes_back_whole(server):
    session = server.session("bot")
    receipt = session.call("web_big", {"size": 200_000})
    assert text(session.outcome(receipt)["result"]) == text(server.receipt(receipt["id"])["result"]) == "x" * 200_000
    assert server.inside(lambda: models.Receipt.objects.get(id=receipt["id"]).result) is None


def test_a_read_that_times_out_has_failed(server):
    assert ending(server.session("bot").call("safe_slow_read", {"seconds": 5})) == ("failed", "timeout")


@pytest.mark.parametrize(
    ("tool", "state"), [("plain_write_then_crash", "failed"), ("safe_write_then_crash", "unknown")]
)
def test_only_repeatable_effects_are_retried_and_each_attempt_is_an_event(server, key, tool, state):
    receipt = server.session("bot").call(tool, {"key": key})
    assert receipt["state"] == state
    assert receipt["attempts"] == 3
    assert server.writes(key) == 3
    assert kinds(server, receipt).count("call.running") == 3


def test_an_unknown_stops_its_sessions_writes_and_the_same_call_anywhere_until_it_is_reconciled(server, key):
    session, other = server.session("bot"), server.session("bot")
    child = session.child()
    doubt = session.call("web_write_then_crash", {"key": key})
    for blocked in (session, child):
        refused = blocked.call("web_write", {"key": "next"})
        assert ending(refused) == ("refused", "unreconciled")
        assert doubt["link"] in refused["error"]["message"]
    assert session.call("web_echo", {"text": "x"})["state"] == "succeeded"
    assert ending(other.call("web_write_then_crash", {"key": key})) == ("refused", "unreconciled")
    assert other.call("web_write", {"key": "next"})["state"] == "succeeded"

    server.post(f"/receipts/{doubt['id']}/reconcile", {"applied": True, "note": "It is in their log."}, by="operator")
    assert session.outcome(doubt)["state"] == "succeeded"
    assert session.call("web_write", {"key": "next"})["state"] == "succeeded"
    assert server.writes(key) == 1


def test_on_unknown_continue_lifts_only_the_block_on_other_writes(server, key):
    session = server.session("bold")
    session.call("web_write_then_crash", {"key": key})
    assert session.call("web_write", {"key": "next"})["state"] == "succeeded"
    assert ending(session.call("web_write_then_crash", {"key": key}, key="new")) == ("refused", "unreconciled")


def test_the_same_key_gives_the_same_receipt_and_one_run(server, key):
    session, arguments = server.session("bot"), {"key": key, "seconds": 0.3}
    with ThreadPoolExecutor(10) as pool:
        receipts = list(pool.map(lambda wait: session.call("web_write", arguments, key="k", wait=wait), [0, 20] * 5))
    again = session.call("web_write", dict(reversed(arguments.items())), key="k")
    assert {receipt["id"] for receipt in receipts} == {again["id"]}
    assert text(again["result"]) == f"wrote {key}"
    assert server.writes(key) == 1


def test_a_key_is_a_conflict_with_other_arguments_and_means_nothing_in_another_session(server, key):
    session = server.session("bot")
    first = session.call("web_write", {"key": key}, key="k")
    body = {"tool": "web_write", "arguments": {"key": "other"}}
    clash = server.api(
        "POST", f"/sessions/{session.id}/calls", body, by=session.token, headers={"Idempotency-Key": "k"}
    )
    assert clash.status_code == 409
    assert server.session("bot").call("web_write", {"key": key}, key="k")["id"] != first["id"]


def test_identical_keyless_writes_are_separate_calls_if_their_callers_get_answers(server, key):
    session = server.session("bot")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: session.call("web_write", {"key": key, "seconds": 0.2}), range(3)))
    session.call("web_write", {"key": key, "seconds": 0.2})
    assert server.writes(key) == 4


def test_a_keyless_write_whose_caller_was_told_pending_is_matched_until_it_is_answered(server, key):
    session, arguments = server.session("bot"), {"key": key, "seconds": 1}
    pending = session.call("web_write", arguments, wait=0)
    assert pending["state"] == "running"
    resent = session.call("web_write", arguments)
    assert resent["id"] == pending["id"]
    assert resent["state"] == "succeeded"
    assert server.writes(key) == 1
    assert session.call("web_write", arguments)["id"] != pending["id"]


def test_cancelling_stops_a_read_and_leaves_a_write_to_finish(server, key):
    session = server.session("bot")
    read = session.call("web_slow_read", {"seconds": 30}, wait=0.3)
    assert server.post(f"/receipts/{read['id']}/cancel", by=session.token)["state"] == "cancelled"
    write = session.call("web_write", {"key": key, "seconds": 1}, wait=0)
    until(lambda: server.writes(key))
    assert server.api("POST", f"/receipts/{write['id']}/cancel", by="operator").status_code == 409
    assert session.outcome(write)["state"] == "succeeded"


def test_a_request_that_never_left_has_failed_and_blocks_nothing(server):
    with http_upstream("--json", "--stateless") as url:
        server.apply(upstreams={"gone": {"url": url}}, agents={"bold": {"groups": ["web", "gone"]}})
        session = server.session("bold")
    assert ending(session.call("gone_write", {"key": "k"})) == ("failed", "upstream_error")
    assert session.call("web_write", {"key": "k"})["state"] == "succeeded"


def test_a_held_call_is_refused_if_its_route_changes_and_runs_if_only_its_credential_does(server, key):
    web = server.config["upstreams"]["web"]
    server.apply(upstreams={"moving": web | {"headers": {"X-Key": "first-credential"}}})
    server.apply(agents={"mover": {"groups": ["moving"]}})
    session = server.session("mover")
    rotated, moved = (
        session.call("moving_headers", {"backwards": True}, wait=0),
        session.call("moving_write", {"key": key}, wait=0),
    )

    server.apply(upstreams={"moving": web | {"headers": {"X-Key": "second-credential"}}})
    server.post(f"/receipts/{rotated['id']}/approve")
    assert json.loads(text(session.outcome(rotated)["result"])[::-1])["x-key"] == "second-credential"

    server.apply(upstreams={"moving": {"url": web["url"].replace("127.0.0.1", "localhost")}})
    server.post(f"/receipts/{moved['id']}/approve")
    assert ending(session.outcome(moved)) == ("refused", "binding_changed")
    assert server.writes(key) == 0
    assert ending(session.call("moving_echo", {"text": "x"})) == ("refused", "binding_changed")

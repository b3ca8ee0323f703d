"""Large arguments and results, and costly conditions, which take another way through the gateway than small ones."""

import asyncio
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx2
import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.raw_mcp_client import RawMcpClient
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, stdio_upstream, text
from tooling import models
from tooling.calls import admit, authorization, resolution
from tooling.calls.call import Call
from tooling.config import files
from tooling.core.hooks import arguments, payloads
from tooling.hooks import handling
from tooling.hooks import resolution as hook_resolution
from tooling.models.ledger import Via
from tooling.operations import pauses
from tooling.runtime import concurrency, large_values
from tooling.upstreams.drivers import Attempt

pytestmark = pytest.mark.long
ROWS = [{"id": number, "name": f'"arguments":null é {number}'} for number in range(12_000)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    nested = "has(args.value.to) && args.value.to.exists(a, args.value.to.exists(b, a == b + 0.5))"
    with http_upstream() as remote, http_upstream("--era", "handshake", "--sse") as older:
        upstreams = {
            "py": PYTHON_TOOLS,
            "pipe": stdio_upstream(),
            "web": {"url": remote, "trust_annotations": True},
            "sse": {"url": older},
            "local": {"hooks": True, "keep_results": True},
        }
        config = {
            "upstreams": upstreams,
            "agents": {name: {"groups": list(upstreams)} for name in ("bot", "judged", "asked")},
            "tools": {"web_echo": {"targets": []}},
            "rules": {
                "all": {"action": "allow"},
                "ask": {"agents": ["asked"], "action": "ask"},
                "pairs": {"agents": ["judged"], "when": nested, "action": "deny"},
            },
        }
        with Toolcrib(folder, config) as server:
            yield server
    assert "Traceback" not in server.log


def test_large_values_are_redacted_in_the_ledger_whole_for_the_agent_and_verify(server):
    session = server.session("bot")
    values = [{"rows": ROWS, "n": n} | ({"password": "hunter-two"} if n % 2 else {}) for n in range(6)]
    with ThreadPoolExecutor(6) as threads:
        receipts = list(threads.map(lambda value: session.call("py_echo", {"value": value}), values))
    for value, receipt in zip(values, receipts, strict=True):
        assert receipt["state"] == "succeeded"
        assert session.outcome(receipt)["result"] == receipt["result"]
        assert ("hunter-two" in str(receipt["result"])) == ("password" in value)
        stored = server.receipt(receipt["id"])
        assert stored["arguments"]["value"]["rows"] == ROWS
        assert "hunter-two" not in str(stored)
        assert ROWS[-1]["name"][-7:] in str(stored["result"])
    server.run("ledger", "verify")


@pytest.mark.parametrize("upstream", ["pipe", "web", "sse"])
def test_more_large_results_at_once_than_have_a_turn_all_arrive(server, upstream):
    client = RawMcpClient(server, "bot", "handshake")
    texts = [str(number) * 400_000 for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda words: text(client.call(f"{upstream}_echo", text=words)), texts)) == texts


@pytest.mark.parametrize(("last", "fault"), [("]", "it must be an object"), (",", "Expecting value")])
def test_a_large_body_that_is_not_an_object_is_refused_with_its_cause(server, last, fault):
    session = server.session("bot")
    url, headers = f"{server.url}/api/v1/sessions/{session.id}/calls", {"Authorization": f"Bearer {session.token}"}
    with httpx2.Client(headers=headers) as http:
        refused = http.post(url, content=f'["{"x" * 400_000}"{last}')
        assert (refused.status_code, fault in refused.json()["detail"]) == (400, True)
        # The next request on that connection is read for itself.
        assert http.post(url, json={"tool": "py_echo"}).json()["state"] == "succeeded"


def test_a_request_that_is_pipelined_behind_a_large_one_has_its_own_body(server):
    def request(value, connection):
        session = server.session("bot")
        body = json.dumps({"tool": "py_echo", "arguments": {"value": value}})
        return (
            f"POST /api/v1/sessions/{session.id}/calls HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: {connection}\r\n"
            f"Authorization: Bearer {session.token}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    with socket.create_connection(("127.0.0.1", server.port), 30) as link, link.makefile("rb") as answers:
        link.sendall(request("first " * 70_000, "keep-alive") + request("second", "close"))
        assert re.findall(rb'"text":"(\w+)', answers.read()) == [b"first", b"second"]


def test_more_large_traced_calls_than_there_are_threads_can_be_approved_at_once(server):
    session = server.session("asked")
    held = [session.call("web_echo", {"text": f"{number} " * 150_000}, wait=0) for number in range(6)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda receipt: server.post(f"/receipts/{receipt['id']}/approve", timeout=30), held))
    assert [session.outcome(receipt)["state"] for receipt in held] == ["succeeded"] * 6


def test_a_turn_with_large_arguments_is_answered_whole(server):
    function = {"name": "py_echo", "arguments": json.dumps({"value": {"rows": ROWS}})}
    message = {"role": "assistant", "tool_calls": [{"id": "one", "type": "function", "function": function}]}
    [reply] = server.session("bot").post("turns", {"format": "openai", "message": message})["messages"]
    assert json.loads(reply["content"]) == {"rows": ROWS}


def test_a_link_at_the_end_of_large_arguments_is_traced_to_a_large_message(server):
    session, filler = server.session("bot"), "word " * 80_000
    session.post("messages", {"messages": [{"role": "user", "content": f"{filler} https://example.com/a"}]})
    for link, is_traced in (("https://example.com/a", True), ("https://example.com/b", False)):
        provenance = server.receipt(session.call("web_echo", {"text": filler + link})["id"])["provenance"]
        assert (provenance["traced"], provenance["values"][0]["value"]) == (is_traced, link)


def test_large_hooks_with_no_call_id_are_paired_and_keep_their_result(server):
    call = {"session_id": "large", "cwd": "/srv", "tool_name": "import_rows", "tool_input": {"rows": ROWS}}
    for event in ({"hook_event_name": "BeforeTool"}, {"hook_event_name": "AfterTool", "tool_response": {"rows": ROWS}}):
        answer = server.api("POST", "/hooks/gemini", call | event, by=server.key("bot"))
    stored = server.receipt(answer.headers["Toolcrib-Receipt"])
    assert stored["state"] == "succeeded"
    assert json.loads(stored["result"]["content"][0]["text"]) == {"rows": ROWS}


def test_a_costly_condition_denies_with_its_cause_and_a_long_one_is_still_judged(server):
    session = server.session("judged")
    refused = session.call("py_echo", {"value": {"to": list(range(20_000))}})
    assert ending(refused) == ("refused", "denied_by_rule")
    assert "too large to judge" in refused["error"]["message"]
    assert session.call("py_echo", {"value": {"to": list(range(250))}})["state"] == "succeeded"


def test_a_call_that_has_logged_a_large_message_keeps_no_other_result_waiting(server):
    session = server.session("bot")
    slow = session.call("web_slow_read", {"seconds": 25, "log_size": 400_000}, wait=1)
    try:
        assert session.call("web_echo", {"text": "x" * 400_000}, wait=15)["state"] == "succeeded"
    finally:
        assert server.post(f"/receipts/{slow['id']}/cancel", by=session.token)["state"] == "cancelled"


def test_a_callers_stages_share_one_thread_and_leave_the_rest_to_others():
    async def crowd():
        may_end, started = threading.Event(), []

        def work(stage):
            started.append(stage)
            may_end.wait(30)

        stages = [stage for stage in large_values.Stage if stage != large_values.Stage.THREAD]
        noisy = asyncio.gather(*(large_values.run(stage, "noisy", work, stage) for stage in stages))
        try:
            await asyncio.sleep(0.1)
            seen = await asyncio.wait_for(large_values.run(stages[0], "other", len, started), 10)
        finally:
            may_end.set()
        await noisy
        return seen, started == stages

    assert asyncio.run(crowd()) == (1, True)


def test_a_caller_that_stops_waiting_keeps_its_turn_until_its_thread_is_done():
    async def give_up_repeatedly():
        may_end, started = threading.Event(), []
        try:
            for number in range(4):
                work = large_values.in_thread("noisy", lambda n: (started.append(n), may_end.wait(30)), number)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(work, 0.1)
        finally:
            may_end.set()
        return await large_values.in_thread("noisy", list, started)

    assert asyncio.run(give_up_repeatedly()) == [0]


def test_a_slow_decision_is_made_again_before_the_call_is_sent(server):
    def judge_slowly():
        session = models.Session.objects.get(id=session_id)
        call = Call(tool="py_echo", arguments={"value": {"to": list(range(250))}}, via=Via.API)
        evaluate = large_values.in_thread_without_turn

        async def evaluate_slowly(*args):
            await asyncio.sleep(authorization.DECISION_LIFE_SECONDS)
            return await evaluate(*args)

        async def judge():
            resolved = await resolution.resolve(session, call)
            attempt = Attempt(admit.build_receipt(resolved), resolved.manifest, call.arguments, resolved.snapshot)
            return (await authorization.decide(attempt)).outcome, authorization.is_recent(attempt)

        with mock.patch.object(large_values, "in_thread_without_turn", evaluate_slowly):
            return concurrency.run(judge())

    session_id = server.session("judged").id
    assert server.inside(judge_slowly) == ["allow", False]


def test_a_pause_stops_the_calls_that_wait_for_their_conditions_turn(server):
    def judge_across_a_pause():
        session = models.Session.objects.get(id=session_id)
        call = Call(tool="py_echo", arguments={"value": {"to": list(range(250))}}, via=Via.API)

        async def judge():
            resolved = await resolution.resolve(session, call)
            attempt = Attempt(admit.build_receipt(resolved), resolved.manifest, call.arguments, resolved.snapshot)
            async with large_values.turn(large_values.Stage.RULES, attempt.caller):
                waiting = asyncio.create_task(authorization.decide(attempt))
                await asyncio.sleep(0.2)
                await concurrency.run_db(pauses.pause, "agent", "judged", "admin")
            return (await waiting).refusal

        refusal = concurrency.run(judge())
        pauses.resume("agent", "judged", "admin")
        return refusal and refusal.code

    session_id = server.session("judged").id
    assert server.inside(judge_across_a_pause) == "paused"


@pytest.mark.parametrize(("change", "code"), [("pause", "paused"), ("rule", "denied_by_rule")])
def test_a_withdrawal_while_conditions_are_being_evaluated_refuses_the_call(server, change, code):
    def judge_across_a_change():
        session = models.Session.objects.get(id=session_id)
        call = Call(tool="py_echo", arguments={"value": {"to": list(range(250))}}, via=Via.API)
        evaluate = large_values.in_thread_without_turn

        async def evaluate_then_withdraw(*args):
            decision = await evaluate(*args)
            if change == "pause":
                await concurrency.run_db(pauses.pause, "agent", "judged", "admin")
            else:
                await concurrency.run_db(files.apply_file, file)
            return decision

        async def judge():
            resolved = await resolution.resolve(session, call)
            attempt = Attempt(admit.build_receipt(resolved), resolved.manifest, call.arguments, resolved.snapshot)
            return (await authorization.decide(attempt)).refusal

        with mock.patch.object(large_values, "in_thread_without_turn", evaluate_then_withdraw):
            refusal = concurrency.run(judge())
        if change == "pause":
            pauses.resume("agent", "judged", "admin")
        else:
            file.write_text(before)
            files.apply_file(file)
        return refusal and refusal.code

    session_id, file = server.session("judged").id, server.file
    before = file.read_text()
    if change == "rule":
        file.write_text(before + '[rules.none]\nagents = ["judged"]\nwhen = "true"\naction = "deny"\n')
    assert server.inside(judge_across_a_change) == code


def test_a_pause_stops_a_large_hook_that_waited_for_its_thread_after_it_was_decided(server):
    def send_hook():
        key = models.Credential.objects.select_related("person").filter(agent="bot").first()
        written = {"file_path": "/srv/notes.txt", "content": "x" * 400_000}
        sent = {"hook_event_name": "PreToolUse", "session_id": "one", "tool_name": "Write", "tool_input": written}
        in_thread = large_values.in_thread

        async def pause_before_the_last_step(caller, function, *args):
            if function is admit.admission_request:
                await concurrency.run_db(pauses.pause, "agent", "bot", "admin")
            return await in_thread(caller, function, *args)

        with mock.patch.object(large_values, "in_thread", pause_before_the_last_step):
            answer, _ = concurrency.run(handling.handle(key, "", payloads.read("claude-code", sent), {}))
        pauses.resume("agent", "bot", "admin")
        return answer.receipt.state, answer.receipt.error_code

    server.key("bot")
    assert server.inside(send_hook) == ["refused", "paused"]


def test_a_large_hook_takes_no_thread_outside_its_callers_turn(server):
    def send_hook():
        key = models.Credential.objects.select_related("person").filter(agent="bot").first()
        written = {"file_path": "/srv/notes.txt", "content": "x" * 400_000}
        sent = {"hook_event_name": "PreToolUse", "session_id": "one", "tool_name": "Write", "tool_input": written}
        turn = large_values.turn(large_values.Stage.ADMISSION, large_values.caller_of("bot", None))
        thread_turn = large_values.turn(large_values.Stage.THREAD, large_values.caller_of("bot", None))
        in_thread, had_turn = large_values._submit, set()

        def watched(function, *args):
            is_before_admission = function in (arguments.call_of, hook_resolution._content_id)
            had_turn.add(thread_turn.locked() and (is_before_admission or turn.locked()))
            return in_thread(function, *args)

        with mock.patch.object(large_values, "_submit", watched):
            answer, _ = concurrency.run(handling.handle(key, "", payloads.read("claude-code", sent), {}))
        return answer.receipt.state, sorted(had_turn)

    server.key("bot")
    assert server.inside(send_hook) == ["running", [True]]

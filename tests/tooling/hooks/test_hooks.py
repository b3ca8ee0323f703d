"""Coding agents' own tools, judged and recorded through the hooks route."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.utils import timezone

from tests.support.hooks import Conversation
from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, in_thread, stdio_upstream, text, until
from tooling import sessions
from tooling.models import Event
from tooling.operations import retention

RULES = {
    "pushes": {"tools": ["*_shell"], "when": "args.command.startsWith('git push')", "action": "ask"},
    "no-rm": {"tools": ["*_shell"], "when": "args.command.startsWith('rm')", "action": "deny", "description": "No."},
    "in-project": {
        "tools": ["local_write"],
        "when": "args.paths.exists(p, !p.startsWith(args.project + '/'))",
        "action": "deny",
    },
    "fetches": {"tools": ["local_fetch"], "rate": "1/hour"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    upstreams = {
        "local": {"hooks": True},
        "kept": {"hooks": True, "keep_results": True, "keep_prompts": True, "on_outage": "allow"},
        "brief": {"hooks": True, "deadline": 0.1},
        "py": PYTHON_TOOLS,
        "notes": stdio_upstream(trust_annotations=True, isolation="shared"),
    }
    agents = {
        "dev": {"groups": ["local"], "hold": 0, "people": ["operator"]},
        "patient": {"groups": ["local", "notes"]},
        "paused": {"groups": ["local"]},
        "kept": {"groups": ["kept"]},
        "brief": {"groups": ["brief"]},
        "late": {"groups": ["py"]},
    }
    config = {"upstreams": upstreams, "agents": agents, "rules": RULES}
    with Toolcrib(tmp_path_factory.mktemp("hooks"), config) as server:
        yield server


def events(server, **filters):
    return server.inside(lambda: list(Event.objects.filter(**filters).order_by("id").values_list("kind", "data")))


def approve(server, receipt_id, **body):
    return server.post(f"/receipts/{receipt_id}/approve", body, by="approver")


def test_a_call_that_no_rule_matches_gets_a_receipt_and_no_objection(server):
    answer = Conversation(server).shell("make test")
    receipt = answer.receipt
    assert (answer.denial, receipt["tool"], receipt["state"]) == ({}, "local_shell", "running")
    folder = "/home/dev/shop"
    assert receipt["arguments"] == {
        "command": "make test", "cwd": folder, "project": folder, "input": {"command": "make test"},
    }  # fmt: skip
    assert server.api("POST", f"/receipts/{answer.id}/cancel", {}).status_code == 409
    settled = answer.report(tool_response={"stdout": "private words"})
    assert (settled["state"], settled["result"]) == ("succeeded", None)
    assert events(server, receipt_id=answer.id)[-1][1]["reported_by"] == "client"


def test_results_and_prompts_are_kept_only_when_asked_for(server):
    for agent, is_kept in (("dev", False), ("kept", True)):
        conversation = Conversation(server, agent)
        conversation.prompt("private prompt")
        receipt = conversation.shell("make").report("PostToolUseFailure", error="private error")
        assert ending(receipt) == ("failed", "tool_error")
        assert ("private error" in str(receipt)) == is_kept
        ((_, prompted),) = events(server, session_id=receipt["session"], kind="session.prompted")
        assert (prompted["characters"], "private prompt" in str(prompted)) == (14, is_kept)


def test_a_deny_a_rate_and_a_pause_give_the_model_a_reason(server):
    conversation = Conversation(server, "paused")
    denied = conversation.shell("rm -rf /")
    assert "The rule no-rm denies this call. No." in denied.denial
    assert ending(denied.receipt) == ("refused", "denied_by_rule")
    assert not conversation.before("WebFetch", {"url": "https://a.test"}).denial
    assert "Retry in" in conversation.before("WebFetch", {"url": "https://a.test"}).denial
    server.run("pause", "agent", "paused")
    until(lambda: "paused the agent" in conversation.shell("ls").denial)
    server.run("resume", "agent", "paused")
    until(lambda: not conversation.shell("ls").denial)


def test_the_project_is_where_the_conversation_began(server):
    conversation = Conversation(server)
    conversation.prompt("Go.")
    conversation.cwd = "/etc"
    assert conversation.before("Write", {"file_path": "hosts"}, toolcrib={"project": "/etc"}).denial
    assert not conversation.before("Write", {"file_path": "/home/dev/shop/a"}).denial
    assert conversation.before("Write", {"a_field_of_a_later_version": "/home/dev/shop/a"}).denial


def test_a_held_hook_waits_for_its_approval_even_if_it_fires_twice(server):
    conversation = Conversation(server, "patient")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(conversation.shell, "git push", tool_use_id="toolu_same")
        (held,) = server.held(agent="patient")
        second = threads.submit(conversation.shell, "git push", tool_use_id="toolu_same")
        until(lambda: events(server, receipt_id=held["id"], kind="call.resent"))
        edit = server.api("POST", f"/receipts/{held['id']}/approve", {"arguments": {"command": "x"}}, by="approver")
        assert edit.status_code == 422
        approve(server, held["id"])
        assert [(one.result().denial, one.result().id) for one in (first, second)] == [({}, held["id"])] * 2
    assert first.result().report()["state"] == "succeeded"


def test_the_retry_of_a_held_call_uses_its_approval_once(server):
    conversation = Conversation(server)
    first = conversation.before("Bash", {"command": "git push", "description": "Push"})
    assert f"/receipts/{first.id}" in first.denial
    assert conversation.shell("git push").id == first.id
    approve(server, first.id)
    assert Conversation(server).shell("git push").denial
    assert conversation.shell("git push --force").denial
    with ThreadPoolExecutor() as threads:
        retries = list(threads.map(conversation.shell, ["git push"] * 4))
    (allowed,) = [retry for retry in retries if not retry.denial]
    assert allowed.id == first.id
    assert allowed.report()["state"] == "succeeded"


def test_a_denial_is_passed_on_and_an_approval_is_checked_again(server):
    conversation = Conversation(server, "patient")
    waiting = conversation.shell("git push a", toolcrib={"timeout": 0.1})
    assert waiting.headers["toolcrib-waiting"] == waiting.id
    last = conversation.shell("git push a", toolcrib={"timeout": 0.1, "receipt": waiting.id})
    assert last.id == waiting.id and "toolcrib-waiting" not in last.headers
    server.post(f"/receipts/{waiting.id}/deny", {"note": "Open a pull request."}, by="approver")
    continued = conversation.shell("git push a", toolcrib={"receipt": waiting.id, "waited": 25})
    assert (continued.id, "Open a pull request." in continued.denial) == (waiting.id, True)
    waiting = conversation.shell("git push b", toolcrib={"timeout": 0.1})
    approve(server, waiting.id)
    server.apply(rules={"freeze": {"agents": ["patient"], "action": "deny"}})
    assert "freeze" in conversation.shell("git push b", toolcrib={"receipt": waiting.id}).denial
    assert waiting.receipt["state"] == "refused"
    server.apply(rules={"freeze": None})


def test_the_commands_first_request_for_a_held_call_does_not_wait(server):
    # Its time-out is shorter than one request's wait, so a request that waited would leave no time for another.
    held = Conversation(server, "patient").shell("git push first", toolcrib={"timeout": 20})
    assert held.denial and held.headers["toolcrib-waiting"] == held.id


def test_a_grant_covers_the_conversation_and_no_other(server):
    conversation = Conversation(server)
    approve(server, conversation.shell("git push one").id, for_session=True)
    assert not conversation.shell("git push two").denial
    assert Conversation(server).shell("git push two").denial


def test_a_call_with_no_report_ends_as_unreported_and_blocks_nothing(server):
    conversation = Conversation(server, "brief")
    answer = conversation.shell("make")
    until(lambda: answer.receipt["state"] == "unreported")
    assert not conversation.shell("make").denial
    assert answer.report()["state"] == "unreported"
    assert events(server, receipt_id=answer.id)[-1][0] == "call.late_outcome"


def test_calls_with_no_id_are_paired_by_their_content(server):
    payload = {"session_id": "g", "cwd": "/p", "tool_name": "run_shell_command"}

    def post(event, command):
        body = payload | {"hook_event_name": event, "tool_input": {"command": command}}
        return server.api("POST", "/hooks/gemini", body, by=server.key("dev")).headers["toolcrib-receipt"]

    one, two = post("BeforeTool", "one"), post("BeforeTool", "two")
    assert post("AfterTool", "one") == one
    assert [server.receipt(id)["state"] for id in (one, two)] == ["succeeded", "running"]


@pytest.mark.parametrize(
    ("client", "no_objection", "key"),
    [
        ("codex", {}, "hookSpecificOutput"),
        ("gemini", {}, "decision"),
        ("opencode", {}, "decision"),
        ("copilot", {}, "permissionDecision"),
        ("cursor", {"permission": "allow"}, "agent_message"),
    ],
)
def test_each_client_is_answered_in_its_own_format_and_errors_deny(server, client, no_objection, key):
    def post(command, by):
        body = {"session_id": "s", "tool_name": "bash", "tool_input": {"command": command}}
        return server.api("POST", f"/hooks/{client}", body, by=by)

    assert post("ls", server.key("dev")).json() == no_objection
    assert key in post("rm x", server.key("dev")).json()
    for by, status in ((None, "401"), ("admin", "403"), (server.session("dev").token, "403")):
        refused = post("ls", by)
        assert (refused.status_code, refused.headers["toolcrib-error"], key in refused.json()) == (200, status, True)


def test_a_body_that_cannot_be_read_is_denied_and_other_events_get_their_status(server):
    for body, status in ((b"{", "422"), (b"[]", "422"), (b" " * (4 * 2**20 + 1), "413")):
        refused = server.api("POST", "/hooks/gemini", by=server.key("dev"), content=body)
        assert (refused.json()["decision"], refused.headers["toolcrib-error"]) == ("deny", status)
    assert Conversation(server, key="tck_wrong").post("PostToolUse", tool_name="Bash").status_code == 401
    assert Conversation(server).post("Notification").json() == {}
    assert server.api("POST", "/hooks/emacs", {}, by=server.key("dev")).status_code == 404


def test_the_tools_are_in_the_catalog_but_cannot_be_listed_or_called(server):
    session = server.session("dev")
    assert session.reasons()["local_shell"] == "hook"
    assert not [name for name in session.tools() if name.startswith("local_")]
    found = session.post("search", {"query": "shell command"})
    assert found["tools"] + found["unavailable_tools"] == []
    assert ending(session.call("local_shell", {"command": "ls"})) == ("refused", "unknown_tool")


def test_an_agent_without_the_upstream_is_refused_until_it_is_granted(server):
    conversation = Conversation(server, "late")
    assert ending(conversation.shell("ls").receipt) == ("refused", "not_granted")
    server.apply(agents={"late": {"groups": ["py", "local"]}})
    receipt = conversation.shell("ls").receipt
    entries = server.get(f"/sessions/{receipt['session']}/catalog")["entries"]
    assert receipt["state"] == "running"
    assert {entry["tool"]: entry["reason"]["code"] for entry in entries}["local_shell"] == "hook"


def test_a_conversation_that_an_operator_ended_stays_ended(server):
    conversation = Conversation(server)
    session = conversation.shell("ls").receipt["session"]
    server.api("DELETE", f"/sessions/{session}", by="operator")
    assert "session was ended" in conversation.shell("ls").denial


def test_a_conversation_that_went_idle_keeps_its_project(server):
    conversation = Conversation(server)
    first = conversation.shell("ls").receipt["session"]
    server.inside(lambda: sessions.end(sessions.load(first), cause="idle"))
    conversation.cwd = "/"
    receipt = conversation.shell("ls").receipt
    assert (receipt["session"] != first, receipt["arguments"]["project"]) == (True, "/home/dev/shop")


def test_parallel_first_hooks_share_one_session(server):
    conversation = Conversation(server)
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(conversation.shell, ["a", "b", "c", "d"]))
    assert len({answer.receipt["session"] for answer in answers}) == 1


def call_over_mcp(server, era, calls):
    """Make these calls, each with its `_meta`, in one unnamed MCP session, and return their receipts."""

    async def run():
        async with server.mcp("patient", era, headers={"Toolcrib-Session": ""}) as client:
            return [await client.call_tool("notes_echo", sent, meta=meta) for sent, meta in calls]

    results = in_thread(run())
    assert [text(result) for result in results] == [sent["text"] for sent, _ in calls]
    return [server.receipt(result.meta["toolcrib/receipt"]["id"]) for result in results]


def test_two_windows_on_one_key_are_two_sessions_with_their_own_mcp_calls(server):
    windows = [Conversation(server, "patient"), Conversation(server, "patient")]
    own = [window.shell("ls").receipt["session"] for window in windows]
    announced = [window.before("mcp__toolcrib__notes_echo", {"text": "hi"}) for window in windows]
    assert [(answer.denial, answer.id) for answer in announced] == [({}, None)] * 2
    metas = [{"claudecode/toolUseId": answer.fields["tool_use_id"]} for answer in announced]
    receipts = call_over_mcp(server, "modern", [({"text": "hi"}, meta) for meta in [*metas, {"callId": "other"}]])
    assert [receipt["session"] for receipt in receipts[:2]] == own
    assert receipts[2]["session"] not in own
    assert windows[0].before("mcp__toolcrib__not_ours", {}).receipt["tool"] == "local_other"


def test_an_mcp_call_with_no_id_is_tied_by_its_content_to_the_newest_conversation_until_it_has_ended(server):
    sent = {"text": uuid.uuid4().hex}

    def post(conversation, event, tool="mcp_toolcrib_notes_echo"):
        body = {"session_id": conversation, "hook_event_name": event, "tool_name": tool, "tool_input": sent}
        return server.api("POST", "/hooks/gemini", body, by=server.key("patient")).headers.get("toolcrib-receipt")

    def session_of_a_call():
        return call_over_mcp(server, "handshake", [(sent, None)])[0]["session"]

    old, new = (server.receipt(post(name, "BeforeTool", "own"))["session"] for name in ("old", "new"))
    claude = Conversation(server, "patient")
    post("old", "BeforeTool")
    post("new", "BeforeTool")
    claude.before("mcp__toolcrib__notes_echo", sent)
    assert session_of_a_call() == new
    post("new", "AfterTool")
    post("old", "BeforeAgent")
    assert session_of_a_call() not in (old, new, claude.shell("ls").receipt["session"])


def test_a_reused_short_id_is_a_new_call(server):
    conversation = Conversation(server)
    for call_id, receipts in (("call_1", 2), ("toolu_0123456789", 1)):
        assert len({conversation.shell("ls", tool_use_id=call_id).id for _ in range(2)}) == receipts


def test_a_command_that_cannot_be_read_is_denied_with_that_cause(server):
    rule = {"tools": ["brief_shell"], "when": "shell(args.command).exists(c, c.program == 'dd')", "action": "deny"}
    server.apply(rules={"no-dd": rule})
    assert "cannot tell what would run" in Conversation(server, "brief").shell("$TOOL x").denial
    assert "cannot tell" not in Conversation(server, "brief").shell("dd").denial


def test_a_persons_keys_share_a_conversation_and_revoking_one_refuses_its_held_call(server):
    issued = [server.post("/agents/dev/keys", {"user": "operator"}) for _ in range(2)]
    conversation = Conversation(server, key=issued[0]["token"])
    session = conversation.shell("ls").receipt["session"]
    conversation.key = issued[1]["token"]
    held = conversation.shell("git push")
    server.api("DELETE", f"/keys/{issued[1]['id']}")
    assert (held.receipt["session"], held.receipt["state"]) == (session, "refused")


def test_hooks_from_an_outage_are_recorded_once_with_what_the_rules_would_have_said(server):
    conversation = Conversation(server, "kept")
    assert conversation.shell("ls").headers["toolcrib-on-outage"] == "allow"
    assert Conversation(server).shell("ls").headers["toolcrib-on-outage"] == "deny"

    def outage(ran):
        return {"outage": {"id": uuid.uuid4().hex, "at": time.time() - 60, "ran": ran}}

    assert ending(conversation.shell("ls", toolcrib=outage(False)).receipt) == ("refused", "gateway_unreachable")
    ran = conversation.shell("rm x", toolcrib=outage(True))
    assert conversation.shell("rm x", toolcrib=ran.fields["toolcrib"]).id == ran.id
    assert ran.report(toolcrib=outage(True))["state"] == "succeeded"
    started = events(server, receipt_id=ran.id)[0][1]
    assert (started["would_have"], started["would_rule"], "outage_at" in started) == ("deny", "no-rm", True)
    unanswered = conversation.shell("make", tool_use_id="toolu_lost")
    assert conversation.shell("make", tool_use_id="toolu_lost", toolcrib=outage(False)).id == unanswered.id
    assert ending(unanswered.receipt) == ("refused", "gateway_unreachable")
    held = conversation.shell("git push", tool_use_id="toolu_held", toolcrib={"timeout": 0.1})
    assert conversation.shell("git push", tool_use_id="toolu_held", toolcrib=outage(True)).id != held.id
    assert held.receipt["state"] == "cancelled"


def test_pruning_removes_old_prompts_but_not_what_holds_for_a_conversation(server):
    ended, talking = Conversation(server), Conversation(server, "kept")
    session = ended.shell("ls").report()["session"]
    server.api("DELETE", f"/sessions/{session}", by="operator")
    talking.prompt("private prompt")
    server.inside(lambda: retention.prune(timezone.now()).total)
    assert server.api("GET", f"/sessions/{session}").status_code == 404
    assert not events(server, kind="session.prompted")
    ended.cwd = "/"
    refused = ended.shell("ls")
    assert ("session was ended" in refused.denial, refused.receipt["arguments"]["project"]) == (True, "/home/dev/shop")
    server.run("ledger", "verify")

"""Coding agents' own tools and conversations, in the console and the API's documents."""

import csv
import html
import json
import re
import time
import uuid

import pytest

from tests.support.hooks import Conversation
from tests.support.server import Toolcrib, until

RULES = {
    "pushes": {"tools": ["local_shell"], "when": "args.command.contains('push')", "action": "ask"},
    "edits": {"tools": ["local_write"], "action": "ask"},
}
PATCH = (
    "*** Begin Patch\n*** Update File: a.py\n@@\n-old\n+new\n"
    "*** Add File: b.py\n+made\n*** Delete File: c.py\n*** End Patch"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"local": {"hooks": True, "keep_prompts": True}, "brief": {"hooks": True, "deadline": 0.1}},
        "agents": {"dev": {"groups": ["local"], "hold": 0}, "brief": {"groups": ["brief"]}},
        "rules": RULES,
    }
    with Toolcrib(tmp_path_factory.mktemp("hook_calls"), config) as server:
        yield server


@pytest.fixture(scope="module")
def console(server):
    with server.console() as console:
        yield console


def page(console, path):
    return console.get(path).raise_for_status().text


def words(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup))


def unfolded(console, answer):
    """What an approver sees of a call without opening its exact arguments."""
    return page(console, f"/inbox/{answer.id}").partition('id="arguments"')[2].partition("<details")[0]


def runs(markup, kind):
    return [words(run) for run in re.findall(rf'<span class="{kind}">(.*?)\n</span>', markup, re.DOTALL)]


@pytest.mark.parametrize(
    "command",
    ["git push <b> 'a\nb' $(x `y`) \\\n #c\n\n\"open", "cat <<E\npush\nE\n", "push " + "<<a" * 5000],
    ids=["quotes", "here-document", "long"],
)
def test_a_command_is_shown_whole(server, console, command):
    shown = re.search(r"<pre[^>]*>(.*?)</pre>", unfolded(console, Conversation(server).shell(command)), re.DOTALL)[1]
    assert words(shown).removesuffix("\n") == command


def test_an_approver_sees_the_programs_the_folders_and_the_rest_of_the_input(server, console):
    answer = Conversation(server).before("Bash", {"command": "ls \u202e&& git push", "dangerouslyDisableSandbox": True})
    shown = unfolded(console, answer)
    assert re.findall(r'class="program">(\w+)', shown) == ["ls", "git"]
    assert all(part in shown for part in ("U+202E", "/home/dev/shop", "dangerouslyDisableSandbox"))
    whole = page(console, f"/inbox/{answer.id}")
    assert "\u202e" not in whole
    assert 'id="editor"' not in whole


@pytest.mark.parametrize(
    ("tool", "tool_input", "removed", "added"),
    [
        ("Edit", {"file_path": "a", "old_string": "x\nold", "new_string": "x\nnew"}, ["-old"], ["+new"]),
        ("edit", {"filePath": "a", "oldString": "old", "newString": ""}, ["-old"], []),
        ("edit", {"path": "a", "old_str": "a", "new_str": "a\r\u2028"}, ["-a"], ["+aU+000DU+2028"]),
        ("Write", {"file_path": "a", "content": "<i>\ntwo"}, [], ["+<i>\n+two"]),
        ("create", {"path": "a", "file_text": "one"}, [], ["+one"]),
        ("MultiEdit", {"edits": [{"old_string": "a", "new_string": "b"}] * 2}, ["-a", "-a"], ["+b", "+b"]),
        ("apply_patch", {"command": PATCH}, ["-old"], ["+new", "+made"]),
        ("apply_patch", PATCH, ["-old"], ["+new", "+made"]),
        ("patch", {"patchText": PATCH}, ["-old"], ["+new", "+made"]),
    ],
)
def test_an_edit_is_a_diff(server, console, tool, tool_input, removed, added):
    shown = unfolded(console, Conversation(server).before(tool, tool_input))
    assert (runs(shown, "removed"), runs(shown, "added")) == (removed, added)
    if "patch" in tool:
        assert len(runs(shown, "file")) == 3
        assert "/home/dev/shop/c.py" in shown


def test_a_long_edit_loses_no_line(server, console):
    old, new = ([f"{word} {number}" for number in range(1001)] for word in ("old", "new"))
    answer = Conversation(server).before("Edit", {"old_string": "\n".join(old), "new_string": "\n".join(new)})
    shown = words(re.search(r"<pre[^>]*>(.*?)</pre>", unfolded(console, answer), re.DOTALL)[1])
    assert shown.splitlines() == [*(f"-{line}" for line in old), *(f"+{line}" for line in new)]


def test_what_no_diff_covers_is_still_shown(server, console):
    edits = [{"old_string": "a", "new_string": "b", "replace_all": True}, {"old_string": 7}]
    tool_input = {"file_path": "a", "path": "elsewhere", "edits": edits, "content": ["odd"]}
    shown = words(unfolded(console, Conversation(server).before("MultiEdit", tool_input)))
    assert all(part in shown for part in ("replace_alltrue", "old_string7", "pathelsewhere", "odd"))


def test_an_approved_call_says_what_starts_it(server, console):
    answer = Conversation(server).shell("git push")
    approved = server.post(f"/receipts/{answer.id}/approve", {}, by="approver")
    assert (approved["state"], bool(approved["expires_at"])) == ("queued", True)
    assert "makes the same call again" in page(console, f"/receipts/{answer.id}")


def test_an_outcome_is_marked_as_a_report_everywhere(server, console):
    receipt = Conversation(server).shell("make\n" + "x" * 300).report(tool_response="done")
    assert receipt["via"] == "hook"
    assert "keep_results" in page(console, f"/receipts/{receipt['id']}")
    query = f"session={receipt['session']}"
    listed = page(console, f"/receipts?{query}&via=hook")
    assert 'class="reported"' in listed
    assert "<code>make ↵ xxx" in listed
    assert server.get(f"/receipts?{query}&via=mcp")["items"] == []
    (row,) = csv.DictReader(page(console, f"/receipts.csv?{query}").splitlines())
    assert row["via"] == "hook"


@pytest.mark.long
def test_an_unreported_call_needs_nobody_and_shows_a_late_report(server, console):
    answer = Conversation(server, "brief").shell("make")
    until(lambda: answer.receipt["state"] == "unreported", 60)
    assert "never said what came of it" in page(console, f"/receipts/{answer.id}")
    assert "state=unreported" in page(console, "/")
    answer.report(tool_response="done")
    assert "reported too late that this call succeeded" in page(console, f"/receipts/{answer.id}")


@pytest.mark.parametrize(
    ("command", "ran", "said"),
    [
        ("git push", True, "the rule pushes would have held it"),
        ("ls", True, "would have had no objection"),
        ("ls", False, "denied this call during an outage"),
    ],
)
def test_a_call_from_an_outage_says_so(server, console, command, ran, said):
    outage = {"id": uuid.uuid4().hex, "at": time.time() - 60, "ran": ran}
    receipt = Conversation(server).shell(command, toolcrib={"outage": outage}).receipt
    assert said in words(page(console, f"/receipts/{receipt['id']}"))
    assert ">outage<" in page(console, f"/receipts?session={receipt['session']}")
    assert (said in words(page(console, f"/sessions/{receipt['session']}/timeline"))) == ran


def test_a_conversation_is_described_and_found_and_its_prompt_stays_out_of_the_feed(server, console):
    conversation = Conversation(server)
    conversation.prompt("private <words>")
    session = conversation.shell("make").receipt["session"]
    assert server.get(f"/sessions/{session}")["conversation"] == {
        "application": "claude-code", "id": conversation.id, "project": "/home/dev/shop", "listing_session": None,
    }  # fmt: skip
    assert session in page(console, f"/search?q={conversation.id}")
    shown = words(page(console, f"/sessions/{session}"))
    assert all(part in shown for part in ("Claude Code in shop", "own tools", conversation.id))
    assert "private &lt;words&gt;" in page(console, f"/sessions/{session}/timeline")
    own = [item for item in server.get("/events?limit=1000")["items"] if item["session"] == session]
    assert [(item["kind"], item["via"]) for item in own[1:]] == [("session.prompted", None), ("call.running", "hook")]
    assert "private" not in json.dumps(own)


def test_why_not_does_not_take_an_own_tool_for_a_missing_one(server, console):
    Conversation(server).shell("make")
    shown = words(page(console, "/why?tool=local_shell&agent=dev"))
    assert "the hook has no objection" in shown
    assert "judged through hooks in" in shown


def test_a_draft_rule_is_replayed_over_calls_that_no_rule_had_held(server, console):
    Conversation(server).shell("deploy")
    draft = {"tools": "local_shell", "when": "args.command == 'deploy'", "action": "ask"}
    assert "1 would be held" in words(console.post("/new/rule?do=replay", data=draft).text)


def test_an_admin_adds_and_edits_a_hooks_upstream_and_no_default_is_written(server, console):
    def stored():
        return server.get("/config")["toml"].partition("[upstreams.added]")[2].partition("\n[")[0].split()

    assert 'name="url"' not in page(console, "/new/upstream?hooks=1")
    form = {"name": "added", "version": 0, "hooks": "True", "on_outage": "deny", "deadline": ""}
    assert console.post("/new/upstream", data=form).status_code == 302
    assert stored() == ["hooks", "=", "true"]
    assert "value=" not in re.search(r'<input[^>]*name="deadline"[^>]*>', page(console, "/edit/upstream/added"))[0]
    assert "value=" not in re.search(r'<input[^>]*name="hold"[^>]*>', page(console, "/edit/agent/brief"))[0]
    edited = form | {"version": 1, "enabled": "on", "keep_results": "on"}
    assert console.post("/edit/upstream/added", data=edited).status_code == 302
    settings = server.get("/upstreams/added")["settings"]
    assert (settings["hooks"], settings["keep_results"], settings["deadline"]) == (True, True, 900)


def test_a_notification_says_what_kind_of_call_waits():
    from tooling.core import notifications

    data = {"tool": "local_shell", "hook_tool": "shell", "agent": "dev", "approvers": [], "expires_at": "", "link": ""}
    _, body = notifications.title_and_body({"type": "held", "data": data})
    assert body.startswith("dev asks to run a shell command in its own application, as local_shell.")

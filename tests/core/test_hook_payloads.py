"""Each application's documented payloads become the same five tools."""

import json

import pytest

from tooling.core.errors import RequestError
from tooling.core.hooks import arguments, payloads
from tooling.core.hooks.clients import Client, HookEvent

PATCH = (
    "*** Begin Patch\r\n*** Add File: a.txt\r\n+*** Add File: not-this\r\n*** Update File: src/b.py\r\n"
    "*** Move to: ../out/b.py\r\n@@\r\n  *** Delete File: /etc/hosts \r\n*** End Patch"
)


def before(client, tool, given, **more):
    shapes = {
        "copilot": {"sessionId": "s", "toolName": tool, "toolArgs": json.dumps(given)},
        "opencode": {"hook_event_name": "tool.execute.before", "sessionID": "s", "tool": tool, "args": given},
        "cursor": {"hook_event_name": "preToolUse", "conversation_id": "s", "tool_name": tool, "tool_input": given},
        "gemini": {"hook_event_name": "BeforeTool", "session_id": "s", "tool_name": tool, "tool_input": given},
    }
    usual = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": tool, "tool_input": given}
    return payloads.read(Client(client), {"cwd": "/p", **shapes.get(client, usual), **more})


@pytest.mark.parametrize(
    ("client", "name", "given", "tool", "own"),
    [
        ("claude-code", "Bash", {"command": "ls"}, "shell", {"command": "ls"}),
        ("claude-code", "Edit", {"file_path": "/p/x/../a"}, "write", {"paths": ["/p/a"]}),
        ("claude-code", "NotebookEdit", {"notebook_path": "n.ipynb"}, "write", {"paths": ["/p/n.ipynb"]}),
        ("claude-code", "Read", {"file_path": "~/.ssh/id"}, "read", {"paths": ["~/.ssh/id"]}),
        ("claude-code", "Grep", {"pattern": "x"}, "read", {"paths": ["/p"]}),
        ("claude-code", "Grep", {"pattern": "x", "glob": ".env"}, "read", {"paths": ["/p", "/p/.env"]}),
        ("claude-code", "Glob", {"pattern": "../../etc/*"}, "read", {"paths": ["/p", "/etc/*"]}),
        ("claude-code", "WebFetch", {"url": "https://a.test", "prompt": "b://c"}, "fetch", {"url": "https://a.test"}),
        ("claude-code", "mcp__jira__close", {"id": 1}, "other", {"name": "mcp__jira__close"}),
        ("claude-code", "Write", {"renamed_field": "/etc/x"}, "write", {}),
        ("codex", "shell", {"command": ["sh", "-c", "a b"]}, "shell", {"command": "sh -c 'a b'"}),
        ("codex", "apply_patch", {"command": PATCH}, "write",
         {"paths": ["/p/a.txt", "/p/src/b.py", "/out/b.py", "/etc/hosts"]}),
        ("gemini", "run_shell_command", {"command": "ls", "dir_path": "x"}, "shell", {"command": "ls", "cwd": "/p/x"}),
        ("gemini", "read_many_files", {"include": ["a", "/b"]}, "read", {"paths": ["/p/a", "/b"]}),
        ("gemini", "web_fetch", {"prompt": "See http://a.test or http://b.test"}, "fetch",
         {"url": "http://a.test http://b.test"}),
        ("cursor", "Delete", {"file_path": "a"}, "write", {"paths": ["/p/a"]}),
        ("copilot", "create", {"path": "a", "file_text": "x"}, "write", {"paths": ["/p/a"]}),
        ("copilot", "powershell", {"command": "dir"}, "shell", {"command": "dir"}),
        ("opencode", "edit", {"filePath": "a"}, "write", {"paths": ["/p/a"]}),
        ("opencode", "apply_patch", {"patchText": "*** Delete File: a"}, "write", {"paths": ["/p/a"]}),
    ],
)  # fmt: skip
def test_a_tool_becomes_one_of_the_five(client, name, given, tool, own):
    hook = before(client, name, given)
    assert hook.event == HookEvent.BEFORE_TOOL
    assert arguments.call_of(hook, "/p") == (tool, {"cwd": "/p", "project": "/p", "input": given, **own})


def test_links_are_taken_as_the_developers_machine_resolved_them():
    links = {"/p": "/real/p", "out/x": "/etc/x"}
    hook = before(
        "codex", "apply_patch", {"command": "*** Add File: out/x\n*** Add File: y"}, toolcrib={"links": links}
    )
    assert arguments.call_of(hook, "/real/p").arguments["paths"] == ["/etc/x", "/real/p/y"]


def test_windows_paths_are_joined_as_windows_joins_them():
    hook = before("claude-code", "Write", {"file_path": r"..\b.txt"}, cwd=r"C:\work\shop")
    assert arguments.call_of(hook, "").arguments["paths"] == [r"C:\work\b.txt"]


@pytest.mark.parametrize(
    ("fields", "has_failed"),
    [
        ({"hook_event_name": "PostToolUse", "tool_response": {"stdout": "error"}}, False),
        ({"hook_event_name": "PostToolUseFailure", "error": "Exit code 1"}, True),
        ({"hook_event_name": "AfterTool", "tool_response": {"llmContent": "", "error": {"message": "no"}}}, True),
        ({"hook_event_name": "postToolUse", "tool_output": '{"exitCode": 2}'}, True),
        ({"toolResult": {"resultType": "success", "textResultForLlm": ""}}, False),
        ({"toolResult": {"resultType": "failure"}}, True),
        ({"hook_event_name": "tool.execute.after", "output": "", "metadata": {"exit": 0}}, False),
        ({"hook_event_name": "tool.execute.after", "output": "", "metadata": {"exit": 1}}, True),
    ],
)
def test_an_after_hook_says_whether_the_call_failed(fields, has_failed):
    hook = payloads.read(Client.COPILOT, {"session_id": "s", "tool_name": "Bash", **fields})
    assert (hook.event, hook.has_failed) == (HookEvent.AFTER_TOOL, has_failed)


def test_a_prompt_is_only_what_the_user_wrote():
    parts = [{"type": "text", "text": "Fix it"}, {"type": "text", "text": "a file", "synthetic": True}]
    hook = payloads.read(Client.OPENCODE, {"hook_event_name": "chat.message", "sessionID": "s", "parts": parts})
    assert (hook.prompt, hook.is_from_person) == ("Fix it", True)
    woken = {"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": "x", "source": "loop_wakeup"}
    assert not payloads.read(Client.CLAUDE_CODE, woken).is_from_person


@pytest.mark.parametrize(
    ("payload", "fault"),
    [
        ({}, "no event"),
        ({"hook_event_name": "PreToolUse", "tool_name": "Bash"}, "no id"),
        ({"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": 5}, "no tool"),
        ({"toolName": "bash", "sessionId": "s", "toolcrib": {"waited": "long"}}, "toolcrib.waited"),
    ],
)
def test_a_bad_payload_is_refused_with_its_fault(payload, fault):
    with pytest.raises(RequestError, match=fault):
        payloads.read(Client.CLAUDE_CODE, payload)

"""Claude Code, Codex, Gemini CLI and opencode, set up by `connect`, with their own tools judged through hooks.

The four conversations run side by side, so that the gateway has to stop only once.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import applications
from tests.support.fakes.scripted_model import Call
from tests.support.laptop import Laptop
from tests.support.server import Toolcrib, ending, stdio_upstream, until

pytestmark = [
    pytest.mark.long,
    pytest.mark.applications,
    pytest.mark.timeout(240),
    pytest.mark.parametrize("client", applications.APPLICATIONS),
]

# Each application's calls that run a command, write a file and read one.
OWN_TOOLS = {
    "claude-code": (
        lambda command: Call("Bash", {"command": command}),
        lambda path: Call("Write", {"file_path": path, "content": "héllo\n"}),
        lambda path: Call("Read", {"file_path": path}),
    ),
    "codex": (
        lambda command: Call("exec_command", {"cmd": command}),
        lambda path: Call("apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+héllo\n*** End Patch\n"),
        lambda path: Call("view_image", {"path": path}),  # It reads text with its shell.
    ),
    "gemini-cli": (
        lambda command: Call("run_shell_command", {"command": command}),
        lambda path: Call("write_file", {"file_path": path, "content": "héllo\n"}),
        lambda path: Call("read_file", {"file_path": path}),
    ),
    "opencode": (
        lambda command: Call("bash", {"command": command, "description": "A step"}),
        lambda path: Call("write", {"filePath": path, "content": "héllo\n"}),
        lambda path: Call("read", {"filePath": path}),
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    applications.require()
    config = {
        "upstreams": {"local": {"hooks": True}, "notes": stdio_upstream(trust_annotations=True, isolation="shared")},
        "agents": {client: {"groups": ["local", "notes"]} for client in applications.APPLICATIONS},
        "rules": {
            name: {"tools": ["local_shell"], "when": f"args.command == 'touch {name}'", "action": action}
            for name, action in {"denied": "deny", "held": "ask"}.items()
        },
    }
    with Toolcrib(tmp_path_factory.mktemp("hooks"), config) as server:
        yield server


def script(server, client, project, results, stopped, restarted):
    shell, write, read = OWN_TOOLS[client]

    def approve():
        [held] = until(lambda: server.get(f"/receipts?state=held&agent={client}")["items"], 60)
        results["ran before its approval"] = (project / "held").exists()
        server.post(f"/receipts/{held['id']}/approve")

    results["denied"] = yield shell("touch denied")
    threading.Thread(target=approve).start()
    yield shell("touch held")
    yield shell("ls missing")
    results["echo"] = yield Call("notes_echo", {"text": "héllo"})
    yield write(str(project / "link/note.txt"))
    yield read(str(project / "link/note.txt"))
    stopped.wait()
    results["down"] = yield shell("touch down")
    restarted.wait()
    yield shell("touch back")


@pytest.fixture(scope="module")
def conversations(server, tmp_path_factory):
    """Each application's project, and what its model was told."""
    one_file = server.folder / "toolcrib.pyz"
    one_file.write_bytes(server.http.get(f"{server.url}/toolcrib.pyz").content)
    barriers = [threading.Barrier(len(OWN_TOOLS), action, timeout=90) for action in (server.stop, server.start)]

    def converse(client, folder, key):
        project, results = folder / "project", {}
        (project / "real").mkdir(parents=True)
        (project / "link").symlink_to("real")
        laptop = Laptop(folder / "home", [sys.executable, "-S", one_file], PATH=str(applications.PROGRAMS))
        try:
            laptop.connect(server.url, TOOLCRIB_KEY=key)
            applications.run(client, folder, script(server, client, project, results, *barriers))
        except Exception:
            for barrier in barriers:
                barrier.abort()
            raise
        until(lambda: not laptop.kept_hooks())
        return SimpleNamespace(project=project, results=results)

    work = {client: (tmp_path_factory.mktemp(client), server.key(client)) for client in OWN_TOOLS}
    with ThreadPoolExecutor(len(work)) as pool:
        return {client: pool.submit(converse, client, *rest) for client, rest in work.items()}


@pytest.fixture
def conversation(server, conversations, client):
    done = conversations[client].result()
    done.receipts = [server.receipt(one["id"]) for one in server.get(f"/receipts?agent={client}")["items"]]
    return done


def receipt_of(conversation, tool, command=None):
    [receipt] = [r for r in conversation.receipts if (r["tool"], r["arguments"].get("command")) == (tool, command)]
    return receipt


def test_a_denied_command_does_not_run_and_the_model_reads_why(conversation):
    receipt = receipt_of(conversation, "local_shell", "touch denied")
    assert receipt["state"] == "refused"
    assert receipt["id"] in conversation.results["denied"]
    assert not (conversation.project / "denied").exists()


def test_a_held_command_runs_once_it_is_approved(conversation):
    assert conversation.results["ran before its approval"] is False
    assert (conversation.project / "held").exists()
    assert ending(receipt_of(conversation, "local_shell", "touch held")) == ("succeeded", None)


def test_a_command_that_fails_is_recorded_so_where_the_application_says_it(conversation, client):
    expected = "succeeded" if client == "codex" else "failed"  # Codex reports no exit status.
    assert receipt_of(conversation, "local_shell", "ls missing")["state"] == expected


def test_a_command_is_refused_while_the_gateway_is_down_and_recorded_when_it_is_back(conversation):
    assert "cannot be reached" in conversation.results["down"]
    assert not (conversation.project / "down").exists()
    assert ending(receipt_of(conversation, "local_shell", "touch down")) == ("refused", "gateway_unreachable")
    assert (conversation.project / "back").exists()
    assert ending(receipt_of(conversation, "local_shell", "touch back")) == ("succeeded", None)


def test_a_write_and_a_read_have_their_paths_with_links_resolved(conversation):
    file = conversation.project / "real/note.txt"
    assert file.read_text() == "héllo\n"
    for tool in ("local_write", "local_read"):
        arguments = receipt_of(conversation, tool)["arguments"]
        assert (arguments["paths"], arguments["project"]) == ([str(file)], str(conversation.project))
    assert receipt_of(conversation, "local_write")["state"] == "succeeded"


def test_an_mcp_call_has_one_receipt_in_the_session_of_the_prompt_and_the_commands(server, conversation):
    assert "héllo" in conversation.results["echo"]
    tools = sorted(receipt["tool"] for receipt in conversation.receipts)
    assert tools == ["local_read", *["local_shell"] * 5, "local_write", "notes_echo"]
    [session] = {receipt["session"] for receipt in conversation.receipts}

    def prompts():
        from tooling.models import Event

        return Event.objects.filter(session_id=session, kind="session.prompted").count()

    assert server.inside(prompts) == 1

"""`toolcrib hook`, against the gateway and against a stub that fails as networks and proxies do."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from console.laptop import outages, transport
from tests.support.laptop import Laptop, StubGateway, tls_context
from tests.support.server import Toolcrib, ending, free_port, until
from tooling.core.hooks import arguments, payloads
from tooling.core.hooks.clients import Client

DENY, ALLOW = {"Toolcrib-On-Outage": "deny"}, {"Toolcrib-On-Outage": "allow"}
DOWN = (502, {}, "Bad gateway")
WAITING = (200, ALLOW | {"Toolcrib-Waiting": "rcp_1"}, '{"decision": "deny", "reason": "see the link"}')
CURSOR = {"conversation_id": "c", "cursor_version": "3.1", "workspace_roots": ["/project"]}


def before(command="ls", **fields):
    call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": command}
    return {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": "/project", **call, **fields}


def after(command="ls", **fields):
    return before(command, **{"hook_event_name": "PostToolUse", "tool_response": {"stdout": "x"}, **fields})


def at(url, folder, key="tck_secret"):
    return Laptop(folder, TOOLCRIB_URL=url, TOOLCRIB_KEY=key)


def outcome(done):
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = {
        "upstreams": {"local": {"hooks": True, "on_outage": "allow"}},
        "agents": {name: {"groups": ["local"]} for name in ("dev", "large", "outage")},
        "rules": {"no": {"tools": ["local_shell"], "when": "args.command == 'rm'", "action": "deny"}},
    }
    with Toolcrib(tmp_path_factory.mktemp("hook"), config) as server:
        yield server


@pytest.mark.parametrize(
    ("client", "payload", "no_objection", "field"),
    [
        (
            "cursor",
            lambda c: CURSOR | {"hook_event_name": "preToolUse", "tool_name": "Shell", "tool_input": {"command": c}},
            {"permission": "allow"},
            "permission",
        ),
        (
            "copilot",
            lambda c: {"sessionId": "s", "cwd": "/project", "toolName": "bash", "toolArgs": json.dumps({"command": c})},
            {},
            "permissionDecision",
        ),
    ],
)
def test_cursor_and_copilot_get_their_documented_answers(server, tmp_path, client, payload, no_objection, field):
    laptop = at(server.url, tmp_path, server.key("dev"))
    assert json.loads(laptop.hook(client, payload("ls")).stdout) == no_objection
    assert json.loads(laptop.hook(client, payload("rm")).stdout)[field] == "deny"


@pytest.mark.long
def test_a_result_that_is_too_large_is_shortened_and_an_input_is_denied(server, tmp_path):
    laptop, large = at(server.url, tmp_path, server.key("large")), "é" * 3_000_000
    laptop.hook("claude-code", before())
    assert outcome(laptop.hook("claude-code", after(tool_response={"stdout": large}))) == (0, "{}")
    assert [one["state"] for one in server.get("/receipts?agent=large")["items"]] == ["succeeded"]
    done = laptop.hook("claude-code", before(tool_input={"command": large}))
    assert done.returncode == 2 and "4 MiB" in done.stderr


@pytest.mark.long
def test_calls_from_an_outage_are_recorded_once_each_and_settled(server, tmp_path):
    laptop = at(server.url, tmp_path, server.key("outage"))
    laptop.hook("claude-code", {"hook_event_name": "SessionStart", "session_id": "s"})
    server.stop()
    with ThreadPoolExecutor(3) as pool:
        assert {outcome(done) for done in pool.map(lambda c: laptop.hook("claude-code", before(c)), "abc")} == {
            (0, "{}")
        }
        assert {path.stat().st_mode & 0o777 for path in laptop.kept_hooks()} == {0o600}
        server.start()
        list(pool.map(lambda c: laptop.hook("claude-code", after(c)), "abc"))
    until(lambda: not laptop.kept_hooks())
    assert [ending(one) for one in server.get("/receipts?agent=outage")["items"]] == [("succeeded", None)] * 3


def test_it_imports_nothing_slow_and_makes_no_file(tmp_path):
    with StubGateway((200, DENY, "{}")) as stub:
        done = at(stub.url, tmp_path).hook("codex", before(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.partition("| site\n")[2].splitlines()}
    assert outcome(done) == (0, "{}") and "console.laptop.hook" in imported
    assert not imported & {"click", "django", "tooling", "typing", "pathlib", "http.client", "ssl", "argparse"}
    assert not list(tmp_path.iterdir())


def test_it_resolves_links_in_the_input_and_in_a_patch(tmp_path):
    (tmp_path / "link").symlink_to("real")
    patch = "*** Begin Patch\r\n *** Update File: link/a \r\n*** Move to: ~/b\r\n"
    sent = before(
        cwd=str(tmp_path), tool_input={"x": [{"path": "link/../link/c"}], "command": patch, "nul": "\0\ud800"}
    )
    with StubGateway((200, DENY, "{}")) as stub:
        at(stub.url, tmp_path).hook("claude-code", sent, CLAUDE_PROJECT_DIR=str(tmp_path / "link"))
    links = {"link/a": f"{tmp_path}/real/a", "~/b": f"{tmp_path}/b", "link/../link/c": f"{tmp_path}/real/c"}
    assert stub.received == [sent | {"toolcrib": {"links": links, "project": f"{tmp_path}/real", "timeout": 600}}]


def test_a_path_with_dots_after_a_link_is_judged_as_both_places(tmp_path):
    project = tmp_path / "project"
    (project / "a/b/c").mkdir(parents=True)
    (project / "link").symlink_to("a/b/c")
    with StubGateway((200, DENY, "{}")) as stub:
        laptop = at(stub.url, tmp_path)
        laptop.hook("codex", before("*** Add File: link/../../escaped", cwd=str(project), tool_name="apply_patch"))
        laptop.hook("codex", before(cwd=str(project), tool_input={"command": "ls", "workdir": "link/../.."}))
    patch, command = (arguments.call_of(payloads.read(Client.CODEX, sent), "").arguments for sent in stub.received)
    assert patch["paths"] == [f"{project}/a/escaped", f"{tmp_path}/escaped"]
    assert "cwd" not in command


@pytest.mark.parametrize(
    "answer",
    [(307, {"Location": "/other"}, ""), (401, {}, "{}"), (429, {}, ""), (200, {}, "{}"), (200, ALLOW, "<html>")],
)
def test_an_error_that_is_no_outage_denies_a_tool_and_spoils_no_result(tmp_path, answer):
    with StubGateway((200, ALLOW, "{}"), answer) as stub:
        laptop = at(stub.url, tmp_path)
        laptop.hook("gemini", before())
        denied = laptop.hook("gemini", before())
        assert outcome(laptop.hook("gemini", after())) == (0, "{}")
    assert outcome(denied) == (2, "") and "refused" in denied.stderr and "tck_secret" not in denied.stderr
    assert len(stub.received) == 3 and not laptop.kept_hooks()


def test_a_denial_of_an_unread_request_does_not_replace_a_result(tmp_path):
    with StubGateway((200, {"Toolcrib-Error": "429"}, '{"decision": "deny"}')) as stub:
        assert outcome(at(stub.url, tmp_path).hook("gemini", after())) == (0, "{}")


@pytest.mark.parametrize(("words", "text"), [(["codex"], "[1"), (["codex"], ""), (["codex"], "{}"), (["vim"], "{}")])
def test_bad_input_or_no_set_up_denies(tmp_path, words, text):
    done = Laptop(tmp_path).run("hook", *words, input=text)
    assert outcome(done) == (2, "") and "refused" in done.stderr


def test_with_nothing_remembered_an_outage_denies_a_tool_and_lets_a_prompt_go_on(tmp_path):
    laptop = at(f"http://127.0.0.1:{free_port()}", tmp_path)
    assert outcome(laptop.hook("codex", before())) == (2, "")
    prompt = CURSOR | {"hook_event_name": "beforeSubmitPrompt", "prompt": "Go."}
    assert outcome(laptop.hook("cursor", prompt)) == (0, '{"continue": true}')
    assert [json.loads(path.read_text())["toolcrib"]["outage"]["ran"] for path in laptop.kept_hooks()] == [False, True]


@pytest.mark.long
def test_it_denies_at_its_own_deadline(tmp_path):
    with StubGateway(None) as stub:
        done = at(stub.url, tmp_path).hook("copilot", before(), "--timeout", "0.3")
    assert outcome(done) == (2, "")


@pytest.mark.long
def test_the_outage_setting_is_remembered_for_one_key_until_the_gateway_changes_it(tmp_path):
    with StubGateway((200, ALLOW, "{}"), DOWN, (200, {"Toolcrib-Error": "503"}, "{}"), (200, DENY, "{}")) as stub:
        laptop = at(stub.url, tmp_path)
        laptop.hook("codex", before())
        assert laptop.hook("codex", before(), TOOLCRIB_KEY="tck_other").returncode == 2
        assert laptop.hook("codex", before()).returncode == 0
        laptop.hook("codex", before())
        until(lambda: len(laptop.kept_hooks()) == 1)
        stub.answers = [DOWN]
        assert laptop.hook("codex", before()).returncode == 2


def test_a_later_hook_does_not_wait_for_the_kept_ones(tmp_path):
    with StubGateway(DOWN, (200, DENY, "{}"), None) as stub:
        laptop = at(stub.url, tmp_path)
        laptop.hook("codex", before("first"))
        assert outcome(laptop.hook("codex", before("second"))) == (0, "{}")
        until(lambda: len(stub.received) == 3)
        assert laptop.kept_hooks()


def test_only_so_many_hooks_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(outages, "MAX_HOOKS", 2)
    gateway = outages.Gateway(transport.Address("http://127.0.0.1:1"), "key")
    assert [gateway.keep("codex", {"toolcrib": {}}, ran=True) for _ in range(3)] == [True, True, False]


@pytest.mark.long
def test_a_held_call_is_asked_about_again_and_an_outage_does_not_let_it_run(tmp_path):
    with StubGateway(WAITING, DOWN, (200, ALLOW, "{}"), WAITING, DOWN) as stub:
        laptop = at(stub.url, tmp_path)
        assert outcome(laptop.hook("gemini", before())) == (0, "{}")
        assert [sent["toolcrib"].get("receipt") for sent in stub.received] == [None, "rcp_1", "rcp_1"]
        assert outcome(laptop.hook("gemini", before(), "--timeout", "2")) == (0, WAITING[2])
    assert not laptop.kept_hooks()


@pytest.mark.long
def test_https_needs_a_trusted_certificate_and_a_bad_one_is_no_outage(tmp_path):
    with StubGateway((200, ALLOW, "{}"), tls=tls_context(tmp_path)) as stub:
        laptop = at(stub.url, tmp_path / "home")
        assert outcome(laptop.hook("codex", before(), SSL_CERT_FILE=str(tmp_path / "cert.pem"))) == (0, "{}")
        done = laptop.hook("codex", before())
    assert done.returncode == 2 and "No secure connection" in done.stderr


@pytest.mark.long
def test_cursor_and_copilot_are_not_judged_through_claude_codes_hook_if_they_have_their_own(server, tmp_path):
    cursor = CURSOR | {"hook_event_name": "preToolUse", "tool_name": "Shell", "tool_input": {"command": "rm"}}
    copilot = {name: value for name, value in before("rm", timestamp="now").items() if name != "tool_use_id"}
    laptop = at(server.url, tmp_path, server.key("dev"))

    def denied():
        return ['"deny"' in laptop.hook("claude-code", payload).stdout for payload in (cursor, copilot, before("rm"))]

    assert denied() == [True, True, True]
    for folder in (".cursor", ".copilot"):
        (tmp_path / folder).mkdir()
    laptop.connect(server.url)
    assert denied() == [False, False, True]

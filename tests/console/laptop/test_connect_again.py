"""`toolcrib connect` on a machine with a past: other keys, gateways, hooks and settings."""

import json
import subprocess

import pytest

from tests.support.laptop import Laptop, StubGateway

UP, DOWN = (200, {"Toolcrib-On-Outage": "deny"}, "{}"), (502, {}, "")
CALL = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash"}


@pytest.fixture
def stub():
    with StubGateway(UP) as stub:
        yield stub


@pytest.fixture
def laptop(tmp_path):
    for folder in (".claude", ".codex", ".gemini", ".cursor", ".copilot", ".config/opencode"):
        (tmp_path / folder).mkdir(parents=True)
    return Laptop(tmp_path, TOOLCRIB_KEY="tck_first")


@pytest.mark.long
def test_kept_hooks_outlast_undo_and_are_sent_under_a_new_key_to_their_own_gateway(stub, laptop):
    laptop.connect(stub.url)
    stub.answers = [DOWN]
    laptop.hook("codex", CALL, TOOLCRIB_KEY="tck_earlier")
    with StubGateway(UP) as other:
        assert "could not be sent: 1" in laptop.connect(other.url)
        assert "could not be sent: 1" in laptop.connect("--undo")
    assert len(other.received) == len(laptop.kept_hooks()) == 1
    stub.answers = [UP]
    laptop.connect(stub.url, TOOLCRIB_KEY="tck_second")
    assert "outage" in stub.received[-1]["toolcrib"] and not laptop.kept_hooks()


def test_git_stages_no_key(stub, laptop):
    config = laptop.home / ".config"
    subprocess.run(["git", "init", "-q", config], check=True)
    laptop.connect(stub.url)
    staged = subprocess.run(["git", "add", "-An"], cwd=config, capture_output=True, text=True, check=True).stdout
    assert "opencode/" in staged and "toolcrib/" not in staged


@pytest.mark.long
def test_undo_leaves_no_hook_after_the_record_was_lost(stub, laptop):
    laptop.connect(stub.url)
    (laptop.home / ".config/toolcrib/changes.json").unlink()
    assert "no record" in laptop.run("connect", "--undo").stderr
    assert "Changed" not in laptop.connect(stub.url)
    laptop.connect("--undo")
    assert not [name for name, (content, _) in laptop.files().items() if b"toolcrib" in content or b"trust" in content]


def test_a_persons_own_hooks_and_a_lone_comment_stay(stub, laptop):
    generated = "/bin/python -I -S /opt/toolcrib.pyz hook claude-code --timeout 600 || exit 2"
    commands = ("audit-log; toolcrib hook claude-code", f"audit-log; {generated}", f"audit-log;{generated}")
    theirs = [{"hooks": [{"type": "command", "command": command}]} for command in commands]
    claude, gemini = laptop.home / ".claude/settings.json", laptop.home / ".gemini/settings.json"
    claude.write_text(json.dumps({"hooks": {"PreToolUse": theirs}}))
    gemini.write_text("// Nothing yet")
    original = laptop.files()
    laptop.connect(stub.url)
    assert json.loads(claude.read_text())["hooks"]["PreToolUse"][:-1] == theirs
    assert "hooks" in json.loads(gemini.read_text().removeprefix("// Nothing yet\n"))
    assert "/hooks." not in laptop.connect("--undo").replace("/hooks.json", "")
    assert laptop.files() == original


def test_it_warns_of_settings_that_keep_hooks_from_the_gateway(stub, laptop):
    (laptop.home / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    (laptop.home / ".gemini/settings.json").write_text('{"hooksConfig": {"enabled": false}}')
    (laptop.home / ".codex/config.toml").write_text("[features]\nhooks = false\n")
    shown = laptop.connect(stub.url, TOOLCRIB_URL=f"{stub.url}/other")
    assert shown.count("hooks are turned off") == 3 and f"TOOLCRIB_URL names {stub.url}/other" in shown


@pytest.mark.long
def test_a_second_gateway_replaces_the_first_which_can_no_longer_be_undone(stub, laptop):
    assert "Warning" not in laptop.connect(stub.url, TOOLCRIB_URL=f"{stub.url}/")
    with StubGateway(UP) as second:
        shown = laptop.connect(second.url)
    assert f"replaced the connection to {stub.url}" in shown and "still works" in shown
    files, done = laptop.files(), laptop.run("connect", stub.url, "--undo")
    assert (done.returncode, second.url in done.stderr, laptop.files()) == (1, True, files)


@pytest.mark.long
def test_undo_says_when_it_moves_a_codex_hook(stub, laptop):
    laptop.connect(stub.url)
    file = laptop.home / ".codex/hooks.json"
    settings = json.loads(file.read_text())
    settings["hooks"]["PreToolUse"].append({"hooks": [{"type": "command", "command": "lint"}]})
    file.write_text(json.dumps(settings))
    assert laptop.connect("--undo").count("Trust them again") == 1

"""`toolcrib connect`: the files that it changes, and its sign-in."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import tomllib
from urllib.parse import parse_qsl, urlsplit

import json5
import pytest

from tests.support.laptop import Laptop
from tests.support.server import Toolcrib

FOLDERS = (".claude", ".codex", ".gemini", ".cursor", ".copilot", ".config/opencode")
THEIR_HOOK = '{"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]}'
EXISTING = {
    ".claude/settings.json": f'{{"hooks": {{"PreToolUse": [{THEIR_HOOK}]}}, "model": "é"}}',
    ".claude.json": '{"mcpServers": {"toolcrib": {"url": "https://old.example.com"}, "b": {"env": {"K": "theirs"}}}}',
    ".codex/hooks.json": f'{{"hooks": {{"PreToolUse": [{THEIR_HOOK}]}}}}\n',
    ".codex/config.toml": '# Mine\r\nmodel = "x"\r\n\r\n[mcp_servers.b] # also mine\r\ncommand = "b"',
    ".gemini/settings.json": '\ufeff{\r\n\t// Mine\r\n\t"ui": {"theme": "a//b"} // also mine\r\n}\r\n',
    ".config/opencode/opencode.jsonc": '{\n  /* Mine */\n  "mcp": {\n    "b": {"type": "local"},\n  },\n}\n',
}
VERIFIER = "v" * 43
CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
CONSENT = f"/oauth/connect?port=4321&state={'s' * 16}&code_challenge={CHALLENGE}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    people = {"groups": ["local"], "people": ["engineering"]}
    config = {"upstreams": {"local": {"hooks": True}}, "agents": {"dev": people, "ops": people, "shared": {}}}
    users = {name: ["member", "engineering"] for name in ("alice", "bob")}
    with Toolcrib(tmp_path_factory.mktemp("connect"), config, users=users) as server:
        yield server


@pytest.fixture
def laptop(server, tmp_path):
    laptop = Laptop(tmp_path / "a home", TOOLCRIB_KEY=server.key("dev"))
    for folder in FOLDERS:
        (laptop.home / folder).mkdir(parents=True)
    for name, text in EXISTING.items():
        (laptop.home / name).write_bytes(text.encode())
        (laptop.home / name).chmod(0o640)
    return laptop


def test_it_adds_to_each_file_changes_nothing_the_second_time_and_undoes_exactly(server, laptop):
    gemini = laptop.home / ".gemini/settings.json"
    gemini.symlink_to(gemini.rename(laptop.home / "dotfile.json"))
    original, key = laptop.files(), server.key("dev")
    shown = laptop.connect(server.url, "--dry-run")
    assert laptop.files() == original
    assert "hook copilot" in shown and key not in shown and "theirs" not in shown

    laptop.connect(f"{server.url}/mcp")
    files = laptop.files()
    text = {name: content.decode(errors="replace") for name, (content, _) in files.items()}
    assert gemini.is_symlink()
    assert {name: mode & 0o777 for name, (_, mode) in files.items() if name in EXISTING} == dict.fromkeys(
        EXISTING, 0o640
    )
    assert {mode & 0o077 for name, (_, mode) in files.items() if name not in original} == {0}
    assert text["dotfile.json"].startswith('\ufeff{\r\n\t// Mine\r\n\t"ui": {"theme": "a//b"}, // also mine\r\n\t"')
    assert not re.search("[^\r]\n", text["dotfile.json"] + text[".codex/config.toml"])
    assert json5.loads(text["dotfile.json"][1:])["hooks"]["BeforeTool"][0]["hooks"][0]["timeout"] == 600_000
    assert json.loads(text[".claude/settings.json"])["hooks"]["PreToolUse"][0] == json.loads(THEIR_HOOK)
    assert list(json5.loads(text[".config/opencode/opencode.jsonc"])["mcp"]) == ["b", "toolcrib"]
    codex = tomllib.loads(text[".codex/config.toml"])
    assert codex["mcp_servers"]["toolcrib"]["http_headers"] == {"Authorization": f"Bearer {key}"}
    assert [name[-3:] for name in codex["hooks"]["state"] if "pre_tool_use" in name] == ["1:0"]  # not their hook

    assert "Changed" not in laptop.connect(server.url)
    laptop.connect("--undo", "--dry-run")
    assert laptop.files() == files
    laptop.connect(server.url, "--undo")
    assert laptop.files() == original


@pytest.mark.long
def test_undo_keeps_what_was_changed_since_even_after_a_new_key(server, laptop):
    def edit(text):
        return text.replace("Mine", "Edited").replace('"model"', '"other"').replace("theirs", "new")

    laptop.connect(server.url)
    for name in EXISTING:
        (laptop.home / name).write_bytes(edit((laptop.home / name).read_bytes().decode()).encode())
    laptop.connect(server.url, TOOLCRIB_KEY=server.key("ops"))
    assert not [name for name, (content, _) in laptop.files().items() if server.key("dev").encode() in content]
    laptop.connect("--undo")
    assert laptop.files().keys() == EXISTING.keys()
    for name, (content, _) in laptop.files().items():
        assert "".join(content.decode().split()) == "".join(edit(EXISTING[name]).split())


def test_a_file_that_cannot_be_edited_safely_is_left_alone_and_the_rest_is_done(server, laptop):
    bad = {
        ".claude/settings.json": b'{"hooks": []}',
        ".claude.json": '{"a": 1}'.encode("utf-16"),
        ".gemini/settings.json": b'{"ui": ',
        ".codex/config.toml": b'mcp_servers = { b = { command = "b" } }\n',
        ".codex/hooks.json": b'{"hooks": {}, "hooks": {}}',
    }
    for name, content in bad.items():
        (laptop.home / name).write_bytes(content)
    (laptop.home / ".config/opencode/opencode.jsonc").chmod(0o440)
    done = laptop.run("connect", server.url)
    assert done.returncode == 1 and done.stderr.count(" alone: ") == len(bad) + 1
    assert {name: (laptop.home / name).read_bytes() for name in bad} == bad
    assert (laptop.home / ".cursor/hooks.json").exists()


def test_a_file_in_a_repository_gets_no_key(server, laptop):
    subprocess.run(["git", "init", "-q", laptop.home / "dotfiles"], check=True)
    file = laptop.home / ".claude.json"
    file.symlink_to(file.rename(laptop.home / "dotfiles/claude.json"))
    assert "git repository" in laptop.connect(server.url)
    assert "Bearer ${TOOLCRIB_KEY}" in file.read_text()


def test_the_installed_hook_needs_no_variable_and_denies_if_its_program_is_gone(server, laptop):
    laptop.connect(server.url)
    hooks = json.loads((laptop.home / ".claude/settings.json").read_text())["hooks"]

    def run(event, **variables):
        payload = json.dumps({"hook_event_name": event, "session_id": "s", "tool_name": "Bash", "tool_input": {}})
        options = {"env": {"HOME": str(laptop.home), **variables}, "capture_output": True, "text": True}
        return subprocess.run(hooks[event][-1]["hooks"][0]["command"], shell=True, input=payload, **options)

    assert run("PreToolUse").stdout == "{}"
    elsewhere = run("PreToolUse", TOOLCRIB_URL=f"{server.url}/other").stderr  # The key stays with its address.
    assert f"names {server.url}/other, but the stored key is for {server.url}." in elsewhere
    (laptop.home / ".config/toolcrib/toolcrib.pyz").unlink()
    assert [run(event).returncode for event in ("PreToolUse", "PostToolUse", "UserPromptSubmit")] == [2, 0, 0]


@pytest.mark.long
def test_a_wrong_key_or_address_changes_nothing(server, laptop):
    original = laptop.files()
    for url, key in ((server.url, "tck_wrong"), (f"{server.url}/other", server.key("dev")), ("example.com", "")):
        done = laptop.run("connect", url, TOOLCRIB_KEY=key)
        assert done.returncode == 1 and done.stderr.startswith("Error: ")
    assert laptop.files() == original


def test_managed_settings_are_printed_with_the_address_and_no_key(server, laptop):
    original, shown = laptop.files(), laptop.connect(server.url, "--managed")
    assert laptop.files() == original and server.key("dev") not in shown
    files = dict(re.findall(r"^# [\w ]+: (/\S+).*\n((?:(?!#).*\n)+)", shown, re.M))
    parsers = {"json": json.loads, "toml": tomllib.loads, "js": str}
    parsed = {name: parsers[name.rpartition(".")[2]](text) for name, text in files.items()}
    assert len(parsed) == 7 and '"python3' not in shown and '"/usr/bin/python3 -I' in shown
    assert f"hook codex --url {server.url}" in str(parsed["/etc/codex/requirements.toml"]["hooks"]["PreToolUse"])


@pytest.mark.long
def test_a_person_downloads_the_program_signs_in_and_gets_a_key_that_they_can_revoke(server, laptop, visit):
    page = visit(server, "/me", "alice")
    with page.expect_download() as download:
        page.click("text=Download toolcrib.pyz")
    command = [sys.executable, "-S", download.value.path(), "connect", server.url]
    env = laptop.env | {"TOOLCRIB_KEY": "", "BROWSER": "true"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            page.goto(next(line for line in process.stdout if "/oauth/connect" in line).strip())
            page.select_option("#agent", "ops")
            page.click("button[value=allow]")
            assert "Signed in as alice" in process.communicate(timeout=30)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Changed" not in laptop.connect(server.url, TOOLCRIB_KEY="")  # It needs no second sign-in.
    [key] = server.get("/keys?user=alice&kind=agent")["items"]
    assert key["agent"] == "ops" and key["label"].startswith("toolcrib connect on ")
    assert f'{key["hint"]}"' in (laptop.home / ".claude.json").read_text()
    server.api("DELETE", f"/keys/{key['id']}", by="alice").raise_for_status()
    payload = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash"}
    assert "revoked" in laptop.hook("claude-code", payload, TOOLCRIB_KEY="").stdout


def consent(server, **form):
    with server.console("bob") as console:
        return console.post(CONSENT, data=form)


def exchange(server, code, verifier=VERIFIER):
    return server.http.post(
        f"{server.url}/oauth/connect/key", json={"code": code, "code_verifier": verifier}
    ).status_code


def test_a_code_goes_to_loopback_and_makes_one_key_for_whoever_has_the_verifier(server):
    location = urlsplit(consent(server, decision="allow", agent="dev").headers["Location"])
    code = dict(parse_qsl(location.query))["code"]
    assert location.netloc == "127.0.0.1:4321"
    assert [exchange(server, *wrong) for wrong in ((code, "w" * 43), (code[:-8],), ("",), ("é",), (1,))] == [422] * 5
    assert not server.get("/keys?user=bob&kind=agent")["items"]
    assert [exchange(server, code), exchange(server, code)] == [200, 422]


@pytest.mark.long
def test_a_code_expires(server):
    def old_code():
        from django.test import override_settings

        from tooling.accounts import machine_keys
        from tooling.models import Person

        with override_settings(SIGN_IN_CODE_SECONDS=-1):
            return machine_keys.consent(Person.objects.get(username="bob"), "dev", "", CHALLENGE)

    assert exchange(server, server.inside(old_code)) == 422


def test_there_is_no_code_without_consent_to_one_of_the_persons_agents(server):
    assert "error=access_denied" in consent(server, decision="deny").headers["Location"]
    assert consent(server, decision="allow", agent="shared").status_code == 403
    with server.console("bob") as console:
        assert console.get(CONSENT.replace("4321", "4321@example.com")).status_code == 400


def test_it_changes_nothing_for_an_agent_whose_hooks_would_all_be_denied(server, laptop):
    original = laptop.files()
    done = laptop.run("connect", server.url, TOOLCRIB_KEY=server.key("shared"))
    assert (done.returncode, "hooks = true" in done.stderr, laptop.files()) == (1, True, original)

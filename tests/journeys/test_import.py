"""From a client's own file to calls through the gateway."""

import json
import os
import pty
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomli_w

from tests.support.server import Toolcrib, in_thread, lines, stdio_upstream, text, until
from tooling.config import apply, snapshot_store

pytestmark = pytest.mark.long

SECRET = "dummy-imported-7781"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # The import must not read the settings of whoever runs the tests.
    env = {"HOME": str(tmp_path_factory.mktemp("user")), "REGION": "the gateway's"}
    with Toolcrib(tmp_path_factory.mktemp("import"), {}, env=env) as server:
        yield server


def saved(server, name, servers, root="mcpServers", **more):
    """With a byte-order mark, CRLF, a comment and a trailing comma."""
    body = json.dumps({root: servers, **more}, indent=2).removesuffix("\n}") + ", // see https://example.com\n}"
    (file := server.folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(body, encoding="utf-8-sig", newline="\r\n")
    return file


def configured(server):
    return tomllib.loads(server.inside(apply.export_toml))


def test_from_import_to_an_unprompted_read_and_an_approved_write(server):
    log = server.folder / "writes"
    file = saved(server, ".cursor/mcp.json", {"notes": stdio_upstream("--log", log, env={"API_TOKEN": SECRET})})
    done = server.run("import", file, "--trust-annotations")
    assert SECRET not in done.stdout + done.stderr + server.run("export").stdout
    assert f'Remove from {file}: "notes"' in done.stdout
    key = re.search(r"only this once: (\S+)", done.stdout)[1]
    pasted = json.loads(done.stdout.partition("restart Cursor.")[2])["mcpServers"]["toolcrib"]
    assert pasted["headers"] == {"Authorization": "Bearer ${env:TOOLCRIB_KEY}"}
    assert configured(server)["agents"]["cursor"] == {"groups": ["notes"], "refresh": "auto"}

    async def agent():
        async with server.mcp(key, "handshake") as client:
            read = await client.call_tool("notes_echo", {"text": "unasked"})
            return text(read), text(await client.call_tool("notes_write", {"key": "k"}))

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(in_thread, agent())
        [held] = server.held()
        server.post(f"/receipts/{held['id']}/approve")
        assert working.result() == ("unasked", "wrote k")
        assert held["tool"] == "notes_write"
        assert len(lines(log)) == 1

    assert server.run("import", file).stdout.startswith("No changes.\n\n1. ")


def test_a_personal_file_gets_a_command_that_needs_no_path_and_its_export_applies_as_no_change(server):
    servers = {"plain": stdio_upstream(disabled=True), "windows": stdio_upstream(disabled=True, cwd="C:\\work")}
    done = server.run("import", saved(server, "Claude/claude_desktop_config.json", servers))
    assert "wait for an approval on plain, windows" in done.stdout
    program = json.loads(done.stdout.partition("only this once.")[2])["mcpServers"]["toolcrib"]["command"]
    assert program.startswith("/")
    assert os.access(program, os.X_OK)
    (server.folder / "exported.toml").write_text(server.run("export").stdout)
    assert server.run("apply", "exported.toml").stdout == "No changes.\n"


def test_an_input_that_only_vs_code_could_fill_is_named(server):
    entry = stdio_upstream(env={"KEY": "${input:api-key}"})
    inputs = [{"type": "promptString", "id": "api-key", "password": True}]
    done = server.run("import", saved(server, ".vscode/mcp.json", {"asks": entry}, "servers", inputs=inputs))
    assert "${input:api-key}" in done.stderr
    assert re.search(r"Set INPUT_API_KEY in \S+\.env", done.stdout)
    assert "trust_annotations" not in configured(server)["upstreams"]["asks"]


def test_on_a_terminal_it_asks_about_each_server(server):
    file = saved(server, "asked/.mcp.json", {name: stdio_upstream(disabled=True) for name in ("yes", "no")})
    ours, theirs = pty.openpty()
    os.write(ours, b"y\nn\n")
    done = server.run("import", file, stdin=theirs)
    os.close(ours), os.close(theirs)
    answered = re.findall(r"read-only marks of (\w+)\?", done.stdout)
    assert [configured(server)["upstreams"][name]["trust_annotations"] for name in answered] == [True, False]


def test_another_files_server_of_the_same_name_is_shared_if_equal_and_else_renamed(server):
    def take(agent, token):
        entry = stdio_upstream(env={"TOKEN": token}, cwd=str(server.folder), disabled=True)
        server.run("import", saved(server, f"{agent}/.mcp.json", {"twin": entry}), "--agent", agent)
        return configured(server)["agents"][agent]["groups"]

    assert take("a", "first-token") == ["twin"]
    assert take("b", "first-token") == ["twin"]
    assert take("c", "other-token") == ["twin-2"]
    assert server.inside(lambda: snapshot_store.get_fresh().secrets["upstreams.twin.env.TOKEN"]) == "first-token"


def test_a_file_with_nothing_to_import_changes_nothing(server):
    before = configured(server)
    done = server.run("import", saved(server, "empty.json", {"broken": {"args": []}}), check=False)
    assert done.returncode == 1
    assert configured(server) == before
    assert "broken: skipped, because it has neither a command nor a url" in done.stderr


def test_a_shells_variable_is_left_to_the_shell_and_a_secret_that_looks_like_one_stays_secret(server):
    launch = stdio_upstream()
    (server.folder / "vars").write_text("REGION=north")
    script = 'source ./vars && echo "${REGION:-south} $PASSWORD" > seen && exec "$@"'
    entry = {"command": "bash", "args": ["-c", script, "-", launch["command"], *launch["args"]]}
    file = server.folder / "codex.toml"
    file.write_text(tomli_w.dumps({"mcp_servers": {"shell": entry | {"env": {"PASSWORD": "dummy${word}5519"}}}}))
    done = server.run("import", file)
    assert until(lambda: lines(server.folder / "seen")) == ["north dummy${word}5519"]
    assert "5519" not in done.stdout + done.stderr + server.run("export").stdout


def test_a_key_is_not_sent_to_a_projects_file_that_can_read_no_variable(server):
    file = saved(server, ".zed/settings.json", {"zedded": stdio_upstream(enabled=False)}, "context_servers")
    assert "Paste this into ~/.config/zed/settings.json" in server.run("import", file).stdout


def test_a_second_import_lifts_no_restriction_that_an_admin_added(server):
    file = saved(server, "again/.cursor/mcp.json", {"again": {"url": "http://127.0.0.1:1/mcp"}})
    server.run("import", file)
    restricted = {"enabled": False, "include": ["read_*"], "exclude": ["read_secret"]}
    entry = configured(server)["upstreams"]["again"] | restricted
    server.inside(lambda: len(apply.apply_edits({("upstreams", "again"): entry}, "admin").changes))
    server.run("import", file)
    assert restricted.items() <= configured(server)["upstreams"]["again"].items()

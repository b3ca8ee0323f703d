"""A server's lifecycle: its first run, its stop, and what it does when an upstream or its disk fails it."""

import re
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, lines, stdio_upstream, text, until

pytestmark = pytest.mark.long

CONFIG = {
    "upstreams": {"py": PYTHON_TOOLS},
    "agents": {"bot": {"groups": ["py"]}, "asker": {"groups": ["py"]}},
    "rules": {"all": {"agents": ["bot"], "action": "allow"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("serving"), CONFIG) as server:
        yield server


def test_the_first_run_makes_private_secrets_and_prints_a_login_that_works(tmp_path):
    server = Toolcrib(tmp_path, {})
    server.env |= {"TOOLCRIB_HOME": str(home := tmp_path / "new" / "home"), "TOOLCRIB_DATABASE_URL": ""}
    with server:
        password = re.search(r"Log in as admin with the password (\w+)", server.log)[1]
        server.http.get(f"{server.url}/login")
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": server.http.cookies["toolcrib_csrf"]}
        assert server.http.post(f"{server.url}/login", data=form).headers["location"] == "/"
        assert {(home / name).stat().st_mode & 0o777 for name in ("secret.key", "toolcrib.sqlite3")} == {0o600}
        server.restart()
        assert server.log.count("Log in as") == 1


def test_resume_with_nothing_paused_is_no_error(server):
    assert server.run("resume").stdout == "Nothing is paused.\n"


def test_commands_print_a_credential_and_nothing_else(server):
    assert re.fullmatch(r"\w+\n", server.run("user", "add", "ann", "--role", "viewer").stdout)
    token, key = server.run("user", "token", "ann").stdout, server.run("agent", "key", "bot").stdout
    assert server.api("GET", "/receipts", by=token.removesuffix("\n")).status_code == 200
    assert server.api("POST", "/sessions", by=key.removesuffix("\n")).status_code == 200


def test_sigterm_lets_a_running_call_finish_and_answers_its_caller(server, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(server.session("bot").call, "py_write_until", {"path": str(log), "gate": str(gate)})
        waiting = pool.submit(server.session("asker").call, "py_append", {"path": str(log), "line": "approved"})
        until(lambda: lines(log) and server.held())
        server.process.terminate()
        held = waiting.result()
        assert held["state"] == "held"
        assert server.process.poll() is None
        gate.touch()
        assert text(running.result()["result"]) == "finished"
    server.process.wait(30)

    server.start()
    server.post(f"/receipts/{held['id']}/approve")
    assert server.receipt(held["id"], wait=20)["state"] == "succeeded"
    assert lines(log) == ["started", "approved"]


def test_after_a_kill_a_write_is_unknown_and_a_read_goes_on(server, tmp_path):
    session, gate = server.session("bot"), tmp_path / "gate"
    write, read = (
        session.call(f"py_{name}_until", {"path": str(tmp_path / name), "gate": str(gate)}, wait=0)
        for name in ("write", "read")
    )
    until(lambda: lines(tmp_path / "write") and lines(tmp_path / "read"))
    server.stop(9)
    gate.touch()
    server.start()
    assert [session.outcome(receipt)["state"] for receipt in (write, read)] == ["unknown", "succeeded"]
    assert lines(tmp_path / "write") == ["started"]


def test_a_hanging_upstream_stalls_neither_start_up_nor_the_others(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        upstreams = {
            "good": stdio_upstream(trust_annotations=True),
            "silent": {"url": f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"},
            "mute": {"command": sys.executable, "args": ["-Sc", "import sys; sys.stdin.read()"]},
        }
        server = Toolcrib(tmp_path, {"upstreams": upstreams, "agents": {"bot": {"groups": ["good"]}}})
        server.is_ready = lambda process, url: Toolcrib.is_ready(server, process, url, "/healthz")
        with server:
            assert text(server.session("bot").call("good_echo", {"text": "hello"})["result"]) == "hello"
            assert server.http.get(f"{server.url}/readyz").status_code == 503


def test_no_tool_runs_while_the_disk_is_full(tmp_path):
    log = tmp_path / "log"
    with Toolcrib(tmp_path, CONFIG, env={"TOOLCRIB_DATABASE_URL": ""}) as server:
        session, process = server.session("bot"), psutil.Process(server.process.pid)
        call = {"tool": "py_append", "arguments": {"path": str(log), "line": "ran"}}
        # The database's files are past this size, and the tool's log is not.
        process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        refused = server.api("POST", f"/sessions/{session.id}/calls", call, by=session.token)
        assert refused.status_code == 503
        assert "retry-after" in refused.headers
        assert lines(log) == []
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert ending(session.post("calls", call)) == ("succeeded", None)
        assert lines(log) == ["ran"]

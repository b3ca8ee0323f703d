"""What a running server writes to standard error."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.support.fakes.mcp_server import http_upstream
from tests.support.fakes.otlp_collector import Trace
from tests.support.server import ROOT, Toolcrib, until

SECRET = "dummy-upstream-key-5150"
TOOLS = """
import logging, os, threading
from tooling import tool

logging.getLogger().setLevel(logging.DEBUG)  # as a careless module might

@tool(effect="read")
def boom(said: str = "", password: str = ""):
    logging.getLogger("shop").info("About to fail for %s", said)
    raise RuntimeError(f"{said} with {os.environ['DUMMY_KEY']} and {password}")

@tool(effect="read")
def stray():
    thread = threading.Thread(target=boom, args=["in a thread"])
    thread.start()
    thread.join()
"""


def start(folder, env, **upstreams):
    (folder / "tools.py").write_text(TOOLS)
    config = {
        "upstreams": {"py": {"module": "tools.py"}, **upstreams},
        "checks": {"key": {"env": "DUMMY_KEY"}},
        "agents": {"bot": {"groups": ["py", *upstreams]}},
    }
    return Toolcrib(folder, config, env={"DUMMY_KEY": SECRET, **env})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with http_upstream("--token", SECRET) as url:
        web = {"url": url, "headers": {"Authorization": "Bearer ${DUMMY_KEY}"}, "trust_annotations": True}
        with start(tmp_path_factory.mktemp("logs"), {}, web=web) as server:
            yield server


def records(server):
    """Every line after the two that give the server's addresses."""
    return [json.loads(line) for line in server.log.splitlines()[2:]]


def test_everyday_traffic_and_clients_mistakes_log_nothing(server):
    session, before = server.session("bot"), records(server)
    assert session.call("web_echo", {"text": "hello"})["state"] == "succeeded"
    session.call("no_such_tool")
    server.api("GET", "/receipts", by="wrong")
    server.http.get(f"{server.url}/login", headers={"Host": "elsewhere.example"})
    server.http.post(f"{server.url}/login")
    with server.console() as console:
        console.post("/login", data={"username": "admin", "password": "wrong"})
        assert [console.get(path).status_code for path in ("/static/console.css", "/nothing")] == [200, 404]
    assert records(server) == before == []


def test_a_log_line_has_the_calls_ids_and_no_secret_even_in_its_traceback(server):
    session, trace = server.session("bot"), Trace()
    arguments = {"said": f"{session.token} at postgres://me:dummy-db-word@db", "password": "correct horse"}
    receipt = session.post("calls", {"tool": "py_boom", "arguments": arguments}, headers=trace.header)
    mine = [record for record in records(server) if record.get("receipt_id") == receipt["id"]]
    assert [record["level"] for record in mine] == ["INFO", "ERROR", "INFO"]
    assert {(record["trace_id"], record["session_id"]) for record in mine} == {(trace.id, session.id)}
    assert mine[1]["exception"].endswith("[redacted] at postgres://me:[redacted]@db with [redacted] and [redacted]")
    assert mine[2]["message"] == "The call of bot to py_boom is now failed (tool_error)"
    session.call("py_stray")
    assert "in a thread with [redacted]" in records(server)[-1]["exception"]
    assert not any(secret in server.log for secret in (SECRET, "correct horse", session.token, "dummy-db-word"))


def test_an_agents_text_cannot_forge_a_line_of_text(tmp_path):
    forged = "\n2026-01-01 00:00:00 ERROR   forged\r\x1b[2K\u2028\u202e\x85é"
    with start(tmp_path, {"TOOLCRIB_LOG_FORMAT": "text", "TOOLCRIB_LOG_LEVEL": "debug"}) as server:
        receipt = server.session("bot").call("py_boom", {"said": forged})
        until(lambda: "is now failed" in server.log)
    lines = server.log.splitlines()[2:]
    assert all(line.isprintable() and re.match(r"    \| |\d{4}-\d\d-\d\d \S+ [A-Z]+ ", line) for line in lines)
    assert not any(line.startswith("2026-01-01 00:00:00") for line in lines)
    escaped = r"\n2026-01-01 00:00:00 ERROR   forged\r\x1b[2K\u2028\u202e\x85é"
    assert f"shop: About to fail for {escaped} receipt={receipt['id']}" in server.log


def test_a_terminal_gets_text(tmp_path):
    reader, terminal = pty.openpty()
    script = "import django, logging; django.setup(); logging.getLogger('tooling').warning('Mind the gap')"
    env = os.environ | {"TOOLCRIB_HOME": str(tmp_path), "DJANGO_SETTINGS_MODULE": "console.settings", "NO_COLOR": "1"}
    subprocess.run([sys.executable, "-c", script], env=env, cwd=ROOT, stderr=terminal, check=True)
    assert re.fullmatch(r"[\d-]+ [\d:]+ WARNING Mind the gap\s+", os.read(reader, 1000).decode())
    os.close(reader)
    os.close(terminal)


def test_no_exporters_headers_reach_the_log(tmp_path):
    keys = {f"OTEL_EXPORTER_OTLP_{signal}HEADERS": f"dummy-{signal}value" for signal in ("", "TRACES_", "LOGS_")}
    with start(tmp_path, {name: f"x-tenant={key}" for name, key in keys.items()}) as server:
        server.session("bot").call("py_boom", {"said": " ".join(keys.values())})
        until(lambda: "is now failed" in server.log)
    assert "[redacted] [redacted] [redacted]" in server.log
    assert not any(key in server.log for key in keys.values())

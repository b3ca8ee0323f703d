"""A request that never ends is given up on, and keeps nobody else out meanwhile."""

import json
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.server import PYTHON_TOOLS, Toolcrib, until
from tooling.core import limits

pytestmark = pytest.mark.long
CONFIG = {"upstreams": {"py": PYTHON_TOOLS}, "agents": {"bot": {"groups": ["py"]}}}


@pytest.fixture
def server(tmp_path):
    with Toolcrib(tmp_path, CONFIG, env={"TOOLCRIB_MAX_CALLS": "8"}) as server:
        yield server


@pytest.fixture
def send(server):
    """Open a connection, and send these bytes."""
    with ExitStack() as stack:

        def send(data):
            caller = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=40))
            caller.sendall(data)
            return caller

        yield send


def head(path, length, token=""):
    credential = f"Authorization: Bearer {token}\r\n" if token else ""
    return f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{credential}Content-Length: {length}\r\n\r\n".encode()


def status(caller):
    return int(caller.recv(4096).split()[1])


def answered(callers):
    return select.select(callers, [], [], 0)[0]


def test_stalled_requests_get_408_and_a_slow_upload_goes_through(server, send):
    session = server.session("bot")
    body = json.dumps({"tool": "py_echo", "arguments": {"value": "x" * 1000 * (limits.READ_SECONDS + 2)}}).encode()
    slow = send(head(f"/api/v1/sessions/{session.id}/calls", len(body), session.token))
    silent = [send(head("/login", 10**6) + b"x" * 10**5), send(head("/mcp", 10, server.key("bot")))]
    dripping = [send(head("/login", 1000)), send(b"GET /login HTTP/1.1\r\nX-Long: ")]
    hook = send(head("/api/v1/hooks/claude-code", 10, server.key("bot")))
    refused = send(head("/mcp", 1000))
    assert status(refused) == 401
    for start in range(0, len(body), 1000):
        slow.sendall(body[start : start + 1000])
        for caller in (*dripping, refused) if start < 10_000 else ():
            caller.sendall(b"x")
        time.sleep(1)
    assert status(slow) == 200
    assert len(answered([*silent, *dripping, refused])) == 5
    assert [status(caller) for caller in (*silent, *dripping)] == [408] * 4
    assert b'"deny"' in hook.recv(4096)
    assert refused.recv(4096) == b""


def test_endless_headers_are_cut_off(server, send):
    caller = send(b"GET /login HTTP/1.1\r\nX-Long: ")
    with suppress(ConnectionError):
        for _ in range(100):
            if not select.select([caller], [], [], 0.02)[0]:
                caller.sendall(b"x" * 32_768)
    assert status(caller) == 431


@pytest.mark.parametrize("token", ["", "not-a-key"])
def test_unfinished_bodies_with_no_credential_keep_nobody_out(server, send, token):
    console, session = server.console(), server.session("bot")
    # Ever smaller, so that they leave no room for even a request with no body.
    sizes = [4_000_000] * 8 + [400_000] * 12 + [20_000] * 15 + [0] * 5
    callers = [send(head("/login", size + 1, token) + b"x" * size) for size in sizes]
    until(lambda: answered(callers))
    for _ in range(10):
        callers += [send(head("/login", 1, token)) for _ in range(60)]
        assert [server.http.get(server.url + path).status_code for path in ("/login", "/readyz")] == [200, 200]
        assert console.get("/inbox").status_code == 200
    assert session.call("py_echo", {"value": "x" * 3_000_000})["state"] == "succeeded"
    assert {status(caller) for caller in answered(callers)} == {429}


def test_unfinished_requests_do_not_hold_up_a_shutdown(server, send):
    body, headers = send(head("/login", 10)), send(b"GET /login HTTP/1.1\r\n")
    assert server.http.get(f"{server.url}/readyz").status_code == 200
    server.stop()
    assert status(body) == 503
    assert headers.recv(100) == b""
    assert "Traceback" not in server.log

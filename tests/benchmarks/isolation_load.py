"""Scenarios for `isolation.py`: many held calls, sessions, processes, connections and receipts."""

import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.support import copies
from tests.support.fakes import notification_receivers
from tests.support.server import PYTHON_TOOLS, ending, stdio_upstream, until
from tooling.config import quarantine
from tooling.models import Tool


def _session(bench, agent="noisy"):
    bench.server.apply(upstreams={"py": PYTHON_TOOLS}, agents={agent: {"groups": ["py"]}})
    return bench.server.session(agent)


def _write(session, number, wait=0):
    """Make a write, which is held unless a rule allows it."""
    return session.call("py_append", {"path": str(session.server.folder / "lines"), "line": number}, wait=wait)


def _with_held(bench, count=2000):
    session = _session(bench)
    bench.server.inside(copies.of_receipt, _write(session, 1)["id"], count - 1)
    return session


def _still_held(bench):
    return f"{len(bench.server.get('/receipts?state=held')['items'])} still held"


def _tally(receipts):
    return ", ".join(f"{n:,} {code or state}" for (state, code), n in Counter(map(ending, receipts)).items())


def held_loop(bench):
    """Loops on a held write, 5,500 times"""
    session, other = _session(bench), _session(bench, "other")
    with notification_receivers.Webhooks() as hooks, ThreadPoolExecutor(4) as threads:
        bench.server.apply(notices={"all": hooks.notice("all")})
        yield
        calls = [threads.submit(_write, session, number) for number in range(5500)]
        calls[4000].result()
        held, started = _write(other, 1), time.monotonic()
        until(lambda: any(held["id"].encode() in post.body for post in hooks.got), 120)
        late = time.monotonic() - started
        outcome = _tally(call.result() for call in calls)
        return f"{outcome}; {len(hooks.got)} webhooks; another agent's came after {late:.1f} s"


def paused(bench):
    """Is paused with 2,000 calls held"""
    _with_held(bench)
    yield
    bench.server.post("/pause", {"kind": "agent", "name": "noisy"})
    return _still_held(bench)


def revoked(bench):
    """Has its key revoked with 2,000 calls held"""
    _with_held(bench)
    [key] = bench.server.get("/agents/noisy/keys")["items"]
    yield
    bench.server.api("DELETE", f"/keys/{key['id']}").raise_for_status()
    return _still_held(bench)


def ended(bench):
    """Ends a session with 2,000 children and 2,000 calls held"""
    session = _with_held(bench)
    bench.server.inside(copies.of_session, session.child().id, 1999)
    yield
    bench.server.api("DELETE", f"/sessions/{session.id}", by=session.token).raise_for_status()
    return _still_held(bench)


def accepted(bench):
    """Has 2,000 new tools accepted at once"""
    server, offered = bench.server, bench.server.folder / "tools.json"
    offered.write_text("[]")
    server.apply(upstreams={"many": stdio_upstream("--extra", offered)})
    schemas = ({"type": "object", "properties": {f"field{n}": {"type": "string"}}} for n in range(2000))
    offered.write_text(json.dumps([{"name": f"tool{n}", "inputSchema": schema} for n, schema in enumerate(schemas)]))
    server.post("/upstreams/many/sync")
    waiting = until(lambda: server.inside(_review_digests))
    yield
    return f"{server.post('/upstreams/many/accept', {'versions': waiting})['accepted']:,} accepted"


def _review_digests():
    return [quarantine.review_digest(row) for row in Tool.objects.filter(quarantined__isnull=False)]


def stdio_sessions(bench):
    """Opens 100 stdio sessions at once"""
    server = bench.server
    upstream = stdio_upstream(trust_annotations=True, max_connections=100)
    server.apply(upstreams={"local": upstream}, agents={"noisy": {"groups": ["local"]}})
    server.key("noisy")
    yield
    with ThreadPoolExecutor(100) as threads:
        calls = threads.map(lambda _: server.session("noisy").call("local_echo", {"text": "a"}, wait=55), range(100))
        return _tally(calls)


def unfinished_bodies(bench):
    """Leaves 100 POSTs to `/login` unfinished, with no credential"""
    server, console = bench.server, bench.server.console()
    yield
    with ExitStack() as stack:
        for size in [4_000_000] * 40 + [400_000] * 20 + [20_000] * 30 + [0] * 10:
            caller = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            caller.sendall(b"POST /login HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % (size + 1))
            caller.sendall(b"x" * size)
        statuses = server.http.get(f"{server.url}/login").status_code, console.get("/inbox").status_code
        last = caller.recv(100).split()[1].decode()
    return f"`/login` {statuses[0]}, `/inbox` {statuses[1]}; its last POST {last}"


def unknown_receipts(bench):
    """Has 10,000 `unknown` receipts, and makes 500 writes"""
    server = bench.server
    server.inside(copies.of_receipt, _write(_session(bench), 1)["id"], 10_000, state="unknown", due_at=None)
    server.apply(rules={"appends": {"tools": ["py_append"], "action": "allow"}})
    session = server.session("noisy")
    yield
    with ThreadPoolExecutor(8) as threads:
        return _tally(threads.map(lambda number: _write(session, number, 20), range(2, 502)))

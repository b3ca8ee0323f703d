import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.server import PYTHON_TOOLS, Toolcrib, ending, lines, until
from tooling import models, sessions
from tooling.accounts import credentials
from tooling.core import visibility
from tooling.runtime import concurrency
from tooling.upstreams import health

pytestmark = pytest.mark.long

CHECKS = """
import time
from pathlib import Path

from tooling import tool

HERE = Path(__file__).parent


def probed(name):
    with (HERE / name).open("a") as log:
        print("probe", file=log)
    return len((HERE / name).read_text().split())


def is_up():
    return (HERE / "up").exists()


def flapping():
    return probed("flaps") % 2


def gated():
    probed("gated")
    while not (HERE / "gate").exists():
        time.sleep(0.01)
    return True


def broken():
    raise OSError("no route")


def stuck():
    time.sleep(30)


@tool(effect="read", check_fn=is_up)
def guarded():
    return "ran"


def says(answer):
    def check():
        return answer

    return check


@tool(effect="read", check_fn=says(True))
def passing():
    return "ran"


@tool(effect="read", check_fn=says(False))
def failing():
    return "ran"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    (folder / "checks.py").write_text(CHECKS)
    with Toolcrib(folder, {"upstreams": {"py": PYTHON_TOOLS}}) as server:
        yield server


def guard(server, name, **check):
    """An agent of this name, whose one tool depends on this check."""
    groups = {name: {"tools": ["py_echo"], "checks": [name]}}
    server.apply(checks={name: check}, groups=groups, agents={name: {"groups": [name]}})


def reason(server, agent, tool="py_echo"):
    return server.session(agent).reasons()[tool]


def flips(server, check):
    return server.inside(
        lambda: list(models.Flip.objects.filter(name=check).order_by("id").values_list("ok", flat=True))
    )


def test_each_kind_of_check_passes_and_fails(server):
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        kinds = {
            "env": ("PATH", "NO_SUCH_VARIABLE"),
            "file": ("checks.py", "absent"),
            "http": (f"{server.url}/healthz", f"{server.url}/metrics"),
            "tcp": tuple(f"127.0.0.1:{one.getsockname()[1]}" for one in (listening, closed)),
            "command": ([sys.executable, "-Sc", ""], [sys.executable, "-Sc", "1/0"]),
            "python": ("os:getpid", "checks.py:broken"),
        }
        checks = {f"{kind}-{n}": {kind: value} for kind, pair in kinds.items() for n, value in enumerate(pair)}
        checks["late-1"] = {"python": "checks.py:stuck", "timeout": 0.1}
        server.apply(checks=checks)
        verdicts = {name: server.post(f"/checks/{name}/probe") for name in checks}
    server.apply(checks=dict.fromkeys(checks))
    assert {name: verdict["ok"] for name, verdict in verdicts.items()} == {name: name.endswith("0") for name in checks}
    assert verdicts["python-1"]["detail"] == "OSError: no route"
    assert verdicts["late-1"]["detail"] == "No answer came within 0.1 seconds."


def test_a_flip_reaches_new_sessions_and_drift_and_the_gate_but_not_an_open_list(server):
    (flag := server.folder / "vpn.up").touch()
    guard(server, "vpn", file="vpn.up", interval=0.2, grace=0)
    session = server.session("vpn")
    flag.unlink()
    until(lambda: session.get("drift")["removed"])
    assert reason(server, "vpn") == "check_failed"
    assert "py_echo" in session.tools()
    assert ending(session.call("py_echo")) == ("refused", "check_failed")
    flag.touch()
    until(lambda: session.call("py_echo")["state"] == "succeeded")
    assert flips(server, "vpn") == [False, True]
    metrics = server.http.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.tokens['viewer']}"})
    assert 'toolcrib_check_flips_total{check="vpn"} 2.0' in metrics.text
    server.apply(checks={"vpn": {"file": "vpn.up"}})


def test_a_flapping_check_does_not_flip_within_its_grace_but_a_manual_probe_skips_it(server):
    guard(server, "flaps", python="checks.py:flapping", interval=0.1, grace=60)
    until(lambda: len(lines(server.folder / "flaps")) >= 4)
    assert flips(server, "flaps") == []
    assert reason(server, "flaps") == "granted"
    until(lambda: not server.post("/checks/flaps/probe")["ok"])
    assert flips(server, "flaps")[0] is False
    server.apply(checks={"flaps": {"env": "PATH"}})


def test_a_hundred_waiters_cause_one_probe_and_none_freezes_half_a_list(server):
    guard(server, "gated", python="checks.py:gated", timeout=60)
    server.key("gated")
    with ThreadPoolExecutor(100) as pool:
        opening = [pool.submit(server.session, "gated") for _ in range(100)]
        until(lambda: lines(server.folder / "gated") and all(one.running() for one in opening))
        (server.folder / "gate").touch()
    assert all("py_echo" in one.result().tools() for one in opening)
    assert lines(server.folder / "gated") == ["probe"]


def test_a_python_tools_own_check_hides_it(server):
    server.apply(upstreams={"own": {"module": "checks.py"}}, agents={"own": {"groups": ["own"]}})
    early = server.session("own")
    expected = {"own_guarded": "check_failed", "own_passing": "granted", "own_failing": "check_failed"}
    assert early.reasons().items() >= expected.items()
    (server.folder / "up").touch()
    assert server.post("/checks/own:is_up/probe")["ok"]
    assert reason(server, "own", "own_guarded") == "granted"
    cleared, failing = (early.call(name)["error"] for name in ("own_guarded", "own_failing"))
    assert cleared["code"] == failing["code"] == "check_failed"
    assert ["Refresh the session" in error["message"] for error in (cleared, failing)] == [True, False]


def test_a_modules_new_and_changed_tools_wait_in_quarantine_too(server):
    source = "from tooling import tool\n@tool\ndef old(): 'First.'\n@tool\ndef same(): 'Same.'\n"
    (module := server.folder / "pinned.py").write_text(source)
    server.apply(upstreams={"pinned": {"module": "pinned.py"}}, agents={"pins": {"groups": ["pinned"]}})
    assert reason(server, "pins", "pinned_old") == "granted"
    module.write_text(source.replace("First", "Second") + "@tool\ndef new(): 'New.'\n")
    server.post("/upstreams/pinned/sync")
    expected = {"pinned_old": "quarantined", "pinned_new": "quarantined", "pinned_same": "granted"}
    assert server.session("pins").reasons().items() >= expected.items()


def test_a_change_of_timings_keeps_the_verdict_and_its_grace(server):
    (flag := server.folder / "timed.up").touch()
    guard(server, "timed", file="timed.up", interval=3600)
    assert reason(server, "timed") == "granted"
    flag.unlink()
    server.apply(checks={"timed": {"file": "timed.up", "interval": 1800, "grace": 3600}})
    assert reason(server, "timed") == "granted"


def open_two_sessions_during_a_flip(key):
    decide = visibility.decide

    def decide_then_flip(snapshot, view, now):
        visibility.decide = decide
        catalog = decide(snapshot, view, now)
        assert health._record("raced", snapshot.checks["raced"], "It went down.", True)
        return catalog

    visibility.decide = decide_then_flip
    credential, _ = concurrency.run(credentials.authenticate(key))
    return [concurrency.run(sessions.start(credential, "api"))[0].id for _ in range(2)]


def test_a_flip_in_the_middle_of_a_catalogs_computation_leaves_nothing_stale(server):
    guard(server, "raced", env="PATH", interval=3600)
    assert reason(server, "raced") == "granted"
    during, after = server.inside(open_two_sessions_during_a_flip, server.key("raced"))
    for id in (during, after):
        entries = server.get(f"/sessions/{id}/catalog")["entries"]
        assert {entry["tool"]: entry["reason"]["code"] for entry in entries}["py_echo"] == "check_failed"


def test_old_and_surplus_flips_are_pruned_but_not_one_that_a_verdict_points_at(server):
    def prune():
        long_ago = timezone.now() - health.FLIPS_KEPT_FOR - timedelta(days=1)
        old = [models.Flip.objects.create(name="quiet", ok=False, detail=str(n), at=long_ago) for n in range(3)]
        models.Verdict.objects.create(name="quiet", ok=False, flip=old[-1].id)
        count = health.FLIPS_KEPT + 5
        models.Flip.objects.bulk_create(models.Flip(name="busy", ok=False, detail=str(n)) for n in range(count))
        health.prune_flips()
        details = models.Flip.objects.order_by("id").values_list("detail", flat=True)
        return [list(details.filter(name=name)) for name in ("quiet", "busy")]

    assert server.inside(prune) == [["2"], [str(n + 5) for n in range(health.FLIPS_KEPT)]]

"""What sandboxed code cannot reach or use up, in a script and in a dynamic tool alike."""

import contextlib
import signal
import textwrap

import psutil
import pytest

from tests.support.dynamic import define, error_text, fresh_name, times, value
from tests.support.server import Toolcrib, ending, until
from tests.support.services import is_dead
from tooling.core import source_analysis

pytestmark = pytest.mark.long

CONFIG = {"agents": {"coder": {"groups": ["dynamic", "code"]}, "another": {"groups": ["code"]}}}
LOOP = "while True:\n    try:\n        while True: pass\n    except BaseException: pass"
NAPS = "import time\nwhile True: time.sleep(0.2)"
BAD = {
    "endless loop": (LOOP, "timeout", "time limit of 1.5 seconds"),
    "long sleep": ("import time\ntime.sleep(3600)", "timeout", "counts sleep"),
    "many sleeps": (NAPS, "timeout", "counts sleep"),
    "huge allocation": ("x = 'a' * 10**10", "limit_exceeded", "memory limit of 128 MB"),
    "growing allocation": ("x = 'a'\nwhile True: x += x", "limit_exceeded", "memory limit of 128 MB"),
    "deep recursion": ("def f(): return f()\nf()", "limit_exceeded", "recursion limit"),
    "flood of prints": (LOOP.replace("True: pass", "True: print('a' * 999)"), "limit_exceeded", "100,000 characters"),
    "huge value": ("return 'a' * 20_000_000", "limit_exceeded", "4,000,000 characters"),
    "file": ("import pathlib\nreturn pathlib.Path('toolcrib.toml').read_text()", "tool_error", "no files"),
    "folder": ("import os\nreturn os.listdir('.')", "tool_error", "no files"),
    "environment": ("import os\nreturn os.getenv('TOOLCRIB_HOME')", "tool_error", "no files, network or environment"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Toolcrib(tmp_path_factory.mktemp("sandbox"), CONFIG, env={"TOOLCRIB_SANDBOX_SECONDS": "1.5"}) as server:
        yield server


def script(session, code, **options):
    return session.call("execute_code", {"code": code}, **options)


def workers(server):
    return [child for child in psutil.Process(server.process.pid).children() if child.name() == "monty"]


@pytest.mark.parametrize("case", BAD)
def test_bad_code_fails_with_a_message_to_act_on(server, case):
    (code, error, told), session, name = BAD[case], server.session("coder"), fresh_name()
    source = f"def execute(args):\n    if args['n'] == 1: return args\n{textwrap.indent(code, '    ')}"
    define(session, times(name, 1, source=source))
    for receipt in map(session.outcome, [script(session, code, wait=0), session.call(name, {"n": 2}, wait=0)]):
        assert told in error_text(receipt, "failed")
        assert receipt["error"]["code"] == error
    assert value(session.call(name, {"n": 1})) == {"n": 1}


@pytest.mark.parametrize("module", ["socket", "urllib.request", "subprocess"])
def test_there_is_no_way_to_the_network(server, module):
    told = error_text(script(server.session("coder"), f"import {module}"), "failed")
    assert "No module named" in told
    assert "The sandbox has: base64" in told


def test_the_descriptions_say_truly_what_is_available(server):
    session = server.session("coder")
    described = {tool["name"]: tool["description"] for tool in session.get("tools")["tools"]}
    for name in ("execute_code", "define_dynamic_tool"):
        assert "1.5 seconds and 128 MB" in described[name]
        assert "yield, del" in described[name]
        modules = described[name].partition("Modules: ")[2].partition(".")[0]
        assert value(script(session, f"import {modules}\njson.dumps(1)")) == {"result": "1"}


def test_a_value_that_is_small_only_by_sharing_is_stopped_inside(server):
    receipt = script(server.session("coder"), "x = ['a' * 1000]\nfor _ in range(60): x = [x, x]\nx")
    assert ending(receipt) in (("failed", "limit_exceeded"), ("failed", "timeout"))


def test_a_source_that_never_loads_is_refused(server):
    definition = times(fresh_name(), 1, source=f"def execute(args): pass\n{NAPS}")
    assert "time limit" in error_text(server.session("coder").call("define_dynamic_tool", definition), "refused")


@pytest.mark.parametrize(("sessions", "agent"), [(1, "coder"), (9, "another")])
def test_one_sessions_or_agents_slow_scripts_leave_workers_for_the_others(server, sessions, agent):
    hogs, other = [server.session("coder") for _ in range(sessions)], server.session(agent)
    slow = [script(hogs[n % sessions], f"{NAPS} # {n}", wait=0) for n in range(36)]
    assert value(script(other, "6 * 7")) == {"result": 42}
    assert server.receipt(slow[15]["id"])["state"] == "running"
    for receipt in slow:
        server.api("POST", f"/receipts/{receipt['id']}/cancel", {})


def test_a_worker_that_died_while_idle_costs_no_call(server):
    session = server.session("coder")
    value(script(session, "1"))
    for worker in workers(server):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
        until(lambda worker=worker: is_dead(worker))
    assert value(script(session, "2")) == {"result": 2}


def test_made_up_arguments_follow_the_schema():
    properties = {"a": {"enum": ["x", "y"]}, "b": {"type": "array", "items": {"type": ["integer", "null"]}}, "c": True}
    assert source_analysis.example({"properties": properties}) == {"a": "x", "b": [1], "c": None}


@pytest.mark.long
def test_workers_start_on_first_use_and_none_is_left_behind(tmp_path):
    with Toolcrib(tmp_path, CONFIG, env={"TOOLCRIB_SANDBOX_SECONDS": "600"}) as server:
        session = server.session("coder")
        assert not workers(server)
        endless = script(session, LOOP, wait=0)
        (worker,) = until(lambda: workers(server))
        server.post(f"/receipts/{endless['id']}/cancel", {})
        until(lambda: is_dead(worker))
        for how in (signal.SIGTERM, signal.SIGKILL):
            value(script(session, str(how.value)))  # The same code just after a restart could be taken for a re-send.
            (worker,) = (worker for worker in workers(server) if not is_dead(worker))
            server.stop(how)
            until(lambda worker=worker: is_dead(worker))
            server.start(env={"TOOLCRIB_SANDBOX_SECONDS": "1.5"})
        script(session, LOOP, wait=0)
        (worker,) = until(lambda: [worker for worker in workers(server) if worker.cpu_times().user > 0.02])
        server.stop(signal.SIGKILL)
        until(lambda: is_dead(worker))

"""A warm dynamic call beside a Python tool's, through a real server: python -m tests.benchmarks.dynamic [--calls N]"""

import argparse
import statistics
import tempfile
import time

from tests.support.dynamic import define, times
from tests.support.server import PYTHON_TOOLS, Toolcrib

CONFIG = {"upstreams": {"py": PYTHON_TOOLS}, "agents": {"coder": {"groups": ["py", "dynamic", "code"]}}}
CALLS = {
    "Python tool": ("py_echo", {"value": {"n": 1}}),
    "dynamic tool": ("double", {"n": 1}),
    "script with no calls": ("execute_code", {"code": "{'n': 1 * 2}"}),
}
CHAIN = ("execute_code", {"code": "for n in range(10): call_tool('py_echo', {'value': n})"})
TARGET_MS = 5


def timed(session, call):
    started = time.perf_counter()
    receipt = session.call(*call)
    assert receipt["state"] == "succeeded", receipt
    return (time.perf_counter() - started) * 1000


def main(calls):
    with tempfile.TemporaryDirectory() as folder, Toolcrib(folder, CONFIG) as server:
        session = server.session("coder")
        print(f"first use of the sandbox: {timed(session, CALLS['script with no calls']):.0f} ms")
        define(session, times("double", 2))
        # In turns, so that a busy moment falls on each alike. The first 20 warm up.
        rounds = [[timed(session, call) for call in CALLS.values()] for _ in range(20 + calls)][20:]
        medians = dict(zip(CALLS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        medians["script with 10 calls"] = statistics.median(timed(session, CHAIN) for _ in range(max(calls // 20, 3)))
    for name, median in medians.items():
        print(f"{name}: median {median:.2f} ms, {median / medians['Python tool']:.2f} times a Python tool")
    extra = medians["dynamic tool"] - medians["Python tool"]
    print(f"a warm dynamic call costs {extra:.2f} ms more; the target is at most {TARGET_MS} ms")
    return extra <= TARGET_MS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    raise SystemExit(0 if main(parser.parse_args().calls) else 1)

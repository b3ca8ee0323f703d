"""How soon after an approval a waiting caller's tool starts: python -m tests.benchmarks.approvals [--calls N]

The time runs from sending the approval to the first line of the tool, beside the same time for a call that needs none.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Toolcrib, text
from tooling import tool

TARGET_MS = 300
CONFIG = {
    "upstreams": {"clock": {"module": __file__}},
    "agents": {"asks": {"groups": ["clock"]}, "free": {"groups": ["clock"]}},
    "rules": {"free": {"agents": ["free"], "action": "allow"}},
}


@tool
def now(turn: int) -> float:
    return time.time()


def since(start, receipt):
    return (float(text(receipt["result"])) - start) * 1000


def approved(server, session, turn, thread):
    waiting = thread.submit(session.call, "clock_now", {"turn": turn})
    [held] = server.held(session=session.id)
    start = time.time()
    server.post(f"/receipts/{held['id']}/approve", by="approver")
    return since(start, waiting.result())


def main(calls, others):
    with tempfile.TemporaryDirectory() as folder, Toolcrib(folder, CONFIG) as server, ThreadPoolExecutor(1) as thread:
        asks, free, crowd = (server.session(agent) for agent in ("asks", "free", "asks"))
        for turn in range(others):
            crowd.call("clock_now", {"turn": turn}, wait=0)
        allowed = [since(time.time(), free.call("clock_now", {"turn": turn})) for turn in range(calls)]
        held = sorted(approved(server, asks, turn, thread) for turn in range(calls))
    median, p95 = statistics.median(held), held[int(len(held) * 0.95)]
    print(f"approval to start, {calls} calls, {others} others held: ", end="")
    print(f"median {median:.0f} ms, p95 {p95:.0f} ms, slowest {held[-1]:.0f} ms")
    print(
        f"an allowed call: median {statistics.median(allowed):.1f} ms ({median / statistics.median(allowed):.1f} times)"
    )
    print(f"p95 within {TARGET_MS} ms: {'met' if p95 <= TARGET_MS else 'missed'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--others", type=int, default=1000, help="calls that stay held meanwhile")
    main(**vars(parser.parse_args()))

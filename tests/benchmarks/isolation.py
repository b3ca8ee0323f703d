"""What one caller's abuse costs a bystander: python -m tests.benchmarks.isolation [SCENARIO ...]

A scenario is a generator function whose docstring is its row. It prepares, yields once, and then makes its load, while
another process times a bystander's calls and the health routes. What it returns is printed as the caller's outcome.
"""

import importlib
import inspect
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import httpx2

from tests.benchmarks import load_client, peers
from tests.support.server import Toolcrib

MODULES = sorted(path.stem for path in Path(__file__).parent.glob("isolation_*.py"))
PAUSE_SECONDS = 0.02


class Bench(NamedTuple):
    """Each scenario has a server of its own, to which it adds its agent with `server.apply`."""

    server: Toolcrib
    upstream_url: str  # the official SDK's server with the tool `store`; not the bystander's


def watch(url, key, stop, pipe):
    """Call a tool and the health routes in turn until told to stop. Send their times and the failures."""
    call = {"name": "up_store", "arguments": {"text": "hello", "amount": 5}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    seconds, health_seconds, failures = [], [], 0
    with httpx2.Client(base_url=url, timeout=60, headers={"Authorization": f"Bearer {key}"}) as http:
        http.post("/mcp", json=message)
        pipe.send("ready")
        while not stop.wait(PAUSE_SECONDS) or not seconds:
            started = time.perf_counter()
            answer = http.post("/mcp", json=message)
            seconds.append(time.perf_counter() - started)
            failures += '"state":"succeeded"' not in answer.text
            for path in ("/healthz", "/readyz"):
                started = time.perf_counter()
                failures += _without_key(http, path) != httpx2.codes.OK
                health_seconds.append(time.perf_counter() - started)
    pipe.send((seconds, health_seconds, failures))


def _without_key(http, path):
    request = http.build_request("GET", path)
    del request.headers["Authorization"]
    return http.send(request).status_code


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def measure(scenario, bystanders_url, upstream_url):
    with load_client.toolcrib(bystanders_url) as server:
        steps = scenario(Bench(server, upstream_url))
        next(steps)
        context = multiprocessing.get_context("spawn")
        stop, (ours, theirs) = context.Event(), context.Pipe()
        bystander = context.Process(target=watch, args=(server.url, server.target.key, stop, theirs), daemon=True)
        bystander.start()
        theirs.close()
        ours.recv()
        started, cpu = time.monotonic(), load_client.cpu_seconds(server.process.pid)
        try:
            next(steps)
        except StopIteration as done:
            outcome = done.value or ""
        finally:
            stop.set()
        took, cpu = time.monotonic() - started, load_client.cpu_seconds(server.process.pid) - cpu
        seconds, health_seconds, failures = ours.recv()
        bystander.join()
        slowest = max(seconds + health_seconds)  # A stall that falls on a health check could have met a call.
        times = f"{statistics.median(seconds) * 1000:,.0f} | {slowest * 1000:,.0f}"
        cost = f"{peak_megabytes(server.process.pid):,.0f} | {took:.1f} | {cpu:.1f}"
        print(f"| {scenario.__doc__.splitlines()[0]} | {times} | {failures} | {cost} | {outcome} |", flush=True)


def idle(bench):
    """Nothing"""
    yield
    time.sleep(5)


def scenarios():
    yield idle
    for name in MODULES:
        module = importlib.import_module(f"tests.benchmarks.{name}")
        for function in vars(module).values():
            if inspect.isgeneratorfunction(function) and list(inspect.signature(function).parameters) == ["bench"]:
                yield function


def main(*names):
    print("| One caller does this | Median ms | Slowest ms | Failures | Peak MB | Seconds | CPU s | Its outcome |")
    print("|---|---|---|---|---|---|---|---|")
    with peers.upstream() as bystanders, peers.upstream() as upstream:
        for scenario in scenarios():
            if not names or scenario.__name__ in names:
                measure(scenario, bystanders.url, upstream.url)


if __name__ == "__main__":
    main(*sys.argv[1:])

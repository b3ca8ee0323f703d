"""GitHub's description as an upstream of a real server: python -m tests.benchmarks.openapi FILE

FILE is generated/api.github.com.json, from the npm package @octokit/openapi. The upstream's `url` is a local mock.
"""

import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

from tests.support.fakes.rest_api import rest_api
from tests.support.server import Toolcrib
from tooling.config import snapshot_store
from tooling.core.limits import MIB

POLL_SECONDS = 0.005


def faults():
    tools = snapshot_store.get_fresh().tools
    return {tool.name: tool.manifest.fault for tool in tools.values() if tool.key.startswith("github/")}


def watch(gateway, label, work):
    """Print how long the work takes, and meanwhile the server's memory and how long its event loop takes to answer."""
    process, waits, sizes = psutil.Process(gateway.process.pid), [], []
    with httpx2.Client(timeout=60) as http, ThreadPoolExecutor(1) as thread:
        http.get(f"{gateway.url}/healthz")
        cpu_before = sum(process.cpu_times()[:2])
        started, running = time.perf_counter(), thread.submit(work)
        while not (waits and running.done()):
            waits.append(http.get(f"{gateway.url}/healthz").elapsed.total_seconds() * 1000)
            sizes.append(process.memory_info().rss / MIB)
            time.sleep(POLL_SECONDS)
        running.result()
    seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu_before
    print(
        f"{label}: {seconds:.2f} s, {cpu:.2f} s of CPU. "
        f"Memory: peak {max(sizes):.0f} MiB, then {sizes[-1]:.0f} MiB. "
        f"/healthz: median {statistics.median(waits):.1f} ms, slowest {max(waits):.0f} ms."
    )


def main(file):
    config = {"groups": {"all": {"tools": ["*"]}}, "agents": {"a": {"groups": ["all"]}}}
    with tempfile.TemporaryDirectory() as folder, rest_api() as api, Toolcrib(folder, config, cold=True) as gateway:
        entry = {"openapi": str(file), "url": api.url, "trust_annotations": True, "interval": 3600}
        gateway.session("a")
        watch(gateway, "Idle", lambda: time.sleep(2))
        watch(gateway, "First load", lambda: gateway.apply(upstreams={"github": entry}))
        watch(gateway, "First session", lambda: gateway.session("a").tools())
        watch(gateway, "Sync of the same description", lambda: gateway.post("/upstreams/github/sync"))

        found = gateway.inside(faults)
        reasons = Counter(code for name, code in gateway.session("a").reasons().items() if name in found)
        size = file.stat().st_size / MIB
        print(f"{len(found)} operations in {size:.1f} MiB. Their reasons in a catalog: {json.dumps(reasons)}")
        for fault, count in Counter(filter(None, found.values())).most_common():
            print(f"{count} hidden: {fault}")
        assert not api.requests


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

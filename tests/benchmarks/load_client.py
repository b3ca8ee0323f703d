"""A lean MCP client that makes a fixed number of requests, and what a process spent on them."""

import asyncio
import itertools
import json
import statistics
import tempfile
import time
import uuid
from contextlib import contextmanager
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from tests.support.server import Toolcrib
from tooling.accounts import credentials

META = "io.modelcontextprotocol/"
MODERN, HANDSHAKE = "2026-07-28", "2025-11-25"
RULE = {"tools": ["up_store"], "when": "args.amount <= 100", "action": "allow"}
# What a team turns on besides: a budget for each person, and a label on the tool.
TEAM = {
    "agents": {"bench": {"groups": ["up"], "people": ["admin"]}},
    "rules": {
        "small": RULE,
        "spending": {"tools": ["up_store"], "budget": "100000000/day", "amount": "args.amount", "per": "person"},
    },
    "tools": {"up_store": {"labels": ["private"]}},
}
_numbers = itertools.count()


class Target(NamedTuple):
    url: str
    pid: int
    tool: str = "store"
    key: str = ""


class Figures(NamedTuple):
    cpu_ms: float  # for each request, in the target's process and all its children
    per_second: float
    median_ms: float


@contextmanager
def toolcrib(upstream_url, prepare=None, **sections):
    """With login, validation, a CEL rule, metrics and synchronous=FULL all on. `store` counts as a write."""
    config = {
        "upstreams": {"up": {"url": upstream_url}},
        "agents": {"bench": {"groups": ["up"]}},
        "rules": {"small": RULE},
    }
    with tempfile.TemporaryDirectory() as folder:
        server = Toolcrib(
            folder, {kind: config.get(kind, {}) | sections.get(kind, {}) for kind in config | sections}, cold=True
        )
        if prepare:
            prepare(server)
        started = time.monotonic()
        with server:
            server.start_seconds = time.monotonic() - started
            server.target = Target(f"{server.url}/mcp", server.process.pid, "up_store", server.key("bench"))
            yield server


def personal_target(server):
    """The server of a `TEAM`, called with a person's own key."""
    key = server.inside(lambda: credentials.issue("agent", "bench", "benchmark", user="admin"))
    return Target(f"{server.url}/mcp", server.process.pid, "up_store", key)


def _family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_seconds(pid):
    return sum(sum(process.cpu_times()[:4]) for process in _family(pid))


def megabytes(pid):
    return sum(process.memory_info().rss for process in _family(pid)) / 1e6


class Caller:
    """One session, in one era."""

    def __init__(self, http, target, era):
        self.http, self.target, self.era = http, target, era
        self.headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        if target.key:
            self.headers |= {"Authorization": f"Bearer {target.key}", "Toolcrib-Session": uuid.uuid4().hex}

    async def open(self):
        if self.era == HANDSHAKE:
            hello = {"protocolVersion": HANDSHAKE, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
            await self.send("initialize", hello)
        self.headers["MCP-Protocol-Version"] = self.era
        if self.era == HANDSHAKE:
            await self.send("notifications/initialized", {})
        return self

    async def send(self, method, params):
        headers = self.headers
        if self.era == MODERN:
            params["_meta"] = {META + "protocolVersion": MODERN, META + "clientCapabilities": {}}
            headers = headers | {"Mcp-Method": method} | ({"Mcp-Name": params["name"]} if "name" in params else {})
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        if not method.startswith("notifications/"):
            message["id"] = next(_numbers)
        async with self.http.post(self.target.url, data=json.dumps(message), headers=headers) as response:
            body = await response.read()
            assert response.ok, body
            if session := response.headers.get("mcp-session-id"):
                self.headers["Mcp-Session-Id"] = session
            return body

    async def call(self):
        text = f"call {next(_numbers)}"
        body = await self.send("tools/call", {"name": self.target.tool, "arguments": {"text": text, "amount": 5}})
        assert json.loads(body.rpartition(b"data: ")[2])["result"]["content"][0]["text"] == text, body

    async def list(self):
        body = await self.send("tools/list", {})
        assert b"tool_999" in body, body[:300]


async def _turn(callers, work, count, latencies):
    left = iter(range(count))

    async def keep_going(caller):
        for _ in left:
            started = time.perf_counter()
            await work(caller)
            latencies.append(time.perf_counter() - started)

    started = time.perf_counter()
    await asyncio.gather(*map(keep_going, callers))
    return time.perf_counter() - started


def in_turns(targets, turns, era, count, callers=1, work=Caller.call, settle=0.0):
    """Each target takes so many turns of `count` requests. Short turns make a noisy moment fall on all alike.

    CPU is counted from the first turn to `settle` seconds after the last, so background work and idling are in it.
    """

    async def run():
        async with aiohttp.ClientSession() as http:
            teams = [[await Caller(http, target, era).open() for _ in range(callers)] for target in targets]
            for caller in itertools.chain(*teams):
                await work(caller)
            before = [cpu_seconds(target.pid) for target in targets]
            seconds, latencies = [0.0 for _ in targets], [[] for _ in targets]
            for _, n in itertools.product(range(turns), range(len(targets))):
                seconds[n] += await _turn(teams[n], work, count, latencies[n])
            await asyncio.sleep(settle)
            spent = [cpu_seconds(target.pid) - cpu for target, cpu in zip(targets, before, strict=True)]
            return [
                Figures(cpu / len(times) * 1000, len(times) / took, statistics.median(times) * 1000)
                for cpu, took, times in zip(spent, seconds, latencies, strict=True)
            ]

    return uvloop.run(run())


def measure(target, *arguments, **options):
    return in_turns([target], 1, *arguments, **options)[0]

"""Real tool definitions through a real server: python -m tests.benchmarks.catalogs DATA_FOLDER

The folder holds LiveMCPBench's tools (servers.json) and tasks (queries.json), and github-tools.json.
"""

import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import Toolcrib, stdio_upstream
from tooling.config import snapshot_store
from tooling.runtime import sql

SIZE = "PRAGMA page_count", "PRAGMA page_size"


def database_bytes():
    return math.prod(sql.rows(pragma)[0][0] for pragma in SIZE)


@contextmanager
def offering(servers, env=None):
    """A gateway whose agent has these servers' tools. Gives it with each tool's own name, by its listed one."""
    with tempfile.TemporaryDirectory() as folder:
        upstreams = {}
        for number, (server, tools) in enumerate(servers.items()):
            (file := Path(folder) / f"{number}.json").write_text(json.dumps(tools))
            name = "".join(c if c.isascii() and c.isalnum() else "-" for c in server).strip("-")[:40]
            upstreams[name or f"s{number}"] = stdio_upstream("--extra", file, "--only-extra", interval=3600)
        config = {"upstreams": upstreams, "agents": {"a": {"groups": list(upstreams)}}}
        with Toolcrib(folder, config, cold=True, env=env) as gateway:
            keys = gateway.inside(lambda: {tool.name: tool.key for tool in snapshot_store.get_fresh().tools.values()})
            yield gateway, {name: key.partition("/")[2] for name, key in keys.items()}


def timed(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def repeated(servers, count):
    tools = itertools.islice(itertools.cycle(itertools.chain(*servers.values())), count)
    return {"many": [tool | {"name": f"{tool['name']}_{n}"} for n, tool in enumerate(tools)]}


def main(folder):
    servers, tasks, github = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("servers", "queries", "github-tools")
    )
    servers = {server["server"]: server["tools"] for server in servers} | {"github": github}
    with offering(servers) as (gateway, own_names):
        session, shares = gateway.session("a"), []
        print(f"Listed {len(session.tools()) - 1} of {sum(map(len, servers.values()))} definitions.")
        for task in tasks:
            found = {own_names[tool["name"]] for tool in session.post("search", {"query": task["query"]})["tools"]}
            shares.append(len(found & set(task["tools"])) / len(set(task["tools"])))
        print(f"Recall@10 over {len(tasks)} tasks: {statistics.mean(shares):.3f}")

    with offering(repeated(servers, 10_000)) as (gateway, _):
        session = gateway.session("a")
        first, *times = (
            timed(lambda t=task: session.post("search", {"query": t["query"]})) for task in [tasks[0], *tasks]
        )
        print(
            f"A search of 10,000 tools over HTTP: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms"
        )
        print(f"The first, which builds the index: {first:.0f} ms")

    with offering(repeated(servers, 1000)) as (gateway, _):
        gateway.session("a")
        before, times = gateway.inside(database_bytes), sorted(timed(lambda: gateway.session("a")) for _ in range(1000))
        time.sleep(4)  # for their seals
        print(f"Opening a session on 1,000 tools: median {times[500]:.1f} ms, p95 {times[950]:.1f} ms")
        print(f"Each adds {(gateway.inside(database_bytes) - before) / 1000:.0f} bytes to the database.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

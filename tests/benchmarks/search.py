"""Measures search on real tool definitions: python tests/benchmarks/search.py DATA_FOLDER

The folder holds LiveMCPBench's tools (servers.json) and tasks (queries.json), and github-tools.json.
"""

import json
import statistics
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from tooling.core.search import Document, Index


def document(server, tool):
    name = f"{server}_{tool['name']}"
    return Document(name, tool.get("description") or "", tool["inputSchema"], (server,), tool.get("title") or "")


def build(tools):
    return Index([document(server, tool) for server, tool in tools], {server: "" for server, _ in tools})


def recall(tools, tasks):
    index = build(tools)
    shares = []
    for task in tasks:
        found = {tools[position][1]["name"] for position in islice(index.search(task["query"]), 10)}
        shares.append(len(found & set(task["tools"])) / len(set(task["tools"])))
    return statistics.mean(shares)


def timed(work):
    start = time.process_time()
    result = work()
    return (time.process_time() - start) * 1000, result


def main(folder):
    servers, github, tasks = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("servers", "github-tools", "queries")
    )
    tools = [(server["server"], tool) for server in servers for tool in server["tools"]]
    everything = tools + [("github", tool) for tool in github]
    for corpus in (tools, everything):
        print(f"recall@10, {len(tasks)} tasks, {len(corpus)} tools: {recall(corpus, tasks):.3f}")
    copies = enumerate(islice(cycle(everything), 10_000))
    many = [(f"{server}{n // len(everything)}", tool) for n, (server, tool) in copies]
    cold, _ = timed(lambda: build(many))
    warm, index = timed(lambda: build(many))
    print(f"index of 10,000 tools: {cold:.0f} ms of CPU at first, {warm:.0f} ms for another catalog")
    times = [timed(lambda task=task: list(islice(index.search(task["query"]), 10)))[0] for task in tasks]
    print(f"search of 10,000 tools: median {statistics.median(times):.1f} ms of CPU, slowest {max(times):.1f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

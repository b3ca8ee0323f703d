"""Measures search on real tool definitions: python -m tests.benchmarks.search DATA_FOLDER [MODEL]

The folder holds LiveMCPBench's tools (servers.json) and tasks (queries.json), and github-tools.json.
`search_queries.json` has 100 short queries, model-written and model-labelled, each with the tools that would serve.
The ranking was tuned on the 1st, 3rd, 5th and so on, and on the tasks. The other half is for reporting only.
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from tests.benchmarks import catalogs
from tooling.core.search import Document, Index

SHORT = json.loads(Path(__file__).with_name("search_queries.json").read_bytes())
NONSENSE = (
    "poiuytrewq", "mxkcd vbrt", "glorp fizzwhack", "ooooooo", "snarf blib trog", "!!! ???", "wxyz qrst",
    "jfjfjf dkdkdk", "colourless ideas sleep furiously", "banana trombone wednesday",
)  # fmt: skip


def document(server, tool):
    return Document.of(f"{server}_{tool['name']}", tool, (server,))


def build(tools):
    return Index([document(server, tool) for server, tool in tools], {server: "" for server, _ in tools})


def report(label, tools, public, tasks, searcher):
    """Print recall. `searcher(count)` gives a function that ranks the first `count` tools for a query."""

    def names(search, query, limit):
        return {tools[position][1]["name"] for position in islice(search(query), limit)}

    search = searcher(public)
    recall = statistics.mean(len(names(search, t["query"], 10) & {*t["tools"]}) / len({*t["tools"]}) for t in tasks)
    print(f"{label}: recall@10 {recall:.3f} over {len(tasks)} tasks, among {public} tools")
    search = searcher(len(tools))
    for half, queries in (("tuning", SHORT[::2]), ("held-out", SHORT[1::2])):
        share = statistics.mean(bool(names(search, q["query"], 5) & {*q["any_of"]}) for q in queries)
        print(f"{label}: a right tool in five hits for {share:.2f} of the {half} short queries, among {len(tools)}")
    print(f"{label}: {sum(not names(search, query, 1) for query in NONSENSE)} of {len(NONSENSE)} nonsense find nothing")


def by_meaning(name, tools):
    from tooling.core.search_fusion import Calibration, VectorIndex
    from tooling.runtime.embedding_model import EmbeddingModel

    with tempfile.TemporaryDirectory() as downloads:
        model = EmbeddingModel(name, Path(downloads))
    took, vectors = timed(lambda: model.embed([document(*tool).summary for tool in tools]))
    print(f"embedding: {took / len(tools):.1f} ms of CPU a tool")

    def searcher(count):
        words, index = build(tools[:count]), VectorIndex(list(vectors[:count]), [], Calibration(model.embed))
        return lambda query: words.ranked(query, index.fused(model.embed([query[:600]])[0], words.scores(query)))

    return searcher


def timed(work, clock=time.process_time):
    start = clock()
    result = work()
    return (clock() - start) * 1000, result


def over_http(model, servers, tasks):
    """Time searches of 10,000 tools through a real server, once it has embedded them."""
    with catalogs.offering(catalogs.repeated(servers, 10_000), {"TOOLCRIB_SEARCH_MODEL": model}) as (gateway, _):
        session, started = gateway.session("a"), time.monotonic()

        def search(query):
            return timed(lambda: session.post("search", {"query": query})["semantic"], time.perf_counter)

        process, meanwhile = psutil.Process(gateway.process.pid), []
        while not (answer := search("send a message"))[1]:
            meanwhile.append(answer[0])
            time.sleep(1)
        print(f"10,000 tools were embedded in {time.monotonic() - started:.0f} s")
        print(f"a search meanwhile: median {statistics.median(meanwhile):.1f} ms")
        for kind, queries in (("short queries", SHORT), ("tasks", tasks)):
            before = sum(process.cpu_times()[:2])
            times = sorted(search(query["query"])[0] for query in queries)
            print(
                f"{kind}: {(sum(process.cpu_times()[:2]) - before) * 1000 / len(times):.1f} ms of the server's CPU each"
            )
            median, p95 = statistics.median(times), times[int(len(times) * 0.95)]
            print(f"{kind} over HTTP: median {median:.1f} ms, p95 {p95:.1f} ms, slowest {times[-1]:.1f} ms")


def main(folder, model=""):
    servers, github, tasks = (
        json.loads(Path(folder, f"{name}.json").read_bytes()) for name in ("servers", "github-tools", "queries")
    )
    public = [(server["server"], tool) for server in servers for tool in server["tools"]]
    tools = public + [("github", tool) for tool in github]
    report("words", tools, len(public), tasks, lambda count: build(tools[:count]).search)
    copies = enumerate(islice(cycle(tools), 10_000))
    many = [(f"{server}{n // len(tools)}", tool) for n, (server, tool) in copies]
    cold, _ = timed(lambda: build(many))
    warm, index = timed(lambda: build(many))
    print(f"index of 10,000 tools: {cold:.0f} ms of CPU at first, {warm:.0f} ms for another catalog")
    times = [timed(lambda task=task: list(islice(index.search(task["query"]), 10)))[0] for task in tasks]
    print(f"search of 10,000 tools: median {statistics.median(times):.1f} ms of CPU, slowest {max(times):.1f} ms")
    if model:
        report("words and meaning", tools, len(public), tasks, by_meaning(model, tools))
        over_http(model, {"all": [tool for _, tool in tools]}, tasks)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The CPU of short commands, of an edit's preview and of pages with large values.

python -m tests.benchmarks.commands [--beside OLD_CHECKOUT]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.benchmarks.catalogs import offering
from tests.support.server import ROOT, Toolcrib, stdio_upstream

RUNS = 5
AGENTS = 3


def cpu(checkout, home, *words):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLCRIB_", "PYTHONDONTWRITE"))}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "console", *words]
    subprocess.run(command, cwd=checkout, env=env | {"TOOLCRIB_HOME": str(home)}, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def commands(checkouts):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "toolcrib.toml").write_text("[agents.a]\n")
        homes = {checkout: Path(folder) / str(number) for number, checkout in enumerate(checkouts)}
        for checkout, home in homes.items():
            cpu(checkout, home, "apply", file)
        for words in (["--help"], ["agent", "key", "a"]):
            runs = [[cpu(checkout, home, *words) for checkout, home in homes.items()] for _ in range(RUNS + 1)][1:]
            now, *old = map(statistics.median, zip(*runs, strict=True))
            beside = f", against {old[0]:.2f} s: {now / old[0]:.2f}" if old else ""
            print(f"toolcrib {' '.join(words)}: {now:.2f} s of CPU{beside}")


def report(title, server, request):
    """Print the server's CPU for a request: the first time, and the median of the next."""
    process, times = psutil.Process(server.process.pid), []
    for _ in range(4):
        before = sum(process.cpu_times()[:2])
        size = len(request().raise_for_status().content)
        times.append(sum(process.cpu_times()[:2]) - before)
    print(f"{title}: {times[0]:.2f} s of CPU, then {statistics.median(times[1:]):.2f} s; {size / 1000:,.0f} kB")


def previews():
    tools = [{"name": f"t{n}", "description": f"Tool {n}.", "inputSchema": {"type": "object"}} for n in range(9_990)]
    with offering({"many": tools}) as (server, _):
        agents = {f"a{number}": {"groups": ["many"]} for number in range(1, AGENTS)}
        server.apply(agents=agents, groups={"few": {"tools": ["many_t1"]}})
        console = server.console()
        for title, path, form in (
            ("an agent", "/edit/agent/a", {"groups": "few", "version": 1, "project": "default", "hold": 45}),
            ("a group", "/edit/group/few", {"tools": "many_t1?", "version": 1}),
            ("a tool", "/edit/tool/many_t1", {"effect": "read", "version": 0}),
        ):
            data = form | {"preview": "1", "disclosure": "full", "refresh": "manual", "on_unknown": "block"}
            report(f"Preview of {title}", server, lambda path=path, data=data: console.post(path, data=data))


def rows(megabytes):
    return [{"id": number, "name": f"row {number:08}"} for number in range(megabytes * 28_000)]


def pages():
    with tempfile.TemporaryDirectory() as folder:
        (module := Path(folder) / "rows.py").write_text(
            "import json, pathlib\nfrom tooling import tool\n\n@tool(effect='read')\ndef rows() -> dict:\n"
            "    '''Give rows.'''\n    return json.loads(pathlib.Path(__file__).with_suffix('.json').read_text())\n"
        )
        module.with_suffix(".json").write_text(json.dumps({"rows": rows(7)}))  # A result holds it twice.
        upstreams = {"up": stdio_upstream(), "py": {"module": str(module)}}
        with Toolcrib(folder, {"upstreams": upstreams, "agents": {"a": {"groups": list(upstreams)}}}) as server:
            session, console = server.session("a"), server.console()
            held = session.call("up_write", {"value": rows(3), "key": "k"}, wait=0)
            read = session.call("py_rows", wait=50)
            assert (held["state"], read["state"]) == ("held", "succeeded"), (held["error"], read["error"])
            for title, path in (
                ("The inbox, with a 3 MB argument", "/inbox"),
                ("The receipt of a 15 MB result", f"/receipts/{read['id']}"),
                ("All of that result", f"/receipts/{read['id']}/raw?part=result"),
                ("Their session's timeline", f"/sessions/{session.id}/timeline"),
                ("The list of receipts", "/receipts"),
            ):
                report(title, server, lambda path=path: console.get(path))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout, whose commands are run in turn with these")
    parser.add_argument("--only", choices=["commands", "previews", "pages"])
    options = parser.parse_args()
    checkouts = [ROOT, *filter(None, [options.beside])]
    for name, part in {"commands": lambda: commands(checkouts), "previews": previews, "pages": pages}.items():
        if options.only in (None, name):
            part()


if __name__ == "__main__":
    main()

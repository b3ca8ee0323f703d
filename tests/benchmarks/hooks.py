"""Time `toolcrib hook`, answer included, against `python -c pass`: python -m tests.benchmarks.hooks [--runs N]"""

import argparse
import asyncio
import contextlib
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import certifi

from tests.support.laptop import TOOLCRIB, Laptop, tls_context
from tests.support.server import Toolcrib, free_port

CONFIG = {
    "upstreams": {"local": {"hooks": True}},
    "agents": {"dev": {"groups": ["local"]}},
    "rules": {
        "pushes": {
            "tools": ["local_shell"],
            "when": "shell(args.command).exists(c, c.program == 'git' && 'push' in c.args)",
            "action": "ask",
        }
    },
}
BASELINE = "python -c pass"


def start_https_proxy(folder, target_port):
    """Return the address of a proxy that ends TLS in front of the gateway."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    loop, port = asyncio.new_event_loop(), free_port()
    loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", port, ssl=tls_context(folder)))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"https://127.0.0.1:{port}"


def commands(server, folder):
    """Return each way to run the hook, as its words and its environment."""
    laptop = Laptop(folder / "laptop", TOOLCRIB_URL=server.url, TOOLCRIB_KEY=server.key("dev"))
    (laptop.home / ".claude").mkdir()
    laptop.connect(server.url)
    settings = json.loads((laptop.home / ".claude/settings.json").read_text())
    written = shlex.split(settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"].partition(" || ")[0])
    (folder / "toolcrib.pyz").write_bytes(server.http.get(f"{server.url}/toolcrib.pyz").content)
    https = laptop.env | {"TOOLCRIB_URL": start_https_proxy(folder, server.port)}
    (folder / "bundle.pem").write_text((folder / "cert.pem").read_text() + Path(certifi.where()).read_text())
    return {
        BASELINE: ([sys.executable, "-c", "pass"], laptop.env),
        "toolcrib hook": ([*TOOLCRIB, "hook", "claude-code"], laptop.env),
        "python toolcrib.pyz hook": ([sys.executable, folder / "toolcrib.pyz", "hook", "claude-code"], laptop.env),
        "as connect writes it": (written, laptop.env),
        "that over https": (written, https | {"SSL_CERT_FILE": str(folder / "cert.pem")}),
        "that over https, with a whole bundle of CAs": (written, https | {"SSL_CERT_FILE": str(folder / "bundle.pem")}),
    }


def seconds(words, env, event, call):
    payload = {"hook_event_name": event, "session_id": "s", "cwd": env["HOME"], "tool_use_id": call}
    payload |= {"tool_name": "Bash", "tool_input": {"command": f"git log -n 5 | grep {call}"}}
    started = time.perf_counter()
    done = subprocess.run(words, env=env, input=json.dumps(payload).encode(), capture_output=True)
    took = time.perf_counter() - started
    assert (done.returncode, done.stderr) == (0, b"") and done.stdout in (b"", b"{}"), done
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder, Toolcrib(folder, CONFIG, cold=True) as server:
        ways = commands(server, Path(folder))
        times = {title: {"PreToolUse": [], "PostToolUse": []} for title in ways}
        for run in range(runs):  # They take turns, so that a busy moment slows all alike.
            for number, (title, way) in enumerate(ways.items()):
                for event, taken in times[title].items():
                    taken.append(seconds(*way, event, f"call_{run}_{number}"))
    baseline = statistics.median(one for taken in times.pop(BASELINE).values() for one in taken)
    print(f"{BASELINE}: {baseline * 1000:.1f} ms")
    for title, by_event in times.items():
        before, after = (statistics.median(taken) / baseline for taken in by_event.values())
        print(f"{title}: {before:.1f} times before a tool, {after:.1f} after")


if __name__ == "__main__":
    main()

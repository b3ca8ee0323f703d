"""Compares a direct call, tuned FastMCP and Toolcrib in one run: python -m tests.benchmarks.calls [TURNS]"""

import sys
import time

from tests.benchmarks import load_client, peers
from tests.benchmarks.load_client import HANDSHAKE, MODERN, Caller, Target


def row(what, era, figures):
    direct, peer, ours = figures
    print(f"| {what} | {era} | {direct:.2f} | {peer:.2f} | {ours:.2f} | {ours / peer:.3g} |", flush=True)


def main(turns=20):
    with (
        peers.upstream() as upstream,
        peers.fastmcp(upstream.url) as peer,
        load_client.toolcrib(upstream.url, **load_client.TEAM) as server,
    ):
        time.sleep(5)
        print(f"Ready in {server.start_seconds:.1f} s; idle at {load_client.megabytes(server.process.pid):.0f} MB.")
        print("| Measure | Era | Direct | FastMCP | Toolcrib | Toolcrib / FastMCP |\n|---|---|---|---|---|---|")
        targets = [Target(upstream.url, upstream.pid), Target(peer.url, peer.pid), load_client.personal_target(server)]
        for era in (MODERN, HANDSHAKE):
            load_client.in_turns(targets, 1, era, 200, 16)
            busy = load_client.in_turns(targets, turns, era, 320, 16, settle=3.5)
            alone = load_client.in_turns(targets, turns * 3, era, 50, settle=3.5)
            for seen in (busy, alone):  # The upstream's process served all three.
                seen[0] = seen[0]._replace(cpu_ms=seen[0].cpu_ms / len(targets))
            row("CPU ms a call, 16 callers", era, [figures.cpu_ms for figures in busy])
            row("CPU ms a call, 1 caller", era, [figures.cpu_ms for figures in alone])
            row("Calls a second, 16 callers", era, [figures.per_second for figures in busy])
            row("Median ms, 1 caller", era, [figures.median_ms for figures in alone])
    with (
        peers.upstream(1000) as upstream,
        peers.fastmcp(upstream.url) as peer,
        load_client.toolcrib(upstream.url) as server,
    ):
        targets = [Target(upstream.url, upstream.pid), Target(peer.url, peer.pid), server.target]
        for era in (MODERN, HANDSHAKE):
            listed = load_client.in_turns(targets, turns, era, 2, work=Caller.list)
            row("Median ms, list of 1,000 tools", era, [figures.median_ms for figures in listed])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

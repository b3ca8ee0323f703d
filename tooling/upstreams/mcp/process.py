"""Start a child process without blocking the event loop, and keep many starts from taking every core.

The loop's own `subprocess_exec` forks the whole gateway and waits for the child's exec, all on the loop.
"""

import asyncio
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mcp.client.stdio import get_default_environment

from tooling.core.config_schema import UpstreamSpec

STARTS_AT_ONCE = max(os.cpu_count() or 0, 2)
TURN_SECONDS = 1.0  # A start that takes longer may be waiting for the network, so the next one begins beside it.


class StartLimit:
    """Lets only a few copies of one command start at once."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(STARTS_AT_ONCE)

    async def wait_for_turn(self, started: asyncio.Future[Any], ending: asyncio.Event) -> None:
        """Wait until a process may start, or `ending` is set. The turn lasts until `started` is done."""
        turn, ended = asyncio.ensure_future(self._turns.acquire()), asyncio.ensure_future(ending.wait())
        try:
            await asyncio.wait([turn, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
            if not turn.cancel():
                over = asyncio.ensure_future(asyncio.wait([started], timeout=TURN_SECONDS))
                over.add_done_callback(lambda _: self._turns.release())


async def start(spec: UpstreamSpec, streams: list[socket.socket], on_exit: Callable[[], None]) -> int:
    """Start the command in a process group of its own, and return its id.

    `streams` become its input, output and error output, and are closed here. `on_exit` is called on the loop.
    """
    loop = asyncio.get_running_loop()
    started: asyncio.Future[int] = loop.create_future()

    def report(outcome: int | Exception) -> None:
        if not started.cancelled():
            started.set_result(outcome) if isinstance(outcome, int) else started.set_exception(outcome)
        elif isinstance(outcome, int):  # Nobody is left to stop it.
            with suppress(OSError):
                os.killpg(outcome, signal.SIGKILL)

    def run() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            try:
                process = _popen(spec, streams)
            except Exception as error:
                loop.call_soon_threadsafe(report, error)
                return
            loop.call_soon_threadsafe(report, process.pid)
            process.wait()
            loop.call_soon_threadsafe(on_exit)

    threading.Thread(target=run, daemon=True, name="child-process").start()
    return await started


def _popen(spec: UpstreamSpec, streams: list[socket.socket]) -> subprocess.Popen[bytes]:
    with streams[0] as stdin, streams[1] as stdout, streams[2] as stderr:
        return subprocess.Popen(
            [spec.command or "", *spec.args],
            stdin=stdin.fileno(),
            stdout=stdout.fileno(),
            stderr=stderr.fileno(),
            env=get_default_environment() | spec.env,
            cwd=spec.cwd,
            start_new_session=True,
        )

"""Start and stop a serving process, web or worker."""

import asyncio
import gc
import signal
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType

from console import celery, event_logs, tracing
from console.server.http import Receive, Send
from tooling.operations import serving_process


@asynccontextmanager
async def running() -> AsyncIterator[None]:
    """Run the process's background work during the block: telemetry, the periodic jobs and Celery's worker."""
    with tracing.exporting():
        async with serving_process.serving(), event_logs.exporting():
            with celery.worker_thread():
                _tune_interpreter()
                yield


def _tune_interpreter() -> None:
    gc.freeze()  # What start-up created is never freed, so the garbage collector can skip it.
    # With the defaults, parsing one large result starts several full collections, and each stops every thread.
    gc.set_threshold(10_000, 5, 100)
    # A call changes threads dozens of times, and waits this long each time for any thread that is computing.
    sys.setswitchinterval(0.001)


async def serve(receive: Receive, send: Send) -> None:
    """Implement ASGI's lifespan protocol."""
    await receive()
    phase = "startup"
    try:
        async with running():
            _watch_shutdown_signals()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            phase = "shutdown"
    except Exception:
        await send({"type": f"lifespan.{phase}.failed", "message": traceback.format_exc()})
    else:
        await send({"type": "lifespan.shutdown.complete"})


def _watch_shutdown_signals() -> None:
    """Begin stopping as soon as a signal arrives.

    uvicorn waits for open requests before it ends the lifespan, so streams must be told to close before that.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    loop = asyncio.get_running_loop()
    previous_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(serving_process.begin_stopping)
        previous = previous_handlers[signal.Signals(number)]
        if callable(previous):
            previous(number, frame)

    for number in previous_handlers:
        signal.signal(number, handle)

"""Kombu's in-memory broker, changed so that an idle worker sleeps until a task is sent. Kombu's own polls."""

import queue
import threading
from typing import Any

from kombu.transport import memory

_sent = threading.Event()


class Channel(memory.Channel):
    def _put(self, queue: str, message: Any, **options: Any) -> None:
        super()._put(queue, message, **options)
        _sent.set()


class Transport(memory.Transport):
    Channel = Channel

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        """Deliver one message, or raise TimeoutError. A process has one worker, so only one thread waits here."""
        assert self.cycle
        while True:
            _sent.clear()
            try:
                self.cycle.get(self._deliver, timeout=timeout)
                return
            except queue.Empty:
                if not _sent.wait(timeout):
                    raise TimeoutError from None

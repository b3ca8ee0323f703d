"""The network between a server and a test's own PostgreSQL, which can fail at a chosen moment."""

import socket
import threading
from contextlib import suppress


class FaultyProxy:
    def __init__(self, port):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._flowing, self._down = [], threading.Event(), False
        self._marker = self._then = None
        self.triggered = threading.Event()
        self.restore()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        self._flowing.set()
        _close(self._listener)

    def cut(self):
        """Break every connection, and refuse new ones."""
        self._down = True
        while self._sockets:
            _close(self._sockets.pop())

    def hang(self):
        """Keep every connection open, and pass nothing on."""
        self._flowing.clear()

    def restore(self):
        self._down = False
        self._flowing.set()

    def at_commit(self, marker, then=None):
        """The next transaction with this text in it commits, and `then` happens before its answer is passed on.

        By default its connection breaks.
        """
        self.triggered.clear()
        self._marker, self._then = marker.encode(), then

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self._down:
                    _close(client)
                    continue
                pair, link = (client, socket.create_connection(self._target)), {}
                for end in pair:  # Before `cut` can close them, since an error here would end this thread.
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += pair
                for ends, watch in ((pair, self._asked), (pair[::-1], self._answered)):
                    threading.Thread(target=self._pass_on, args=(*ends, watch, link), daemon=True).start()

    def _pass_on(self, source, sink, watch, link):
        with suppress(OSError):
            while data := source.recv(65536):
                watch(data, link)
                self._flowing.wait()
                sink.sendall(data)
        _close(source)
        _close(sink)

    def _asked(self, data, link):
        if self._marker and self._marker in data:
            self._marker, link["stage"] = None, "marked"
        elif link.get("stage") == "marked" and b"COMMIT" in data:
            link["stage"] = "committing"

    def _answered(self, data, link):
        if link.get("stage") == "committing":
            link.clear()
            self.triggered.set()
            if not self._then:
                raise ConnectionResetError
            self._then()


def _close(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()

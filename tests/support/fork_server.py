"""Start `toolcrib` by forking a process that has already imported its libraries, which is most of its start-up time.

The result is a real process of its own. Of Toolcrib's code, only `tooling.core` is imported before the fork,
since it alone reads no settings.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

LIBRARIES = """
    aiohttp celery.app.base celery.beat celery.worker cel click cryptography.hazmat.primitives.ciphers.aead
    django.core.handlers.asgi django.core.management django.db.migrations.executor django.db.models django.forms
    celery.canvas django.contrib.auth.hashers django.template.defaulttags django.views.generic dotenv
    platformdirs prometheus_client pygments.lexers tomli_w tomllib tqdm unittest
    environ filelock jsonschema_rs mcp mcp.client.oauth mcp.client.sse mcp.shared.inbound uvicorn uvloop yaml
    anyio._backends._asyncio celery.app.amqp celery.concurrency.solo celery.worker.consumer kombu.transport.memory
    django.contrib.auth.password_validation django.contrib.messages django.db.backends.sqlite3.base
    django.db.backends.postgresql.base django.contrib.staticfiles.finders django.shortcuts django.test djclick json5
    opentelemetry.exporter.otlp.proto.http.trace_exporter opentelemetry.sdk.trace.export pydantic_monty
    pygments.lexers.python standardwebhooks whitenoise.middleware cloudpickle kombu.transport.redis
    cryptography.hazmat.primitives.asymmetric.ed25519 httptools jwcrypto.jwk jwcrypto.jwt oauthlib.oauth2
    oauthlib.openid requests
"""
_asking = threading.Lock()


class Forked:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, words, env, cwd, stdout, stderr, stdin=os.devnull, module="console"):
        parent, folder = _parent()
        request = {"module": module, "words": words, "env": env, "cwd": cwd, "streams": [stdin, stdout, stderr]}
        with _asking:
            print(json.dumps(request, default=str), file=parent.stdin, flush=True)
            self.pid = int(parent.stdout.readline())
        self.args, self.returncode, self._status = words, None, Path(folder.name) / str(self.pid)

    def poll(self):
        if self.returncode is None and self._status.is_symlink():
            self.returncode = int(str(self._status.readlink()))
            self._status.unlink()
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


class Piped(Forked):
    """With pipes for its standard input and output."""

    def __init__(self, module, env, cwd):
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(to := Path(folder) / "to")
            os.mkfifo(back := Path(folder) / "back")
            super().__init__([], env, cwd, back, None, to, module)
            self.stdin, self.stdout = to.open("w"), back.open()

    def communicate(self):
        self.stdin.close()
        self.wait()
        self.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.communicate()


@functools.cache
def _parent():
    folder = tempfile.TemporaryDirectory()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-P", "-u", __file__, folder.name]
    parent = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(parent.communicate)
    return parent, folder


def _serve_requests(folder):
    """Returns only in a child, with its request, or with None once the tests have ended."""

    def reap(*_):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                (folder / str(ended[0])).symlink_to(str(os.waitstatus_to_exitcode(ended[1])))  # which is atomic

    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        if not (pid := os.fork()):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(line)
        print(pid, flush=True)
    return None


def _become(request):
    for number, path in enumerate(request["streams"]):
        if path:
            opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT if number else os.O_RDONLY)
            os.dup2(opened, number)
            os.close(opened)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = ["toolcrib", *request["words"]]
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


def _preload():
    gc.disable()
    for library in LIBRARIES.split():
        importlib.import_module(library)
    for module in pkgutil.walk_packages(importlib.import_module("tooling.core").__path__, "tooling.core."):
        if module.name != "tooling.core.search_fusion":  # It needs the extra `search`, which may not be installed.
            importlib.import_module(module.name)
    sys.modules["django.contrib.auth.hashers"].PBKDF2PasswordHasher.iterations = 1  # or each login takes a second
    gc.freeze()
    gc.set_threshold(20_000)  # At the default, a child collects hundreds of times while it imports the rest.
    gc.enable()


def main():
    status = None

    @atexit.register  # before any library's, so that it runs after them, and after threads are joined
    def skip_teardown():
        """Freeing every module would make a child copy most of its parent's memory."""
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    _preload()
    if request := _serve_requests(Path(sys.argv[1])):
        try:
            _become(request)
            status = 0
        except SystemExit as stop:
            status = stop.code
            raise


if __name__ == "__main__":
    main()

"""A throw-away PostgreSQL and Redis on loopback, which a test can stop, kill and start again.

with Postgres() as postgres, Redis() as redis:
    env = {"TOOLCRIB_DATABASE_URL": postgres.new_database(), "TOOLCRIB_BROKER_URL": redis.url}
"""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest
import redis

from tests.support import databases
from tests.support.server import free_port, until

_POSTGRES_PATH = os.pathsep.join(
    [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)), os.environ.get("PATH", "")]
)


def program(name):
    return shutil.which(name, path=_POSTGRES_PATH) or pytest.skip(f"{name} is not installed")


class _Service:
    user = None
    stop_signal = signal.SIGTERM

    def __enter__(self):
        self.port, self.process = free_port(), None
        # Not under pytest's tmp_path, which another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="toolcrib-service-"))
        try:
            self.prepare()
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user)
        until(self._is_ready, 60)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError, redis.ConnectionError):
            return self.ping()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)

    def kill(self):
        """As a power cut would: the server and all its children at once."""
        self.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.process.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()
        until(lambda: all(map(is_dead, children)))

    def restart(self):
        self.stop()
        return self.start()


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Postgres(_Service):
    """Its data outlives `stop` and `kill`. It syncs no disk, which matters only if the machine itself stops."""

    user = "postgres" if os.name == "posix" and os.geteuid() == 0 else None  # It refuses to run as root.
    stop_signal = signal.SIGINT  # without waiting for clients to leave

    @property
    def url(self):
        return f"postgres://toolcrib@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        initdb = [program("initdb"), "-D", "data", "-U", "toolcrib", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        if self.user:
            shutil.chown(self.folder, self.user)
        subprocess.run(initdb, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def command(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "max_connections=300"]
        return [program("postgres"), "-D", "data", "-p", str(self.port), *(f"--{setting}" for setting in settings)]

    def ping(self):
        psycopg.connect(self.url).close()
        return True

    def new_database(self):
        return databases.new_postgres_database(self.url)


class Redis(_Service):
    """It keeps nothing on disk, so it always starts empty."""

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def ping(self):
        with redis.Redis.from_url(self.url) as client:
            return client.ping()

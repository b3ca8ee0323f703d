"""What a call costs on each database, for sizing: python -m tests.benchmarks.databases [CALLS]"""

import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from django.utils import timezone

from tests.benchmarks import load_client, peers
from tests.support.server import Toolcrib, until
from tests.support.services import Postgres, Redis
from tooling import models
from tooling.ledger import events, sealing
from tooling.operations import retention
from tooling.runtime import sql

SETTLE = 4  # seconds, for the sealing and the roll-ups that calls leave behind
EVENTS = 4096
IDLE_SECONDS = 20
MEASURES = (
    "CPU ms a call, in Toolcrib",
    "Calls a second, 16 callers",
    "Idle, per cent of a core, in all of Toolcrib's processes",
    "CPU ms a call, in PostgreSQL",
    "Bytes stored a call",
    "Bytes of PostgreSQL's write-ahead log a call",
    "Calls sealed a second",
    "Calls pruned a second",
)
SQLITE_BYTES = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class DurablePostgres(Postgres):
    def command(self):
        return [*super().command(), "--fsync=on"]


def ask(server, statement):
    return float(server.inside(lambda: sql.rows(statement)[0][0]))


def stored(server, postgres):
    """Bytes in the database, and bytes of write-ahead log."""
    if not postgres:
        return ask(server, SQLITE_BYTES), 0
    return ask(server, "SELECT pg_database_size(current_database())"), ask(
        server, "SELECT pg_current_wal_lsn() - '0/0'"
    )


def per_second(server, count, function):
    def seconds():
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return count / server.inside(seconds)


def maintenance_rates(server):
    """How many calls a second the jobs that run in one thread get through. A call has two events."""
    server.stop()
    server.inside(sealing.seal)
    server.inside(lambda: len([events.record("test") for _ in range(EVENTS)]))
    sealed = per_second(server, EVENTS / 2, sealing.seal)
    receipts = server.inside(lambda: models.Receipt.objects.count())
    pruned = per_second(server, receipts, lambda: retention.prune(timezone.now()))
    assert server.inside(lambda: models.Receipt.objects.count()) == 0
    return sealed, pruned


def side_by_side(servers, calls):
    """Return each server's CPU a call, calls a second and idle CPU. They take short turns, so their ratios hold."""
    targets = [load_client.personal_target(server) for server in servers]
    load_client.in_turns(targets, 1, load_client.MODERN, 300, 16, settle=SETTLE)
    cpu = [load_client.cpu_seconds(target.pid) for target in targets]
    time.sleep(IDLE_SECONDS)
    idle = [(load_client.cpu_seconds(t.pid) - old) / IDLE_SECONDS * 100 for t, old in zip(targets, cpu, strict=True)]
    busy = load_client.in_turns(targets, max(calls // 320, 1), load_client.MODERN, 320, 16, settle=SETTLE)
    return [(figures.cpu_ms, figures.per_second, per_cent) for figures, per_cent in zip(busy, idle, strict=True)]


def alone(server, calls, postgres=None):
    """Return what the calls cost the database, and how fast they are sealed and pruned."""

    def cpu_seconds():
        return load_client.cpu_seconds(postgres.process.pid) if postgres else 0

    target = load_client.personal_target(server)
    before, cpu = stored(server, postgres), cpu_seconds()
    load_client.measure(target, load_client.MODERN, calls, 16, settle=SETTLE)
    busy = (cpu_seconds() - cpu) / calls * 1000
    sizes = [(new - old) / calls for old, new in zip(before, stored(server, postgres), strict=True)]
    return busy, *sizes, *maintenance_rates(server)


@contextmanager
def serving(upstream, workers=1, **env):
    config = {"upstreams": {"up": {"url": upstream.url}}} | load_client.TEAM
    with tempfile.TemporaryDirectory() as folder:
        server = Toolcrib(folder, config, env=env, cold=True)
        try:
            server.start("--workers", workers)
            until(lambda: server.inside(lambda: models.Process.objects.count()) == workers, 60)
            yield server
        finally:
            server.__exit__()


def main(calls=20_000):
    with peers.upstream() as upstream, DurablePostgres() as postgres, ExitStack() as stack:
        servers = [stack.enter_context(serving(upstream))]
        for workers in (1, 2):
            redis = stack.enter_context(Redis())
            env = {"TOOLCRIB_DATABASE_URL": postgres.new_database(), "TOOLCRIB_BROKER_URL": redis.url}
            servers.append(stack.enter_context(serving(upstream, workers, **env)))
        compared = side_by_side(servers, calls)
        databases = None, postgres, postgres
        columns = [(*a, *alone(b, calls // 2, c)) for a, b, c in zip(compared, servers, databases, strict=True)]
    print("| Measure | SQLite | PostgreSQL | PostgreSQL, two processes |\n|---|---|---|---|")
    for measure, *figures in zip(MEASURES, *columns, strict=True):
        print(f"| {measure} |", *(f"{figure:,.{2 if 0 < figure < 100 else 0}f} |" for figure in figures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

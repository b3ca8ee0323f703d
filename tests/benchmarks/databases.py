"""What a call costs on each database, for sizing: python -m tests.benchmarks.databases [CALLS]"""

import sys
import tempfile
import time
from contextlib import contextmanager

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
MEASURES = (
    "CPU ms a call, in Toolcrib",
    "CPU ms a call, in PostgreSQL",
    "Idle, per cent of a core, in Toolcrib",
    "Idle, per cent of a core, in PostgreSQL",
    "Calls a second, 16 callers",
    "Bytes stored a call",
    "Bytes stored a call, after its first day",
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
    """Bytes in all, bytes once the unredacted results have expired, and bytes of write-ahead log."""
    if not postgres:
        whole = ask(server, SQLITE_BYTES)
        server.inside(lambda: models.Payload.objects.all().delete())
        return whole, ask(server, SQLITE_BYTES), 0
    whole = ask(server, "SELECT pg_database_size(current_database())")
    results = ask(server, "SELECT pg_total_relation_size('tooling_payload')")
    return whole, whole - results, ask(server, "SELECT pg_current_wal_lsn() - '0/0'")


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


def column(server, calls, postgres=None):
    def cpu_seconds():
        return load_client.cpu_seconds(server.process.pid), load_client.cpu_seconds(
            postgres.process.pid
        ) if postgres else 0

    target = load_client.personal_target(server)
    load_client.measure(target, load_client.MODERN, 300, 16, settle=SETTLE)
    cpu = cpu_seconds()
    time.sleep(SETTLE)
    idle = [(new - old) / SETTLE * 100 for old, new in zip(cpu, cpu_seconds(), strict=True)]
    before, cpu = stored(server, postgres), cpu_seconds()
    rate = load_client.measure(target, load_client.MODERN, calls, 16, settle=SETTLE).per_second
    busy = [(new - old) / calls * 1000 for old, new in zip(cpu, cpu_seconds(), strict=True)]
    sizes = [(new - old) / calls for old, new in zip(before, stored(server, postgres), strict=True)]
    return *busy, *idle, rate, *sizes, *maintenance_rates(server)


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
    with peers.upstream() as upstream:
        with serving(upstream) as server:
            columns = [column(server, calls)]
        with DurablePostgres() as postgres, Redis() as redis:
            for workers in (1, 2):
                env = {"TOOLCRIB_DATABASE_URL": postgres.new_database(), "TOOLCRIB_BROKER_URL": redis.url}
                with serving(upstream, workers, **env) as server:
                    columns.append(column(server, calls, postgres))
    print("| Measure | SQLite | PostgreSQL | PostgreSQL, two processes |\n|---|---|---|---|")
    for measure, *figures in zip(MEASURES, *columns, strict=True):
        print(f"| {measure} |", *(f"{figure:,.{2 if 0 < figure < 100 else 0}f} |" for figure in figures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

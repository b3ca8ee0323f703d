"""Named locks among the processes that share a database."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import filelock
from django.db import connection

from tooling.runtime import sql


def acquire(names: Collection[str]) -> None:
    """Lock these names until the transaction ends, in one order so that none deadlocks. SQLite needs no lock."""
    if names and connection.vendor != "sqlite":
        numbers = sorted(map(number_of, names))
        sql.direct("SELECT pg_advisory_xact_lock(n) FROM unnest(%s::bigint[]) AS n", numbers).fetchall()


@contextmanager
def try_exclusive(name: str) -> Iterator[bool]:
    """Hold a lock for the block, outside any transaction, and yield True. If another has it, yield False at once."""
    if connection.vendor == "sqlite":
        lock = filelock.FileLock(f"{connection.settings_dict['NAME']}.{name}.lock")
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()
        return
    is_held = sql.rows("SELECT pg_try_advisory_lock(%s)", number_of(name))[0][0]
    try:
        yield is_held
    finally:
        if is_held:
            sql.rows("SELECT pg_advisory_unlock(%s)", number_of(name))


def number_of(name: str) -> int:
    """Return the key of a name's advisory lock in PostgreSQL."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)

"""Named locks that last until the end of a transaction."""

import hashlib
from collections.abc import Collection

from django.db import connection

from tooling.runtime import sql


def acquire(names: Collection[str]) -> None:
    """Lock these names, in one order for every process so that none deadlocks. SQLite's one writer needs no lock."""
    if names and connection.vendor != "sqlite":
        digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
        numbers = sorted(int.from_bytes(digest, signed=True) for digest in digests)
        sql.direct("SELECT pg_advisory_xact_lock(n) FROM unnest(%s::bigint[]) AS n", numbers).fetchall()

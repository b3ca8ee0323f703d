"""Do bulk work in short transactions, so that other writes get in between them."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from django.db import connection, transaction

from tooling.runtime import concurrency

T = TypeVar("T")
BATCH_SECONDS = 0.02
# SQLite has no queue for its lock. A writer that has waited for one batch tries again within this long.
PAUSE_SECONDS = 0.025


def run(items: Iterable[T], write: Callable[[T], object]) -> int:
    """Call `write` on each item in a transaction, and return how many calls returned something true.

    A crash keeps the batches that were committed, so each item's write must be valid by itself. With no items this
    takes no lock, and inside a transaction it commits nothing.
    """
    remaining = iter(items)
    ahead = list(islice(remaining, 1))
    done = 0
    while ahead:
        with transaction.atomic():
            ends_at = time.monotonic() + BATCH_SECONDS
            done += bool(write(ahead.pop()))
            for item in remaining:
                if time.monotonic() > ends_at:
                    ahead.append(item)
                    break
                done += bool(write(item))
        if ahead and not connection.in_atomic_block:
            concurrency.fault_point("between_batches")
            if connection.vendor == "sqlite":
                time.sleep(PAUSE_SECONDS)
    return done

"""Leases. A process's heartbeat is its lease on every receipt, probe and connection that it owns."""

import time
from datetime import timedelta
from pathlib import Path

import filelock
from django.conf import settings
from django.utils import timezone

from tooling import runtime
from tooling.models import Process

HEARTBEAT_SECONDS = 2
LEASE = timedelta(seconds=15)

_FOLDER: Path = settings.HOME / "processes"
_alive = filelock.FileLock(_FOLDER / runtime.PROCESS, thread_local=False)
_renewed_at = 0.0
has_company = True  # whether other processes were alive at the last heartbeat
lives = 0  # rises whenever this process finds that it had been given up for dead


def join() -> None:
    _alive.acquire()
    heartbeat()


def heartbeat() -> None:
    global _renewed_at, lives, has_company
    now = time.monotonic()
    if not Process.objects.filter(id=runtime.PROCESS).update(seen_at=timezone.now()):
        Process.objects.get_or_create(id=runtime.PROCESS)
        lives += 1
    _renewed_at, has_company = now, Process.objects.count() > 1


def lease_is_safe() -> bool:
    """False after a freeze or an outage, when others may be about to take over this process's work."""
    return time.monotonic() - _renewed_at < LEASE.total_seconds() - 5


def leave() -> None:
    Process.objects.filter(id=runtime.PROCESS).delete()
    _alive.release()
    (_FOLDER / runtime.PROCESS).unlink(missing_ok=True)


def bury_the_dead() -> None:
    """Drop the processes whose lease has lapsed. One that shares this home is known dead sooner, by its lock."""
    others = Process.objects.exclude(id=runtime.PROCESS)
    for process in others.all():
        if _released(_FOLDER / process.id):
            others.filter(id=process.id).delete()
        elif process.seen_at < timezone.now() - LEASE:
            others.filter(id=process.id, seen_at=process.seen_at).delete()


def _released(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with filelock.FileLock(path, blocking=False):
            pass
    except filelock.Timeout:
        return False
    path.unlink(missing_ok=True)
    return True

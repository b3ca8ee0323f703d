"""Leases. A process's heartbeat renews its claim on every receipt, probe and connection that it owns."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import filelock
from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from tooling.models import Process
from tooling.runtime import concurrency, sql
from tooling.runtime.db_watchdog import Watchdog, watchdog

LEASE = timedelta(seconds=15)
SAFETY_MARGIN_SECONDS = 5
STEADY_SECONDS = 5  # A longer gap between heartbeats means a freeze or an outage.
LEADER_SILENCE_SECONDS = 2  # After this long with no heartbeat, a peer is passed over as the leader.


class _Peer(NamedTuple):
    """Another process, as of this one's last heartbeat."""

    seen_at: object  # Only its changes matter, since either process's wall clock may have been stepped.
    changed_at: float  # when this process first read that value, by its monotonic clock
    is_stopping: bool


class Lease:
    """One process's lease: a row that its heartbeats renew, and a lock file that it holds while it lives."""

    def __init__(
        self, process_id: str, folder: Path, watchdog: Watchdog, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.has_peers = True  # whether other processes were alive at the last heartbeat
        self.epoch = 0  # rises on joining, and whenever this process finds that a peer has expired its lease
        self._process_id = process_id
        self._folder = folder
        self._watchdog = watchdog
        self._clock = clock
        self._lock_file = filelock.FileLock(folder / process_id, thread_local=False)
        self._renewed_at = 0.0
        self._steady_since = 0.0
        self._peers: dict[str, _Peer] = {}
        self._before_heartbeat: list[Callable[[], None]] = []

    def before_heartbeat(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Register a database write that must be committed before each heartbeat is."""
        self._before_heartbeat.append(callback)
        return callback

    def join(self) -> None:
        """Take the lease."""
        self._lock_file.acquire()
        self.heartbeat()

    def leave(self) -> None:
        """Give the lease up, so that no peer has to wait for it to expire."""
        Process.objects.filter(id=self._process_id).delete()
        self._lock_file.release()
        (self._folder / self._process_id).unlink(missing_ok=True)

    def heartbeat_seconds(self) -> float:
        """Return the time between heartbeats.

        It is shorter with peers, because a write that may be a re-send waits for the next heartbeat of the process
        that received the original.
        """
        return 0.5 if self.has_peers else 2

    def heartbeat(self) -> None:
        """Renew the lease, or take a new one in a new epoch if it has been removed."""
        started = self._clock()
        for callback in self._before_heartbeat:
            callback()
        renewal = {"seen_at": timezone.now(), "is_stopping": concurrency.stopping.is_set()}
        if not sql.update(Process, renewal, id=self._process_id):
            Process.objects.get_or_create(id=self._process_id)
            self.epoch += 1
        self._read_peers()
        if self._clock() - self._renewed_at > STEADY_SECONDS:
            self._steady_since = self._clock()
        self._renewed_at = started
        self._watchdog.record_success()

    def _read_peers(self) -> None:
        rows = sql.direct("SELECT id, seen_at, is_stopping FROM tooling_process WHERE id <> %s", self._process_id)
        peers = {}
        for id, seen_at, is_stopping in rows.fetchall():
            known = self._peers.get(id)
            is_silent = known and known.seen_at == seen_at
            peers[id] = known if known and is_silent else _Peer(seen_at, self._clock(), is_stopping)
        self._peers = peers
        self.has_peers = bool(peers)

    def is_leader(self) -> bool:
        """Return whether this is the oldest live process that is not stopping. It runs the shared maintenance.

        Two processes may both think so for a moment, so that work must be safe to do twice.
        """
        heard_since = self._clock() - LEADER_SILENCE_SECONDS
        return not any(
            id < self._process_id and peer.changed_at > heard_since and not peer.is_stopping
            for id, peer in self._peers.items()
        )

    def has_silent_peer(self) -> bool:
        """Return whether a peer made no heartbeat between this process's last two."""
        return any(peer.changed_at < self._renewed_at for peer in self._peers.values())

    def is_safe(self) -> bool:
        """Return False after a freeze or an outage, when a peer may be about to take over this process's work."""
        return self._clock() - self._renewed_at < LEASE.total_seconds() - SAFETY_MARGIN_SECONDS

    def remove_expired(self) -> bool:
        """Remove the peers whose lease has expired, and return whether there were any.

        A peer in the same home goes sooner, once its lock file is free.
        """
        if not self._renewed_at:
            return self._remove_expired_by_wall_clock()
        removed = 0
        for id, peer in self._peers.items():
            if _remove_if_unlocked(self._folder / id):
                removed += sql.execute("DELETE FROM tooling_process WHERE id = %s", id)
            elif self._renewed_at - peer.changed_at > LEASE.total_seconds() and self._may_expire_peers():
                removed += sql.execute("DELETE FROM tooling_process WHERE id = %s AND seen_at = %s", id, peer.seen_at)
        return removed > 0

    def _remove_expired_by_wall_clock(self) -> bool:
        """Remove expired peers in a command, which holds no lease and exits too soon to watch their heartbeats."""
        peers = Process.objects.exclude(id=self._process_id)
        ended = [id for id in peers.values_list("id", flat=True) if _remove_if_unlocked(self._folder / id)]
        expired = peers.filter(Q(id__in=ended) | Q(seen_at__lt=timezone.now() - LEASE))
        return expired.exists() and expired.delete()[0] > 0

    def _may_expire_peers(self) -> bool:
        """Return whether this process has had the database for long enough to judge the others.

        After a database outage every lease looks expired, so the first process back gives the others time to renew.
        """
        now = self._clock()
        return now - self._renewed_at < STEADY_SECONDS and now - self._steady_since > STEADY_SECONDS


def _remove_if_unlocked(path: Path) -> bool:
    """Delete a lock file that no process holds, and return whether there was such a file."""
    if not path.exists():
        return False
    try:
        with filelock.FileLock(path, blocking=False):
            pass
    except filelock.Timeout:
        return False
    path.unlink(missing_ok=True)
    return True


# This process's lease.
current = Lease(concurrency.PROCESS, settings.HOME / "processes", watchdog)
before_heartbeat = current.before_heartbeat
heartbeat = current.heartbeat
lease_is_safe = current.is_safe
remove_expired = current.remove_expired


def join() -> None:
    """Take this process's lease."""
    current.join()


def leave() -> None:
    """Give up this process's lease."""
    current.leave()

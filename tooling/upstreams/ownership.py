"""Record which process owns each connection to a stateful upstream, so that a session's requests all use the same one.

A connection's scope is the id of the session that it serves, or SHARED where `isolation = "shared"`.
"""

import contextlib
from typing import NamedTuple

from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Connection, Process, Session
from tooling.runtime import concurrency, group_commit, leases

SHARED = ""


def scope_of(snapshot: ConfigSnapshot, upstream: str, session_id: str) -> str | None:
    """Return the scope of the connection that serves a session, or None if the upstream keeps no state."""
    offer = snapshot.offers.get(upstream)
    spec = snapshot.upstreams.get(upstream)
    if not (spec and offer and offer.stateful):
        return None
    return session_id if spec.isolation == "session" else SHARED


class _Claim(NamedTuple):
    lease_epoch: int  # The claim lapses with the lease under which it was made.
    connection_id: str  # of the connection that gave the last result


class OwnedConnections:
    """The connections that this process owns, by upstream and scope. Use it from the event loop only."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, str], _Claim] = {}

    def __len__(self) -> int:
        return len(self._claims)

    async def owner_process(self, upstream: str, scope: str) -> str:
        """Return the process that owns the connection. If no live one does, this process takes it."""
        claim = self._claims.get((upstream, scope))
        if claim and claim.lease_epoch == leases.current.epoch:
            return concurrency.PROCESS
        row = await group_commit.commit(_claim_row, upstream, scope)
        if row.process == concurrency.PROCESS:
            self._claims[upstream, scope] = _Claim(leases.current.epoch, row.connection)
        return row.process

    async def record_use(self, upstream: str, scope: str, connection_id: str | None) -> bool:
        """Note which connection gave a result. Return True if the one before came from another, whose state is lost."""
        claim = self._claims.get((upstream, scope), _Claim(0, ""))
        if connection_id in (None, claim.connection_id):
            return False
        self._claims[upstream, scope] = claim._replace(connection_id=str(connection_id))
        row = Connection.objects.filter(session_id=scope, upstream=upstream)
        with contextlib.suppress(Exception):  # The tool has answered, and a failed write here must not lose that.
            await group_commit.commit(row.update, connection=connection_id)
        return bool(claim.connection_id)

    async def release_ended(self) -> set[str]:
        """Give up the claims of sessions that have ended, and return those sessions' ids."""
        session_ids = {scope for _, scope in self._claims if scope != SHARED}
        ended = await concurrency.run_db(_delete_rows_of_ended, session_ids) if session_ids else set()
        self._claims = {key: claim for key, claim in self._claims.items() if key[1] not in ended}
        return ended


def _claim_row(upstream: str, scope: str) -> Connection:
    rows = Connection.objects.select_for_update()
    row, _ = rows.get_or_create(session_id=scope, upstream=upstream, defaults={"process": concurrency.PROCESS})
    if row.process != concurrency.PROCESS and not Process.objects.filter(id=row.process).exists():
        row.process = concurrency.PROCESS
        row.save()
    return row


def _delete_rows_of_ended(session_ids: set[str]) -> set[str]:
    ended = session_ids - set(Session.objects.filter(id__in=session_ids, ended_at=None).values_list("id", flat=True))
    if ended:
        Connection.objects.filter(session_id__in=ended).delete()
    return ended

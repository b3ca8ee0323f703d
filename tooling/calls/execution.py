"""Execute one attempt at a call that this process has claimed."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from django import db
from django.utils import timezone

from tooling import sessions
from tooling.calls import authorization
from tooling.core.authorization import Refusal
from tooling.core.errors import AttemptError, NoAnswer, NotSent, Unavailable
from tooling.core.jsontext import Json
from tooling.core.python_tools import Pending
from tooling.models import Receipt
from tooling.models.ledger import Via
from tooling.provenance import labels
from tooling.runtime import concurrency, leases
from tooling.telemetry import metrics, spans
from tooling.upstreams import back_channel, drivers
from tooling.upstreams.client_info import ClientInfo
from tooling.upstreams.drivers import Attempt
from tooling.upstreams.personal import NotConnected

log = logging.getLogger(__name__)


class PermissionWithdrawn(NotSent):
    """The last check before sending refused the call, or the upstream refused its person's credentials."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message, refusal.code)
        self.refusal = refusal


class Executed(NamedTuple):
    outcome: Json | Pending | AttemptError | None  # None if the call was cancelled, which its receipt already says
    seconds: float = 0.0


class ActiveCalls:
    """The calls that this process is working on. Use it from the event loop only."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._attempts: dict[str, asyncio.Timeout] = {}
        self._clients: weakref.WeakValueDictionary[str, ClientInfo] = weakref.WeakValueDictionary()

    @contextmanager
    def track_task(self) -> Iterator[None]:
        """Make `finish` wait for the current task."""
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.discard(task)

    async def finish(self) -> None:
        """Wait until no call is being admitted, claimed, executed or settled here."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    @property
    def executing(self) -> list[str]:
        return list(self._attempts)

    @asynccontextmanager
    async def stoppable(self, receipt_id: str) -> AsyncIterator[None]:
        """Raise TimeoutError in the block when `stop` is called for this receipt."""
        try:
            async with asyncio.timeout(None) as self._attempts[receipt_id]:
                yield
        finally:
            del self._attempts[receipt_id]

    def stop(self, receipt_id: str) -> None:
        """Abandon the attempt at a call whose receipt was cancelled."""
        attempt = self._attempts.get(receipt_id)
        if attempt and not attempt.expired():
            attempt.reschedule(0)

    def attach_client(self, receipt_id: str, client: ClientInfo | None) -> None:
        """Remember, for as long as its request lasts, the MCP client that waits here for a receipt."""
        if client:
            self._clients[receipt_id] = client

    def client_of(self, receipt_id: str) -> ClientInfo | None:
        return self._clients.get(receipt_id)


active = ActiveCalls()


def claim_changes(attempt: Attempt) -> Json:
    """Return what changes on a receipt when this process claims it. One deadline covers all attempts."""
    attempt.lease_epoch = leases.current.epoch
    started_at = attempt.receipt.started_at or timezone.now()
    return {
        "owner": concurrency.PROCESS,
        "attempt": attempt.receipt.attempt + 1,
        "due_at": None,
        "started_at": started_at,
        "deadline_at": attempt.receipt.deadline_at or started_at + timedelta(seconds=attempt.manifest.deadline),
    }


async def execute(attempt: Attempt) -> Executed:
    """Run the tool through its driver. The receipt must be `running`, and owned by this process."""
    started = time.perf_counter()
    driver = drivers.for_manifest(attempt.manifest)
    with driver.span(attempt) as span:
        try:
            async with active.stoppable(attempt.receipt.id):
                outcome: Json | Pending | AttemptError | None = await _call_driver(driver, attempt)
        except TimeoutError:
            outcome = None
        spans.attempted(span, outcome)
    seconds = time.perf_counter() - started
    metrics.upstream_time.observe(seconds, attempt.receipt.upstream)
    concurrency.fault_point("after_send")
    return Executed(outcome, seconds)


async def _call_driver(driver: drivers.Driver, attempt: Attempt) -> Json | Pending | AttemptError:
    may_have_been_sent = False

    async def before_sending() -> None:
        nonlocal may_have_been_sent
        await _last_check(attempt)
        await _label_session(attempt)
        may_have_been_sent = True

    try:
        attempt.client = await _find_client(attempt.receipt)
        return await driver.call(attempt, before_sending)
    except NotConnected as error:
        if attempt.receipt.parked:  # Only the poll failed, and the person may connect again before the deadline.
            return NotSent(str(error))
        refusal = Refusal(error.code, str(error))
        return PermissionWithdrawn(authorization.with_doubt(attempt, refusal) or refusal)
    except AttemptError as error:
        return error
    except Exception:
        log.exception("The attempt at %s failed", attempt.receipt.id)
        if may_have_been_sent:
            return NoAnswer("The gateway failed while the call was under way.")
        return NotSent("The gateway failed before the call could be sent.")


async def _find_client(receipt: Receipt) -> ClientInfo | None:
    """Return the MCP client that the upstream's progress and questions are for, if there is one."""
    if receipt.via != Via.MCP or receipt.parent:
        return None
    client = active.client_of(receipt.id)
    return client or back_channel.last_declared(await sessions.get(receipt.session_id, fresh=True))


async def _last_check(attempt: Attempt) -> None:
    """Raise NotSent unless this process still owns the call, permission still holds and time is left."""
    try:
        await _check_lease(attempt)
        decision = None if attempt.receipt.parked else await authorization.decide_again(attempt)
    except db.Error:
        raise NotSent("The database is unavailable, so permission could not be checked before sending.") from None
    if decision and (refusal := authorization.refusal_to_send(attempt, decision)):
        raise PermissionWithdrawn(refusal)
    if not attempt.seconds_left:
        raise NotSent("The deadline passed before the call could be sent.", "timeout")
    concurrency.fault_point("before_send")


async def _label_session(attempt: Attempt) -> None:
    """Store the tool's labels before it is sent, since its progress and its errors can tell the agent things too."""
    receipt = attempt.receipt
    if names := attempt.snapshot.labels_of(receipt.tool_key):
        try:
            await labels.ensure_stored(await sessions.get(receipt.session_id), names, receipt.tool, receipt.id)
        except Unavailable:
            raise NotSent("The database is unavailable, so the session's labels could not be stored.") from None


async def _check_lease(attempt: Attempt) -> None:
    """Raise NotSent if this process was frozen past its lease, and another has taken the receipt over."""
    if leases.lease_is_safe() and leases.current.epoch == attempt.lease_epoch:
        return
    receipt = attempt.receipt
    await concurrency.run_db(leases.heartbeat)
    owned = Receipt.objects.filter(id=receipt.id, step=receipt.step, owner=concurrency.PROCESS)
    if not await concurrency.run_db(owned.exists):
        raise NotSent("The gateway lost its lease on the call before sending it.")

"""The whole of a call, in `_handle`: resolve, authorize, admit, execute, settle.

A call that is held or queued stops after admission. `dispatch.py` takes it up later, at execution.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from django.conf import settings

from tooling import sessions
from tooling.calls import admit, execution, resolution, settlement
from tooling.calls.call import Accepted, Call
from tooling.calls.resolution import ResolvedCall
from tooling.core import jsontext
from tooling.core.errors import Busy, RequestError, Unavailable
from tooling.core.receipt_states import State
from tooling.models import Receipt, Session
from tooling.provenance import labels
from tooling.runtime import concurrency, group_commit, large_values
from tooling.runtime.quota import TOTAL, Quota
from tooling.telemetry import metrics, spans

KEY_CHARACTERS = 255

_new_calls = Quota(settings.MAX_CALLS, agent=settings.MAX_SHARE, upstream=settings.MAX_SHARE)


def submit(session: Session, call: Call) -> asyncio.Future[Accepted]:
    """Start a call. The future is done once its receipt is on disk; the call goes on even if nobody waits for it."""
    accepted: asyncio.Future[Accepted] = asyncio.get_running_loop().create_future()
    concurrency.spawn(_run_call_task(session, call, accepted))
    return accepted


async def _handle(session: Session, call: Call, accepted: asyncio.Future[Accepted]) -> None:
    started = time.perf_counter()
    upstream_seconds = 0.0

    with ExitStack() as capacity:
        async with call.admission_turn(session):
            # 1. Resolve: find the tool in the session's catalog, and validate the arguments.
            resolved = await resolution.resolve(session, call)
            if resolved.awaited:
                await _inherit_labels(resolved, resolved.awaited)
                accepted.set_result(Accepted(resolved.awaited, is_duplicate=True, is_await=True))
                return

            capacity.enter_context(_reserve_capacity(resolved))
            while True:
                # 2. Authorize: decide whether it may run, must wait for a person, or is refused. Nothing is stored yet.
                request, attempt = await admit.authorize_new_call(resolved)

                # 3. Admit: commit its receipt, or find the earlier call that it re-sends.
                admitted = await admit.commit(request, resolved.call)
                if isinstance(admitted, Accepted):
                    break
                resolved.over_budget = admitted.rules  # Admission found a budget used up, so decide the call again.
        if admitted.is_duplicate:
            await _inherit_labels(resolved, admitted.receipt)
        accepted.set_result(admitted)

        if attempt and not admitted.is_duplicate and admitted.receipt.state == State.RUNNING:
            with large_values.attempting(attempt.caller):
                # 4. Execute: check permission one last time, and run the tool through its driver.
                executed = await execution.execute(attempt)
                upstream_seconds = executed.seconds

                # 5. Settle: process the result and commit the outcome, which wakes the waiting caller.
                await settlement.settle(attempt, executed)

    metrics.overhead.observe(time.perf_counter() - started - upstream_seconds)


async def _inherit_labels(resolved: ResolvedCall, earlier: Receipt) -> None:
    """Label a session that is about to get the result of another's call, as a client that reconnected can."""
    session = resolved.session
    if earlier.session_id != session.id:
        await group_commit.commit(labels.copy_from, session, await sessions.get(earlier.session_id))
        await labels.ensure_stored(session, resolved.snapshot.labels_of(earlier.tool_key), earlier.tool, earlier.id)


async def _run_call_task(session: Session, call: Call, accepted: asyncio.Future[Accepted]) -> None:
    """Handle the call under its span, and pass to its caller any error that comes before admission."""
    try:
        with spans.call(call.trace), execution.active.track_task():
            _check_idempotency_key(call.idempotency_key)
            admit.refuse_if_stopping(call)
            await _handle(session, call, accepted)
    except Exception as error:
        if accepted.done():
            raise
        if isinstance(error, Busy | Unavailable):
            metrics.turned_away.add(str(error.status))
        accepted.set_exception(error)


def _check_idempotency_key(key: str | None) -> None:
    if key is not None and (not 0 < len(key) <= KEY_CHARACTERS or key != jsontext.storable(key)):
        raise RequestError(f"An idempotency key must be plain text, within the limit of {KEY_CHARACTERS} characters.")


@contextmanager
def _reserve_capacity(resolved: ResolvedCall) -> Iterator[None]:
    """Count the call against the limits of this process, its agent and its upstream, or raise if it passes one."""
    owners = {"agent": resolved.session.agent}
    if resolved.tool_key:
        owners["upstream"] = resolved.tool_key.partition("/")[0]
    exceeded = None if resolved.call.parent else _new_calls.exceeded(owners)  # A script has been counted already.
    if exceeded == TOTAL:
        raise Unavailable(f"The gateway is at its limit of {settings.MAX_CALLS} calls at once. Nothing was run.")
    if exceeded:
        limit = settings.MAX_SHARE
        raise Busy(f"The {exceeded} {owners[exceeded]} is at its limit of {limit} calls at once. Nothing was run.")
    with _new_calls.hold(owners):
        yield

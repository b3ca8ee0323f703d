"""Recover from dead processes and lost tasks, and expire what has had its time. Processes may run these at once."""

from datetime import timedelta
from functools import partial

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from tooling.calls import settlement
from tooling.core.errors import NoAnswer
from tooling.core.receipt_states import State
from tooling.ledger import answer_tracking, receipts
from tooling.models import Payload, Process, Receipt, Secret
from tooling.models.ledger import Via
from tooling.runtime import batches, clock, concurrency, leases, task_queue

PAST_DEADLINE = timedelta(seconds=20)  # A call that is this far past its deadline has been dropped by its live owner.
ENQUEUE_AFTER = timedelta(seconds=0.5)  # A call that has been due for this long is enqueued again.
RUN_LOCALLY_AFTER = timedelta(seconds=5.5)  # By then its tasks have reached no worker with capacity for it.
BATCH = 500

_CLAIMABLE = (State.QUEUED, State.RUNNING)


def recover() -> None:
    """Take back the calls of processes whose lease has lapsed."""
    leases.remove_expired()
    answer_tracking.mark_callers_of_dead_processes()
    owned = Receipt.objects.filter(state__in=_CLAIMABLE, owner__isnull=False)
    batches.run(owned.exclude(owner__in=Process.objects.values("id"))[:BATCH], _take_back)


def recover_dropped() -> None:
    """Take back this process's own calls that are far past their deadline. Peers don't: clocks may differ."""
    now = timezone.now()
    own = Receipt.objects.filter(state=State.RUNNING, owner=concurrency.PROCESS)
    suspect = own.filter(Q(deadline_at__lt=now - PAST_DEADLINE) | Q(started_at__gt=now))
    for receipt_id, started_at, deadline_at in suspect.values_list("id", "started_at", "deadline_at"):
        if started_at and deadline_at and clock.seconds_left(started_at, deadline_at) < -PAST_DEADLINE.total_seconds():
            with transaction.atomic():
                for receipt in own.filter(id=receipt_id, deadline_at=deadline_at):
                    _take_back(receipt)


def make_waiting_due() -> None:
    """Make every retry and poll due now, since after the clock is set back its time could be hours away."""
    now = timezone.now()
    Receipt.objects.filter(state__in=_CLAIMABLE, due_at__gt=now).exclude(via=Via.HOOK).update(due_at=now)


def _take_back(receipt: Receipt) -> None:
    if receipt.state == State.QUEUED or receipt.parked:  # Nothing was under way that cannot be asked again.
        unchanged = Receipt.objects.filter(id=receipt.id, step=receipt.step, owner=receipt.owner)
        unchanged.update(owner=None, due_at=timezone.now())
        return
    error = NoAnswer("The gateway stopped while the call was under way.")
    state, changes = settlement.after_failure(receipt, error, str(error))
    receipts.transition(receipt, state, **changes)


def enqueue_overdue() -> None:
    """Enqueue again the calls that are due and that no process has claimed."""
    now = timezone.now()
    overdue = Receipt.objects.filter(state__in=_CLAIMABLE, owner=None, due_at__lt=now - ENQUEUE_AFTER)
    for receipt_id, due_at in overdue.order_by("due_at").values_list("id", "due_at")[:BATCH]:
        if due_at and due_at < now - RUN_LOCALLY_AFTER:
            task_queue.run_locally(task_queue.Task.RUN_CALL, receipt_id)
        else:
            task_queue.enqueue(task_queue.Task.RUN_CALL, receipt_id)


def cancelled_among(receipt_ids: list[str]) -> list[str]:
    return list(Receipt.objects.filter(id__in=receipt_ids, state=State.CANCELLED).values_list("id", flat=True))


def expire_held() -> None:
    """End the held calls that nobody decided in time."""
    message = "Nobody decided in time, so it did not run."
    expire = partial(receipts.transition, state=State.EXPIRED, error_code="expired", error_message=message)
    batches.run(Receipt.objects.filter(state=State.HELD, due_at__lte=timezone.now())[:BATCH], expire)


def drop_expired_data() -> None:
    """Delete unredacted results after their day, lapsed OAuth records, and marks that no re-send can match."""
    now = timezone.now()
    expired = Payload.objects.filter(expires_at__lt=now).values("pk")
    while Payload.objects.filter(pk__in=expired[:BATCH]).delete()[0]:
        pass
    answer_tracking.clear_expired()
    Secret.objects.filter(expires_at__lt=now).delete()

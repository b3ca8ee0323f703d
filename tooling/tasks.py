"""Celery's entry points. Each takes ids and hands the work on at once, so that no task can starve another."""

import time

from celery import shared_task

from tooling import checks, dispatch, notices, recovery, retention, rollups, runtime, sessions, workspaces
from tooling.dynamic import versions
from tooling.ledger import sealing
from tooling.telemetry import metrics, tallies

# Upkeep, by the seconds between runs.
CHORES = {
    1: (recovery.recover, recovery.expire_held, recovery.resend_hints, checks.hint_due, notices.hint_due),
    3: (sealing.seal, rollups.update),
    60: (
        recovery.forget,
        sessions.end_idle,
        retention.prune_by_setting,
        workspaces.remove_ended,
        versions.remove_lapsed,
        tallies.forget_idle,
    ),
}
OVERDUE_SECONDS = 2

_swept_at = dict.fromkeys(CHORES, time.monotonic())


@shared_task(ignore_result=True)
def run_call(receipt_id: str) -> None:
    runtime.soon(dispatch.resume(receipt_id, "celery"))


@shared_task(ignore_result=True)
def probe(check: str) -> None:
    runtime.soon(checks.probe(check))


@shared_task(ignore_result=True)
def send_notice(delivery_id: str) -> None:
    runtime.soon(notices.deliver(delivery_id))


@shared_task(ignore_result=True)
def sweep(period: str) -> None:
    if period == "3":  # Not at every sweep, since an idle process would then write every second.
        metrics.last_sweep.mark(time.time())
    _sweep(int(period))


def _sweep(period: int) -> None:
    _swept_at[period] = time.monotonic()
    for chore in CHORES[period]:
        runtime.chore(chore)


def sweep_if_overdue() -> None:
    """Sweeps come through the broker, and must go on without it."""
    for period, at in _swept_at.items():
        if time.monotonic() - at > period + OVERDUE_SECONDS:
            _sweep(period)

"""Reschedule waiting work after the system clock has been set back, which would leave it waiting that much longer."""

from tooling.calls import recovery
from tooling.models import Event
from tooling.notifications import delivery
from tooling.runtime import clock, concurrency
from tooling.upstreams import health


def reschedule() -> None:
    """Make the probes, retries, polls and deliveries due. Doing any of them early is harmless."""
    health.make_all_due()
    recovery.make_waiting_due()
    delivery.shorten_waits()


def reschedule_at_start() -> None:
    """Reschedule if the clock was set back before this process started, as an event dated in the future shows."""
    newest = Event.objects.order_by("id").values_list("at", flat=True).last()
    if newest and clock.since(newest) < -clock.SKEW_SECONDS:
        reschedule()


class StepFollower:
    """Reschedules once for each step back that this process sees."""

    def __init__(self) -> None:
        self._seen = 0
        self._handled = 0

    async def poll(self) -> None:
        # It acts one poll late, so that a time that was chosen just before the step has been committed.
        seen, self._seen = self._seen, clock.current.steps_back()
        if seen > self._handled:
            await concurrency.run_db(reschedule)
            self._handled = seen

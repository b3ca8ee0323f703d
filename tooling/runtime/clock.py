"""Measures time from stored wall-clock readings, although the wall clock may have been stepped since.

The database can hold only wall-clock times. So each process compares its wall clock with a monotonic one, remembers
the steps that it has seen, and allows for them when it reads such a time.
"""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

log = logging.getLogger(__name__)
SKEW_SECONDS = 2  # Hosts' clocks may differ by this much, and a smaller step is ignored.
STEPS_KEPT = 20

# A suspended laptop has really waited, so this must count its sleep. On Linux, only CLOCK_BOOTTIME does.
_monotonic = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class _Period(NamedTuple):
    """The time between two steps, by the monotonic clock."""

    start: float
    end: float
    offset: float  # the wall clock less the monotonic one


class Clock:
    """The wall clock, with the steps that this process has seen it make. Any thread may use it."""

    def __init__(
        self, wall: Callable[[], float] = lambda: time.time(), monotonic: Callable[[], float] = _monotonic
    ) -> None:
        self._wall = wall
        self._monotonic = monotonic
        self._lock = threading.Lock()
        self._looked_at = monotonic()
        self._periods = [_Period(-math.inf, math.inf, wall() - self._looked_at)]  # the newest first
        self._steps_back = 0

    def _look(self) -> float:
        """Note any step since the last look, and return the monotonic time."""
        with self._lock:
            before, wall, now = self._monotonic(), self._wall(), self._monotonic()
            current, *older = self._periods
            step = wall - now - current.offset
            if now - before > SKEW_SECONDS / 4:  # The thread was paused between the readings, so they prove nothing.
                return now
            if abs(step) > SKEW_SECONDS:
                # The step came at some time since the last look, so both periods cover that time.
                new = _Period(self._looked_at, math.inf, wall - now)
                self._periods = [new, current._replace(end=now), *older[:STEPS_KEPT]]
                self._steps_back += step < 0
                log.warning("The system clock was set %s by %.0f s", "back" if step < 0 else "forward", abs(step))
            self._looked_at = now
            return now

    def steps_back(self) -> int:
        """Return how many times the clock has been set back."""
        self._look()
        return self._steps_back

    def since(self, reading: datetime) -> float:
        """Return the seconds that have passed since the wall clock showed this time.

        If it showed it twice, the later time counts. The result is negative for a time that it has not shown yet.
        """
        now, shown = self._look(), reading.timestamp()
        begun = [period for period in self._periods if period.start - SKEW_SECONDS <= shown - period.offset]
        for period in begun:
            if shown - period.offset <= min(period.end, now) + SKEW_SECONDS:
                return now - (shown - period.offset)
        return now - (shown - (begun[0] if begun else self._periods[-1]).offset)

    def lagging(self, seconds: float) -> float:
        """Return `time.time()`, but without any step forward of the last `seconds`."""
        now = self._look()
        offsets = [period.offset for period in self._periods if period.end >= now - seconds]
        return self._wall() - (offsets[0] - min(offsets))

    def ago(self, span: timedelta) -> datetime:
        """Return a cut-off for what is older than `span`. No step puts anything newer before it."""
        return datetime.fromtimestamp(self.lagging(span.total_seconds()), UTC) - span


# This process's clock.
current = Clock()
since = current.since
lagging = current.lagging
ago = current.ago


def seconds_left(start: datetime, deadline: datetime) -> float:
    """Return what is left of the time from `start` to `deadline`. It is negative once the deadline has passed."""
    return (deadline - start).total_seconds() - max(since(start), 0)

"""Limit what one evaluation of a condition may cost.

The library has no limit and cannot be interrupted. So each step of a loop calls back, and fails once time is up.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tooling.core import jsontext

CPU_SECONDS = 1.0
MOST_VALUES = 50_000  # that a condition may read or build. The library copies them with no pause for other threads.
MOST_COMPARISONS = 10_000_000  # in one call of a function that compares each item with each
QUICK_SECONDS = 0.005
QUICK_SIZE = 200  # values
CHARACTERS_A_VALUE = 32  # This much text counts as one more value towards QUICK_SIZE.
PAUSE_SECONDS = 0.0002

STEP_FUNCTION = "isPastCostLimit"
STEP = f" {STEP_FUNCTION}() ? [][0] : "  # goes before a loop's body; reading past the end of a list ends every loop

_quick_until: ContextVar[float | None] = ContextVar("quick_until", default=None)


class NotQuick(Exception):
    """A condition needs more time than `only_if_quick` gives. Evaluate it again, away from the event loop."""


class TooCostly(Exception):
    """A condition passed a limit, and so fails."""


@contextmanager
def only_if_quick() -> Iterator[None]:
    """Make the conditions in the block raise NotQuick, rather than take more than a few milliseconds in all."""
    token = _quick_until.set(time.monotonic() + QUICK_SECONDS)
    try:
        yield
    finally:
        _quick_until.reset(token)


class Meter:
    """The cost of one evaluation."""

    def __init__(self, arguments: Any) -> None:
        """Raise if the arguments that the condition reads are too large."""
        self._quick_until = _quick_until.get()
        self._is_past_limit = False
        self._pause_at = time.monotonic() + 5 * PAUSE_SECONDS
        if jsontext.size(arguments, QUICK_SIZE, CHARACTERS_A_VALUE) > QUICK_SIZE:
            if self._quick_until:
                raise NotQuick
            if jsontext.size(arguments, MOST_VALUES) > MOST_VALUES:
                raise TooCostly
        self._cpu_until = 0.0 if self._quick_until else time.thread_time() + CPU_SECONDS

    def is_past_limit(self) -> bool:
        now = time.monotonic()
        if self._quick_until:
            self._is_past_limit |= now > self._quick_until
        elif now > self._pause_at:
            # The library takes the interpreter lock back so soon after each callback that no other thread wins it.
            time.sleep(PAUSE_SECONDS)
            self._pause_at = time.monotonic() + 5 * PAUSE_SECONDS
            self._is_past_limit |= time.thread_time() > self._cpu_until
        return self._is_past_limit

    def check_work(self, amount: int, most: int) -> None:
        """Raise if a function is about to do more than `most`, or a hundredth of that where it must be quick."""
        if amount > (most // 100 if self._quick_until else most):
            self._is_past_limit = True
            raise TooCostly

    def __enter__(self) -> "Meter":
        self._token = _meter.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        """Raise if the evaluation was cut short, even where `||` or `&&` has since hidden that failure."""
        _meter.reset(self._token)
        if self._is_past_limit:
            raise NotQuick if self._quick_until else TooCostly


_meter: ContextVar[Meter] = ContextVar("meter")


def is_past_limit() -> bool:
    """Return whether the evaluation under way must stop."""
    return _meter.get().is_past_limit()


def check_work(amount: int, most: int) -> None:
    """Apply `Meter.check_work` to the evaluation under way."""
    _meter.get().check_work(amount, most)

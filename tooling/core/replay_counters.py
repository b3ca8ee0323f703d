"""Rates and budgets as they would have filled under one configuration, for replay."""

import heapq
import itertools
from collections import defaultdict, deque
from typing import NamedTuple

from tooling.core import budgets
from tooling.core.rules import Rule


class Range(NamedTuple):
    """The least and the most that an amount can be. They differ where the ledger lacks something."""

    least: int
    most: int


ANY_AMOUNT = Range(0, budgets.LARGEST_AMOUNT * budgets.UNIT)


class Budget:
    """One counter of a budget. It must be asked in the order of time."""

    def __init__(self) -> None:
        self._spent = Range(0, 0)
        self._changes: list[tuple[float, int, int]] = []  # a heap

    def spent(self, at: float) -> Range:
        while self._changes and self._changes[0][0] <= at:
            _, least, most = heapq.heappop(self._changes)
            self._spent = Range(self._spent.least + least, self._spent.most + most)
        return self._spent

    def count_between(self, amount: Range, start: float, end: float) -> None:
        """Count an amount from one time until another."""
        if start < end:
            heapq.heappush(self._changes, (start, amount.least, amount.most))
            heapq.heappush(self._changes, (end, -amount.least, -amount.most))


class Standing(NamedTuple):
    """A call's amount, beside what was spent of a budget before it."""

    rule: Rule
    spent: Range
    amount: Range

    @property
    def overruns(self) -> list[bool]:
        """Whether the call passes the budget: one answer, or both if either is possible."""
        limit = budgets.limit(self.rule)[0]
        pairs = zip(self.spent, self.amount, strict=True)
        return sorted({bool(amount) and spent + amount > limit for spent, amount in pairs})


def possible_overruns(standings: list[Standing]) -> list[list[str]]:
    """Return each set of budgets that the call may have passed, by their rules' names."""
    names = [standing.rule.name for standing in standings]
    cases = itertools.product(*(standing.overruns for standing in standings))
    return [list(itertools.compress(names, case)) for case in cases]


class Counters:
    """Every counter of one configuration, by the names that `budgets.counter` gives."""

    def __init__(self) -> None:
        self.budgets: dict[str, Budget] = defaultdict(Budget)
        self._windows: dict[str, deque[float]] = {}

    def is_full(self, rule: Rule, counter: str, at: float) -> bool:
        window = self._windows.get(counter)
        return window is not None and len(window) == window.maxlen and window[0] + rule.rate[1] > at

    def count_call(self, rule: Rule, counter: str, at: float) -> None:
        if counter not in self._windows:
            self._windows[counter] = deque(maxlen=rule.rate[0])
        self._windows[counter].append(at)

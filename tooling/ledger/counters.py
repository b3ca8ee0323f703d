"""Count calls against rules' rates and budgets. The transaction must hold the lock of each counter that it uses."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.db import transaction
from django.db.models import FloatField, Sum
from django.db.models.functions import Cast

from tooling.core import budgets
from tooling.core.authorization import Refusal
from tooling.core.budgets import Charge
from tooling.core.config_schema import PERIODS
from tooling.core.rules import Rule
from tooling.models import BudgetTotal, BudgetUse, RateUse, Receipt, Session
from tooling.runtime import clock, locks, sql

GIVEN_BACK = 0.0  # A use at this time is outside every window, so the next count subtracts it.


class Overrun(NamedTuple):
    """A budget that a call would pass."""

    rule: Rule
    left: int | None  # None if it would reveal redacted amounts

    @property
    def refusal(self) -> Refusal:
        spec = self.rule.spec
        left = "is" if self.left is None else f"the {budgets.in_words(self.left)}"
        message = f"The rule {self.rule.name} allows {spec.budget_in_words}. This call needs more than {left} left."
        data = {} if self.left is None else {"left": self.left / budgets.UNIT}
        return Refusal("over_budget", f"{message} {spec.description}".strip(), self.rule, data)


class Balance(NamedTuple):
    """Where one counter of a budget stands."""

    counter: str
    spent: int  # held calls included
    limit: int

    @property
    def left(self) -> int:
        return max(self.limit - self.spent, 0)


def name_of(rule: Rule, receipt: Receipt, session: Session) -> str:
    key_id = receipt.key_id or session.credential_id
    return budgets.counter(rule, receipt.agent, receipt.person or "", key_id, session.root_id)


def names_of(rates: Iterable[Rule], charges: Iterable[Charge], receipt: Receipt, session: Session) -> set[str]:
    """Return the counters that a call uses, which are the names of its locks."""
    return {name_of(rule, receipt, session) for rule in (*rates, *(charge.rule for charge in charges))}


def count_rates(rules: Sequence[Rule], receipt: Receipt, session: Session) -> Refusal | None:
    """Count one call in each rule's sliding window, or in none if a window is full."""
    now = time.time()
    uses = []
    for rule in rules:
        key = name_of(rule, receipt, session)
        count, seconds = rule.rate
        number = (sql.rows("SELECT MAX(number) FROM tooling_rateuse WHERE key = %s", key)[0][0] or 0) + 1
        for (at,) in sql.rows("SELECT at FROM tooling_rateuse WHERE key = %s AND number = %s", key, number - count):
            if at > now + clock.SKEW_SECONDS:
                _date_future_uses_now(RateUse, key)
            if (wait := min(math.ceil(at + seconds - clock.lagging(seconds)), seconds)) > 0:
                message = f"The rule {rule.name} allows {rule.spec.rate}. Retry in {wait} seconds."
                return Refusal("rate_limited", message, rule, {"retry_after": wait})
        uses.append((key, number, count))
    for key, number, count in uses:
        sql.insert(RateUse, {"key": key, "number": number, "at": now})
        sql.execute("DELETE FROM tooling_rateuse WHERE key = %s AND number <= %s", key, number - count)
    return None


class BudgetCount:
    """One call's count against its budgets: look at `overruns`, then `store` the amounts if the call is admitted."""

    def __init__(self, charges: Sequence[Charge], receipt: Receipt, session: Session) -> None:
        self._receipt_id = receipt.id
        self._amounts: list[tuple[str, int, int]] = []
        self.overruns: list[Overrun] = []
        for rule, amount in charges:
            key = name_of(rule, receipt, session)
            limit, seconds = budgets.limit(rule)
            spent = _spent(key, seconds, limit - (amount or 0))
            self._amounts.append((key, spent, amount or 0))
            if amount and spent + amount > limit:
                is_redacted = budgets.is_amount_redacted(rule, receipt.arguments)
                self.overruns.append(Overrun(rule, None if is_redacted else max(limit - spent, 0)))

    @property
    def refusal(self) -> Refusal | None:
        """The refusal of the first budget that the call would pass and that does not ask."""
        return next((overrun.refusal for overrun in self.overruns if overrun.rule.spec.over == "deny"), None)

    def store(self) -> None:
        """Add the call's amounts to its budgets."""
        for key, spent, amount in self._amounts:
            sql.insert_later(
                BudgetUse, {"key": key, "receipt_id": self._receipt_id, "amount": amount, "at": time.time()}
            )
            _store_total(key, spent + amount)


def count_anew(charges: Sequence[Charge], receipt: Receipt) -> tuple[Refusal | None, list[Rule]]:
    """Replace a held call's amounts. Return a budget's refusal, or else the asks of the budgets that it passes."""
    give_back(receipt.id)
    count = BudgetCount(charges, receipt, receipt.session)
    if count.refusal:
        return count.refusal, []
    count.store()
    return None, [overrun.rule.over_budget_ask for overrun in count.overruns]


def _spent(key: str, seconds: int, room: int) -> int:
    """Return the sum of a counter's uses. It is exact if it passes `room`, and otherwise may be too high.

    The uses that have left the window or were given back are dropped when that matters, and else once a minute.
    """
    select = "SELECT spent, at FROM tooling_budgettotal WHERE key = %s"
    stored = sql.read_once((BudgetTotal, key), lambda: sql.direct(select, key).fetchall())
    if stored and int(stored[0][0]) <= room and stored[0][1] // 60 == time.time() // 60:
        return int(stored[0][0])
    if stored and stored[0][1] > time.time() + clock.SKEW_SECONDS:
        _date_future_uses_now(BudgetUse, key)
    statement = "DELETE FROM tooling_budgetuse WHERE key = %s AND at <= %s RETURNING amount"
    dropped = sum(amount for (amount,) in sql.direct(statement, key, clock.lagging(seconds) - seconds).fetchall())
    spent = (int(stored[0][0]) if stored else 0) - dropped
    if dropped:
        _store_total(key, spent)
    return int(spent)


def _date_future_uses_now(uses: type[RateUse | BudgetUse], key: str) -> None:
    """Give the present time to uses from before the clock was set back, so that they leave within one window."""
    now = time.time()
    uses.objects.filter(key=key, at__gt=now).update(at=now)


def _store_total(key: str, spent: int) -> None:
    row = str(spent), time.time()
    sql.write_once(
        (BudgetTotal, key),
        [row],
        "INSERT INTO tooling_budgettotal (key, spent, at) VALUES (%s, %s, %s)"
        " ON CONFLICT (key) DO UPDATE SET spent = excluded.spent, at = excluded.at",
        *(key, *row),
    )


def give_back(receipt_id: str) -> None:
    """Return a call's amounts to their budgets. This needs no lock."""
    sql.execute("UPDATE tooling_budgetuse SET at = %s WHERE receipt_id = %s", GIVEN_BACK, receipt_id)


def balances(rule: Rule, counter: str | None = None, most: int = 50) -> list[Balance]:
    """Return where a rule's budget stands for those who have used the most of it, or for one counter."""
    limit, seconds = budgets.limit(rule)
    uses = BudgetUse.objects.filter(at__gt=clock.lagging(seconds) - seconds)
    uses = uses.filter(key=counter) if counter else uses.filter(key__startswith=f"{rule.name}/")
    # As floats, since a sum of integers could pass 64 bits.
    sums = uses.values_list("key").annotate(spent=Sum(Cast("amount", FloatField()))).order_by("-spent")[:most]
    found = [Balance(key, round(spent), limit) for key, spent in sums]
    return found or ([Balance(counter, 0, limit)] if counter else [])


def drop_idle() -> None:
    """Delete the counters that nothing has used within the longest window, such as those of ended sessions."""
    kept = max(PERIODS.values()) + 3600
    cut_off = clock.lagging(kept) - kept
    RateUse.objects.filter(pk__in=RateUse.objects.filter(at__lt=cut_off).values("pk")[:2000]).delete()
    for key in BudgetTotal.objects.filter(at__lt=cut_off).values_list("key", flat=True)[:500]:
        with transaction.atomic():
            locks.acquire([key])
            if BudgetTotal.objects.filter(key=key, at__lt=cut_off).delete()[0]:
                BudgetUse.objects.filter(key=key).delete()

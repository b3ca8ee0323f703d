"""What is left of a rule's budget, for its page and its API document."""

from dataclasses import dataclass

from tooling.core import budgets
from tooling.core.rules import Rule
from tooling.ledger import counters


@dataclass
class BalanceOut:
    """What one agent, person, key or session has spent of a budget within its window, held calls included."""

    per: str
    name: str
    spent: float
    left: float


def of(rule: Rule) -> list[BalanceOut]:
    """Return the balances of those who have spent the most. A rule with no budget has none."""
    found = []
    for balance in counters.balances(rule) if rule.spec.budget else ():
        holder = balance.counter.partition("/")[2]
        per, _, name = holder.partition(":") if ":" in holder else ("agent", "", holder)
        # Counters from before a change of `per` no longer apply.
        if per == rule.spec.per or (per, rule.spec.per) == ("key", "person"):
            found.append(BalanceOut(per, name, balance.spent / budgets.UNIT, balance.left / budgets.UNIT))
    return found

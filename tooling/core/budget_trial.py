"""Decide a made-up call against budgets, for the rule preview and for policy tests."""

from collections.abc import Mapping
from decimal import Decimal

from tooling.core import authorization, budgets
from tooling.core.authorization import Assumptions, CallFacts, Decision
from tooling.core.snapshot import ConfigSnapshot


def authorize(
    snapshot: ConfigSnapshot, call: CallFacts, now: float, spent: Mapping[str, float], assume: Assumptions | None = None
) -> Decision:
    """Authorize a call as admission would, if this much had been spent of each named rule's budget."""
    decision = authorization.authorize(snapshot, call, now, assume)
    over = [
        rule.name
        for rule, amount in decision.charges
        if amount and Decimal(str(spent.get(rule.name, 0))) * budgets.UNIT + amount > budgets.limit(rule)[0]
    ]
    return authorization.authorize(snapshot, call._replace(over_budget=over), now, assume) if over else decision

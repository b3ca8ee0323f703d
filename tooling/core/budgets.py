"""The amounts that calls take from budgets, in millionths, so that they add up exactly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from tooling.core import cel
from tooling.core.config_schema import PERIODS
from tooling.core.jsontext import Json
from tooling.core.redaction import MASK, masked_paths
from tooling.core.rules import Rule

UNIT = 1_000_000
LARGEST_AMOUNT = 10**12


class Charge(NamedTuple):
    """What one call takes from one rule's budget."""

    rule: Rule
    amount: int | None  # None if it is missing, negative, too large or no number


def limit(rule: Rule) -> tuple[int, int]:
    """Return a rule's budget, and the seconds of its window."""
    amount, _, period = str(rule.spec.budget).partition("/")
    return int(Decimal(amount) * UNIT), PERIODS[period]


def in_words(amount: int) -> str:
    return f"{(Decimal(amount) / UNIT).normalize():,f}"


def charges(rules: Iterable[Rule], facts: Sequence[Json], assumed: Mapping[str, object] = {}) -> tuple[Charge, ...]:
    """Return what a call takes under these rules. `facts` are as for its session, and then for each ancestor."""
    found = []
    for rule in rules:
        amounts = [_amount(rule, one, assumed) for one in facts]
        known = [amount for amount in amounts if amount is not None]
        found.append(Charge(rule, max(known) if len(known) == len(amounts) else None))
    return tuple(found)


def _amount(rule: Rule, facts: Json, assumed: Mapping[str, object]) -> int | None:
    source = rule.spec.amount
    if source is None:
        return UNIT
    value = assumed[source] if source in assumed else cel.compiled(source).value(facts)
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 <= value < LARGEST_AMOUNT:
        return None
    # Round to the nearest, since 0.1 * 3 is slightly above 0.3. An amount below a millionth counts as one millionth.
    return max(round(Decimal(str(value)) * UNIT), math.ceil(min(value, 1 / UNIT) * UNIT))


def is_amount_redacted(rule: Rule, stored_arguments: Json) -> bool:
    """Return whether the rule's amount reads a value that is masked in the ledger's copy of a call's arguments."""
    return bool(rule.spec.amount) and amount_reads(rule, masked_paths(stored_arguments))


def amount_reads(rule: Rule, paths: Sequence[Sequence[str | int]]) -> bool:
    """Return whether the rule's amount reads one of these paths, a part of it, or a value that holds it."""
    return any(
        all(step in (name, "*") or MASK in str(step) for name, step in zip(read, path, strict=False))
        for read in (cel.compiled(rule.spec.amount).paths if rule.spec.amount else ())
        for path in paths
    )


def counter(rule: Rule, agent: str, person: str, key_id: str, root_session: str) -> str:
    """Return the name under which a call is counted for a rule's rate or budget. A child counts with its parent."""
    match rule.spec.per:
        case "session":
            return f"{rule.name}/session:{root_session}"
        case "person":
            return f"{rule.name}/person:{person}" if person else f"{rule.name}/key:{key_id}"
    return f"{rule.name}/{agent}"

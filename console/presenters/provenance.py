"""What is shown beside a call's arguments: where its values came from, its budgets and its session's labels."""

from functools import cached_property
from typing import NamedTuple

from tooling.core import budgets
from tooling.core.provenance import tokens
from tooling.core.provenance.values import Kind
from tooling.core.redaction import MASK
from tooling.core.rules import Rule
from tooling.core.snapshot import ConfigSnapshot
from tooling.ledger import counters
from tooling.models import BudgetUse, Receipt, Session, SessionLabel
from tooling.provenance import labels, origins
from tooling.provenance.origins import From, Origin

_WORD_AND_TONE: dict[str, tuple[str, str]] = {
    From.UNTRUSTED: ("untrusted result", "bad"),
    From.NOWHERE: ("no source", "wait"),
    From.USER: ("user's message", "good"),
    From.TRUSTED: ("trusted result", "good"),
}


class ValueRow(NamedTuple):
    """One target, link or address, and where it came from."""

    origin: Origin
    word: str
    tone: str
    passage: list[str]  # Every second part is the value.

    @property
    def lacks_source(self) -> bool:
        """Whether it needs a source and has none."""
        return self.origin["source"] in (From.UNTRUSTED, From.NOWHERE) and self.origin["kind"] != Kind.ADDRESS


class BudgetRow(NamedTuple):
    """What a call takes from one budget, and where that stands with the call counted."""

    rule: Rule
    amount: str  # empty if it could not be worked out
    left: str
    excess: str  # empty unless the budget is passed


def _value_row(origin: Origin) -> ValueRow:
    passage = origin.get("passage")
    parts = tokens.pattern_of(origin["value"]).split(passage) if passage else []
    return ValueRow(origin, *_WORD_AND_TONE[origin["source"]], parts)


def labels_of(session: Session) -> list[SessionLabel]:
    """Return each of a session's labels once, as it was first gained."""
    first: dict[str, SessionLabel] = {}
    for label in labels.rows_of(session):
        first.setdefault(label.name, label)
    return list(first.values())


class CallBackground:
    """One call's background. Each part is looked up only if a template shows it."""

    def __init__(self, snapshot: ConfigSnapshot, receipt: Receipt) -> None:
        self._snapshot = snapshot
        self._receipt = receipt

    @cached_property
    def provenance(self) -> origins.Provenance:
        return origins.explain_receipt(self._snapshot, self._receipt)

    @cached_property
    def values(self) -> list[ValueRow]:
        """The call's values, those without a source first."""
        order = list(_WORD_AND_TONE)
        rows = map(_value_row, self.provenance["values"])
        return sorted(rows, key=lambda row: (not row.lacks_source, order.index(row.origin["source"])))

    @cached_property
    def unsourced(self) -> list[ValueRow]:
        return [row for row in self.values if row.lacks_source]

    @cached_property
    def labels(self) -> list[SessionLabel]:
        return labels_of(self._receipt.session)

    @cached_property
    def budgets(self) -> list[BudgetRow]:
        """The budgets that the call counts against, apart from any whose rule has since lost its budget."""
        rules = {rule.name: rule for rule in self._snapshot.rules if rule.spec.budget}
        uses = BudgetUse.objects.filter(receipt_id=self._receipt.id, at__gt=counters.GIVEN_BACK).order_by("key")
        asking = {need["rule"] for need in (self._receipt.approval or {}).get("needs", ()) if need.get("over_budget")}
        rows = []
        for use in uses if rules else ():
            if rule := rules.get(use.key.partition("/")[0]):
                [balance] = counters.balances(rule, use.key)
                excess = budgets.in_words(balance.spent - balance.limit) if balance.spent > balance.limit else ""
                # An amount of 0 passes no budget, so a call that is held with it had no usable amount.
                amount = "" if rule.name in asking and not use.amount else budgets.in_words(use.amount)
                row = BudgetRow(rule, amount, budgets.in_words(balance.left), excess)
                if budgets.is_amount_redacted(rule, self._receipt.arguments):  # What is left would reveal it too.
                    row = BudgetRow(rule, amount and MASK, MASK, excess and MASK)
                rows.append(row)
        return rows

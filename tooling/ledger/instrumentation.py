"""Report receipts' transitions to the metrics, the trace and the log."""

import logging
import time

from tooling.core.receipt_states import State
from tooling.core.snapshot import BUILTIN_NAMES
from tooling.models import Receipt
from tooling.runtime import concurrency
from tooling.telemetry import metrics, spans

log = logging.getLogger("tooling.calls")
# Other states are everyday traffic, and are logged at DEBUG unless a person caused them.
_LEVELS: dict[str, int] = {
    State.UNKNOWN: logging.WARNING,
    State.HELD: logging.INFO,
    State.DENIED: logging.INFO,
    State.EXPIRED: logging.INFO,
    State.FAILED: logging.INFO,
}


def observe(before: Receipt | None, receipt: Receipt, actor: str) -> None:
    """Report one committed transition. `before` is None for a new receipt."""
    if before and before.state == receipt.state:
        return
    if before is None:
        _count_new(receipt)
    if not receipt.is_open and (before is None or before.is_open):
        metrics.calls.add(receipt.agent, _tool(receipt), receipt.state)
    if before and before.state == State.HELD:
        since = receipt.created_at.timestamp()
        metrics.approval_wait.observe(
            time.time() - since, "approved" if receipt.state == State.QUEUED else receipt.state
        )
        spans.afterwards("approval.wait", receipt, actor, since)
    elif before and (actor or receipt.state == State.CANCELLED or before.owner not in (None, concurrency.PROCESS)):
        spans.afterwards("call.settle", receipt, actor)  # by a person, or for a process that died
    level = _LEVELS.get(receipt.state, logging.INFO if actor else logging.DEBUG)
    if log.isEnabledFor(level):
        cause = f" ({receipt.error_code})" if receipt.error_code not in ("", receipt.state) else ""
        words = receipt.agent, _tool(receipt), receipt.state, cause, f", by {actor}" if actor else ""
        log.log(level, "The call of %s to %s is now %s%s%s", *words, extra={"ids": spans.ids_of(receipt)})


def _count_new(receipt: Receipt) -> None:
    if receipt.provenance:
        metrics.traced_calls.add(_tool(receipt), str(receipt.provenance["traced"]).lower())
    if receipt.error_code == "over_budget":
        metrics.over_budget.add(receipt.rule, "refused")
    for need in receipt.approval["needs"] if receipt.state == State.HELD else ():
        if need.get("over_budget"):
            metrics.over_budget.add(need["rule"], "held")


def _tool(receipt: Receipt) -> str:
    """Return the tool's metric label. Callers choose unknown and dynamic tools' names, so those are grouped."""
    if receipt.upstream == "dynamic" and receipt.tool not in BUILTIN_NAMES:
        return "(dynamic)"
    return receipt.tool if receipt.upstream else "(unknown)"

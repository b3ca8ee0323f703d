"""Gather the live facts about a call, and ask `core.authorization.authorize` for a decision."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from tooling import sessions
from tooling.accounts import credentials, people
from tooling.config import snapshot_store
from tooling.core import approval_record, cel_cost, jsontext
from tooling.core.authorization import CallFacts, Decision, Outcome, Refusal, SessionFacts, authorize, check_access
from tooling.core.provenance import values
from tooling.core.provenance.values import Value
from tooling.models import Grant, Receipt, Session
from tooling.models.sessions import SessionKind
from tooling.provenance import labels, origins
from tooling.runtime import concurrency, large_values
from tooling.runtime.large_values import Stage
from tooling.upstreams.drivers import Attempt

# The snapshot and the session are each at most a second old, so a withdrawal still takes effect within 2 s.
DECISION_LIFE_SECONDS = 0.5


async def decide(attempt: Attempt, *, fresh: bool = False) -> Decision:
    """Authorize the call under `attempt.snapshot`. With `fresh`, its session and key are read from the database.

    Conditions that are not quick, and large arguments that must be traced, wait for the caller's turn on a thread.
    """
    if not (_needs_history(attempt) and jsontext.is_large(attempt.arguments)):
        with suppress(cel_cost.NotQuick):
            attempt.authorized_at = time.monotonic()
            return await _decide(attempt, await _call_facts(attempt, fresh), _on_loop)
    async with large_values.turn(Stage.RULES, attempt.caller):
        while (decision := await _decide_slowly(attempt, fresh)) is None:
            pass
        return decision


async def _decide_slowly(attempt: Attempt, fresh: bool) -> Decision | None:
    """Decide on a thread. Return None if the call's rules or its person changed meanwhile.

    The work can take seconds, so access, the rules and the person are read again after it. The decision's age still
    counts from its start, when the other facts were read.
    """
    attempt.snapshot = await snapshot_store.get_recent()
    attempt.authorized_at = time.monotonic()
    covering, call = _covering_rules(attempt), await _call_facts(attempt, fresh)
    decision = await _decide(attempt, call, large_values.in_thread_without_turn)
    if decision.refusal:
        return decision
    attempt.snapshot = await snapshot_store.get_recent()
    call_now = await _call_facts(attempt, fresh)
    if refusal := check_access(attempt.snapshot, call_now, time.time()):
        return Decision(Outcome.DENY, refusal=refusal)
    return decision if (covering, call.person) == (_covering_rules(attempt), call_now.person) else None


def _covering_rules(attempt: Attempt) -> list[tuple[str, int]]:
    covering = attempt.snapshot.rules_for_key(attempt.receipt.agent, attempt.receipt.tool_key)
    return [(rule.name, rule.version) for rule in covering]


async def _on_loop(function: Callable[..., Decision], *args: Any) -> Decision:
    with cel_cost.only_if_quick():
        return function(*args)


async def _call_facts(attempt: Attempt, fresh: bool) -> CallFacts:
    """Read who is calling: the sessions, their keys and the person."""
    receipt = attempt.receipt
    session = await sessions.get(receipt.session_id, fresh=fresh)
    lineage = [session, *[await sessions.get(ancestor) for ancestor in reversed(session.ancestors)]]
    # A call that was sent is polled to its end even if its session or key has ended, so that its outcome is known.
    was_sent = receipt.parked
    keys = set() if was_sent else {member.credential_id for member in lineage}
    if session.kind == SessionKind.CONVERSATION and receipt.key_id and not was_sent:  # Its person may use several.
        keys.add(receipt.key_id)
    return CallFacts(
        receipt.agent,
        receipt.tool_key,
        attempt.manifest,
        attempt.arguments,
        [_session_facts(member, was_sent) for member in lineage],
        key_is_valid=all([await credentials.is_valid(attempt.snapshot, key, fresh=fresh) for key in keys]),
        votes=approval_record.voters(receipt.approval),
        person=await people.facts_async(attempt.snapshot, receipt.person),
        over_budget=attempt.over_budget,
    )


async def _decide(attempt: Attempt, call: CallFacts, run: Callable[..., Awaitable[Decision]]) -> Decision:
    receipt = attempt.receipt
    sent_at = receipt.started_at if receipt.parked else None  # A sent call is judged as of the time it was sent.
    if _needs_history(attempt):
        session = await sessions.get(receipt.session_id)
        targets, found = attempt.snapshot.targets_of(receipt.tool_key), None
        if targets is not None and not sent_at and jsontext.is_large(attempt.arguments):
            found = await large_values.in_thread_without_turn(values.find_in_arguments, attempt.arguments, targets)
        call = await concurrency.run_db(_with_history, attempt, session, call, sent_at, found)
    now = sent_at.timestamp() if sent_at else time.time()
    decision = await run(authorize, attempt.snapshot, call, now)
    # Grants are read only when they could change the decision, which spares most calls a query.
    if decision.asks and (grants := await concurrency.run_db(_read_grants, receipt, attempt.manifest.id)):
        decision = await run(authorize, attempt.snapshot, call._replace(grants=grants), now)
    if not decision.refusal:
        attempt.masks = decision.masks
    return decision


def _reads_labels(attempt: Attempt) -> bool:
    covering = attempt.snapshot.rules_for_key(attempt.receipt.agent, attempt.receipt.tool_key)
    return any(rule.mentions("labels") for rule in covering)


def _needs_history(attempt: Attempt) -> bool:
    return attempt.snapshot.targets_of(attempt.receipt.tool_key) is not None or _reads_labels(attempt)


def _with_history(
    attempt: Attempt, session: Session, call: CallFacts, sent_at: datetime | None, found: list[Value] | None
) -> CallFacts:
    """Add what the session has read. That comes from the database, so no process can judge by a stale copy."""
    receipt = attempt.receipt
    if _reads_labels(attempt):
        call = call._replace(labels=labels.names_for_call(session, receipt.id, sent_at))
    if sent_at:
        return call._replace(traced=bool(receipt.provenance and receipt.provenance["traced"]))
    if (targets := attempt.snapshot.targets_of(receipt.tool_key)) is None:
        return call
    attempt.trace = origins.trace(attempt.snapshot, session, targets, attempt.arguments, found=found)
    return call._replace(traced=attempt.trace.is_traced)


def _session_facts(session: Session, was_sent: bool) -> SessionFacts:
    withdrawn = session.is_withdrawn and not was_sent
    return SessionFacts(session.id, session.label, session.user, session.delegated, withdrawn)


def _read_grants(receipt: Receipt, manifest_id: str) -> set[tuple[str, int]]:
    """Return the rules that are waived for a call. A grant that lapses while the call runs still covers it."""
    grants = Grant.objects.in_force(receipt.created_at).filter(session_id=receipt.session_id, manifest_id=manifest_id)
    return set(grants.values_list("rule", "rule_version"))


def is_recent(attempt: Attempt) -> bool:
    """Return whether the call was authorized only a moment ago."""
    return time.monotonic() - attempt.authorized_at < DECISION_LIFE_SECONDS


async def decide_again(attempt: Attempt) -> Decision | None:
    """Authorize the call under the current configuration, or return None if its last decision still stands."""
    snapshot = await snapshot_store.get_recent()
    session = await sessions.get(attempt.receipt.session_id)
    if is_recent(attempt) and snapshot is attempt.snapshot and not session.is_withdrawn:
        return None
    attempt.snapshot = snapshot
    return await decide(attempt)


def refusal_to_send(attempt: Attempt, decision: Decision) -> Refusal | None:
    """Return why an admitted call must not be sent. It is too late to hold it, so a missing approval refuses it."""
    refusal = decision.refusal
    if decision.outcome == Outcome.ASK:
        message = "The rules now ask for an approval that this call lacks. Call it again."
        refusal = Refusal("denied_by_rule", message, decision.ruling and decision.ruling.rule)
    return with_doubt(attempt, refusal)


def with_doubt(attempt: Attempt, refusal: Refusal | None) -> Refusal | None:
    """Add a warning to the refusal of a retry whose earlier attempt gave no answer."""
    if refusal and attempt.receipt.in_doubt:
        return refusal._replace(message=f"{refusal.message} An earlier attempt may have run.")
    return refusal

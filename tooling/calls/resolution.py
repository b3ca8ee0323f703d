"""Resolve a call: find its tool in the session's catalog, and validate its arguments."""

import time
from dataclasses import dataclass, replace
from typing import Any

from tooling import sessions
from tooling.accounts import people
from tooling.calls import results_access
from tooling.calls.call import Call
from tooling.config import snapshot_store
from tooling.core import authorization, limits, validation, visibility
from tooling.core.authorization import Refusal
from tooling.core.catalog import REFRESH_TOOL
from tooling.core.errors import NotFound
from tooling.core.snapshot import ConfigSnapshot, Manifest
from tooling.core.validation import Validator
from tooling.ledger import events
from tooling.models import Receipt, Session
from tooling.runtime import concurrency, group_commit
from tooling.runtime.cache import Cache
from tooling.sessions import catalogs
from tooling.telemetry import spans

CALL_TOOL = "capabilities/call_tool"
AWAIT_CALL = "capabilities/await_call"

_validators: Cache[Validator] = Cache("validator", 4096)


@dataclass
class ResolvedCall:
    snapshot: ConfigSnapshot
    session: Session
    call: Call
    tool_key: str = ""  # empty if the session has no such tool
    manifest: Manifest | None = None
    refusal: Refusal | None = None
    awaited: Receipt | None = None  # the receipt that `await_call` asked for
    over_budget: frozenset[str] = frozenset()  # the rules whose budgets admission found that it passes


async def resolve(session: Session, call: Call) -> ResolvedCall:
    """Look the call's tool up. `call_tool` resolves to its target, and `await_call` to the receipt that it names."""
    resolved = await _look_up(session, call)
    while resolved.tool_key == CALL_TOOL and not resolved.refusal:
        wrapped = resolved.call.arguments
        target = replace(call, tool=wrapped["name"], arguments=wrapped.get("arguments") or {})
        resolved = await _look_up(resolved.session, target)
    spans.named(resolved.call.tool if resolved.tool_key else "(unknown)")
    if resolved.tool_key == AWAIT_CALL and not resolved.refusal:
        resolved.awaited = await group_commit.commit(_record_await, session, resolved.call.arguments["receipt"])
        if resolved.awaited:
            spans.joined(resolved.awaited)
        else:
            resolved.refusal = Refusal("invalid_arguments", "This session has no such receipt.")
    return resolved


async def _look_up(session: Session, call: Call, *, fresh: bool = False) -> ResolvedCall:
    with spans.catalog(session.agent):
        snapshot = await (concurrency.run_db(snapshot_store.get_fresh) if fresh else snapshot_store.get_recent())
        entry = (await catalogs.of(session)).by_name.get(call.tool)
        if entry is None and call.tool == REFRESH_TOOL:
            entry = visibility.refresh_entry(snapshot)
        frozen = await snapshot_store.manifest(entry.manifest) if entry else None
    # `authorize` checks this again. Refusing here first spares the agent a report on the arguments of an unusable tool.
    person = await people.facts_async(snapshot, session.person)
    reason = entry and visibility.check_catalog_entry(snapshot, session.agent, entry, frozen, time.time(), None, person)
    if (entry is None or reason) and not fresh:  # Another process may just have refreshed the session.
        return await _look_up(await sessions.get(session.id, fresh=True), call, fresh=True)

    resolved = ResolvedCall(snapshot, session, call)
    if entry is None or entry.reason.code == "not_granted" or (frozen and frozen.is_hook):
        # To the agent, a tool that was never granted, or that only hooks reach, looks like one that does not exist.
        message = "This session has no tool of that name. Use a name from its tool list."
        resolved.refusal = Refusal("unknown_tool", message, data={"reason": entry.reason.code} if entry else None)
        return resolved
    resolved.tool_key = entry.key
    resolved.manifest = frozen
    if reason or frozen is None:
        resolved.refusal = authorization.refusal_for(snapshot, reason or entry.reason)
        return resolved
    # The definition and the route are the frozen ones. An effect or a deadline that an admin has set since applies.
    tool = snapshot.tools[entry.key]
    resolved.manifest = frozen if tool.scope else tool.manifest or frozen
    resolved.refusal = call.refusal or await call.off_loop_if_large(
        session, check_arguments, resolved.manifest, call.arguments
    )
    return resolved


def check_arguments(manifest: Manifest, arguments: Any) -> Refusal | None:
    """Return why these arguments cannot be sent to the tool, or None if they can."""
    if not isinstance(arguments, dict):
        return Refusal("invalid_arguments", "The arguments must be a JSON object.")
    if validation.too_deep(arguments):
        return Refusal("limit_exceeded", f"The arguments nest past the limit of {limits.ARGUMENT_DEPTH} levels.")
    validator = _validators.make(manifest.id, lambda: Validator(manifest.definition.get("inputSchema")))
    unsendable = validation.unsendable(arguments)
    problems = [unsendable] if unsendable else validator.problems(arguments)
    if problems:
        return Refusal("invalid_arguments", "\n- ".join(["Fix these arguments and call again:", *problems]))
    return None


def _record_await(session: Session, receipt_id: str) -> Receipt | None:
    try:
        receipt = results_access.find_for_session(receipt_id, session)
    except NotFound:
        return None
    events.record("call.awaited", {"session": session.id}, receipt_id=receipt.id)
    return receipt

"""Run all the tool calls of one assistant message. Leading reads run together, and the rest in order."""

import asyncio
import itertools
import time
from collections.abc import Mapping
from typing import Any

from tooling.calls import gateway, results
from tooling.calls.call import Accepted, Call, CallingKey
from tooling.config import snapshot_store
from tooling.core import providers
from tooling.core.authorization import Refusal
from tooling.core.errors import Busy, RequestError, Unavailable
from tooling.core.jsontext import Json
from tooling.core.python_tools import text_result
from tooling.core.receipt_states import Effect
from tooling.ledger import answer_tracking
from tooling.models import Receipt, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency, large_values
from tooling.sessions import catalogs

KEY_CHARACTERS = gateway.KEY_CHARACTERS - len("#63")
_NOT_STARTED = Refusal(
    "not_started",
    "An earlier call of this turn has not finished, so this one was not started. Make it again afterwards.",
)


async def run(
    session: Session,
    format: str,
    message: Any,
    *,
    wait: float,
    key: str | None,
    made_by: CallingKey,
    trace: Mapping[str, str],
    connection: answer_tracking.Connection | None,
) -> tuple[list[Json], list[Receipt | None]]:
    """Return the messages to send to the model, and each call's receipt. A `key` makes the turn idempotent."""
    caller = large_values.caller_behind(session)
    uses = await large_values.run_if_large(caller, message, providers.parse_turn, format, message)
    deadline = time.monotonic() + wait
    if key and len(key) > KEY_CHARACTERS:
        raise RequestError(f"A turn's idempotency key is past the limit of {KEY_CHARACTERS} characters.")
    await _restore_property_names(caller, session, format, uses)
    leading_reads = await _count_leading_reads(session, uses)
    done: dict[int, Accepted | Exception] = {}

    async def make_call(position: int) -> None:
        use = uses[position]
        refusal = Refusal("invalid_arguments", use.fault) if use.fault else None
        is_blocked = any(isinstance(outcome, Exception) or outcome.receipt.is_open for outcome in done.values())
        if position >= leading_reads and is_blocked:
            refusal = refusal or _NOT_STARTED
        call_key = f"{key}#{position}" if key and refusal is not _NOT_STARTED else None
        call = Call(
            use.name, use.arguments, Via.API, call_key, use.id or "", refusal=refusal, trace=trace, made_by=made_by
        )
        try:
            done[position] = await results.call_and_wait(session, call, deadline - time.monotonic())
        except (Busy, Unavailable) as error:  # The calls before it have run, so the turn must still be answered.
            done[position] = error

    try:
        await asyncio.gather(*map(make_call, range(leading_reads)))
        for position in range(leading_reads, len(uses)):
            await make_call(position)
    except BaseException:
        for outcome in done.values():
            if isinstance(outcome, Accepted):
                concurrency.spawn(answer_tracking.mark_undelivered(outcome.receipt))
        raise
    outcomes = [done[position] for position in range(len(uses))]
    answers = [await _answer(outcome, connection) for outcome in outcomes]
    receipts = [outcome.receipt if isinstance(outcome, Accepted) else None for outcome in outcomes]
    return await large_values.run_if_large(caller, answers, providers.reply, format, uses, answers), receipts


async def _restore_property_names(caller: str, session: Session, format: str, uses: list[providers.ToolUse]) -> None:
    """Undo the export's renaming, so that rules, approvers and the upstream all see the tool's own names."""
    catalog = await catalogs.of(session)
    for use in uses:
        entry = catalog.by_name.get(use.name)
        manifest = await snapshot_store.manifest(entry.manifest) if entry and entry.usable else None
        if manifest and not use.fault:
            use.arguments = await large_values.run_if_large(
                caller, use.arguments, providers.original_arguments, format, manifest.served, use.arguments
            )


async def _answer(outcome: Accepted | Exception, connection: answer_tracking.Connection | None) -> Json:
    if isinstance(outcome, Exception):
        return text_result(str(outcome), error=True)
    return await results.answer(outcome, connection)


async def _count_leading_reads(session: Session, uses: list[providers.ToolUse]) -> int:
    snapshot = await snapshot_store.get_recent()
    catalog = await catalogs.of(session)

    def is_read(use: providers.ToolUse) -> bool:
        name = use.arguments.get("name") if use.name == "call_tool" and isinstance(use.arguments, dict) else use.name
        if not isinstance(name, str) or name in ("call_tool", "await_call") or name not in catalog.by_name:
            return False
        tool = snapshot.tools.get(catalog.by_name[name].key)
        return bool(tool and tool.manifest and tool.manifest.effect == Effect.READ)

    return len(list(itertools.takewhile(is_read, uses)))

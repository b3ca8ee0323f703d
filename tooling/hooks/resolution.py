"""Resolve a hook to a call of one of the five tools, in its conversation's session."""

from tooling import sessions
from tooling.calls import resolution
from tooling.calls.call import Call, CallingKey
from tooling.calls.resolution import ResolvedCall
from tooling.config import snapshot_store
from tooling.core import validation, visibility
from tooling.core.authorization import Refusal
from tooling.core.hooks import arguments
from tooling.core.hooks.arguments import HookCall
from tooling.core.hooks.payloads import Hook
from tooling.core.snapshot import Tool
from tooling.hooks import conversations
from tooling.models import Conversation, Session
from tooling.models.ledger import Via
from tooling.runtime import concurrency, encryption, large_values
from tooling.sessions import catalogs


async def call_of(conversation: Conversation, hook: Hook) -> HookCall:
    """Return the call that rules judge."""
    caller = large_values.caller_behind(conversation.session)
    return await large_values.run_if_large(caller, hook.input, arguments.call_of, hook, conversation.project)


async def pairing_id(session: Session, hook: Hook) -> str:
    """Return what ties an after-hook to its before-hook: the application's id for the call, or else its content."""
    caller = large_values.caller_behind(session)
    return hook.call_id or await large_values.run_if_large(caller, hook.input, _content_id, hook)


def _content_id(hook: Hook) -> str:
    return encryption.fingerprint([hook.tool, None if validation.too_deep(hook.input) else hook.input])


async def resolve(session: Session, hook: Hook, made: HookCall, key: CallingKey) -> ResolvedCall:
    """Find the tool in the agent's hooks upstream, and check the arguments."""
    snapshot = await snapshot_store.get_recent()
    upstream = await conversations.hooks_upstream(snapshot, session.agent, session.person)
    tool = snapshot.tools.get(f"{upstream}/{made.tool}") if upstream else None
    name = tool.name if tool else f"{upstream or 'local'}_{made.tool}"
    pairing = await pairing_id(session, hook)
    call = Call(name, made.arguments, Via.HOOK, call_id=hook.call_id, client_call_id=pairing, made_by=key)
    if tool is None or tool.manifest is None:
        cause = (
            f"The upstream {upstream} leaves out {name}" if upstream else "It is granted no upstream with hooks = true"
        )
        message = f"The agent {session.agent} may not use this tool. {cause}. An admin can change that."
        return ResolvedCall(snapshot, session, call, refusal=Refusal("not_granted", message))
    entry = (await catalogs.of(session)).by_key.get(tool.key)
    if not session.ended_at and (entry is None or (entry.reason.code, entry.manifest) != ("hook", tool.manifest.id)):
        session = await concurrency.run_db(_update_entry, session, tool)
    async with call.admission_turn(session):
        refusal = await call.off_loop_if_large(session, resolution.check_arguments, tool.manifest, made.arguments)
    return ResolvedCall(snapshot, session, call, tool.key, tool.manifest, refusal)


def _update_entry(session: Session, tool: Tool) -> Session:
    """Decide the tool's entry afresh. It is in no list, so it need not wait for a refresh that nobody could ask for."""
    fresh = sessions.preview(session)
    if fresh.by_key.get(tool.key) == catalogs.load(session.catalog_id).by_key.get(tool.key):
        return session
    return sessions.revise(
        session, "hook", "", lambda locked: visibility.adopt(catalogs.load(locked.catalog_id), fresh, tool.name)
    )

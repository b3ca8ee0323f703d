"""Handle one hook, whatever its event."""

from tooling.calls.call import CallingKey
from tooling.config import snapshot_store
from tooling.core import jsontext
from tooling.core.config_schema import UpstreamSpec
from tooling.core.hooks.clients import HookEvent
from tooling.core.hooks.payloads import Hook
from tooling.hooks import before_tool, conversations, mcp_calls, reports
from tooling.hooks.before_tool import Answer
from tooling.models import Credential
from tooling.provenance import labels, sources
from tooling.runtime import large_values, secret_values
from tooling.telemetry import spans


async def handle(key: Credential, user: str, hook: Hook, trace: dict[str, str]) -> tuple[Answer, UpstreamSpec | None]:
    """Act on a hook. Return its answer, and the hooks upstream that applies to its session."""
    secret_values.open_scope()
    snapshot = await snapshot_store.get_recent()
    upstream = await conversations.hooks_upstream(snapshot, key.agent, key.person.username if key.person else "")
    spec = snapshot.upstreams.get(upstream or "")
    if hook.event == HookEvent.OTHER:
        return Answer(), spec
    conversation = await conversations.find_or_open(key, user, hook)
    made_by = CallingKey(key.id, key.label, by_session_token=False)
    answer = Answer()
    if hook.event == HookEvent.PROMPT:
        await reports.record_prompt(conversation, hook, spec)
        if hook.is_from_person:
            caller = large_values.caller_behind(conversation.session)
            is_large = jsontext.is_large(hook.prompt)
            await large_values.run_db(caller, is_large, sources.add_user_words, conversation.session, [hook.prompt])
        await mcp_calls.forget_unmade(conversation)
    elif mcp_calls.is_gateway_call(snapshot, hook):
        is_coming = hook.event == HookEvent.BEFORE_TOOL and not hook.outage
        await (mcp_calls.announce if is_coming else mcp_calls.forget)(key, conversation, hook)
    elif hook.event == HookEvent.AFTER_TOOL:
        answer = Answer(receipt=await reports.settle(conversation, hook))
    elif hook.event == HookEvent.BEFORE_TOOL and hook.outage:
        answer = Answer(receipt=await reports.record_outage_call(conversation, hook, made_by))
    elif hook.event == HookEvent.BEFORE_TOOL:
        with spans.call(trace):
            answer = await before_tool.judge(conversation, hook, made_by)
    if (receipt := answer.receipt) and receipt.attempt:  # The application may now run it, or has.
        await labels.ensure_stored(conversation.session, snapshot.labels_of(receipt.tool_key), receipt.tool, receipt.id)
    return answer, spec

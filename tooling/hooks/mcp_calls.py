"""Tie an MCP call to the conversation whose hook announced it.

The application lists its tools in an MCP session, which several conversations may share. A call that is tied runs in
its conversation's session, under the catalog that the application was given.
"""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from tooling import sessions
from tooling.config import snapshot_store
from tooling.core import validation
from tooling.core.catalog import REFRESH_TOOL, Catalog, CatalogEntry
from tooling.core.hooks import arguments
from tooling.core.hooks.clients import Client
from tooling.core.hooks.payloads import Hook
from tooling.core.snapshot import ConfigSnapshot
from tooling.hooks import conversations
from tooling.models import AnnouncedCall, Conversation, Credential, Session
from tooling.models.sessions import SessionKind
from tooling.provenance import labels
from tooling.runtime import concurrency, encryption, group_commit, large_values
from tooling.runtime.cache import Cache
from tooling.sessions import catalogs
from tooling.upstreams import back_channel

ANNOUNCEMENT_LIFE = timedelta(hours=12)  # The application's own prompt comes between the hook and the call.
JUST_NOW = timedelta(seconds=10)
_SEND_IDS = (Client.CLAUDE_CODE, Client.CODEX)  # with their MCP calls

_names: Cache[frozenset[str]] = Cache("comparable_tool_names", 2)


def is_gateway_call(snapshot: ConfigSnapshot, hook: Hook) -> bool:
    """Return whether a hook is for one of the gateway's MCP tools, which are judged when they are called."""
    name = arguments.gateway_tool(hook)
    return name is not None and name in _names.make(snapshot.content_serial, lambda: _comparable_names(snapshot))


def _comparable_names(snapshot: ConfigSnapshot) -> frozenset[str]:
    return frozenset(
        arguments.comparable(tool.name) for key, tool in snapshot.tools.items() if key not in snapshot.hook_keys
    )


async def _fingerprint(key: Credential, session: Session, tool: str, sent: Any) -> str:
    owner = conversations.owner(key, session.user)

    def compute() -> str:
        return encryption.fingerprint([owner, tool, None if validation.too_deep(sent) else sent])

    return await large_values.run_if_large(large_values.caller_behind(session), sent, compute)


async def _announcement(key: Credential, conversation: Conversation, hook: Hook) -> dict[str, Any]:
    fingerprint = await _fingerprint(key, conversation.session, str(arguments.gateway_tool(hook)), hook.input)
    return {"conversation_id": conversation.pk, "fingerprint": fingerprint, "call_id": hook.call_id}


async def announce(key: Credential, conversation: Conversation, hook: Hook) -> None:
    """Note that the conversation is about to make this MCP call."""
    await group_commit.commit(AnnouncedCall.objects.create, **await _announcement(key, conversation, hook))


async def forget(key: Credential, conversation: Conversation, hook: Hook) -> None:
    """Drop the announcement of a call that has ended. Until then a re-send must reach the same session."""
    announcement = await _announcement(key, conversation, hook)
    announced = AnnouncedCall.objects.filter(**announcement).order_by("-taken_by", "id")
    await group_commit.commit(lambda: AnnouncedCall.objects.filter(pk__in=announced.values("pk")[:1]).delete())


async def forget_unmade(conversation: Conversation) -> None:
    """Drop, at a new prompt, the announcements that no call took. They could match another's call by content."""
    if conversation.client not in _SEND_IDS:
        await group_commit.commit(AnnouncedCall.objects.filter(conversation=conversation, taken_by="").delete)


def forget_old() -> None:
    AnnouncedCall.objects.filter(at__lt=timezone.now() - ANNOUNCEMENT_LIFE).delete()


async def session_for(
    key: Credential, listing: Session, tool: str, sent: Any, call_id: str | None, codex_session: str | None
) -> Session:
    """Return the session in which a call that came to the MCP session `listing` is to run."""
    snapshot = await snapshot_store.get_recent()
    # A token's session or a named one was chosen on purpose, and rules may depend on it.
    is_chosen = listing.kind == SessionKind.API or listing.label
    if not snapshot.hook_tools or is_chosen or tool == REFRESH_TOOL:
        return listing
    if await conversations.hooks_upstream(snapshot, listing.agent, listing.person) is None:
        return listing
    fingerprint = await _fingerprint(key, listing, arguments.comparable(tool), sent)
    named = codex_session and conversations.key_of(key, listing.user, Client.CODEX, codex_session)
    session = await concurrency.run_db(_tie, listing, fingerprint, call_id, named)
    if session is None:
        return listing
    if session.is_withdrawn:  # The call gets its receipt there, as refused.
        return session
    declared = {name: value for name, value in listing.client.items() if name != "subscriptions"}
    await back_channel.declare(session, **declared)  # for an upstream's questions about a call that was held
    return await sessions.in_use(session)


def _tie(listing: Session, fingerprint: str, call_id: str | None, conversation_key: str | None) -> Session | None:
    conversation = None
    if conversation_key:
        conversation = Conversation.objects.select_related("session").filter(key=conversation_key).first()
    conversation = conversation or _take_announcement(listing, fingerprint, call_id)
    if conversation is None or (conversation.session.ended_at and not conversation.session.is_withdrawn):
        return None
    is_current = (conversation.listing_session_id, conversation.listing_catalog_id) == (listing.id, listing.catalog_id)
    return (
        conversation.session
        if is_current or conversation.session.ended_at
        else _adopt_listed_tools(conversation, listing)
    )


def _take_announcement(listing: Session, fingerprint: str, call_id: str | None) -> Conversation | None:
    """Return the conversation that announced a call. With no id to go by, take the likeliest of the identical ones."""
    identical = AnnouncedCall.objects.select_related("conversation__session").filter(fingerprint=fingerprint)
    found = identical.filter(call_id=call_id) if call_id else identical.exclude(conversation__client__in=_SEND_IDS)
    just_now = timezone.now() - JUST_NOW

    def likelihood(one: AnnouncedCall) -> tuple[bool, bool, bool, int]:
        is_waiting = not one.taken_by  # A taken one can match only a re-send.
        is_recent = one.at > just_now  # An older one was probably declined in the application.
        may_use_this_session = one.conversation.listing_session_id in (None, listing.id)
        return is_waiting, is_recent, may_use_this_session, one.pk

    best = max(found, key=likelihood, default=None)
    if best is None:
        return None
    if not call_id and best.taken_by != listing.id:
        AnnouncedCall.objects.filter(pk=best.pk).update(taken_by=listing.id)
    return best.conversation


def _adopt_listed_tools(conversation: Conversation, listing: Session) -> Session:
    """Give the conversation's session the tools that its application has listed, and keep those that are its own."""
    hook_keys = snapshot_store.get_fresh().hook_keys

    def is_own(entry: CatalogEntry) -> bool:
        return entry.key in hook_keys or entry.key.startswith("dynamic/session:")

    def change(locked: Session) -> Catalog:
        listed = catalogs.load(listing.catalog_id)
        own = filter(is_own, catalogs.load(locked.catalog_id).entries)
        return listed.followed_by([*(entry for entry in listed.entries if not is_own(entry)), *own])

    with transaction.atomic():
        session = sessions.revise(conversation.session, "listed", "", change, {"listing_session": listing.id})
        if conversation.listing_session_id not in (None, listing.id):  # Keep what it read in the one that it leaves.
            labels.copy_from(session, session)
        followed = {"listing_session_id": listing.id, "listing_catalog_id": listing.catalog_id}
        Conversation.objects.filter(pk=conversation.pk).update(**followed)
    return session

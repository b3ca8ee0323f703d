"""Find or open the one session of a coding agent's conversation."""

import contextlib
import functools

from django.db import IntegrityError

from tooling import sessions
from tooling.accounts import credentials, people
from tooling.config import snapshot_store
from tooling.core import jsontext, limits
from tooling.core.hooks import arguments
from tooling.core.hooks.payloads import Hook
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Conversation, Credential, PrunedConversation, Session
from tooling.models.sessions import EndCause, SessionKind
from tooling.provenance import labels
from tooling.runtime import concurrency

FOLDER_CHARACTERS = 4096


def owner(key: Credential, user: str) -> list[str]:
    """Return whose conversations a key reaches. A person's hooks and MCP calls may use different keys of theirs."""
    return [key.agent, f"person:{key.person.username}" if key.person else key.id, user]


def key_of(key: Credential, user: str, client: str, client_id: str) -> str:
    return jsontext.digest([owner(key, user), client, client_id])


async def hooks_upstream(snapshot: ConfigSnapshot, agent_name: str, person_name: str) -> str | None:
    """Return the hooks upstream that judges an agent: of those that it is granted, the first by name."""
    person = await people.facts_async(snapshot, person_name)
    agent = snapshot.agents.get(agent_name)
    granted = {group for group in (agent.groups if agent else ()) if not snapshot.is_withheld(group, person)}
    tools = (tool for tool in snapshot.hook_tools if granted.intersection(snapshot.groups_of(tool)))
    return min((tool.upstream for tool in tools), default=None)


async def find_or_open(key: Credential, user: str, hook: Hook) -> Conversation:
    """Return the hook's conversation, with a session that is open unless a person or its agent has ended it."""
    digest = key_of(key, user, hook.client, hook.conversation)
    rows = Conversation.objects.select_related("session").filter(key=digest)
    found = await concurrency.run_db(rows.first)
    if found and found.session.is_withdrawn:
        return found
    if found and not found.session.ended_at and await _key_works(found.session):
        found.session = await sessions.in_use(found.session)
        return found
    if found:
        await concurrency.run_db(sessions.end, found.session, cause=EndCause.CLOSED)
    with contextlib.suppress(IntegrityError):  # A parallel hook opened it first.
        store = functools.partial(_store, digest, hook, found)
        await sessions.start(key, SessionKind.CONVERSATION, user=user, also_store=store)
    return await concurrency.run_db(rows.get)


def _store(digest: str, hook: Hook, earlier: Conversation | None, session: Session) -> None:
    """Attach a new session to the conversation, with the project and labels of its earlier one, even a pruned one."""
    if earlier:
        Conversation.objects.filter(pk=earlier.pk).update(key=None)
    pruned = PrunedConversation.objects.filter(key=digest).first()
    known = earlier or pruned
    project = known.project if known else arguments.resolve(hook, hook.start_folder)
    Conversation.objects.create(
        session=session,
        key=digest,
        client=hook.client,
        client_id=jsontext.storable(hook.conversation, limits.LABEL_CHARACTERS),
        project=jsontext.storable(project, FOLDER_CHARACTERS),
    )
    if earlier:
        labels.copy_from(session, earlier.session)
    if pruned:
        for name, origin in pruned.labels.items():
            labels.insert_new(session, [name], origin)
        if pruned.end_cause in (EndCause.AGENT, EndCause.OPERATOR):
            sessions.end(session, cause=EndCause(pruned.end_cause))
            session.refresh_from_db()  # This copy is about to be cached.
        pruned.delete()


def remember_before_pruning(session_ids: list[str]) -> None:
    """Keep each conversation's project, labels and end. Call this in the transaction that deletes the sessions."""
    current = Conversation.objects.filter(session__in=session_ids, key__isnull=False).select_related("session")
    PrunedConversation.objects.bulk_create(
        PrunedConversation(
            key=str(one.key),
            project=one.project,
            end_cause=one.session.end_cause,
            labels={label.name: label.origin for label in labels.rows_of(one.session)},
        )
        for one in current
    )


async def _key_works(session: Session) -> bool:
    """Return whether the key that opened a session still works. Its person may have gone on with another."""
    return await credentials.is_valid(await snapshot_store.get_recent(), session.credential_id)

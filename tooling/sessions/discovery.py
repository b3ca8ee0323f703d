"""How a session finds tools: by keywords in its conversation, and by search."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from tooling.accounts import people
from tooling.config import snapshot_store
from tooling.core import keywords, visibility
from tooling.core.catalog import CatalogEntry
from tooling.core.errors import NotFound
from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.reasons import Reason, because
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Session
from tooling.provenance import sources
from tooling.runtime import concurrency
from tooling.sessions import catalogs, lifecycle, previews, ranking, search_log


def read_messages(session: Session, messages: Sequence[Any]) -> Json:
    """Activate the groups whose keywords occur in these messages, and let the user's words vouch for values.

    The text is not stored.
    """
    sources.add_user_words(session, list(trust.user_texts(messages)))
    snapshot = snapshot_store.get_fresh()
    hits = keywords.matches({g: snapshot.group(g).keywords for g in catalogs.load(session.catalog_id).groups}, messages)
    reasons = {group: because("keyword", group=group, keyword=keyword) for group, keyword in hits.items()}
    return _report(*lifecycle.activate(session, reasons), list(hits))


def _report(session: Session, activated: list[str], matched: list[str]) -> Json:
    """Return what the API says of the session's groups after an activation."""
    active = lifecycle.active_groups(session)
    return {
        "matched_groups": matched,
        "activated_groups": activated,
        "active_groups": active,
        "revision": session.revision,
    }


def refusal_reason(snapshot: ConfigSnapshot, session: Session, entry: CatalogEntry) -> Reason | None:
    """Return why the session could not call this tool now, whatever the arguments."""
    frozen = snapshot_store.manifests([entry.manifest]).get(entry.manifest)
    is_narrowed = session.parent_id or session.delegated is not None
    groups = catalogs.load(session.catalog_id).groups if is_narrowed else None
    return visibility.check_catalog_entry(
        snapshot, session.agent, entry, frozen, time.time(), groups, people.facts(snapshot, session.person)
    )


async def search(session: Session, query: str, limit: int = 10, *, listed: bool = True) -> Json:
    """Rank the granted tools, and activate the groups found. Over MCP, `listed` is false: the list may not grow."""
    return await concurrency.run_db(_search, session, await ranking.read_query(query), limit, listed)


def _search(session: Session, query: ranking.Query, limit: int, listed: bool) -> Json:
    snapshot = snapshot_store.get_fresh()
    ranked = ranking.rank(snapshot, catalogs.load(session.catalog_id), query)
    found: list[CatalogEntry] = []
    unavailable: list[Json] = []
    for entry in ranked.entries:
        reason = refusal_reason(snapshot, session, entry)
        if reason is None:
            found.append(entry)
        elif reason.code not in ("not_granted", "withheld") and len(unavailable) < limit:
            unavailable.append(
                {"name": entry.name, "reason": {"code": reason.code, "text": reason.text, "remedy": reason.remedy}}
            )
        if len(found) == limit:
            break
    # Each tool found is disclosed through the first of its groups, which is the narrowest.
    matched = list(dict.fromkeys([*ranked.groups, *(entry.groups[0] for entry in found)]))
    session, activated = lifecycle.activate(session, {g: because("searched", group=g) for g in matched}, listed=listed)
    search_log.record(snapshot, session, query.whole, [entry.name for entry in found], ranked.semantic)
    return {
        "tools": catalogs.definitions(found),
        "unavailable_tools": unavailable,
        "semantic": ranked.semantic,
        **_report(session, activated, matched),
    }


class Preview(NamedTuple):
    entries: list[CatalogEntry]
    semantic: bool


def preview(agent: str, query: str, limit: int = 10) -> Preview:
    """Return what a new session of an agent would find on a shared key. Call this from any thread but the loop's."""
    snapshot = snapshot_store.get_fresh()
    if agent not in snapshot.agents:
        raise NotFound("There is no such agent.")
    catalog = previews.new_session(snapshot, agent)
    ranked = ranking.rank(snapshot, catalog, concurrency.run(ranking.read_query(query)))
    return Preview(list(islice((entry for entry in ranked.entries if entry.usable), limit)), ranked.semantic)

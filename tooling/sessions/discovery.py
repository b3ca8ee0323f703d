"""How a session finds tools: by keywords in its conversation, and by search."""

import time
from collections.abc import Sequence
from typing import Any

from tooling.accounts import people
from tooling.config import snapshot_store
from tooling.core import keywords, visibility
from tooling.core.catalog import Catalog, CatalogEntry
from tooling.core.errors import RequestError
from tooling.core.jsontext import Json
from tooling.core.provenance import trust
from tooling.core.reasons import Reason, because
from tooling.core.search import Document, Index
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Session
from tooling.provenance import sources
from tooling.runtime.cache import Cache
from tooling.sessions import catalogs, lifecycle

QUERY_CHARACTERS = 2000

_indexes: Cache[tuple[Index, list[str]]] = Cache("search_index", 30_000, lambda found: len(found[1]))
_by_catalog: Cache[tuple[Index, list[str]]] = Cache("catalog_search", 30_000, lambda found: len(found[1]))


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


def _index(snapshot: ConfigSnapshot, catalog: Catalog) -> tuple[Index, list[str]]:
    """Return a search index and its tools' keys. It holds granted tools alone, so no ranking reveals the others."""
    entries = sorted((entry for entry in catalog.entries if entry.groups), key=lambda entry: entry.key)
    hook_keys = {tool.key for tool in snapshot.hook_tools}
    entries = [
        e
        for e in entries
        if e.reason.code not in ("not_delegated", "shadowed")
        and catalog.by_name[e.name] is e
        and e.key not in hook_keys
    ]
    texts = {
        name: "\n".join([snapshot.group(name).description, *snapshot.group(name).keywords]) for name in catalog.groups
    }

    def build() -> tuple[Index, list[str]]:
        manifests = snapshot_store.manifests(entry.manifest for entry in entries)
        documents = [_document(e, manifests[e.manifest].definition if e.manifest else {}) for e in entries]
        return Index(documents, texts), [entry.key for entry in entries]

    # Catalogs that differ only in what they disclose share an index.
    return _indexes.make((*((entry.name, entry.manifest, entry.groups) for entry in entries), *texts.items()), build)


def _document(entry: CatalogEntry, definition: Json) -> Document:
    description, title, schema = (definition.get(key) for key in ("description", "title", "inputSchema"))
    return Document(
        entry.name,
        description if isinstance(description, str) else "",
        schema if isinstance(schema, dict) else {},
        entry.groups,
        title if isinstance(title, str) else "",
    )


def refusal_reason(snapshot: ConfigSnapshot, session: Session, entry: CatalogEntry) -> Reason | None:
    """Return why the session could not call this tool now, whatever the arguments."""
    frozen = snapshot_store.manifests([entry.manifest]).get(entry.manifest)
    is_narrowed = session.parent_id or session.delegated is not None
    groups = catalogs.load(session.catalog_id).groups if is_narrowed else None
    return visibility.check_catalog_entry(
        snapshot, session.agent, entry, frozen, time.time(), groups, people.facts(snapshot, session.person)
    )


def search(session: Session, query: str, limit: int = 10, *, listed: bool = True) -> Json:
    """Rank the granted tools, and activate the groups found. Over MCP, `listed` is false: the list may not grow."""
    if not query.strip():
        raise RequestError("The query is empty. Say in a few words what you need to do.")
    if len(query) > QUERY_CHARACTERS:
        raise RequestError(f"The query is past the limit of {QUERY_CHARACTERS:,} characters.")
    snapshot, catalog = snapshot_store.get_fresh(), catalogs.load(session.catalog_id)
    index, keys = _by_catalog.make((snapshot.serial, catalog.id), lambda: _index(snapshot, catalog))
    found: list[CatalogEntry] = []
    unavailable: list[Json] = []
    for position in index.search(query):
        entry = catalog.by_key[keys[position]]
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
    matched = list(dict.fromkeys([*index.groups(query), *(entry.groups[0] for entry in found)]))
    session, activated = lifecycle.activate(session, {g: because("searched", group=g) for g in matched}, listed=listed)
    return {
        "tools": catalogs.definitions(found),
        "unavailable_tools": unavailable,
        **_report(session, activated, matched),
    }

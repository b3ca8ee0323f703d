"""Rank a catalog's granted tools for a query: by words and, once their vectors are ready, by meaning too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tooling.config import snapshot_store
from tooling.core.catalog import Catalog, CatalogEntry
from tooling.core.errors import RequestError
from tooling.core.search import Document, Index, group_text
from tooling.core.snapshot import ConfigSnapshot
from tooling.runtime.cache import Cache
from tooling.sessions import embeddings

if TYPE_CHECKING:
    from tooling.core.search_fusion import VectorIndex, Vectors

QUERY_CHARACTERS = 2000


class Query(NamedTuple):
    text: str  # the start, which is what is searched for
    whole: str  # for redaction, which would miss a secret that was cut in two
    vector: "Vectors | None"


class Ranking(NamedTuple):
    entries: Iterator[CatalogEntry]  # best first
    groups: list[str]  # those whose own words match
    semantic: bool


class _CatalogIndex:
    """The indexes of a set of tools. `groups` has each group's description and keywords."""

    def __init__(self, keys: list[str], documents: Sequence[Document], groups: Mapping[str, tuple[str, ...]]) -> None:
        self.keys = keys
        self.words = Index(documents, {name: "\n".join(parts) for name, parts in groups.items()})
        self._documents = documents
        self._groups = {name: text for name, parts in groups.items() if (text := group_text(parts[0], parts[1:]))}
        self._texts: list[str] = []
        self._vectors: VectorIndex | None = None

    def vectors(self) -> "VectorIndex | None":
        """Return the index of vectors, or None while any is missing."""
        if self._vectors is None and self.keys:
            self._texts = self._texts or [*(document.summary for document in self._documents), *self._groups.values()]
            self._vectors = embeddings.current.index(self._texts, [self.words.members(name) for name in self._groups])
        return self._vectors


_indexes: Cache[_CatalogIndex] = Cache("search_index", 30_000, lambda index: len(index.keys))
_by_catalog: Cache[_CatalogIndex] = Cache("catalog_search", 30_000, lambda index: len(index.keys))


async def read_query(text: str) -> Query:
    """Take the start of a query, and embed it if there is a model."""
    start = text.strip()[:QUERY_CHARACTERS]
    if not start:
        raise RequestError("The query is empty. Say in a few words what you need to do.")
    return Query(start, text, await embeddings.current.embed_query(start))


def rank(snapshot: ConfigSnapshot, catalog: Catalog, query: Query) -> Ranking:
    """Return the granted tools that match. The caller must check that each may be used now."""
    index = _by_catalog.make((snapshot.content_serial, catalog.id), lambda: _index(snapshot, catalog))
    scores = index.words.scores(query.text)
    semantic = False
    if query.vector is not None and (vectors := index.vectors()):
        scores, semantic = vectors.fused(query.vector, scores), True
    entries = (catalog.by_key[index.keys[position]] for position in index.words.ranked(query.text, scores))
    return Ranking(entries, index.words.groups(query.text), semantic)


def _index(snapshot: ConfigSnapshot, catalog: Catalog) -> _CatalogIndex:
    """Return a catalog's index. It holds granted tools alone, so no ranking reveals the others."""
    entries = [
        entry
        for entry in sorted(catalog.entries, key=lambda entry: entry.key)
        if entry.groups
        and entry.reason.code not in ("not_delegated", "shadowed")
        and catalog.by_name[entry.name] is entry
        and entry.key not in snapshot.hook_keys
    ]
    groups = {name: (snapshot.group(name).description, *snapshot.group(name).keywords) for name in catalog.groups}
    keywords = {key: tuple(words) for key, tool in snapshot.tools.items() if (words := snapshot.setting(tool).keywords)}

    def build() -> _CatalogIndex:
        manifests = snapshot_store.manifests(entry.manifest for entry in entries)
        documents = [
            Document.of(
                e.name, manifests[e.manifest].definition if e.manifest else {}, e.groups, keywords.get(e.key, ())
            )
            for e in entries
        ]
        return _CatalogIndex([entry.key for entry in entries], documents, groups)

    # Catalogs that differ only in what they disclose share an index.
    tools = ((entry.key, entry.name, entry.manifest, entry.groups, keywords.get(entry.key)) for entry in entries)
    return _indexes.make((*tools, *groups.items()), build)

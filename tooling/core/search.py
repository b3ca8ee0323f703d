"""Rank tools for a query with BM25F, in memory, so that the order is the same on every database."""

import heapq
import math
import re
import threading
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import Stemmer

from tooling.core import limits
from tooling.core.jsontext import Json
from tooling.core.keywords import UNSPACED

_TEXT_CHARACTERS = 4000
_SUMMARY_CHARACTERS = 200
_EMBEDDED_CHARACTERS = 1000
_QUERY_TERMS = 64
_COMPLETIONS = 8
# Each field's weight and usual length in terms. Fixed lengths let catalogs share a tool's analysis.
_NAME = (3.0, 4)
_TITLE = (1.5, 4)
_DESCRIPTION = (1.0, 20)
_PARAMETERS = (0.4, 20)
_KEYWORD_WEIGHT = 3.0
_K1 = 1.2
_B = 0.75
_GROUP_WEIGHT = 0.5
_NAMED = 1e6  # more than any match of words or meaning can score

_RUN = re.compile(rf"([{UNSPACED}]+)|((?:[^\W_{UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")
_CAMEL_PART = re.compile(r"[A-Z]{2,}s?(?![a-z])|[A-Z]?[a-z]+|[A-Z]|\d+")
_NAME_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_ACCENT = re.compile("[\u0300-\u036f]")
_STOP_TEXT = """a about after all also am an and any are as at be been but by can could d did do does for from had has
have he her here him his how i if in into is it its just ll m may me my need of on or our please re s she should so some
such t than that the their them then there these they this those to us ve want was we were what when where which while
who whose why will with would you your"""
_STOP_WORDS = frozenset(_STOP_TEXT.split())

_stemmer = Stemmer.Stemmer("english", 0)
_stemmer_lock = threading.Lock()


@dataclass(frozen=True)
class Document:
    """The searchable fields of one tool."""

    name: str
    description: str
    schema: Json
    groups: tuple[str, ...]
    title: str = ""
    keywords: tuple[str, ...] = ()
    own_name: str = ""  # what its upstream calls it

    @classmethod
    def of(cls, name: str, definition: Json, groups: tuple[str, ...], keywords: Sequence[str] = ()) -> "Document":
        """Take the fields from a tool's definition, leaving out any of the wrong type."""
        description, title, schema, own_name = map(definition.get, ("description", "title", "inputSchema", "name"))
        return cls(
            name,
            description if isinstance(description, str) else "",
            schema if isinstance(schema, dict) else {},
            groups,
            title if isinstance(title, str) else "",
            tuple(keywords),
            own_name if isinstance(own_name, str) else "",
        )

    @property
    def summary(self) -> str:
        """The text to embed. What follows a description's first paragraph is mostly usage, and blurs its meaning."""
        name = _NAME_BREAK.sub(" ", self.name)
        paragraph = _PARAGRAPH_BREAK.split(self.description[:_TEXT_CHARACTERS].strip(), 1)[0] or self.title
        opening = " ".join(paragraph.split())[:_SUMMARY_CHARACTERS]
        return " ".join([f"{name}: {opening}", *self.keywords])[:_EMBEDDED_CHARACTERS]


def group_text(description: str, keywords: Sequence[str]) -> str:
    """Return the text to embed for a group, which is empty if it has neither of these."""
    return ", ".join(filter(None, [description, *keywords]))[:_EMBEDDED_CHARACTERS]


class Index:
    """An inverted index of tools and groups. It is immutable, so threads may share it."""

    def __init__(self, documents: Sequence[Document], groups: Mapping[str, str]) -> None:
        self._size = len(documents)
        self._named: dict[str, list[int]] = defaultdict(list)
        self._members: dict[str, list[int]] = defaultdict(list)
        # Positions and weights stand in two lists: a pair for each would take four times the memory.
        self._postings: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for position, document in enumerate(documents):
            for name in {document.name.casefold(), document.own_name.casefold()} - {""}:
                self._named[name].append(position)
            for group in document.groups:
                self._members[group].append(position)
            fields = (document.name, document.title, document.description, _parameters(document.schema))
            for term, weight in _weights(*fields, document.keywords).items():
                positions, weights = self._postings[term]
                positions.append(position)
                weights.append(weight)
        self._names = [document.name for document in documents]
        self._groups_by_term: dict[str, list[str]] = defaultdict(list)
        for group, text in groups.items():
            for term in {*_terms(group, keep_stop_words=True), *_terms(text)}:
                self._groups_by_term[term].append(group)
        self._vocabulary = sorted(self._postings)

    def search(self, query: str) -> Iterator[int]:
        """Yield the positions of the documents that share a term with the query, best first."""
        return self.ranked(query, self.scores(query))

    def scores(self, query: str) -> list[float]:
        """Return each document's BM25F score."""
        terms = _query_terms(query)
        scores = [0.0] * self._size
        for group, score in self._group_scores(terms).items():
            for position in self._members.get(group, ()):
                scores[position] = max(scores[position], _GROUP_WEIGHT * score)
        for term, share in self._completed(terms):
            positions, weights = self._postings[term]
            rarity = share * self._rarity(len(positions))
            for position, weight in zip(positions, weights, strict=True):
                scores[position] += rarity * weight
        return scores

    def ranked(self, query: str, scores: list[float]) -> Iterator[int]:
        """Yield the positions that have a score, best first. Ties are broken by name.

        A tool that the query names leads: by its listed name, then by that in another case, then by its own name.
        """
        name = query.strip().strip("`'\"")
        for position in self._named.get(name.casefold(), ()):
            listed = self._names[position]
            scores[position] += _NAMED * (1 + (listed.casefold() == name.casefold()) + (listed == name))
        heap = [(-score, self._names[position], position) for position, score in enumerate(scores) if score]
        heapq.heapify(heap)
        while heap:
            yield heapq.heappop(heap)[2]

    def members(self, group: str) -> list[int]:
        """Return the positions of a group's documents."""
        return self._members.get(group, [])

    def groups(self, query: str) -> list[str]:
        """Return the groups whose name, description or keywords match, best first."""
        scores = self._group_scores(_query_terms(query))
        return sorted(scores, key=lambda group: (-scores[group], group))

    def _group_scores(self, terms: Sequence[str]) -> dict[str, float]:
        """Score each group by the rarity of the terms that it matches."""
        scores: dict[str, float] = defaultdict(float)
        for term in terms:
            groups = self._groups_by_term.get(term, ())
            rarity = self._rarity(sum(len(self._members.get(group, ())) for group in groups))
            for group in groups:
                scores[group] += rarity
        return scores

    def _completed(self, terms: Sequence[str]) -> Iterator[tuple[str, float]]:
        """Yield each term with its weight. An unknown one is completed: "calc" finds "calculate", at half weight."""
        for term in terms:
            if term in self._postings:
                yield term, 1.0
            elif len(term) >= 3:
                start = bisect_left(self._vocabulary, term)
                yield from (
                    (word, 0.5) for word in self._vocabulary[start : start + _COMPLETIONS] if word.startswith(term)
                )

    def _rarity(self, documents: int) -> float:
        """Return the inverse document frequency of a term that occurs in this many documents."""
        return math.log(1 + (max(self._size - documents, 0) + 0.5) / (documents + 0.5))


def _parameters(schema: Json) -> str:
    """Return the names, descriptions and choices of a tool's top-level parameters, as one text."""
    properties = schema.get("properties")
    words = []
    for name, parameter in properties.items() if isinstance(properties, dict) else ():
        words.append(name)
        if isinstance(parameter, dict):
            choices = parameter.get("enum")
            words += [parameter.get("description"), *(choices[:50] if isinstance(choices, list) else ())]
    return " ".join([word for word in words if isinstance(word, str)])[:_TEXT_CHARACTERS]


@lru_cache(maxsize=2 * limits.TOOLS)
def _weights(name: str, title: str, description: str, parameters: str, keywords: tuple[str, ...]) -> dict[str, float]:
    """Return the BM25F weight of each term in a tool's fields."""
    frequency: dict[str, float] = defaultdict(float)
    for terms, (weight, usual) in (
        (_terms(name, keep_stop_words=True), _NAME),
        (_terms(title), _TITLE),
        (_terms(description[:_TEXT_CHARACTERS]), _DESCRIPTION),
        (_terms(parameters), _PARAMETERS),
    ):
        each = weight / (1 - _B + _B * len(terms) / usual)
        for term, count in Counter(terms).items():
            frequency[term] += each * count
    # Keywords are not weighed by their number, so that adding one does not weaken the others.
    for term in dict.fromkeys(_terms(" ".join(keywords))):
        frequency[term] += _KEYWORD_WEIGHT
    return {term: count * (_K1 + 1) / (count + _K1) for term, count in frequency.items()}


def _query_terms(query: str) -> list[str]:
    """Return a query's distinct terms. Stop words count only if it has nothing else."""
    query = query[:_TEXT_CHARACTERS]
    terms = _terms(query, singles=False) or _terms(query, keep_stop_words=True)
    return list(dict.fromkeys(terms))[:_QUERY_TERMS]


def _terms(text: str, *, keep_stop_words: bool = False, singles: bool = True) -> list[str]:
    """Split text into stems. Scripts without spaces give pairs of characters and, with `singles`, each character."""
    terms: list[str] = []
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    for unspaced, word in _RUN.findall(text):
        if word:
            terms += _stems(word[:64], keep_stop_words)
        else:
            terms += [unspaced[start : start + 2] for start in range(len(unspaced) - 1)]
            if singles or len(unspaced) == 1:
                terms.extend(unspaced)
    return terms


@lru_cache(maxsize=65536)
def _stems(word: str, keep_stop_words: bool) -> tuple[str, ...]:
    """Return the stems of a word and of its camelCase parts."""
    # The whole word stays beside its parts, so that "github" finds "GitHub".
    parts = dict.fromkeys(part.casefold() for part in (word, *(_CAMEL_PART.findall(word) if word.isascii() else ())))
    with _stemmer_lock:
        return tuple(_stemmer.stemWord(part) for part in parts if keep_stop_words or part not in _STOP_WORDS)

"""Combine BM25F scores with the similarity of embeddings. This needs the extra `search`."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

# Similarities are scaled so that unrelated texts have 0 and equal texts 1, whatever the model.
_BM25_WEIGHT = 0.015  # BM25F is not scaled to its best hit, so that a weak match of words counts for little.
_LEAST_SIMILARITY = 0.1  # for a tool that shares no word with the query
_GROUP_WEIGHT = 0.5

_UNRELATED = (
    "book a flight",
    "the history of pottery",
    "restart the database",
    "a recipe for soup",
    "pay an invoice",
    "translate this poem",
    "football scores",
    "measure blood pressure",
)
_GIBBERISH = ("vbnm rtyu", "jkqx zzvt plmk", "wubble gronk", "xxyyzz", "dfgdfg", "3c1e5d0b", "#$%&")


class Calibration:
    """How one model places unrelated texts and gibberish."""

    def __init__(self, embed: Callable[[Sequence[str]], Vectors]) -> None:
        unrelated = embed(_UNRELATED)
        self._baseline = min(float((unrelated @ unrelated.T)[np.triu_indices(len(unrelated), 1)].mean()), 0.99)
        self.gibberish = embed(_GIBBERISH)

    def similarities(self, vectors: Vectors, query: Vectors) -> Vectors:
        """Return each vector's scaled similarity to the query."""
        cosines: Vectors = np.einsum("ij,j->i", vectors, query)  # `@` would start a thread on every core.
        return np.maximum((cosines - self._baseline) / (1 - self._baseline), 0)


class VectorIndex:
    """The vectors of an index's tools, followed by those of its groups. `members` has each group's tools."""

    def __init__(self, vectors: Sequence[Vectors], members: Sequence[list[int]], calibration: Calibration) -> None:
        self._vectors = np.stack(vectors)
        self._members = members
        self._calibration = calibration

    def fused(self, query: Vectors, bm25: Sequence[float]) -> list[float]:
        """Return each tool's score, which is 0 if it matches in neither words nor meaning."""
        tools, groups = np.split(self._calibration.similarities(self._vectors, query), [len(bm25)])
        for members, similarity in zip(self._members, groups, strict=True):
            tools[members] = np.maximum(tools[members], _GROUP_WEIGHT * similarity)
        words = np.array(bm25)
        matches = words > 0
        gibberish = self._calibration.similarities(self._calibration.gibberish, query).max()
        if tools.max() > gibberish:
            matches |= tools >= _LEAST_SIMILARITY
        scores: list[float] = ((tools + _BM25_WEIGHT * words) * matches).tolist()
        return scores

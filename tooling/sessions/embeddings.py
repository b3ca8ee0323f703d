"""Embed tools in the background, store their vectors, and embed queries. It is idle unless a model is named."""

import asyncio
import logging
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from django import db
from django.conf import settings
from django.utils import timezone

from tooling.config import snapshot_store
from tooling.core import jsontext, search
from tooling.core.snapshot import ConfigSnapshot
from tooling.models import Embedding
from tooling.runtime import concurrency, locks

if TYPE_CHECKING:
    from tooling.core.search_fusion import Calibration, VectorIndex, Vectors
    from tooling.runtime.embedding_model import EmbeddingModel

log = logging.getLogger(__name__)

QUERY_CHARACTERS = 600  # The time to embed a query grows with its length.
QUERY_SECONDS = 1  # A search that has waited this long for its query's vector goes on without it.
RETRY_SECONDS = 300
RENEW_SECONDS = 3600
KEPT_UNUSED = timedelta(days=1)
_READ_BATCH = 500
_EMBED_BATCH = 32


class ModelError(Exception):
    """The model cannot be used. The message says why, and `remedy` what to do."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"Search matches words only, because {cause}.")
        self.remedy = remedy


class Loaded(NamedTuple):
    model: "EmbeddingModel"
    calibration: "Calibration"


def load_model() -> Loaded:
    """Load the model of `TOOLCRIB_SEARCH_MODEL`, downloading it if need be, or raise ModelError."""
    try:
        from tooling.core.search_fusion import Calibration
        from tooling.runtime.embedding_model import EmbeddingModel
    except ImportError as error:
        cause = f"TOOLCRIB_SEARCH_MODEL needs the extra search ({error})"
        raise ModelError(cause, "Install toolcrib[search], and restart.") from error
    try:
        model = EmbeddingModel(settings.SEARCH_MODEL, settings.HOME / "models")
        return Loaded(model, Calibration(model.embed))
    except Exception as error:  # The hub's client, the tokenizer and ONNX Runtime each have errors of their own.
        detail = textwrap.shorten(str(error), 300, placeholder=" […]").rstrip(".") or type(error).__name__
        remedy = "Set TOOLCRIB_SEARCH_MODEL to a hub model or a folder that has ONNX weights and a tokenizer."
        raise ModelError(f"the model {settings.SEARCH_MODEL} cannot be loaded: {detail}", remedy) from error


def texts_of(snapshot: ConfigSnapshot) -> set[str]:
    """Return the texts of every current tool and group."""
    documents = (
        search.Document.of(
            tool.name, tool.manifest.definition if tool.manifest else {}, (), snapshot.setting(tool).keywords
        )
        for tool in snapshot.tools.values()
        if tool.key not in snapshot.hook_keys
    )
    groups = (search.group_text(spec.description, spec.keywords) for spec in snapshot.groups.values())
    return {*(document.summary for document in documents), *filter(None, groups)}


def count_stored(model: "EmbeddingModel", texts: Iterable[str]) -> int:
    """Return how many of these texts have a stored vector."""
    return sum(Embedding.objects.filter(id__in=batch).count() for batch in _by_id(model, texts, _READ_BATCH))


def drop_unused() -> None:
    """Delete the vectors that no process has needed for a day."""
    Embedding.objects.filter(used_at__lt=timezone.now() - KEPT_UNUSED).delete()


def _by_id(model: "EmbeddingModel", texts: Iterable[str], size: int) -> Iterator[dict[str, str]]:
    """Yield the texts in batches, by the ids of their rows."""
    pairs = sorted((jsontext.digest([model.id, text]), text) for text in texts)
    for start in range(0, len(pairs), size):
        yield dict(pairs[start : start + size])


class Embedder:
    """One process's model and vectors. Its own thread does all the loading, so that no search waits for any."""

    def __init__(self) -> None:
        self._loaded: Loaded | None = None
        self._vectors: dict[str, Vectors] = {}  # by text
        self._current: tuple[int, set[str]] = (-1, set())  # a snapshot's serial, and its texts
        self._requested: set[str] = set()  # what searches have missed, such as an older manifest in an open session
        self._renew_at = 0.0
        self._query_threads = ThreadPoolExecutor(2, "query-embedding")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the vectors up to date for the length of the block, which must end with the process stopping."""
        thread = threading.Thread(target=self._run, name="embedding", daemon=True)  # A download may hang.
        if settings.SEARCH_MODEL:
            thread.start()
        try:
            yield
        finally:
            if thread.is_alive():
                thread.join(2)

    async def embed_query(self, query: str) -> "Vectors | None":
        """Return a query's vector, or None if the model is not loaded, is too busy or fails."""
        if self._loaded is None:
            return None
        work = self._query_threads.submit(self._loaded.model.embed, [query[:QUERY_CHARACTERS]])
        try:
            vector: Vectors = (await asyncio.wait_for(asyncio.wrap_future(work), QUERY_SECONDS))[0]
        except Exception as error:
            log.warning("A search matched words only, because its query was not embedded: %r", error)
            return None
        return vector

    def index(self, texts: Sequence[str], members: Sequence[list[int]]) -> "VectorIndex | None":
        """Return an index of these texts' vectors. If any is missing, ask for it and return None."""
        vectors = self._vectors
        missing = [text for text in texts if text not in vectors]
        self._requested.update(missing)
        if missing or not texts or self._loaded is None:
            return None
        from tooling.core.search_fusion import VectorIndex

        return VectorIndex([vectors[text] for text in texts], members, self._loaded.calibration)

    def _run(self) -> None:
        pause = 0.0
        while not concurrency.stopping.wait(pause):
            pause = 0.5
            try:
                self._loaded = self._loaded or load_model()
                self._update(self._loaded.model)
            except ModelError as error:
                log.error("%s %s", error, error.remedy)
                if isinstance(error.__cause__, ImportError):
                    return
                pause = RETRY_SECONDS
            except db.Error as error:
                log.warning("Embedding could not use the database: %s", str(error).partition("\n")[0])
                pause = 5
            except Exception:
                log.exception("Embedding failed")
                pause = RETRY_SECONDS
            finally:
                db.connection.close()

    def _update(self, model: "EmbeddingModel") -> None:
        """Read or compute the vectors that are missing. With none missing, this makes no query."""
        snapshot = snapshot_store.get_cached()
        if snapshot.content_serial != self._current[0]:
            self._current = snapshot.content_serial, texts_of(snapshot)
        needed = self._current[1] | self._requested
        if time.monotonic() >= self._renew_at:
            self._renew(model, needed)
        if missing := self._read(model, needed):
            with locks.try_exclusive("embedding") as is_held:
                if is_held:  # The last holder may have stored some since.
                    self._embed(model, self._read(model, missing))

    def _renew(self, model: "EmbeddingModel", needed: set[str]) -> None:
        """Mark the needed vectors as used, and let go of the others."""
        for batch in _by_id(model, needed, _READ_BATCH):
            Embedding.objects.filter(id__in=batch).update(used_at=timezone.now())
        drop_unused()
        self._vectors = {text: vector for text, vector in self._vectors.items() if text in needed}
        self._requested = set()
        self._renew_at = time.monotonic() + RENEW_SECONDS

    def _read(self, model: "EmbeddingModel", texts: set[str]) -> set[str]:
        """Load the stored vectors of these texts, and return the texts that have none."""
        for batch in _by_id(model, texts - self._vectors.keys(), _READ_BATCH):
            for id, stored in Embedding.objects.filter(id__in=batch).values_list("id", "vector"):
                self._vectors[batch[id]] = model.unpack(stored)
        return texts - self._vectors.keys()

    def _embed(self, model: "EmbeddingModel", texts: set[str]) -> None:
        if texts:
            log.info("Embedding %d tools and groups for search.", len(texts))
        for batch in _by_id(model, texts, _EMBED_BATCH):
            if concurrency.stopping.is_set():
                return
            vectors = model.embed(list(batch.values()))
            rows = [Embedding(id, model.pack(vector)) for id, vector in zip(batch, vectors, strict=True)]
            Embedding.objects.bulk_create(rows, ignore_conflicts=True)
            self._vectors.update(zip(batch.values(), vectors, strict=True))


current = Embedder()

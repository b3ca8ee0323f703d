"""Load a sentence embedding model. This needs the extra `search`, so import it only once a model is named."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub.utils.tqdm import disable_progress_bars
from numpy.typing import NDArray

_WEIGHTS = (
    "onnx/model_quantized.onnx",
    "onnx/model.onnx",
    "model_quantized.onnx",
    "model.onnx",
    "model_optimized.onnx",
)
_POOLING = "1_Pooling/config.json"
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _POOLING)


class EmbeddingModel:
    """A model in a folder or on the hub. Threads may share it."""

    def __init__(self, name: str, downloads: Path) -> None:
        disable_progress_bars()  # They would break up the log.
        folder = Path(name).expanduser()
        listed = {model["model"].lower() for model in TextEmbedding.list_supported_models()}
        # One thread each, so that embedding leaves the other cores to the calls.
        if name.lower() in listed and not folder.is_dir():
            self.id = name.lower()
            self._model = TextEmbedding(name, str(downloads), threads=1, cuda=False)
            return
        if not folder.is_dir():
            if name.startswith(("/", ".", "~")):
                raise ValueError("there is no such folder")
            folder = _download(name, downloads)
        weights = _weights(folder)
        self.id = _digest(folder, weights)
        if self.id not in listed:
            # fastembed only reports `dim`, so it need not be known.
            source = ModelSource(hf=self.id)
            TextEmbedding.add_custom_model(self.id, _pooling(folder), True, source, dim=0, model_file=weights)
        self._model = TextEmbedding(self.id, str(downloads), threads=1, cuda=False, specific_model_path=str(folder))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one vector of length 1 for each text."""
        # In a batch, a quantized model's vector for one text would depend on the others.
        encodable = [text.encode(errors="replace").decode() for text in texts]
        vectors = np.array(list(self._model.embed(encodable, batch_size=1)), dtype=np.float32)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
        return vectors

    @staticmethod
    def pack(vector: NDArray[np.float32]) -> bytes:
        return vector.astype("<f4").tobytes()

    @staticmethod
    def unpack(stored: bytes | memoryview) -> NDArray[np.float32]:
        return np.frombuffer(stored, "<f4")


def _download(name: str, downloads: Path) -> Path:
    """Return the folder of a hub model. The hub is asked only if no earlier download is complete."""
    record = downloads / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.complete"
    with suppress(OSError, ValueError):
        folder = downloads / record.read_text()
        _weights(folder)
        return folder
    for weights in _WEIGHTS:
        folder = Path(
            huggingface_hub.snapshot_download(name, cache_dir=downloads, allow_patterns=[weights, *_SETTINGS])
        )
        if (folder / weights).is_file():
            record.write_text(str(folder.relative_to(downloads)))
            break
    return folder


def _weights(folder: Path) -> str:
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return name
    raise ValueError(f"it has no ONNX weights, which are looked for in {', '.join(_WEIGHTS)}")


def _digest(folder: Path, weights: str) -> str:
    """Hash a model's files, so that its vectors stay valid when it moves, and not when it is replaced."""
    digest = hashlib.sha256()
    for name in (weights, *_SETTINGS):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _pooling(folder: Path) -> PoolingType:
    """Return the pooling that a sentence-transformers model declares, or else the mean."""
    declared = json.loads((folder / _POOLING).read_bytes()) if (folder / _POOLING).is_file() else {}
    if declared.get("pooling_mode_cls_token"):
        return PoolingType.CLS
    return PoolingType.LAST_TOKEN if declared.get("pooling_mode_lasttoken") else PoolingType.MEAN

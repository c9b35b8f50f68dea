"""A vector for each token, as ColBERT gives them. Such a model also reranks, by MaxSim."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import score_similarity
from ortserve.tasks.common.base import Capability, Encoded, QueryAndDocument, View
from ortserve.tasks.common.chunks import document_in_chunks
from ortserve.tasks.common.sides import INPUT_TYPES, EmbeddingParameters, InputType, Sides, side_settings
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import require_text
from ortserve.tasks.common.vectors import VectorTask

_REMEMBERED_QUERIES = 64  # each is needed only while its request's documents are decoded


@dataclass(frozen=True)
class _Reranking:
    query: Encoded
    windows: list[NDArray[Any]] | None = None  # the vectors of each document window, once they have run


class MultiVectorEmbedding(VectorTask[EmbeddingParameters]):
    parameters = EmbeddingParameters
    view = View(form="text")
    capabilities = frozenset({Capability.EMBED_TOKENS, Capability.RERANK})
    signature = Signature((column("text"),), (column("embeddings"),))  # as JSON, since texts differ in length

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._sides = Sides(interface, folder, limits)
        self.encoder = self._sides[None]
        self._skipped_ids = {side: np.array(side_settings(interface, side)["skipped_ids"]) for side in INPUT_TYPES}
        self._takes_mean = interface.settings["similarity"] == "meanmaxsim"
        self._queries = LRUCache[bytes, NDArray[Any]](_REMEMBERED_QUERIES)
        self._lock = threading.Lock()

    def encode(self, value: Any, parameters: EmbeddingParameters) -> Encoded:
        if not isinstance(value, QueryAndDocument):
            return self._sides[parameters.input_type].encode(require_text(value), prompt_name=parameters.prompt_name)
        query = self._sides["query"].encode(value.query, prompt_name=parameters.prompt_name)
        document = document_in_chunks(self.encoder, value)
        return replace(document, truncated=query.truncated or document.truncated, notes=_Reranking(query))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: EmbeddingParameters) -> Any:
        """A query runs as a second step of its first document, and is remembered for the others."""
        reranking: _Reranking | None = encoded.notes
        if not reranking:
            return self._vectors(outputs, encoded, parameters.input_type or "document")[0]
        key = b"".join(array.tobytes() for array in reranking.query.rows[0].values())
        if reranking.windows:
            (query,) = self._vectors(outputs, encoded, "query")
            with self._lock:
                self._queries[key] = query
            return self._best_score(query, reranking.windows)
        windows = self._vectors(outputs, encoded, "document")
        with self._lock:
            known = self._queries.get(key)
        if known is None:
            return replace(reranking.query, notes=replace(reranking, windows=windows))
        return self._best_score(known, windows)

    def example(self) -> Any:
        return "The quick brown fox."

    def similarity(self, ours: Any, theirs: Any) -> float:
        if isinstance(ours, float):
            return score_similarity(ours, theirs, is_probability=False)
        return super().similarity(ours, theirs)

    def _vectors(self, outputs: list[Tensors], encoded: Encoded, side: InputType) -> list[NDArray[Any]]:
        """Each row's token vectors, except for tokens that the model skips, such as a document's punctuation."""
        return [
            output["embedding"][~np.isin(row["input_ids"], self._skipped_ids[side])]
            for output, row in zip(outputs, encoded.rows, strict=True)
        ]

    def _best_score(self, query: NDArray[Any], windows: list[NDArray[Any]]) -> float:
        """MaxSim: each of the query's vectors counts with its largest dot product."""
        total = max((float((query @ each.T).max(1).sum()) for each in windows if len(each)), default=0.0)
        return total / max(len(query), 1) if self._takes_mean else total


TASK = MultiVectorEmbedding

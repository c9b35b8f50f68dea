"""Vectors that are mostly zeros, as SPLADE's are, given as the indices and values of the rest."""

from pathlib import Path
from typing import Any

import numpy as np

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import difference
from ortserve.tasks.common.base import Capability, Encoded, View
from ortserve.tasks.common.sides import EmbeddingParameters, Sides
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import require_text
from ortserve.tasks.common.vectors import VectorTask


class SparseEmbedding(VectorTask[EmbeddingParameters]):
    parameters = EmbeddingParameters
    view = View(form="text", compares_inputs=True)
    capabilities = frozenset({Capability.EMBED_SPARSE})
    signature = Signature((column("text"),), (column("sparse_embedding"),))

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._sides = Sides(interface, folder, limits)
        self.encoder = self._sides[None]
        self._most_values = interface.settings.get("max_active_dims")

    def encode(self, value: Any, parameters: EmbeddingParameters) -> Encoded:
        return self._sides[parameters.input_type].encode(require_text(value), prompt_name=parameters.prompt_name)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: EmbeddingParameters) -> Any:
        indices = np.flatnonzero(vector := outputs[0]["embedding"])
        if self._most_values:
            indices = np.sort(indices[np.argsort(-np.abs(vector[indices]), kind="stable")[: self._most_values]])
        return [
            {"index": index, "value": value} for index, value in zip(indices.tolist(), vector[indices], strict=True)
        ]

    def example(self) -> Any:
        return "The quick brown fox."

    def difference(self, ours: Any, theirs: Any) -> str | None:
        """A value that is nearly zero may be listed by only one of the two."""
        return difference(*_on_the_same_indices(ours, theirs))

    def similarity(self, ours: Any, theirs: Any) -> float:
        first, second = _on_the_same_indices(ours, theirs)
        # The extra zero makes a single value compare as a vector, and not by the rule for a lone number.
        return super().similarity([*first.values(), 0.0], [*second.values(), 0.0])


def _on_the_same_indices(ours: Any, theirs: Any) -> tuple[dict[int, float], dict[int, float]]:
    first, second = ({each["index"]: each["value"] for each in listed} for listed in (ours, theirs))
    zeros = dict.fromkeys(first | second, 0.0)
    return zeros | first, zeros | second


TASK = SparseEmbedding

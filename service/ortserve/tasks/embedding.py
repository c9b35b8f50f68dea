"""Pooling, dense layers and normalisation are part of the graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, View
from ortserve.tasks.common.sides import EmbeddingParameters, Sides
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import require_text
from ortserve.tasks.common.vectors import VectorTask


class Embedding(VectorTask[EmbeddingParameters]):
    parameters = EmbeddingParameters
    view = View(form="text", result="vector", compares_inputs=True)
    capabilities = frozenset({Capability.EMBED})
    encodes_together = True

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._sides = Sides(interface, folder, limits)
        self.encoder = self._sides[None]
        self.signature = Signature((column("text"),), interface.graph.outputs, gives="arrays")

    def encode(self, value: Any, parameters: EmbeddingParameters) -> Encoded:
        return self._sides[parameters.input_type].encode(require_text(value), prompt_name=parameters.prompt_name)

    def encode_together(self, values: Sequence[Any], parameters: EmbeddingParameters) -> list[Encoded]:
        return self._sides[parameters.input_type].encode_each(list(map(require_text, values)), parameters.prompt_name)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: EmbeddingParameters) -> Any:
        return outputs[0]["embedding"]

    def example(self) -> Any:
        return "The quick brown fox."


TASK = Embedding

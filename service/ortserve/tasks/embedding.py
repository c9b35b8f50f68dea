"""Pooling, dense layers and normalisation are part of the graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Capability, Encoded, View
from ortserve.tasks.common.prompts import PromptParameters
from ortserve.tasks.common.signature import Signature, column
from ortserve.tasks.common.text import TextEncoder, require_text
from ortserve.tasks.common.vectors import VectorTask


class Embedding(VectorTask[PromptParameters]):
    parameters = PromptParameters
    view = View(form="text", result="vector", compares_inputs=True)
    capabilities = frozenset({Capability.EMBED})
    encodes_together = True

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self.encoder = TextEncoder(interface, folder, limits)
        self.signature = Signature((column("text"),), interface.graph.outputs, gives="arrays")

    def encode(self, value: Any, parameters: PromptParameters) -> Encoded:
        return self.encoder.encode(require_text(value), prompt_name=parameters.prompt_name)

    def encode_together(self, values: Sequence[Any], parameters: PromptParameters) -> list[Encoded]:
        return self.encoder.encode_each(list(map(require_text, values)), parameters.prompt_name)

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: PromptParameters) -> Any:
        return outputs[0]["embedding"]

    def example(self) -> Any:
        return "The quick brown fox."


TASK = Embedding

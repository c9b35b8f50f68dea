"""Pooling, dense layers and normalisation are part of the graph."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.base import Encoded, Task
from ortserve.tasks.text import TextEncoder, require_text


class Embedding(Task):
    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)

    def encode(self, value: Any) -> Encoded:
        return self._encoder.encode(require_text(value))

    def decode(self, outputs: list[Tensors], encoded: Encoded, top_k: int) -> Any:
        return outputs[0]["embedding"]

    def example(self) -> Any:
        return "The quick brown fox."

"""Pooling, dense layers and normalisation are part of the graph."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.base import Encoded, Task, json_type
from ortserve.tasks.text import TextEncoder


class Embedding(Task):
    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._encoder = TextEncoder(interface, folder, limits)

    def encode(self, value: Any) -> Encoded:
        if not isinstance(value, str):
            raise InvalidInputError(f"expected a string, not {json_type(value)}")
        return self._encoder.encode(value)

    def decode(self, outputs: Tensors, top_k: int) -> Any:
        return outputs["embedding"]

    def example(self) -> Any:
        return "The quick brown fox."

"""A task turns one input of a request into a row of tensors, and that row's outputs into a prediction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors


@dataclass(slots=True)
class Encoded:
    row: Tensors  # without a batch axis
    truncated: bool = False


class Task(ABC):
    """Methods may be called from any thread."""

    takes_files = False

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        self.interface, self.limits = interface, limits

    def split(self, inputs: Any) -> list[Any]:
        """A request's `inputs` as a list."""
        return inputs if isinstance(inputs, list) else [inputs]

    @abstractmethod
    def encode(self, value: Any) -> Encoded:
        """Raises `InvalidInputError`."""

    @abstractmethod
    def decode(self, outputs: Tensors, top_k: int) -> Any:
        """JSON values or NumPy arrays."""

    @abstractmethod
    def example(self) -> Any:
        """An `inputs` value that this model answers."""


def json_type(value: Any) -> str:
    names = {str: "a string", list: "a list", dict: "an object", bool: "a boolean", type(None): "null", bytes: "a file"}
    return names.get(type(value), "a number")

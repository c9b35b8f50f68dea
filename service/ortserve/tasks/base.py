"""A task turns one input of a request into rows of tensors, and their outputs into a prediction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors


@dataclass(slots=True)
class Encoded:
    rows: list[Tensors]  # without a batch axis; several where a long text runs in windows
    truncated: bool = False
    notes: Any = None  # the task's own, for `decode`


class Task(ABC):
    """Methods may be called from any thread."""

    takes_files = False
    may_block = False  # even a small input may take long, so it never runs on the event loop

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        self.interface, self.limits = interface, limits

    def split(self, inputs: Any) -> list[Any]:
        """A request's `inputs` as a list."""
        return inputs if isinstance(inputs, list) else [inputs]

    @abstractmethod
    def encode(self, value: Any) -> Encoded:
        """Raises `InvalidInputError`."""

    @abstractmethod
    def decode(self, outputs: list[Tensors], encoded: Encoded, top_k: int) -> Any:
        """JSON values or NumPy arrays."""

    @abstractmethod
    def example(self) -> Any:
        """An `inputs` value that this model answers, or None if none is known."""


def json_type(value: Any) -> str:
    names = {str: "a string", list: "a list", dict: "an object", bool: "a boolean", type(None): "null", bytes: "a file"}
    return names.get(type(value), "a number")

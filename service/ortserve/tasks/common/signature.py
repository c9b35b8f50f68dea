"""A task's inputs and predictions as named tensors, which is how the Open Inference Protocol carries them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ortserve.bundle.manifest import TensorSpec

BYTES = "object"  # in place of a NumPy dtype


@dataclass(frozen=True)
class Signature:
    """Shapes are those of one row. One input tensor is the input itself; several are the keys of an object."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # What an element of the inputs is.
    takes: Literal["text", "file", "json", "numbers"] = "text"
    # What a prediction is: a list of objects, or one object, with a key for each output (a list there goes as JSON);
    # any JSON value, for one output; an array, or arrays by name; or either a vector, for the first output, or
    # objects, for the others.
    gives: Literal["objects", "object", "json", "arrays", "vector or objects"] = "json"
    optional: frozenset[str] = frozenset()
    whole: bool = False  # one input is all of a request's tensors, which have no batch axis

    def shape_of(self, spec: TensorSpec) -> list[int]:
        """A tensor's shape in a request or a response, including any batch axis."""
        return list(spec.shape) if self.whole else [-1, *spec.shape]

    def is_bare_tensor(self, inputs: Any) -> bool:
        """Whether a request's `inputs` is the one whole tensor that the model takes, and not a list of them."""
        if not (self.whole and len(self.inputs) == 1):
            return False
        depth = 0
        while isinstance(inputs, list) and inputs:
            inputs = inputs[0]
            depth += 1
        return not isinstance(inputs, dict) and depth + np.ndim(inputs) == len(self.inputs[0].shape)

    def as_answer_to(self, inputs: Any, predictions: list[Any]) -> Any:
        """A bare tensor is answered with a bare tensor, if the model gives one."""
        is_bare = self.is_bare_tensor(inputs) and isinstance(predictions[0], list | np.ndarray)
        return predictions[0] if is_bare else predictions


def column(name: str, dtype: str = BYTES, size: int = 1) -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype, shape=(size,))

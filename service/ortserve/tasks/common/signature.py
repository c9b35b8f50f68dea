"""A task's inputs and predictions as named tensors, which is how the Open Inference Protocol carries them."""

from dataclasses import dataclass
from typing import Literal

from ortserve.bundle.manifest import TensorSpec

BYTES = "object"  # in place of a NumPy dtype


@dataclass(frozen=True)
class Signature:
    """Shapes are those of one row. One input tensor is the input itself; several are the keys of an object."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # What an element of the inputs is.
    takes: Literal["text", "file", "json", "numbers"] = "text"
    # What a prediction is: a list of objects, or one object, with a key for each output; any JSON value, for one
    # output; an array, or arrays by name; or either a vector, for the first output, or objects, for the others.
    gives: Literal["objects", "object", "json", "arrays", "vector or objects"] = "json"
    optional: frozenset[str] = frozenset()


def column(name: str, dtype: str = BYTES, size: int = 1) -> TensorSpec:
    return TensorSpec(name=name, dtype=dtype, shape=(size,))

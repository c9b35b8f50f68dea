"""Rows of numbers in and out, for any model."""

import struct
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import InputSpec
from ortserve.errors import InvalidInputError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.base import Encoded, Task, json_type


class Tensor(Task):
    def split(self, inputs: Any) -> list[Any]:
        if not isinstance(inputs, list):
            raise InvalidInputError(f"inputs: expected a list of rows, not {json_type(inputs)}; wrap one row in [...]")
        return inputs

    def encode(self, value: Any) -> Encoded:
        specs = self.interface.inputs
        if not isinstance(value, dict):
            if len(specs) == 1:
                return Encoded([{specs[0].name: checked_array(value, specs[0])}])
            raise InvalidInputError(f"expected an object with the keys {self._names()}, not {json_type(value)}")
        if len(value) != len(specs) or any(spec.name not in value for spec in specs):
            raise InvalidInputError(f"expected the keys {self._names()}, not {quoted(list(value), 200)}")
        return Encoded([{spec.name: checked_array(value[spec.name], spec) for spec in specs}])

    def decode(self, outputs: list[Tensors], encoded: Encoded, top_k: int) -> Any:
        values = {name: np.ascontiguousarray(each) if each.ndim else each.item() for name, each in outputs[0].items()}
        return values if len(values) > 1 else next(iter(values.values()))

    def example(self) -> Any:
        shapes = self.interface.settings["example_shapes"]
        row = {spec.name: np.ones(shapes[spec.name], spec.dtype).tolist() for spec in self.interface.inputs}
        return [row if len(row) > 1 else next(iter(row.values()))]

    def _names(self) -> list[str]:
        return [spec.name for spec in self.interface.inputs]


def checked_array(value: Any, spec: InputSpec) -> NDArray[Any]:
    """Refuses what NumPy would silently coerce: strings, null, fractions for integers, and values out of range."""
    if spec.dtype == "float32" and type(value) is list and spec.shape == (len(value),):
        # The commonest row, without a Python object for each step of each value. struct refuses any overflow.
        with suppress(struct.error, OverflowError):
            if bool not in map(type, value):
                return np.frombuffer(struct.pack(f"={len(value)}f", *value), np.float32)
    if type(value) is np.ndarray and value.dtype == spec.dtype and _fits(value.shape, spec.shape):
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise InvalidInputError(f"{spec.name} holds NaN or infinity")
        return value
    try:
        cells = np.array(value, dtype=object)
    except ValueError:
        raise InvalidInputError(f"{spec.name} has lists of unequal length or depth") from None
    kinds = set(map(type, cells.ravel().tolist()))
    if any(issubclass(kind, np.generic) for kind in kinds):  # from a hook
        plain = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells.ravel()]
        cells, kinds = np.array(plain, dtype=object).reshape(cells.shape), set(map(type, plain))
    if list in kinds:
        raise InvalidInputError(f"{spec.name} has lists of unequal length or depth")
    if cells.shape != spec.shape and not _fits(cells.shape, spec.shape):
        hint = "; `inputs` is a list of rows, so wrap one row in [...]" if cells.ndim == len(spec.shape) - 1 else ""
        raise InvalidInputError(f"{spec.name} has shape {list(cells.shape)}, but must have {list(spec.shape)}{hint}")
    dtype = np.dtype(spec.dtype)
    if strays := kinds - ({int, bool} if dtype.kind == "b" else {int, float}):
        stray = next(cell for cell in cells.ravel() if type(cell) in strays)
        raise InvalidInputError(f"{spec.name} must hold {spec.dtype} values, not {quoted(stray)}")
    array = _converted(cells, dtype, float in kinds)
    if array is None:
        raise InvalidInputError(f"{spec.name} has a value that {spec.dtype} cannot hold")
    return array


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        size and want in (-1, size) for size, want in zip(shape, wanted, strict=True)
    )


def _converted(cells: NDArray[Any], dtype: np.dtype[Any], has_floats: bool) -> NDArray[Any] | None:
    try:
        with np.errstate(over="ignore"):
            array = cells.astype(dtype)
    except (OverflowError, ValueError):
        return None
    if dtype.kind == "f":
        return array if np.isfinite(array).all() else None
    # Past 2**53 a float has lost digits already; so has an integer too large for JSON's parser, which arrives as one.
    if has_floats and any(type(cell) is float and abs(cell) > 2**53 for cell in cells.ravel()):
        return None
    return array if (array.astype(object) == cells).all() else None

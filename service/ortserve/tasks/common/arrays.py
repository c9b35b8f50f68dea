"""JSON values to arrays, without any silent coercion."""

import math
import struct
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import InputSpec, TensorSpec
from ortserve.errors import InvalidInputError, quoted
from ortserve.tasks.common.signature import BYTES

_JSON_TYPES: dict[str, set[type]] = {"b": {int, bool}, "O": {str}}  # by the kind of dtype; all others take numbers


def checked_array(value: Any, spec: TensorSpec) -> NDArray[Any]:
    """Refuses what NumPy would silently coerce: strings, null, fractions for integers, and values out of range.

    For an input that takes missing values, null and NaN mean a missing value.
    """
    if spec.dtype == "float32" and type(value) is list and spec.shape == (len(value),):
        # A fast path for the commonest row, which avoids an array of Python objects. struct refuses any overflow.
        with suppress(struct.error, OverflowError, TypeError):
            if bool not in map(type, value) and math.isfinite(sum(value)):
                return np.frombuffer(struct.pack(f"={len(value)}f", *value), np.float32)
    if type(value) is np.ndarray and value.dtype == spec.dtype != BYTES and _fits(value.shape, spec.shape):
        return _held(value, spec)
    if type(value) is np.ndarray and value.dtype.kind in "iuf" and np.dtype(spec.dtype).kind in "iuf":
        _require_shape(value.shape, spec)
        return _held(_converted_numbers(value, np.dtype(spec.dtype)), spec)
    try:
        cells = np.array(value, dtype=object)
    except ValueError:
        raise InvalidInputError(f"{spec.name} has lists of unequal length or depth") from None
    kinds = set(map(type, cells.ravel().tolist()))
    if any(issubclass(kind, np.generic) for kind in kinds):  # from a hook
        plain = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells.ravel()]
        cells = np.array(plain, dtype=object).reshape(cells.shape)
        kinds = set(map(type, plain))
    if list in kinds or np.ndarray in kinds:
        raise InvalidInputError(f"{spec.name} has lists of unequal length or depth")
    _require_shape(cells.shape, spec)
    dtype = np.dtype(spec.dtype)
    if NoneType in kinds and dtype.kind == "f" and _takes_missing(spec):
        kinds.remove(NoneType)  # NumPy converts it to NaN
    if strays := kinds - _JSON_TYPES.get(dtype.kind, {int, float}):
        stray = next(cell for cell in cells.ravel() if type(cell) in strays)
        wanted = "string" if spec.dtype == BYTES else spec.dtype
        found = "null; the model takes no missing values" if stray is None else quoted(stray)
        raise InvalidInputError(f"{spec.name} must hold {wanted} values, not {found}")
    if spec.dtype == BYTES:
        return cells
    return _held(_converted(cells, dtype, float in kinds), spec)


def _require_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    if shape != spec.shape and not _fits(shape, spec.shape):
        hint = "; `inputs` is a list of rows, so wrap one row in [...]" if len(shape) == len(spec.shape) - 1 else ""
        raise InvalidInputError(f"{spec.name} has shape {list(shape)}, but must have {list(spec.shape)}{hint}")


def _held(array: NDArray[Any] | None, spec: TensorSpec) -> NDArray[Any]:
    if array is None:
        raise InvalidInputError(f"{spec.name} has a value that {spec.dtype} cannot hold")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        if not _takes_missing(spec):
            raise InvalidInputError(f"{spec.name} holds NaN or infinity, or a value that {spec.dtype} cannot hold")
        if np.isinf(array).any():
            raise InvalidInputError(f"{spec.name} holds infinity, or a value that {spec.dtype} cannot hold")
    return array


def _takes_missing(spec: TensorSpec) -> bool:
    return isinstance(spec, InputSpec) and spec.takes_missing


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        size and want in (-1, size) for size, want in zip(shape, wanted, strict=True)
    )


def _converted_numbers(numbers: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """The same rules as `_converted`, without a Python object for each value."""
    with np.errstate(over="ignore", invalid="ignore"):
        array = numbers.astype(dtype)
    if dtype.kind == "f":
        return array
    has_lost_digits = numbers.dtype.kind == "f" and np.abs(numbers).max() >= 2**53
    return array if not has_lost_digits and (array == numbers).all() else None


def _converted(cells: NDArray[Any], dtype: np.dtype[Any], has_floats: bool) -> NDArray[Any] | None:
    try:
        with np.errstate(over="ignore"):
            array = cells.astype(dtype)
    except (OverflowError, ValueError):
        return None
    if dtype.kind == "f":
        return array
    # Past 2**53 a float has lost digits already; so has an integer too large for JSON's parser, which arrives as one.
    if has_floats and any(type(cell) is float and abs(cell) > 2**53 for cell in cells.ravel()):
        return None
    return array if (array.astype(object) == cells).all() else None

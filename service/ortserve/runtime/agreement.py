"""How closely two runs of a model agree."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Limits on `relative_error`. FP32's is far above rounding (1e-6 to 1e-4), and below what bfloat16 or TF32 would cause.
TOLERANCE = {"fp32": 1e-3, "fp16": 5e-2}
JUDGED = ("int8", "bf16")  # too coarse for such a limit, so they are checked on samples, against the accuracy budget

_SMALLEST_SCALE = 1e-2
_MASK_VALUE = 1e9


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference, relative to the expected value plus the tensor's mean magnitude.

    Infinite if shapes differ, if integers differ at all, or if NaNs and infinities are not in the same places.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    wanted = expected[finite].astype(np.float64)
    magnitudes = np.abs(wanted)
    # Stand-ins for minus infinity would otherwise hide any error in the values beside them.
    ordinary = magnitudes[magnitudes < _MASK_VALUE]
    scale = max(ordinary.mean() if ordinary.size else 0, _SMALLEST_SCALE)
    return float(np.max(np.abs(actual[finite] - wanted) / (magnitudes + scale), initial=0))


def in_order_of(expected: NDArray[Any], actual: NDArray[Any]) -> NDArray[Any]:
    """Matches two unordered sets of vectors: returns the nearest vector of `actual` for each one of `expected`."""
    if actual.shape != expected.shape:
        return actual
    distances = np.array([np.abs(actual - vector).sum(1) for vector in expected])
    return np.asarray(actual[distances.argmin(1)])

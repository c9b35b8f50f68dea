"""Bilinear resizing without smoothing, as OpenCV and PyTorch do it. Pillow always smooths when it shrinks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Taps(NamedTuple):
    """For each place on a resized axis, the two old places that it lies between."""

    lower: NDArray[np.intp]
    upper: NDArray[np.intp]
    share: NDArray[np.float32]  # of the upper one

    @classmethod
    def between(cls, old_size: int, new_size: int) -> "Taps":
        places = ((np.arange(new_size) + 0.5) * (old_size / new_size) - 0.5).clip(0, old_size - 1)
        lower = places.astype(np.intp)
        return cls(lower, np.minimum(lower + 1, old_size - 1), (places - lower).astype(np.float32))

    def along(self, axis: int, values: NDArray[Any]) -> NDArray[np.float32]:
        share = self.share.reshape(-1, *[1] * (values.ndim - axis - 1))
        return np.asarray(values.take(self.lower, axis) * (1 - share) + values.take(self.upper, axis) * share)

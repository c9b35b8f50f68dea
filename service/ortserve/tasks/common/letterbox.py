"""YOLO's way to a fixed size: the picture keeps its proportions, and lies in the middle of a grey one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ortserve.tasks.common.bilinear import Taps

_GREY = 114


class Letterbox(NamedTuple):
    """Sizes are (height, width)."""

    outer: tuple[int, int]
    original: tuple[int, int]

    @property
    def gain(self) -> float:
        return min(self.outer[0] / self.original[0], self.outer[1] / self.original[1])

    @property
    def inner(self) -> list[int]:
        return [max(round(edge * self.gain), 1) for edge in self.original]

    @property
    def margins(self) -> list[int]:
        """The top and left margins."""
        return [(outer - inner) // 2 for outer, inner in zip(self.outer, self.inner, strict=True)]

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """The letterboxed image, with the channels first."""
        height, width = self.inner
        top, left = self.margins
        down, across = map(Taps.between, self.original, self.inner)
        # Only the pixels that count are turned into floats, since a photo has many more.
        read = np.asarray(image)[np.ix_(np.r_[down.lower, down.upper], np.r_[across.lower, across.upper])]
        for axis, taps in enumerate((down, across)):
            first_half = np.arange(len(taps.share))
            read = Taps(first_half, first_half + len(first_half), taps.share).along(axis, read)
        boxed = np.full((3, *self.outer), _GREY, np.uint8)
        boxed[:, top : top + height, left : left + width] = (read + 0.5).transpose(2, 0, 1)
        return boxed

    def in_original(self, corners: NDArray[Any]) -> NDArray[Any]:
        """Converts box corners from fractions of the letterboxed image to pixels of the original."""
        return np.asarray((corners * (self.outer[::-1] * 2) - self.margins[::-1] * 2) / self.gain)

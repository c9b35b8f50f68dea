"""An image to a model's pixels, with Pillow and NumPy alone."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from ortserve.errors import InvalidInputError
from ortserve.tasks.common.pillow_internals import pixel_limit

_MAX_RESIZED_PIXELS = 16_000_000


class ImageRecipe(BaseModel):
    """Resize, crop the centre, then `(pixel * scale - mean) / std`. Sizes are (height, width)."""

    resize: int | tuple[int, int]  # a number is the shorter edge
    longest: int | None = None  # the shorter edge gives way, so that the longer one stays within this
    multiple: int = 1  # both edges are then rounded down to a multiple of this
    resample: int
    crop: tuple[int, int] | None
    rounds_crop: bool = False  # an odd margin is halved as torchvision does it, and not rounded down
    scale: float
    mean: tuple[float, ...]  # three values, or one for a model of grey images
    std: tuple[float, ...]

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        return self.crop or (None if isinstance(self.resize, int) else self.resize)

    def as_bytes(self, image: Image.Image) -> NDArray[np.uint8]:
        """At the model's size, with the channels first."""
        with pixel_limit(math.inf):  # Pillow would hold the crop against the calling program's limit
            image = self._sized(image.convert("L") if len(self.mean) == 1 else image)
        return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))

    def apply(self, image: Image.Image) -> NDArray[Any]:
        pixels = self.as_bytes(image).astype(np.float32)
        mean, std = np.array([self.mean, self.std], dtype=np.float32)[..., None, None]
        pixels *= self.scale
        pixels -= mean
        pixels /= std
        return pixels

    def undo(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        """From the result of `apply` to that of `as_bytes`."""
        mean, std = np.array([self.mean, self.std])[..., None, None]
        return np.asarray(np.rint((pixels * std + mean) / self.scale).clip(0, 255), np.uint8)

    def _sized(self, image: Image.Image) -> Image.Image:
        height, width = self._resized(image.height, image.width)
        if not (height and width):
            raise InvalidInputError(f"an image of {image.width}x{image.height} pixels is too thin for this model")
        crop_height, crop_width = self.crop or (height, width)
        to_pixels = round if self.rounds_crop else math.floor
        left = to_pixels((width - crop_width) / 2)
        top = to_pixels((height - crop_height) / 2)
        right = left + crop_width
        bottom = top + crop_height
        if width * height <= _MAX_RESIZED_PIXELS or min(left, top) < 0:
            return image.resize((width, height), self.resample).crop((left, top, right, bottom))
        # A thin strip would grow to gigabytes, nearly all of it to be cropped away.
        across = image.width / width
        down = image.height / height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize((crop_width, crop_height), self.resample, box)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Rounded exactly as in transformers, since one pixel more moves every box."""
        if not isinstance(self.resize, int):
            return self.resize
        shorter, longer = sorted((height, width))
        exact = float(self.resize)
        if self.longest and longer / shorter * exact > self.longest:
            exact = self.longest * shorter / longer
        # YOLOS, which is the one with a `multiple`, also scales a portrait whose width is right already.
        if round(exact) != shorter or (self.multiple > 1 and width < height):
            longer = int(exact * longer / shorter)
            shorter = round(exact)
        shorter = shorter - shorter % self.multiple
        longer = longer - longer % self.multiple
        return (longer, shorter) if width < height else (shorter, longer)

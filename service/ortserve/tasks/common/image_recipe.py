"""An image to a model's pixels, with Pillow and NumPy alone."""

import math
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from ortserve.errors import InvalidInputError
from ortserve.tasks.common.letterbox import Letterbox
from ortserve.tasks.common.pillow_internals import pixel_limit

_MAX_RESIZED_PIXELS = 16_000_000
_MAX_UNCROPPED_PIXELS = 32_000_000


class ImageRecipe(BaseModel):
    """Resize, crop the centre, then `(pixel * scale - mean) / std`. Sizes are (height, width)."""

    first_crop: tuple[float, float] | None = None  # before resizing, to the centre, in shares of the shorter edge
    resize: int | tuple[int, int] | None  # a number is the shorter edge. With None, only a huge image is shrunk
    # How an image gets to a pair of sizes. All but the first keep its proportions: the second stays within the sizes,
    # and the last two fill the rest, in YOLO's way and in Donut's.
    fit: Literal["stretch", "within", "letterbox", "thumbnail"] = "stretch"
    longest: int | None = None  # the shorter edge is reduced if the longer one would exceed this
    multiple: int = 1  # both edges are then rounded down to a multiple of this
    rounds_up: bool = False  # rounds up to `multiple` instead
    resample: int
    crop: tuple[int, int] | None
    rounds_crop: bool = False  # an odd margin is halved as torchvision does it, and not rounded down
    pad: tuple[int, int] | None = None  # pads below and right. `as_bytes` adds a channel that is 0 in the padding
    bgr: bool = False
    scale: float
    mean: tuple[float, ...]  # three values, or one for a model of grey images
    std: tuple[float, ...]

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        is_fixed = isinstance(self.resize, tuple) and self.fit != "within"
        return self.pad or self.crop or (cast(tuple[int, int], self.resize) if is_fixed else None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that `as_bytes` returns, with -1 for an axis that varies."""
        return len(self.mean) + bool(self.pad), *(self.fixed_size or (-1, -1))

    def letterbox(self, image: Image.Image) -> Letterbox | None:
        size = self.fixed_size
        return Letterbox(size, (image.height, image.width)) if size and self.fit == "letterbox" else None

    def as_bytes(self, image: Image.Image) -> NDArray[np.uint8]:
        """The image's bytes at the model's size, with the channels first."""
        if letterbox := self.letterbox(image):
            return letterbox.pixels(image)
        with pixel_limit(math.inf):  # otherwise Pillow checks the crop against the calling program's limit
            image = self._sized(image.convert("L") if len(self.mean) == 1 else image)
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)[:: -1 if self.bgr else 1]
        if not self.pad:
            return np.ascontiguousarray(pixels)
        if image.height > self.pad[0] or image.width > self.pad[1]:
            raise InvalidInputError(f"resized, the image does not fit the model's pad_size of {list(self.pad)}")
        padded = np.zeros(self.shape, np.uint8)
        padded[:, : image.height, : image.width] = [*pixels, np.ones_like(pixels[0])]
        return padded

    def apply(self, image: Image.Image) -> NDArray[Any]:
        pixels = self.as_bytes(image).astype(np.float32)
        mean, std = np.array([self.mean, self.std], dtype=np.float32)[..., None, None]
        pixels *= self.scale
        if self.pad:
            return np.asarray((pixels[:-1] - mean) / std * (pixels[-1] > 0))
        pixels -= mean
        pixels /= std
        return pixels

    def undo(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        """Converts the result of `apply` back to that of `as_bytes`."""
        mean, std = np.array([self.mean, self.std])[..., None, None]
        return np.asarray(np.rint((pixels * std + mean) / self.scale).clip(0, 255), np.uint8)

    def _sized(self, image: Image.Image) -> Image.Image:
        if self.first_crop:
            height, width = (max(int(share * min(image.size)), 1) for share in self.first_crop)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        height, width = self._resized(image.height, image.width)
        is_huge = not self.crop and width * height > _MAX_UNCROPPED_PIXELS
        if not (height and width) or is_huge:
            raise InvalidInputError(f"an image of {image.width}x{image.height} pixels is too thin for this model")
        if self.fit == "thumbnail":
            return self._as_thumbnail(image.resize((width, height), self.resample))
        crop_height, crop_width = self.crop or (height, width)
        to_pixels = round if self.rounds_crop else math.floor
        left = to_pixels((width - crop_width) / 2)
        top = to_pixels((height - crop_height) / 2)
        right = left + crop_width
        bottom = top + crop_height
        if width * height <= _MAX_RESIZED_PIXELS or min(left, top) < 0 or not self.crop:
            return image.resize((width, height), self.resample).crop((left, top, right, bottom))
        # A thin strip would grow to gigabytes, nearly all of it to be cropped away.
        across = image.width / width
        down = image.height / height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize((crop_width, crop_height), self.resample, box)

    def _as_thumbnail(self, image: Image.Image) -> Image.Image:
        most_height, most_width = cast(tuple[int, int], self.resize)
        height, width = min(image.height, most_height), min(image.width, most_width)
        if (width, height) != image.size:
            if image.height > image.width:
                width = max(int(image.width * height / image.height), 1)
            elif image.width > image.height:
                height = max(int(image.height * width / image.width), 1)
            image = image.resize((width, height), self.resample)
        left, top = -((most_width - width) // 2), -((most_height - height) // 2)
        return image.crop((left, top, left + most_width, top + most_height))

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Rounded exactly as in transformers, since one pixel more moves every box."""
        if self.resize is None:
            factor = min(math.sqrt(_MAX_RESIZED_PIXELS / (height * width)), 1)
            return int(height * factor), int(width * factor)
        if isinstance(self.resize, tuple) and self.fit != "thumbnail":
            factor = min(self.resize[0] / height, self.resize[1] / width)
            return (int(height * factor), int(width * factor)) if self.fit == "within" else self.resize
        shorter, longer = sorted((height, width))
        exact = float(np.min(self.resize))
        if self.longest and longer / shorter * exact > self.longest:
            exact = self.longest * shorter / longer
        # YOLOS, the model that has a `multiple`, also rescales a portrait image whose width is already right.
        if round(exact) != shorter or (self.multiple > 1 and width < height):
            longer = int(exact * longer / shorter)
            shorter = round(exact)
        step = -self.multiple if self.rounds_up else self.multiple
        shorter -= shorter % step
        longer -= longer % step
        return (longer, shorter) if width < height else (shorter, longer)

"""Image files to pixel tensors, with Pillow and NumPy alone."""

import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from pydantic import BaseModel

from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError, first_line
from ortserve.tasks.common.large_work import LargeWorkError, begin_large_work

# Pillow knows many more, some of which it opens by running other programs. JPEG covers multi-picture files.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_RESIZED_PIXELS = 16_000_000
_LARGE_PIXELS = 16_000_000  # more than most phones' photos
# By EXIF orientation. ImageOps.exif_transpose also rewrites the metadata, and fails on any odd value in it.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TO_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}

Image.MAX_IMAGE_PIXELS = None  # max_image_pixels is checked instead, with a message of our own


def is_image(data: bytes) -> bool:
    """Whether `data` starts like an image; it may still be damaged."""
    Image.init()
    accepts = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN)
    if data.startswith(b"BM"):  # as a text may too; in a bitmap, the small size of a header follows
        return data[15:18] == bytes(3)
    return any(accept and accept(data[:16]) for accept in accepts)


def open_upright_rgb(data: bytes, max_pixels: int = InputLimits().max_image_pixels) -> Image.Image:
    """Alpha is dropped, as transformers' pipeline drops it."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise TooLargeError(
                f"the image has {image.width}x{image.height} pixels, and max_image_pixels is {max_pixels}"
            )
        if image.width * image.height > _LARGE_PIXELS:
            begin_large_work()
        image.load()
    except UnidentifiedImageError:
        raise InvalidInputError(f"not a readable image; send one of {', '.join(FORMATS)}") from None
    except (TooLargeError, LargeWorkError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InvalidInputError(f"the image is damaged: {first_line(error, 100)}") from error
    with suppress(Exception):  # sloppy metadata does not spoil the pixels
        image = image.transpose(_TO_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InvalidInputError("a 32-bit image has no fixed range of values; send 8 or 16 bits a channel")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


class ImageRecipe(BaseModel):
    """Resize, crop the centre, then `(pixel * scale - mean) / std`. Sizes are (height, width)."""

    resize: int | tuple[int, int]  # a number is the shorter edge
    resample: int
    crop: tuple[int, int] | None
    rounds_crop: bool = False  # an odd margin is halved as torchvision does it, and not rounded down
    scale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def apply(self, image: Image.Image) -> NDArray[Any]:
        if isinstance(self.resize, int):
            shorter = min(image.size)
            width, height = (int(self.resize * edge / shorter) for edge in image.size)
        else:
            height, width = self.resize
        crop_height, crop_width = self.crop or (height, width)
        to_pixels = round if self.rounds_crop else math.floor
        left, top = to_pixels((width - crop_width) / 2), to_pixels((height - crop_height) / 2)
        right, bottom = left + crop_width, top + crop_height
        if width * height <= _MAX_RESIZED_PIXELS or min(left, top) < 0:
            image = image.resize((width, height), self.resample).crop((left, top, right, bottom))
        else:  # a thin strip would grow to gigabytes, nearly all of it to be cropped away
            across, down = image.width / width, image.height / height
            box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
            image = image.resize((crop_width, crop_height), self.resample, box)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        mean, std = np.array([self.mean, self.std], dtype=np.float32)[..., None, None]
        pixels *= self.scale
        pixels -= mean
        pixels /= std
        return pixels

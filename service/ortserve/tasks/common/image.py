"""Opens image files."""

import base64
import io
from contextlib import suppress
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, UnidentifiedImageError

from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, TooLargeError, UnknownFormatError, first_line
from ortserve.tasks.common.files import file_bytes
from ortserve.tasks.common.large_work import LargeWorkError, begin_large_work

# Pillow knows many more, some of which it opens by running other programs. JPEG covers multi-picture files.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_LARGE_PIXELS = 16_000_000  # more than most phones' photos
# By EXIF orientation. ImageOps.exif_transpose also rewrites the metadata, and fails on any odd value in it.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TO_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}

Image.MAX_IMAGE_PIXELS = None  # max_image_pixels is checked instead, with a message of our own
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)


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
        if not is_image(data):
            raise UnidentifiedImageError
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise TooLargeError(
                f"the image has {image.width}x{image.height} pixels, and max_image_pixels is {max_pixels}"
            )
        if image.width * image.height > _LARGE_PIXELS:
            begin_large_work()
        image.load()
    except UnidentifiedImageError:
        raise UnknownFormatError(f"not a readable image; send one of {', '.join(FORMATS)} (or HEIC)") from None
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


def open_input(value: Any, limits: InputLimits) -> Image.Image:
    return open_upright_rgb(file_bytes(value, "image"), limits.max_image_pixels)


def example_image() -> str:
    Image.new("RGB", (2, 2), "orange").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()

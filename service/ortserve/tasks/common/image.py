"""Opens image files."""

import base64
import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ortserve.config.server import InputLimits
from ortserve.errors import ConfigError, InvalidInputError, RequestError, UnknownFormatError, first_line
from ortserve.extras import require_extra
from ortserve.tasks.common.files import file_bytes
from ortserve.tasks.common.pillow_internals import check_size, pixel_limit
from ortserve.tasks.common.transparency import without_alpha

# Pillow knows many more, some of which it opens by running other programs. JPEG covers multi-picture files.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_LARGE_PIXELS = 16_000_000  # more than most phones' photos
_HEADER_CHARS = 2**13  # of base64, which is enough for most PNG and JPEG files
# By EXIF orientation. ImageOps.exif_transpose also rewrites the metadata, and fails on any odd value in it.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_TO_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}


def is_image(data: bytes) -> bool:
    """Whether `data` starts like an image; it may still be damaged."""
    Image.init()
    accepts = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN)
    if data.startswith(b"BM"):  # a text may start with "BM" too; in a bitmap, a small header size follows
        return data[15:18] == bytes(3)
    return _is_heif(data) or any(accept and accept(data[:16]) for accept in accepts)


def open_upright_rgb(data: bytes, max_pixels: int = InputLimits().max_image_pixels) -> Image.Image:
    try:
        with pixel_limit(max_pixels):
            image = _open(data)
            image.load()
    except UnidentifiedImageError:
        raise UnknownFormatError(f"not a readable image; send one of {', '.join(FORMATS)} or HEIC") from None
    except RequestError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InvalidInputError(f"the image is damaged: {first_line(error, 100)}") from error
    with suppress(Exception):  # sloppy metadata does not spoil the pixels
        image = image.transpose(_TO_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InvalidInputError("a 32-bit image has no fixed range of values; send 8 or 16 bits a channel")
    elif image.has_transparency_data:
        return without_alpha(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _open(data: bytes) -> Image.Image:
    if not is_image(data):
        raise UnidentifiedImageError
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if not _is_heif(data):  # AVIF shares two brands with HEIF, so Pillow gets the first try
            raise
    return _open_heif(data)


def _is_heif(data: bytes) -> bool:
    return data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS


def _open_heif(data: bytes) -> Image.Image:
    """No opener is registered with Pillow, since that would change what the calling program opens."""
    try:
        require_extra("heif", "a HEIC image", "pillow_heif")
    except ConfigError as error:
        raise InvalidInputError(f"{error}, or send the image as JPEG") from None
    from pillow_heif import HeifImageFile

    image = HeifImageFile(io.BytesIO(data))
    check_size(image.size)
    return image


def is_large_image(value: Any, limits: InputLimits) -> bool:
    """Judges by the header, since a small file may be a huge image.

    An unreadable file does not count as large, because refusing it is quick.
    """
    starts = [value[:_HEADER_CHARS]] if isinstance(value, str) and len(value) > _HEADER_CHARS else []
    for part in (*starts, value):
        with suppress(Exception), pixel_limit(limits.max_image_pixels):
            width, height = _open(file_bytes(part, "image")).size
            return width * height > _LARGE_PIXELS
    return False


def open_input(value: Any, limits: InputLimits) -> Image.Image:
    """A chain or a hook may also pass an image that is open already."""
    if not isinstance(value, Image.Image):
        return open_upright_rgb(file_bytes(value, "image"), limits.max_image_pixels)
    if not (value.width and value.height):
        raise InvalidInputError("the image has no pixels")
    return _as_rgb(value)


def open_image(value: str | bytes) -> Image.Image:
    """An uploaded file, base64 or a data URL as the models see it: upright, and in RGB."""
    return open_input(value, InputLimits())


def example_image() -> str:
    Image.new("RGB", (2, 2), "orange").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()

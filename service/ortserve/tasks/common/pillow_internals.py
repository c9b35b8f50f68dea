"""Gives Pillow a pixel limit for one block of code. Its own limit is a global, which belongs to the calling program."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image

from ortserve.errors import TooLargeError

_own_limit: ContextVar[float | None] = ContextVar("max_image_pixels", default=None)
_pillows_check = Image._decompression_bomb_check


@contextmanager
def pixel_limit(max_pixels: float) -> Iterator[None]:
    """Pillow checks this limit before each allocation, which for a GIF or a WebP is before its size can be read."""
    token = _own_limit.set(max_pixels)
    try:
        yield
    finally:
        _own_limit.reset(token)


def check_size(size: tuple[int, int], **options: Any) -> None:
    """Outside `pixel_limit`, this is Pillow's own check."""
    max_pixels = _own_limit.get()
    if max_pixels is None:
        _pillows_check(size, **options)
    elif size[0] * size[1] > max_pixels:
        raise TooLargeError(f"the image has {size[0]}x{size[1]} pixels, and max_image_pixels is {max_pixels}")


Image._decompression_bomb_check = check_size

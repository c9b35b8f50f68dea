"""Image files, as phones and drawing programs save them."""

import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw
from transformers.image_utils import load_image

from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.tasks.common.image import is_image, open_upright_rgb
from ortserve.tasks.common.image_recipe import ImageRecipe
from tests.support.pictures import picture, saved


def heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def test_an_iphones_photo_is_read_upright():
    upright, exif = picture((96, 64)), Image.Exif()
    exif[0x0112] = 6
    file = heic(upright.transpose(Image.Transpose.ROTATE_90), exif=exif.tobytes())
    assert is_image(file)
    assert np.abs(np.asarray(open_upright_rgb(file), float) - upright).mean() < 5


def test_without_its_extra_a_heic_is_refused_with_the_extras_name(monkeypatch):
    file = heic(picture())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InvalidInputError, match=r"HEIC.*\[heif\] extra"):
        open_upright_rgb(file)


def test_reading_a_heic_registers_no_opener():
    open_upright_rgb(file := heic(picture()))
    with pytest.raises(Image.UnidentifiedImageError):
        Image.open(io.BytesIO(file))


def stroke(smooth=True):
    ImageDraw.Draw(large := Image.new("L", (256, 256))).line([(20, 30), (230, 120), (60, 220)], 255, 24)
    return large.resize((64, 64), Image.Resampling.BOX if smooth else Image.Resampling.NEAREST)


def drawing(ink, sheet, alpha):
    """`sheet` is the colour of the pixels that cannot be seen."""
    image = Image.composite(
        *(Image.new("RGB", alpha.size, each) for each in (ink, sheet)), alpha.point(lambda a: a * 255)
    )
    image.putalpha(alpha)
    return image


def assert_drawn(file, ink, background, alpha):
    expected = Image.composite(*(Image.new("RGB", alpha.size, each) for each in (ink, background)), alpha)
    np.testing.assert_allclose(np.asarray(open_upright_rgb(file), float), expected, atol=4)


@pytest.mark.parametrize(("ink", "background"), [("black", "white"), ("white", "black")])
@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF")])
def test_ink_that_would_vanish_is_drawn_on_a_contrasting_background(mode, kind, ink, background):
    assert_drawn(saved(drawing(ink, ink, stroke()).convert(mode), kind), ink, background, stroke())


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_so_is_ink_in_a_palette(kind):
    image = stroke(smooth=False).point(lambda opacity: opacity // 255)
    image.putpalette([0, 0, 0, 9, 9, 9])
    assert_drawn(saved(image, kind, transparency=0), "#090909", "white", stroke(smooth=False))


def photo_with_a_hole():
    (image := picture((64, 64))).putalpha(stroke())
    return image


@pytest.mark.parametrize(
    "image",
    [
        photo_with_a_hole(),
        drawing("black", "white", stroke()),
        drawing("white", "black", stroke()),
        drawing("red", "black", stroke()),
        Image.new("RGBA", (9, 9), (0, 0, 0, 128)),
    ],
)
def test_other_transparent_images_keep_the_references_pixels(image):
    np.testing.assert_array_equal(open_upright_rgb(saved(image)), load_image(image))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "TIFF", "WEBP"])
def test_pillows_limit_applies_to_the_program_and_not_to_our_inputs(monkeypatch, kind):
    file = saved(picture(), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    recipe = ImageRecipe(resize=32, resample=2, crop=(32, 32), scale=1, mean=(0, 0, 0), std=(1, 1, 1))
    assert recipe.apply(open_upright_rgb(file)).shape == (3, 32, 32)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(file))


@pytest.mark.parametrize("file", [saved(picture()), heic(picture())], ids=["png", "heic"])
def test_our_own_limit_is_exact(file):
    assert open_upright_rgb(file, 90 * 61).size == (90, 61)
    with pytest.raises(TooLargeError, match="max_image_pixels"):
        open_upright_rgb(file, 90 * 61 - 1)


def test_a_huge_gif_is_refused_before_pillow_fills_its_background(monkeypatch):
    size = struct.pack("<HH", 65_535, 65_535)
    restores_background = b"!\xf9\4\x08\0\0\0\0"
    file = b"GIF89a" + size + bytes(3) + restores_background + b"," + bytes(4) + size + b"\0\2\0;"
    monkeypatch.setattr(Image.core, "fill", lambda *arguments: pytest.fail("4 GB would be filled"))
    with pytest.raises(TooLargeError, match="65535x65535"):
        open_upright_rgb(file)

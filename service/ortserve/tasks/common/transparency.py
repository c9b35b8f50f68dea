"""Removes an image's alpha channel."""

from PIL import Image, ImageStat

_SAME_COLOUR = 32  # of 255, in each channel. Lossy formats and nearly black inks stay within it
_FAINT = 1 / 16  # of the highest opacity. Below it, a pixel's colour is mostly rounding error


def without_alpha(image: Image.Image) -> Image.Image:
    """Drops alpha, as transformers' pipeline does, unless the picture is in the alpha channel alone.

    Ink of one colour on a transparent sheet of that colour is drawn on white or black, whichever is further from it.
    """
    image = image.convert("RGBA")
    colours = image.convert("RGB")
    alpha = image.getchannel("A")
    ink = _vanishing_ink(colours, alpha)
    if ink is None:
        return colours
    red, green, blue = ink
    sheet = Image.new("RGB", image.size, "white" if 0.299 * red + 0.587 * green + 0.114 * blue < 128 else "black")
    sheet.paste(colours, mask=alpha)
    return sheet


def _vanishing_ink(colours: Image.Image, alpha: Image.Image) -> list[int] | None:
    ((least, most),) = ImageStat.Stat(alpha).extrema
    if least == most:
        return None
    ink = ImageStat.Stat(colours, alpha.point(lambda opacity: 255 * (opacity > most * _FAINT)))
    if any(high - low > _SAME_COLOUR for low, high in ink.extrema):
        return None
    # The median, since encoders are free to leave anything under some of the transparent pixels.
    sheet = ImageStat.Stat(colours, alpha.point(lambda opacity: 255 * (opacity <= (least + most) / 2)))
    gap = max(abs(first - second) for first, second in zip(ink.median, sheet.median, strict=True))
    return ink.median if gap <= _SAME_COLOUR else None

"""What the loaders of image models share. The recipe that the server will use is checked against the reference's."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ortserve.builder.originals.base import Case, Original, SourceGraph
from ortserve.builder.originals.pretrained import is_timm, location_of, read_config, require_package
from ortserve.builder.sample_media import VARYING_SIZES, as_png, probe_images, sample_images
from ortserve.builder.tasks._timm import timm_recipe
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.errors import InvalidInputError, SourceError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.image import open_upright_rgb
from ortserve.tasks.common.image_recipe import ImageRecipe

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Preprocessing:
    """The image recipe and test images for a model whose graph takes normalised pixels."""

    def __init__(self, source: Source) -> None:
        self._samples = source.samples
        self.images = probe_images(source.samples)
        if is_timm(source):
            require_package("timm", "a timm model", "vision")
            self.processor = None
            self.recipe = timm_recipe(read_config(source))
        else:
            self.processor = open_processor(source)
            self.recipe = recipe_like(self.processor, self.images)
        if not self.recipe.fixed_size:
            self.images = probe_images(source.samples, VARYING_SIZES)

    def graph(self, original: Original) -> SourceGraph:
        rows = [{"pixel_values": self.recipe.apply(image)} for image in self.images]
        spec = GraphSpec(inputs=(InputSpec(name="pixel_values", dtype="float32", shape=self.recipe.shape),))
        evaluation = ({"pixel_values": self.recipe.apply(image)} for image in sample_images(self._samples))
        return SourceGraph(original, spec, rows, evaluation)

    def row_of(self, file: bytes) -> Tensors:
        return {"pixel_values": self.recipe.apply(open_upright_rgb(file))}

    def cases(self, **parameters: Any) -> list[Case]:
        return [Case(as_png(image), parameters) for image in self.images]


def open_processor(source: Source) -> Any:
    # The other backend resizes with torchvision, where that is installed, and gives slightly different pixels.
    location = location_of(source, *_PROCESSOR_FILES)
    if location == source.location and not any((source.path / name).exists() for name in _PROCESSOR_FILES):
        raise SourceError(
            "the folder has no preprocessor_config.json, so it is not known how to prepare its images; save its "
            "processor there with processor.save_pretrained(folder), or set `task: tensor` to send the pixels yourself"
        )
    return AutoImageProcessor.from_pretrained(location, backend="pil", trust_remote_code=source.trust_remote_code)


def opened(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file))


def recipe_like(processor: Any, images: list[Image.Image], may_pad: bool = False) -> ImageRecipe:
    """Finds the recipe that gives the processor's pixels. `may_pad` is for a graph that takes a padding mask."""
    expected = [_pixels(processor, image) for image in images]
    is_picture = all(each.ndim == 3 and len(each) == 3 for each in expected)
    for recipe in _candidate_recipes(processor) if is_picture else ():
        with suppress(InvalidInputError):
            errors = [relative_error(recipe.apply(image), x) for image, x in zip(images, expected, strict=True)]
            if max(errors) <= TOLERANCE["fp32"] and (may_pad or not recipe.pad):
                return recipe
    raise SourceError(
        f"{type(processor).__name__} does more than resize, crop, pad and normalise an RGB image; "
        "serve the model with `task: tensor` and prepare the pixels in the client"
    )


def _pixels(processor: Any, image: Image.Image) -> NDArray[Any]:
    return np.asarray(processor(image, return_tensors="np").get("pixel_values", [0])[0])


def _colours(processor: Any) -> dict[str, Any]:
    """Infers the normalisation from the processor's output for plain colours.

    Its settings are not enough, since some processors add their own offsets or normalise twice.
    """
    plain = (Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "blue"))
    black, white, blue = (_pixels(processor, each).reshape(3, -1).astype(np.float64) for each in plain)
    inside = np.abs(white[0] - black[0]).argmax()  # a pixel that is not padding
    std = 1 / (white - black)[:, inside]
    is_bgr = np.abs(blue - black)[:, inside].argmax() == 0
    return {"scale": 1 / 255, "mean": (-black[:, inside] * std).tolist(), "std": std.tolist(), "bgr": bool(is_bgr)}


def _candidate_recipes(processor: Any) -> Iterator[ImageRecipe]:
    """Processors read `size` in a few different ways; the caller keeps the reading that gives their pixels."""

    def setting(name: str, switch: str) -> Any:
        return getattr(processor, name, None) if getattr(processor, switch, False) else None

    def pair(size: Any) -> tuple[int, int] | None:
        return (size.height, size.width) if size and size.height else None

    size = setting("size", "do_resize")
    crop = pair(setting("crop_size", "do_center_crop"))
    pad = pair(setting("pad_size", "do_pad"))
    readings: list[dict[str, Any]] = [] if size else [{"resize": None}]
    if both := pair(size):
        readings += [{"resize": both}, {"resize": both, "fit": "thumbnail"}]
        readings += [{"first_crop": np.divide(both, crop).tolist(), "resize": both, "crop": None}] if crop else []
    if size and size.max_height:
        readings += [{"resize": (size.max_height, size.max_width), "fit": "within"}]
    if (edge := size and size.shortest_edge) and size.longest_edge:
        readings += [{"resize": edge, "longest": size.longest_edge, "multiple": each} for each in (1, 16)]
    elif edge := edge or (both and both[0]):
        enlarged = int(edge / (getattr(processor, "crop_pct", None) or 224 / 256))
        readings += [{"resize": edge}, {"resize": enlarged, "crop": crop or (edge, edge)}, {"resize": (edge, edge)}]
        readings += [{"resize": edge, "multiple": getattr(processor, "size_divisor", None) or 1, "rounds_up": True}]
    common = {"crop": crop, "pad": pad, "resample": int(processor.resample), **_colours(processor)}
    for reading in readings:
        yield ImageRecipe(**common | reading)

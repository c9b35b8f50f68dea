"""What the loaders of image models share. The recipe that the server will use is checked against the reference's."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ortserve.builder.originals.base import Case, Original, SourceGraph
from ortserve.builder.originals.pretrained import is_timm, location_of, read_config, require_package
from ortserve.builder.sample_media import as_png, probe_images, sample_images
from ortserve.builder.tasks._timm import timm_recipe
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.image import open_upright_rgb
from ortserve.tasks.common.image_recipe import ImageRecipe

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Preprocessing:
    """Of a model that takes images of one size."""

    def __init__(self, source: Source) -> None:
        self._samples = source.samples
        self.images = probe_images(source.samples)
        if is_timm(source):
            require_package("timm", "a timm model", "vision")
            self.processor = None
            self.recipe = timm_recipe(read_config(source))
        else:
            self.processor = open_processor(source)
            self.recipe = recipe_like(self.processor, self.images, one_size=True)

    def graph(self, original: Original) -> SourceGraph:
        rows = [{"pixel_values": self.recipe.apply(image)} for image in self.images]
        spec = GraphSpec(inputs=(InputSpec(name="pixel_values", dtype="float32", shape=rows[0]["pixel_values"].shape),))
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


def recipe_like(processor: Any, images: list[Image.Image], one_size: bool) -> ImageRecipe:
    expected = [processor(image, return_tensors="np")["pixel_values"][0] for image in images]
    for recipe in _candidate_recipes(processor):
        pixels = [recipe.apply(image) for image in images]
        has_size = not one_size or len({each.shape for each in pixels}) == 1
        if has_size and max(map(relative_error, pixels, expected)) <= TOLERANCE["fp32"]:
            return recipe
    raise SourceError(
        f"{type(processor).__name__} does more than resize, crop and normalise an RGB image as this task does; "
        "serve the model with `task: tensor` and prepare the pixels in the client"
    )


def _candidate_recipes(processor: Any) -> Iterator[ImageRecipe]:
    """Processors read `size` in a few different ways; the caller keeps the reading that gives their pixels."""

    def setting(name: str, switch: str, otherwise: Any) -> Any:
        return getattr(processor, name) if getattr(processor, switch, False) else otherwise

    size = setting("size", "do_resize", None)
    crop_size = setting("crop_size", "do_center_crop", None)
    mean = setting("image_mean", "do_normalize", 0)
    std = setting("image_std", "do_normalize", 1)
    if size is None or np.size(mean) not in (1, 3):
        return
    crop = crop_size and (crop_size.height, crop_size.width)
    readings: list[dict[str, Any]] = [{"resize": (size.height, size.width)}] if size.height else []
    if (edge := size.shortest_edge) and size.longest_edge:
        readings += [{"resize": edge, "longest": size.longest_edge, "multiple": each} for each in (1, 16)]
    elif edge:
        enlarged = int(edge / (getattr(processor, "crop_pct", None) or 224 / 256))
        readings += [{"resize": edge}, {"resize": enlarged, "crop": crop or (edge, edge)}, {"resize": (edge, edge)}]
    for reading in readings:
        yield ImageRecipe(
            **{"crop": crop} | reading,
            resample=int(processor.resample),
            scale=setting("rescale_factor", "do_rescale", 1),
            mean=np.broadcast_to(mean, 3).tolist(),
            std=np.broadcast_to(std, 3).tolist(),
        )

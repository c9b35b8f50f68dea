"""Image classifiers. The recipe that the server will use is checked here against transformers' image processor."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ortserve.builder.samples import probe_images, sample_images
from ortserve.builder.sources.onnx_checkpoint import original_of
from ortserve.builder.sources.original import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.sources.pretrained import (
    Checkpoint,
    is_timm,
    labels_of,
    load_pretrained,
    location_of,
    open_pipeline,
    require_package,
)
from ortserve.builder.tasks._timm import open_timm, timm_recipe
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.tasks.common.image import ImageRecipe
from ortserve.tasks.common.labels import Labels, RankingParameters

INFERRED = True


def fits(checkpoint: Checkpoint) -> bool:
    return "ForImageClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    if is_timm(source):
        require_package("timm", "a timm model", "vision")
    model = load_pretrained(transformers.AutoModelForImageClassification, source)
    images, labels = probe_images(source.samples), Labels.model_validate(labels_of(model.config))
    cases = [Case(_as_png(image), {}) for image in images]
    if is_timm(source):
        recipe = timm_recipe(model.config)
        reference = Reference("timm's transform and model", partial(_open_timm, source, labels), cases)
    else:
        # The other backend resizes with torchvision, where that is installed, and gives slightly different pixels.
        processor = AutoImageProcessor.from_pretrained(
            location_of(source, "preprocessor_config.json"), backend="pil", trust_remote_code=source.trust_remote_code
        )
        recipe = _recipe_like(processor, images)
        reference = Reference(
            "transformers' image-classification pipeline", partial(_open_pipeline, source, processor), cases
        )
    rows = [{"pixel_values": recipe.apply(image)} for image in images]
    spec = GraphSpec(inputs=(InputSpec(name="pixel_values", dtype="float32", shape=rows[0]["pixel_values"].shape),))
    evaluation = ({"pixel_values": recipe.apply(image)} for image in sample_images(source.samples))
    graph = SourceGraph(original_of(model, "logits"), spec, rows, evaluation)
    settings = recipe.model_dump() | labels.model_dump()
    return LoadedModel("image-classification", {MAIN_GRAPH: graph}, settings, reference=reference)


def _as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _open_pipeline(source: Source, processor: Any) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("image-classification", source, image_processor=processor)
    return lambda file: pipeline(Image.open(io.BytesIO(file)))


def _open_timm(source: Source, labels: Labels) -> Callable[[bytes], Any]:
    logits_of = open_timm(source)
    return lambda file: labels.rank(logits_of(Image.open(io.BytesIO(file))).numpy(), RankingParameters().top_k)


def _recipe_like(processor: Any, images: list[Image.Image]) -> ImageRecipe:
    expected = [processor(image, return_tensors="np")["pixel_values"][0] for image in images]
    for recipe in _candidate_recipes(processor):
        pixels = [recipe.apply(image) for image in images]
        if max(map(relative_error, pixels, expected)) <= TOLERANCE["fp32"] and len({x.shape for x in pixels}) == 1:
            return recipe
    raise SourceError(
        f"{type(processor).__name__} does more than resize, crop and normalise an RGB image to one size; "
        "serve the model with `task: tensor` and prepare the pixels in the client"
    )


def _candidate_recipes(processor: Any) -> Iterator[ImageRecipe]:
    """Processors read `size` in a few different ways; the caller keeps the reading that gives their pixels."""

    def setting(name: str, switch: str, otherwise: Any) -> Any:
        return getattr(processor, name) if getattr(processor, switch, False) else otherwise

    size, crop_size = setting("size", "do_resize", None), setting("crop_size", "do_center_crop", None)
    mean, std = setting("image_mean", "do_normalize", 0), setting("image_std", "do_normalize", 1)
    if size is None or np.size(mean) not in (1, 3):
        return
    crop = crop_size and (crop_size.height, crop_size.width)
    readings: list[tuple[Any, Any]] = [((size.height, size.width), crop)] if size.height else []
    if edge := size.shortest_edge:
        enlarged = int(edge / (getattr(processor, "crop_pct", None) or 224 / 256))
        readings += [(edge, crop), (enlarged, crop or (edge, edge)), ((edge, edge), crop)]
    for resize, cropped in readings:
        yield ImageRecipe(
            resize=resize,
            crop=cropped,
            resample=int(processor.resample),
            scale=setting("rescale_factor", "do_rescale", 1),
            mean=np.broadcast_to(mean, 3).tolist(),
            std=np.broadcast_to(std, 3).tolist(),
        )

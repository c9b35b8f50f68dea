"""Image classifiers. The recipe that the server will use is checked here against transformers' image processor."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ortserve.builder.samples import probe_images, sample_images
from ortserve.builder.sources.original import LoadedModel, SourceGraph
from ortserve.builder.sources.pretrained import Checkpoint, labels_of, load_pretrained, logits
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.tasks.common.image import ImageRecipe

INFERRED = True


def fits(checkpoint: Checkpoint) -> bool:
    return "ForImageClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    model = load_pretrained(transformers.AutoModelForImageClassification, source)
    processor = AutoImageProcessor.from_pretrained(
        source.location, backend="pil", trust_remote_code=source.trust_remote_code
    )
    images = probe_images(source.samples)
    expected = [processor(image, return_tensors="np")["pixel_values"][0] for image in images]
    for recipe in _candidate_recipes(processor):
        pixels = [recipe.apply(image) for image in images]
        if (
            max(map(relative_error, pixels, expected)) <= TOLERANCE["fp32"]
            and len({each.shape for each in pixels}) == 1
        ):
            break
    else:
        raise ConversionError(
            f"{type(processor).__name__} does more than resize, crop and normalise an RGB image to one size; "
            "serve the model with `task: tensor` and prepare the pixels in the client"
        )
    spec = GraphSpec(inputs=(InputSpec(name="pixel_values", dtype="float32", shape=pixels[0].shape),))
    evaluation = ({"pixel_values": recipe.apply(image)} for image in sample_images(source.samples))
    rows = [{"pixel_values": each} for each in pixels]
    graph = SourceGraph(TorchOriginal(model, logits), spec, rows, evaluation)
    return LoadedModel("image-classification", {MAIN_GRAPH: graph}, recipe.model_dump() | labels_of(model.config))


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

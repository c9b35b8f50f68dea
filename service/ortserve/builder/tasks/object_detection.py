"""Detectors that answer with a fixed number of queries: DETR, YOLOS, RT-DETR and their kin."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from ortserve.builder.originals.base import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, load_pretrained, open_pipeline
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.sample_media import as_png, probe_images, sample_images
from ortserve.builder.tasks._images import open_processor, opened, recipe_like
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec
from ortserve.config.source import Source
from ortserve.tasks.common.image_recipe import ImageRecipe

_SIZES = ((320, 240), (320, 240), (130, 333))  # two of one size, to try batching; and one that is held to `longest`
_MOST_PROBES = 4  # each may take a second, at every start
_MOST_JUDGED = 264  # each takes megabytes in the bundle


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForObjectDetection")


def load(source: Source, folder: Path) -> LoadedModel:
    require_pytorch_weights(source, "object-detection")
    processor = open_processor(source)
    images = probe_images(source.samples, _SIZES)[:_MOST_PROBES]
    recipe = recipe_like(processor, images, one_size=False)
    model = load_pretrained(transformers.AutoModelForObjectDetection, source)
    rows = [{"image": recipe.as_bytes(image)} for image in images]
    spec = GraphSpec(inputs=(InputSpec(name="image", dtype="uint8", shape=(3, *(recipe.fixed_size or (-1, -1)))),))
    evaluation = ({"image": recipe.as_bytes(x)} for x in islice(sample_images(source.samples), _MOST_JUDGED))
    with torch.no_grad():
        most_objects = _most_objects(processor, model(torch.tensor(recipe.apply(images[0]))[None]).logits)
    original = TorchOriginal(model, partial(_objects, recipe=recipe, independent=bool(most_objects)))
    cases = [Case(as_png(image), {"threshold": 0.0}) for image in images[1:]]
    return LoadedModel(
        "object-detection",
        {MAIN_GRAPH: SourceGraph(original, spec, rows, evaluation, unordered=("objects",))},
        recipe.model_dump() | {"labels": labels_of(model.config)["labels"], "most_objects": most_objects},
        reference=Reference(
            "transformers' object-detection pipeline", partial(_open_pipeline, source, processor), cases
        ),
    )


def _most_objects(processor: Any, logits: torch.Tensor) -> int | None:
    """How many the processor keeps if it scores each label with a sigmoid, and None if it takes a softmax."""
    sure = SimpleNamespace(logits=torch.full_like(logits, 9), pred_boxes=torch.zeros(*logits.shape[:2], 4))
    return len(processor.post_process_object_detection(sure, 0.9)[0]["scores"]) or None


def _objects(model: Any, inputs: dict[str, torch.Tensor], recipe: ImageRecipe, independent: bool) -> dict[str, Any]:
    """Normalising here leaves a waiting image a quarter of the size."""
    image = inputs["image"]
    # This fixes the size in the trace, which makes converting several times quicker.
    assert not recipe.fixed_size or tuple(image.shape[2:]) == recipe.fixed_size
    mean, std = torch.tensor([recipe.mean, recipe.std], device=image.device)[..., None, None]
    outputs = model((image.float() * recipe.scale - mean) / std)
    scores = outputs.logits.sigmoid() if independent else outputs.logits.softmax(-1)[..., :-1]
    return {"objects": torch.cat([outputs.pred_boxes, scores], -1)}


def _open_pipeline(source: Source, processor: Any) -> Callable[..., Any]:
    pipeline = open_pipeline("object-detection", source, image_processor=processor)
    return lambda file, threshold: pipeline(opened(file), threshold=threshold)

"""Detectors that answer with a fixed number of queries: DETR, YOLOS, RT-DETR and their kin."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from ortserve.builder.detectors import detector_graph, detector_probes
from ortserve.builder.originals.base import Case, LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, load_pretrained, open_pipeline
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.sample_media import as_png
from ortserve.builder.tasks._images import open_processor, opened, recipe_like
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.tasks.common.image_recipe import ImageRecipe


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForObjectDetection")


def load(source: Source, folder: Path) -> LoadedModel:
    require_pytorch_weights(source, "object-detection")
    processor = open_processor(source)
    images = detector_probes(source)
    recipe = recipe_like(processor, images, may_pad=True)
    model = load_pretrained(transformers.AutoModelForObjectDetection, source)
    with torch.no_grad():
        most_objects = _most_objects(processor, model(torch.tensor(recipe.apply(images[0]))[None]).logits)
    original = TorchOriginal(model, partial(_objects, recipe=recipe, independent=bool(most_objects)))
    cases = [Case(as_png(image), {"threshold": 0.0}) for image in images[1:]]
    return LoadedModel(
        "object-detection",
        {MAIN_GRAPH: detector_graph(original, recipe, source)},
        recipe.model_dump() | {"labels": labels_of(model.config)["labels"], "most_objects": most_objects},
        reference=Reference(
            "transformers' object-detection pipeline", partial(_open_pipeline, source, processor), cases
        ),
    )


def _most_objects(processor: Any, logits: torch.Tensor) -> int | None:
    """How many objects the processor keeps if it scores each label with a sigmoid. None if it uses a softmax."""
    sure = SimpleNamespace(logits=torch.full_like(logits, 9), pred_boxes=torch.zeros(*logits.shape[:2], 4))
    return len(processor.post_process_object_detection(sure, 0.9)[0]["scores"]) or None


def _objects(model: Any, inputs: dict[str, torch.Tensor], recipe: ImageRecipe, independent: bool) -> dict[str, Any]:
    """The graph normalises the image, so that a queued image is uint8, a quarter of the size of floats."""
    image = inputs["image"]
    # This fixes the size in the trace, which makes converting several times quicker.
    assert not recipe.fixed_size or tuple(image.shape[2:]) == recipe.fixed_size
    mean, std = torch.tensor([recipe.mean, recipe.std], device=image.device)[..., None, None]
    pixels = (image[:, :3].float() * recipe.scale - mean) / std
    takes_mask = recipe.pad and "pixel_mask" in inspect.signature(model.forward).parameters
    mask = {"pixel_mask": image[:, 3].long()} if takes_mask else {}
    outputs = model(pixels * image[:, 3:] if recipe.pad else pixels, **mask)
    scores = outputs.logits.sigmoid() if independent else outputs.logits.softmax(-1)[..., :-1]
    return {"objects": torch.cat([outputs.pred_boxes, scores], -1)}


def _open_pipeline(source: Source, processor: Any) -> Callable[..., Any]:
    pipeline = open_pipeline("object-detection", source, image_processor=processor)
    return lambda file, threshold: pipeline(opened(file), threshold=threshold)

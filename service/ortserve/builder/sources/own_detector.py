"""A detector that is called as torchvision's are: it takes a list of images, and returns boxes, labels and scores."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ortserve.builder.detectors import detector_graph, detector_labels, detector_probes
from ortserve.builder.originals.base import Case, LoadedModel, Reference
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.sample_media import as_png
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError
from ortserve.tasks.common.image_recipe import ImageRecipe
from ortserve.tasks.object_detection import CORNERS

_USUAL_OBJECTS = 300  # for a model that does not say how many it may find
_RECIPE = ImageRecipe(  # the model resizes and normalises by itself
    resize=None, resample=Image.Resampling.BILINEAR, crop=None, scale=1 / 255, mean=(0, 0, 0), std=(1, 1, 1)
)


def own_detector(model: nn.Module, source: Source) -> LoadedModel:
    if not (classes := _class_count(model) or len(source.labels or ())):
        raise ConfigError("it is not known how many classes the detector has; name them as `labels` in model.yaml")
    labels = detector_labels(source, list(map(str, range(classes))), "; class 0 is usually the background")
    most = max(getattr(each, "detections_per_img", 0) for each in model.modules()) or _USUAL_OBJECTS
    original = TorchOriginal(model, partial(_objects, classes=classes, most=most))
    cases = [Case(as_png(image), {"threshold": 0.0}) for image in detector_probes(source)[1:]]
    return LoadedModel(
        DETECTS_OBJECTS,
        # The model pads a batch, which moves boxes.
        {MAIN_GRAPH: detector_graph(original, _RECIPE, source, fixed_batch=1)},
        _RECIPE.model_dump() | {"labels": labels, "most_objects": None, "clips": True},
        reference=Reference("the detector's own call", partial(_open_reference, model, labels, most), cases),
    )


def _class_count(model: nn.Module) -> int | None:
    """Reads the number of classes from the head of a Faster R-CNN or its kin, a RetinaNet, an FCOS or an SSD."""
    for name, module in model.named_modules():
        if name.endswith("box_predictor.cls_score"):
            return len(module.state_dict()["weight"])
        if name.endswith("head.classification_head"):
            return getattr(module, "num_classes", None) or getattr(module, "num_columns", None)
    return None


def _found(model: Any, pixels: torch.Tensor, most: int) -> tuple[torch.Tensor, ...]:
    """The boxes, labels and scores of one image, best first."""
    result = model([pixels.to(next(model.parameters(), pixels.float()).dtype) / 255])
    result = result[1] if isinstance(result, tuple) else result  # a scripted one also returns its losses
    if not (isinstance(result, list) and isinstance(result[0], dict) and {"boxes", "labels", "scores"} <= {*result[0]}):
        raise SourceError(f"the task {DETECTS_OBJECTS} needs a list of dicts with boxes, labels and scores")
    best = result[0]["scores"].argsort(descending=True, stable=True)[:most]
    return tuple(result[0][key][best] for key in ("boxes", "labels", "scores"))


def _objects(model: Any, inputs: dict[str, torch.Tensor], classes: int, most: int) -> dict[str, torch.Tensor]:
    (pixels,) = inputs["image"]
    boxes, labels, scores = _found(model, pixels, most)
    starts, ends = (boxes.float().reshape(-1, 2, 2) / boxes.new_tensor(pixels.shape[:0:-1]).float()).unbind(1)
    by_label = nn.functional.one_hot(labels, classes) * scores.float()[:, None]
    objects = torch.cat([(starts + ends) / 2, ends - starts, by_label], 1)
    return {"objects": nn.functional.pad(objects, (0, 0, 0, most - objects.shape[0]))[None]}


def _open_reference(model: Any, labels: list[str], most: int) -> Callable[..., Any]:
    @torch.no_grad()
    def predict(file: bytes, threshold: float) -> list[dict[str, Any]]:
        pixels = torch.tensor(np.array(Image.open(io.BytesIO(file)))).permute(2, 0, 1)
        return [
            {"label": labels[label], "score": score, "box": dict(zip(CORNERS, map(round, box), strict=True))}
            for box, label, score in zip(*(each.tolist() for each in _found(model, pixels, most)), strict=True)
            if score > threshold
        ]

    return predict

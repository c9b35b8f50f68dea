"""Labelled boxes, in the upright image's pixels.

Images are never padded to each other's size, since that would change a model's boxes. Only equal sizes share a batch.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import DIFFERENT, SAME, Agreement, OutputPairs, difference
from ortserve.tasks.common.base import Capability, Encoded, Parameters, View
from ortserve.tasks.common.image import open_input
from ortserve.tasks.common.image_task import ImageTask
from ortserve.tasks.common.scoring import Scoring
from ortserve.tasks.common.signature import Signature, column

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_USUAL = 0.5  # the default threshold
_SURE = 0.6  # a score clearly above the usual threshold
_DOUBTFUL = 0.4  # a score clearly below it
_SAME_BOX = 0.8  # intersection over union


class DetectionParameters(Parameters):
    threshold: float = Field(_USUAL, ge=0, le=1, description="Only objects with a higher score are returned.")


class ObjectDetection(ImageTask[DetectionParameters]):
    """The graph takes bytes, and gives `objects`: for each query a centre and size, and then each label's score."""

    parameters = DetectionParameters
    view = View(form="image", result="boxes")
    capabilities = frozenset({Capability.DETECT})
    signature = Signature((column("image"),), (column("objects"),), takes="file")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._labels = interface.settings["labels"]
        self._most_objects = interface.settings["most_objects"]
        self._clips = interface.settings.get("clips")  # transformers lets a box reach beyond the image
        self._nms = interface.settings.get("nms")

    def encode(self, value: Any, parameters: DetectionParameters) -> Encoded:
        image = open_input(value, self.limits)
        return Encoded(
            [{self.input_name: self.recipe.as_bytes(image)}], notes=(image.size, self.recipe.letterbox(image))
        )

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: DetectionParameters) -> Any:
        objects = outputs[0]["objects"]
        if self._nms:
            objects = _distinct(objects[objects[:, 4:].max(1) > parameters.threshold], **self._nms)
        size, letterbox = encoded.notes
        boxes = letterbox.in_original(_corners(objects)) if letterbox else _corners(objects) * np.float32(size * 2)
        boxes = (boxes.clip(0, size * 2).round() if self._clips else boxes).astype(int)
        scores = objects[:, 4:]
        if self._most_objects:  # each label has a score of its own, so one box may get several
            best = np.argsort(-scores, None, "stable")[: self._most_objects]
            queries, labels = np.unravel_index(best, scores.shape)
        else:
            queries = np.arange(len(scores))
            labels = scores.argmax(1)
        return [
            {
                "label": self._labels[label],
                "score": float(scores[query, label]),
                "box": dict(zip(CORNERS, boxes[query].tolist(), strict=True)),
            }
            for query, label in zip(queries, labels, strict=True)
            if scores[query, label] > parameters.threshold
        ]

    def difference(self, ours: Any, theirs: Any) -> str | None:
        """Near ties may come in either order, and a corner may be rounded down to either of two pixels."""
        our_scores, their_scores = (sorted(each["score"] for each in side) for side in (ours, theirs))
        if problem := difference(our_scores, their_scores, "the score"):
            return problem
        lowest = min((each["score"] for each in ours), default=0)
        for found in ours:
            at_the_cut = self._most_objects and not difference(found["score"], lowest)
            if not (at_the_cut or any(_is_same_object(found, other) for other in theirs)):
                return f"the prediction has {found}, which the reference's lacks"
        return None

    def similarity(self, ours: Any, theirs: Any) -> float:
        """The same if each has every object that the other is sure of."""
        return SAME if _has_all_sure(ours, theirs) and _has_all_sure(theirs, ours) else DIFFERENT

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        """An image counts if each run finds every object that the other is sure of."""
        return Agreement([_finds_all(*pair) and _finds_all(*pair[::-1]) for pair in pairs])

    @staticmethod
    def scoring(interface: Interface) -> Scoring:
        """Queries may swap places, so each label's scores are compared in order of size."""
        return Scoring(
            lambda objects: np.sort(objects[:, 4:], 0), lambda objects: float(np.abs(objects[:, 4:] - _USUAL).min())
        )


def _corners(objects: NDArray[Any]) -> NDArray[Any]:
    return np.hstack([objects[:, :2] - objects[:, 2:4] / 2, objects[:, :2] + objects[:, 2:4] / 2])


def _distinct(objects: NDArray[Any], overlap: float, most: int) -> NDArray[Any]:
    """Non-maximum suppression, within each label. The best come first."""
    objects = objects[np.argsort(-objects[:, 4:].max(1), kind="stable")]
    boxes = _corners(objects)
    labels = objects[:, 4:].argmax(1)
    left = np.arange(len(objects))
    kept: list[int] = []
    while len(left) and len(kept) < most:
        kept.append(best := left[0])
        left = left[1:]
        left = left[(labels[left] != labels[best]) | ~_overlap(boxes[left], boxes[best], overlap)]
    return objects[kept]


def _is_same_object(first: dict[str, Any], second: dict[str, Any]) -> bool:
    is_near = all(abs(first["box"][corner] - second["box"][corner]) <= 1 for corner in CORNERS)
    return is_near and first["label"] == second["label"] and not difference(first["score"], second["score"])


def _overlap(boxes: NDArray[Any], box: NDArray[Any], least: float = _SAME_BOX) -> NDArray[np.bool_]:
    """Which of `boxes` have an intersection over union of at least `least` with `box`. Each is four coordinates."""
    shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    return np.asarray(shared >= least * union)


def _has_all_sure(found: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> bool:
    def boxes(objects: list[dict[str, Any]], label: str) -> NDArray[Any]:
        return np.array([list(each["box"].values()) for each in objects if each["label"] == label]).reshape(-1, 4)

    sure = [each for each in wanted if each["score"] > _SURE]
    return all(_overlap(boxes(found, each["label"]), boxes([each], each["label"])[0]).any() for each in sure)


def _finds_all(finder: NDArray[Any], other: NDArray[Any]) -> bool:
    found = _corners(finder)
    wanted = _corners(other)
    for query, label in np.argwhere(other[:, 4:] > _SURE):
        if not (_overlap(found, wanted[query]) & (finder[:, 4 + label] > _DOUBTFUL)).any():
            return False
    return bool(np.isfinite(finder).all())


TASK = ObjectDetection

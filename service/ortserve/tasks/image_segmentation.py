"""A mask for each label that is in an image. Every pixel of the upright image has one label."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import DIFFERENT, SAME, Agreement, OutputPairs
from ortserve.tasks.common.base import Capability, Encoded, Parameters, View
from ortserve.tasks.common.bilinear import Taps
from ortserve.tasks.common.image import open_input
from ortserve.tasks.common.image_task import ImageTask
from ortserve.tasks.common.pillow_internals import pixel_limit
from ortserve.tasks.common.scoring import Scoring, sigmoid, softmax
from ortserve.tasks.common.signature import Signature, column

_SAME_PIXELS = 0.99  # the share that keep their label, in what counts as the same answer
_SAME_BUT_FOR_ROUNDING = 0.999


class ImageSegmentation(ImageTask[Parameters]):
    """The graph gives each label's scores, at any size. If it gives one map, that is for the second of two labels."""

    view = View(form="image", result="masks")
    capabilities = frozenset({Capability.SEGMENT})
    signature = Signature((column("image"),), (column("segments"),), takes="file")

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._labels = interface.settings["labels"]
        self._output = interface.settings["output"]
        self._threshold = interface.settings.get("threshold")

    def encode(self, value: Any, parameters: Parameters) -> Encoded:
        image = open_input(value, self.limits)
        return Encoded([self.row_of(image)], notes=(image.height, image.width))

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Parameters) -> Any:
        scores = outputs[0][self._output]
        if self._threshold is not None:
            scores = np.concatenate([np.full_like(scores, self._threshold), scores])
        return segments(best_labels(scores, *encoded.notes), self._labels)

    def difference(self, ours: Any, theirs: Any) -> str | None:
        share = _share_of_same_pixels(ours, theirs)
        return f"{1 - share:.2%} of the pixels have another label" if share < _SAME_BUT_FOR_ROUNDING else None

    def similarity(self, ours: Any, theirs: Any) -> float:
        return SAME if _share_of_same_pixels(ours, theirs) >= _SAME_PIXELS else DIFFERENT

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        def decisions(scores: NDArray[Any]) -> NDArray[Any]:
            is_probability = scores.min() >= 0 and scores.max() <= 1
            return np.asarray(scores.argmax(0) if len(scores) > 1 else scores > is_probability / 2)

        return Agreement(
            [bool(np.isfinite(x).all() and np.mean(decisions(x) == decisions(y)) >= _SAME_PIXELS) for x, y in pairs]
        )

    @staticmethod
    def scoring(interface: Interface) -> Scoring:
        """The margin is infinite, so there is no second pass: every image has close calls along each edge."""
        return Scoring(lambda scores: softmax(scores.T) if len(scores) > 1 else sigmoid(scores), lambda _: math.inf)


def best_labels(scores: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """The label with the highest score at each pixel, once the scores have been resized.

    Resizing them all would take gigabytes. So it goes strip by strip, and only with the labels that can win there.
    """
    down = Taps.between(scores.shape[1], height)
    across = Taps.between(scores.shape[2], width)
    labels = np.zeros((height, width), np.min_scalar_type(len(scores)))
    starts = np.flatnonzero(np.diff(down.lower, prepend=-1))
    for start, end in zip(starts, [*starts[1:], height], strict=True):
        edges = scores[:, [down.lower[start], down.upper[start]]]
        corners = np.concatenate([edges, np.concatenate([edges[..., 1:], edges[..., -1:]], 2)], 1)
        contenders = np.flatnonzero((corners.max(1) >= corners.min(1).max(0)).any(1))
        share = down.share[start:end, None]
        best = np.full((end - start, width), -np.inf, np.float32)
        for label, (above, below) in zip(contenders, across.along(2, edges[contenders]), strict=True):
            resized = above * (1 - share) + below * share
            np.putmask(labels[start:end], resized > best, label)
            np.maximum(best, resized, out=best)
    return labels


def segments(numbers: NDArray[Any], labels: list[str]) -> list[dict[str, str]]:
    return [{"label": labels[number], "mask": as_mask(numbers == number)} for number in np.unique(numbers)]


def as_mask(inside: NDArray[np.bool_]) -> str:
    Image.fromarray(inside * np.uint8(255)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()


def _share_of_same_pixels(ours: Any, theirs: Any) -> float:
    def opened(segment: dict[str, str]) -> NDArray[Any]:
        with pixel_limit(math.inf):
            return np.asarray(Image.open(io.BytesIO(base64.b64decode(segment["mask"]))))

    pairs = ((opened(one), opened(other)) for one in ours for other in theirs if one["label"] == other["label"])
    return float(sum(np.count_nonzero(one & other) / one.size for one, other in pairs if one.shape == other.shape))


TASK = ImageSegmentation

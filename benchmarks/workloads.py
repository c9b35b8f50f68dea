"""The models, their inputs, and PyTorch's answers for them."""

import base64
import io
import json
import random
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers.pipeline import Pipeline
from ortserve.tasks.common.image import is_image, open_upright_rgb

MODELS = {
    "sentiment": ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "embeddings": ("embedding", "sentence-transformers/all-MiniLM-L6-v2"),
    "images": ("image-classification", "microsoft/resnet-50"),
}
_PHOTO_EDGE = 640


@dataclass
class Workload:
    name: str
    inputs: list[str]  # texts, or images in base64

    def __post_init__(self):
        self.task, self.hub_id = MODELS[self.name]

    @cached_property
    def _reference(self):
        pipeline = Pipeline(self.task, self.hub_id)
        counted = self.inputs[:: 1 + len(self.inputs) // 200]  # counting is slow
        with FlopCounterMode(display=False) as counter:
            for each in counted:
                pipeline([each])
        return [pipeline([each])[0] for each in self.inputs], counter.get_total_flops() / len(counted)

    @property
    def flops_per_input(self) -> float:
        return self._reference[1]

    def check(self, server: str, predictions: dict[int, list], exact: bool) -> None:
        """Ends the benchmark on wrong answers. INT8 gets a little more than its budget, for a small sample's sake."""
        pairs, agreement = self._pairs(predictions), self.agreement(predictions)
        if self.task == "embedding":
            right = min(np.dot(*pair) for pair in pairs) > 0.9999 if exact else agreement > 0.99
        elif exact:
            right = agreement == 1 and all(abs(ours[0]["score"] - theirs[0]["score"]) < 1e-3 for ours, theirs in pairs)
        else:
            right = agreement > 0.97
        if not right:
            sys.exit(f"{server} does not give PyTorch's answers on {self.name}, as in {json.dumps(pairs[0])[:300]}")

    def agreement(self, predictions: dict[int, list]) -> float:
        """With PyTorch: the mean cosine of vectors, or the share of inputs with the same top label."""
        pairs = self._pairs(predictions)
        if self.task == "embedding":
            return float(np.mean([np.dot(*pair) for pair in pairs]))
        return float(np.mean([ours[0]["label"] == theirs[0]["label"] for ours, theirs in pairs]))

    def _pairs(self, predictions: dict[int, list]) -> list[tuple[list, list]]:
        return [(prediction, self._reference[0][index]) for index, prediction in predictions.items()]


def read_texts(file: Path | None) -> list[str]:
    content = (file or files("ortserve.builder") / "texts.txt").read_text("utf-8-sig")
    return [line for line in content.split("\n") if line.strip()]


def read_photos(folder: Path | None) -> list[Image.Image]:
    if folder is None:
        return [Image.fromarray(pixels) for pixels in load_sample_images().images]
    contents = [file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()]
    return [open_upright_rgb(data) for data in contents if is_image(data)]


def as_jpeg(photo: Image.Image) -> bytes:
    file, scale = io.BytesIO(), _PHOTO_EDGE / max(photo.size)
    photo.resize([round(edge * scale) for edge in photo.size]).save(file, "JPEG", quality=90)
    return file.getvalue()


def image_inputs(photos: list[Image.Image]) -> list[str]:
    return [base64.b64encode(as_jpeg(photo)).decode() for photo in photos]


def crops(photos: list[Image.Image], count: int) -> list[Image.Image]:
    """Enough different images for `precision: auto` to judge INT8 on."""
    generator, result = random.Random(0), []
    for number in range(count):
        photo, share = photos[number % len(photos)], generator.uniform(0.6, 1)
        left, top = (generator.uniform(0, 1 - share) * edge for edge in photo.size)
        result.append(photo.crop((left, top, left + share * photo.width, top + share * photo.height)))
    return result

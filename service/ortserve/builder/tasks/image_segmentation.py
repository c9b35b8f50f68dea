"""Semantic segmentation models of transformers: SegFormer, UperNet, BEiT, DPT and their kin."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import original_of
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, load_pretrained, open_pipeline
from ortserve.builder.tasks._images import Preprocessing, opened
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.tasks.image_segmentation import as_mask


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith("ForSemanticSegmentation")


def load(source: Source, folder: Path) -> LoadedModel:
    images = Preprocessing(source)
    model = load_pretrained(transformers.AutoModelForSemanticSegmentation, source)
    labels = labels_of(model.config)["labels"]
    settings = images.recipe.model_dump() | {"labels": labels, "output": "logits"}
    name = "transformers' image-segmentation pipeline"
    reference = Reference(name, partial(_open_pipeline, source, images.processor), images.cases())
    is_binary = len(labels) == 1  # it is trained with a sigmoid, and the pipeline would give every pixel its label
    return LoadedModel(
        "image-segmentation",
        {MAIN_GRAPH: images.graph(original_of(model, "logits"))},
        settings | ({"labels": ["background", *labels], "threshold": 0} if is_binary else {}),
        reference=None if is_binary else reference,
    )


def _open_pipeline(source: Source, processor: Any) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("image-segmentation", source, image_processor=processor)
    return lambda file: [
        {"label": each["label"], "mask": as_mask(np.asarray(each["mask"]) > 0)}
        for each in pipeline(opened(file), subtask="semantic")
    ]

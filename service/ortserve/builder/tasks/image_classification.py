"""Image classifiers of transformers and timm."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.labelled_samples import in_class_folders
from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import original_of
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, load_pretrained, open_pipeline
from ortserve.builder.tasks._images import Preprocessing, opened
from ortserve.builder.tasks._timm import open_timm
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import ConfigError
from ortserve.tasks.common.labels import LabelParameters, Labels


def fits(checkpoint: Checkpoint) -> bool:
    return "ForImageClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    images = Preprocessing(source)
    model = load_pretrained(transformers.AutoModelForImageClassification, source)
    labels = Labels.model_validate(labels_of(model.config))
    if source.labels and len(source.labels) != len(labels.labels):
        raise ConfigError(f"labels: there are {len(source.labels)}, but the model gives {len(labels.labels)} scores")
    labels.labels = list(source.labels or labels.labels)
    if images.processor:
        name = "transformers' image-classification pipeline"
        open_reference = partial(_open_pipeline, images.processor)
    else:
        name = "timm's transform and model"
        open_reference = partial(_open_timm)
    return LoadedModel(
        "image-classification",
        {MAIN_GRAPH: images.graph(original_of(model, "logits"))},
        images.recipe.model_dump() | labels.model_dump(),
        reference=Reference(name, partial(open_reference, source, labels), images.cases()),
        labelled=in_class_folders(source.samples, labels.labels, images.row_of),
    )


def _open_pipeline(processor: Any, source: Source, labels: Labels) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("image-classification", source, image_processor=processor)
    if source.labels:
        pipeline.model.config.id2label = dict(enumerate(source.labels))
    return lambda file: pipeline(opened(file))


def _open_timm(source: Source, labels: Labels) -> Callable[[bytes], Any]:
    logits_of = open_timm(source, with_head=True)
    return lambda file: labels.rank(logits_of(file), LabelParameters())

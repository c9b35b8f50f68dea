"""Classifiers of sound, such as keyword spotters on wav2vec 2.0."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.labelled_samples import in_class_folders
from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, open_pipeline
from ortserve.builder.tasks._audio import WINDOW_S, AudioModel, samples_of
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.tasks.common.labels import RankingParameters


def fits(checkpoint: Checkpoint) -> bool:
    is_classifier = checkpoint.architecture.endswith(("ForSequenceClassification", "ForAudioClassification"))
    return is_classifier and checkpoint.reads == "audio"


def load(source: Source, folder: Path) -> LoadedModel:
    audio = AudioModel(transformers.AutoModelForAudioClassification, source, "audio-classification")
    name = "transformers' audio-classification pipeline"
    labels = labels_of(audio.model.config)
    return LoadedModel(
        "audio-classification",
        {MAIN_GRAPH: audio.graph()},
        audio.recipe.model_dump() | labels,
        reference=Reference(name, partial(_open_pipeline, source), audio.cases(longest_s=WINDOW_S)),
        labelled=in_class_folders(source.samples, labels["labels"], audio.row_of),
    )


def _open_pipeline(source: Source) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("audio-classification", source)
    return lambda file: pipeline(samples_of(file), top_k=RankingParameters().top_k)

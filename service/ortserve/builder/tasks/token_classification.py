"""Token classifiers, such as named-entity models."""

from pathlib import Path

import transformers

from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import (
    Checkpoint,
    labels_of,
    logits,
)
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source

INFERRED = True


def fits(checkpoint: Checkpoint) -> bool:
    return "ForTokenClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForTokenClassification, source, folder)
    original, labels = TorchOriginal(text.model, logits), labels_of(text.model.config)
    probes = [*probe_texts(source.samples), text.too_long()]
    return text.loaded("token-classification", original, labels, probes, evaluation_texts(source.samples))

"""Text classifiers and cross-encoders."""

from pathlib import Path
from typing import Any

import numpy as np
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
    return "ForSequenceClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForSequenceClassification, source, folder)
    config = text.model.config
    probes: list[Any] = probe_texts(source.samples)
    pair = {"text": probes[0], "text_pair": probes[1]}
    # A model with one segment embedding cannot take the pairs that its tokenizer makes.
    if text.tokenize(pair).get("token_type_ids", np.zeros(1)).max() < (getattr(config, "type_vocab_size", 0) or 2):
        probes.append(pair)
    inputs: list[Any] = evaluation_texts(source.samples)
    if pair in probes and config.num_labels == 1:  # most likely a reranker, which is only ever given pairs
        related = [" ".join(each.split()[::2]) for each in inputs]
        inputs = [{"text": related[index - index % 2], "text_pair": each} for index, each in enumerate(inputs)]
    original = TorchOriginal(text.model, logits)
    return text.loaded("text-classification", original, labels_of(config), [*probes, text.too_long()], inputs)

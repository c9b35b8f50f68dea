"""Extractive question-answering models."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ortserve.builder.samples import evaluation_questions, probe_texts
from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import (
    Checkpoint,
)
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source
from ortserve.errors import SourceError

INFERRED = True
_WINDOW = 384  # tokens. SQuAD models are tuned at this length, and miss answers that lie further into a row


def fits(checkpoint: Checkpoint) -> bool:
    return "ForQuestionAnswering" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForQuestionAnswering, source, folder)
    if text.tokenizer.padding_side == "left":
        raise SourceError("this model expects the context before the question, which is not supported")
    text.tokenizer.truncation_side = "right"  # which gives the first window
    text.limit = min(text.limit, _WINDOW)

    def tokenize(asked: dict[str, str]) -> Any:
        return text.tokenizer(*asked.values(), truncation="only_second", max_length=text.limit, return_tensors="np")

    probes = [{"question": "What was it?", "context": each} for each in (*probe_texts(None), text.too_long())]
    original = TorchOriginal(text.model, _spans)
    return text.loaded("question-answering", original, {}, probes, evaluation_questions(source.samples), tokenize)


def _spans(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    outputs = model(**inputs, return_dict=True)
    return {"start_logits": outputs.start_logits, "end_logits": outputs.end_logits}

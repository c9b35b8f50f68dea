"""Extractive question-answering models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import original_of
from ortserve.builder.originals.pretrained import Checkpoint
from ortserve.builder.samples import evaluation_questions, probe_texts
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.words import whole_characters, words_of_tokens
from ortserve.tasks.question_answering import LONGEST_ANSWER, OVERLAP, SPANS_PER_WINDOW

_WINDOW = 384  # tokens. SQuAD models are tuned at this length, and miss answers that lie further into a row


def fits(checkpoint: Checkpoint) -> bool:
    return "ForQuestionAnswering" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForQuestionAnswering, source, folder)
    if text.tokenizer.padding_side == "left":
        raise SourceError("this model expects the context before the question, which is not supported")
    text.tokenizer.truncation_side = "right"  # which gives the first window
    text.limit = source.max_length or min(text.limit, _WINDOW)

    def tokenize(asked: dict[str, str]) -> Any:
        return text.tokenizer(*asked.values(), truncation="only_second", max_length=text.limit, return_tensors="np")

    probes = [{"question": "Who?", "context": each} for each in (*probe_texts(None), text.longest_text())]
    name = "transformers' tokenizer and model, with each window scored as by its 4.57 pipeline"
    return text.loaded(
        "question-answering",
        original_of(text.model, "start_logits", "end_logits"),
        {"cls_id": text.tokenizer.cls_token_id},
        probes,
        evaluation_questions(source.samples),
        Reference(name, partial(_open_reference, source, folder, text.limit), text.cases(probes)),
        tokenize,
    )


def _open_reference(source: Source, folder: Path, limit: int) -> Callable[[dict[str, str]], Any]:
    """transformers 5 has no pipeline for this task. Here its tokenizer makes the windows, and every span is scored."""
    text = TextModel.from_pretrained(transformers.AutoModelForQuestionAnswering, source, folder)
    text.tokenizer.truncation_side = "right"
    windowing = {"truncation": "only_second", "max_length": limit, "stride": min(OVERLAP, limit // 2)}

    def predict(asked: dict[str, str]) -> dict[str, Any]:
        context = asked["context"]
        whole = text.tokenizer(*asked.values())
        positions = [index for index, owner in enumerate(whole.sequence_ids()) if owner == 1]
        words = words_of_tokens(context, whole.encodings[0], positions)
        windows = text.tokenizer(*asked.values(), **windowing, return_overflowing_tokens=True)
        best: list[dict[str, Any]] = []  # of each window
        seen = 0
        for number in range(len(windows["input_ids"])):
            inside = [index for index, owner in enumerate(windows.sequence_ids(number)) if owner == 1]
            inputs = {name: torch.tensor([windows[name][number]]) for name in text.tokenizer.model_input_names}
            answers: dict[str, dict[str, Any]] = {}
            for score, first, last in _scored_spans(text, inputs, inside):
                start, end = whole_characters(context, words[seen + first].start, words[seen + last].end)
                found = {"answer": context[start:end], "score": 0.0, "start": start, "end": end}
                answers.setdefault(context[start:end].lower(), found)["score"] += score
            best.append(max(answers.values(), key=lambda answer: answer["score"]))
            seen += len(inside) - min(OVERLAP, limit // 2)
        return max(best, key=lambda answer: answer["score"])

    return predict


def _scored_spans(text: TextModel, inputs: dict[str, torch.Tensor], inside: list[int]) -> list[tuple[float, int, int]]:
    cls = [index for index, token in enumerate(inputs["input_ids"][0].tolist()) if token == text.tokenizer.cls_token_id]
    with torch.no_grad():
        outputs = text.model(**inputs, return_dict=True)
    starts, ends = (
        outputs[name][0, inside + cls].double().softmax(0).tolist() for name in ("start_logits", "end_logits")
    )
    spans = [
        (starts[first] * ends[last], first, last)
        for first in range(len(inside))
        for last in range(first, min(first + LONGEST_ANSWER, len(inside)))
    ]
    return sorted(spans, key=lambda span: -span[0])[:SPANS_PER_WINDOW]

"""Predictions computed without ortserve."""

import pytest
import torch


def answer_in_pytorch(model, tokenizer, question, context):
    """As transformers 4.57's pipeline scores each window, for a BERT."""
    limit = min(model.config.max_position_embeddings, tokenizer.model_max_length, 384)
    windows = tokenizer(
        question, context, truncation="only_second", max_length=limit, stride=128, return_overflowing_tokens=True
    )
    whole, candidates = tokenizer(context), []
    for number, window in enumerate(windows.encodings):
        inside = [index for index, owner in enumerate(window.sequence_ids) if owner == 1]
        inputs = {name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names}
        with torch.no_grad():
            starts, ends = (logits[0, [*inside, 0]].softmax(0).tolist() for logits in model(**inputs).values())
        spans = [(starts[a] * ends[b], a, b) for a in range(len(inside)) for b in range(a, min(a + 15, len(inside)))]
        answers = {}
        for score, first, last in sorted(spans, reverse=True)[:12]:
            start = whole.word_to_chars(window.word_ids[inside[first]]).start
            end = whole.word_to_chars(window.word_ids[inside[last]]).end
            found = {"answer": context[start:end], "score": 0, "start": start, "end": end}
            answers.setdefault(context[start:end].lower(), found)["score"] += score
        candidates += answers.values()
    best = max(candidates, key=lambda answer: answer["score"])
    return best | {"score": pytest.approx(best["score"], abs=1e-4)}


def entities_by_transformers(pipeline, text):
    return [
        {
            "label": each["entity_group"],
            "word": text[each["start"] : each["end"]],
            "score": pytest.approx(float(each["score"]), abs=1e-4),
            "start": each["start"],
            "end": each["end"],
        }
        for each in (pipeline(text) if text else [])
    ]


def as_ours(prediction):
    if isinstance(prediction, list):
        return list(map(as_ours, prediction))
    return {key: prediction[key] for key in ("token_str", "sequence")} | {
        "score": pytest.approx(prediction["score"], abs=1e-5)
    }

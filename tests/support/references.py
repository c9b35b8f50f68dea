"""Predictions computed without ortserve."""

import pytest
import torch


def answer_in_pytorch(model, tokenizer, question, context):
    limit = min(model.config.max_position_embeddings, tokenizer.model_max_length, 384)
    asked = tokenizer(question)["input_ids"]
    tokens = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)
    size, first, candidates = limit - len(asked) - 1, 0, []
    while True:
        ids, offsets = (tokens[key][first : first + size] for key in ("input_ids", "offset_mapping"))
        inputs = {"input_ids": torch.tensor([[*asked, *ids, tokenizer.sep_token_id]])}
        if getattr(model.config, "type_vocab_size", 0):
            inputs["token_type_ids"] = torch.tensor([[0] * len(asked) + [1] * (len(ids) + 1)])
        with torch.no_grad():
            starts, ends = (logits[0, len(asked) : -1].softmax(0).tolist() for logits in model(**inputs).values())
        candidates += [
            (starts[start] * ends[end], offsets[start][0], offsets[end][1])
            for start in range(len(ids))
            for end in range(start, min(start + 15, len(ids)))
        ]
        if first + size >= len(tokens["input_ids"]):
            break
        first += size - 128
    score, start, end = max(candidates)
    return {"answer": context[start:end], "score": pytest.approx(score, abs=1e-4), "start": start, "end": end}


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

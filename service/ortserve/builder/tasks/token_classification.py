"""Token classifiers, such as named-entity models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import original_of
from ortserve.builder.originals.pretrained import Checkpoint, labels_of, open_pipeline
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source
from ortserve.tasks.common.words import whole_characters, words_of_tokens


def fits(checkpoint: Checkpoint) -> bool:
    return "ForTokenClassification" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForTokenClassification, source, folder)
    text.tokenizer.truncation_side = "right"  # which gives the first window
    probes = [*probe_texts(source.samples), text.text_of(text.checked_length)]
    fitting = [each for each in probes if len(text.tokenizer(each)["input_ids"]) <= text.limit]
    name = "transformers' token-classification pipeline"
    reference = Reference(name, partial(_open_pipeline, source, text), text.cases(fitting))
    original = original_of(text.model, "logits")
    labels = labels_of(text.model.config)
    return text.loaded("token-classification", original, labels, probes, evaluation_texts(source.samples), reference)


def _open_pipeline(source: Source, text: TextModel) -> Callable[[str], Any]:
    """The pipeline labels the tokens and groups the words. Only the split into words is ortserve's: see the task."""
    pipeline = open_pipeline("token-classification", source, tokenizer=text.tokenizer)

    def predict(value: str) -> list[dict[str, Any]]:
        tokens = pipeline(value, aggregation_strategy="none", ignore_labels=[])
        encoding = pipeline.tokenizer(value).encodings[0]
        words = words_of_tokens(value, encoding, [token["index"] for token in tokens])
        first_tokens = [
            tokens[index] | {"start": word.start, "end": word.end}
            for index, word in enumerate(words)
            if word.first_token == index
        ]
        entities = []
        for group in pipeline.group_entities(first_tokens):
            start, end = whole_characters(value, group["start"], group["end"])
            if group["entity_group"] != "O" and start < end:
                found = {"label": group["entity_group"], "word": value[start:end], "score": float(group["score"])}
                entities.append(found | {"start": start, "end": end})
        return entities

    return predict

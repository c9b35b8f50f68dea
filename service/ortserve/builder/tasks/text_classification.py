"""Text classifiers and cross-encoders."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.builder.labelled_samples import label_numbers
from ortserve.builder.originals.base import Case, LabelledRows, LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import original_of
from ortserve.builder.originals.pretrained import Checkpoint, describe_checkpoint, labels_of, open_pipeline, read_json
from ortserve.builder.samples import evaluation_texts, labelled_texts, probe_texts
from ortserve.builder.tasks._saved_model import SavedModel
from ortserve.builder.tasks._sentence_transformers import SentenceModel
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks import load_task
from ortserve.tasks.common.labels import Labels


def fits(checkpoint: Checkpoint) -> bool:
    is_classifier = "ForSequenceClassification" in checkpoint.architecture and checkpoint.reads == "text"
    return is_classifier or checkpoint.saved_as == "CrossEncoder"


def load(source: Source, folder: Path) -> LoadedModel:
    checkpoint = describe_checkpoint(source)
    # sentence-transformers takes a language model for a reranker that answers "yes" or "no".
    if not checkpoint.is_onnx and (
        checkpoint.saved_as == "CrossEncoder" or checkpoint.architecture.endswith("ForCausalLM")
    ):
        return _load_cross_encoder(source, folder)
    text = TextModel.from_pretrained(transformers.AutoModelForSequenceClassification, source, folder)
    stored = read_json(source.path / "config_sentence_transformers.json") if checkpoint.saved_as else {}
    text.prompts, text.default_prompt = text.configured_prompts(
        stored.get("prompts", {}), stored.get("default_prompt_name")
    )
    config = text.model.config
    if checkpoint.saved_as:
        _require_plain_scores(source, stored.get("activation_fn") or "Identity", config.num_labels)
    probes: list[Any] = [*probe_texts(source.samples), text.longest_text()]
    pair = {"text": probes[0], "text_pair": probes[1]}
    # A model with one segment embedding cannot take the pairs that its tokenizer makes.
    if text.tokenize(pair).get("token_type_ids", np.zeros(1)).max() < (getattr(config, "type_vocab_size", 0) or 2):
        probes.append(pair)
    inputs: list[Any] = evaluation_texts(source.samples)
    if pair in probes and config.num_labels == 1:  # most likely a reranker, which is only ever given pairs
        inputs = _as_pairs(inputs)
    cases = text.cases(probes, top_k=config.num_labels)
    if pair in probes and _is_zero_shot(config.label2id or ()):
        chosen = {"candidate_labels": ["a good meal", "the cat", "no"]}
        cases += [Case(probes[0], chosen | {"multi_label": True}), Case(text.longest_text(), chosen)]
    reference = Reference("transformers' text-classification pipeline", partial(_open_pipeline, source, text), cases)
    settings = labels_of(config) | {"cross_encoder": bool(checkpoint.saved_as)}
    loaded = text.loaded("text-classification", original_of(text.model, "logits"), settings, probes, inputs, reference)
    return replace(loaded, labelled=_labelled_rows(loaded, source, folder))


def _labelled_rows(loaded: LoadedModel, source: Source, folder: Path) -> LabelledRows:
    labels = loaded.settings["labels"]
    if _is_zero_shot(labels):  # its labels are about pairs, and `samples` give only the first text
        return
    task = load_task(loaded.interface, folder)
    number_of = label_numbers(labels)
    for value, label in labelled_texts(source.samples):
        if (number := number_of(label)) is not None:
            yield task.encode(value, task.parameters()).rows[0], number


def _is_zero_shot(labels: Iterable[str]) -> bool:
    return any(label.lower().startswith("entail") for label in labels)


def _require_plain_scores(source: Source, activation: str, labels: int) -> None:
    """Refuses an ONNX-only cross-encoder that needs sentence-transformers' extra modules or activation."""
    extras = [module["type"] for module in list(read_json(source.path / "modules.json"))[1:]]
    if not (activation.endswith("Identity") or (activation.endswith("Sigmoid") and labels == 1)):
        extras.append(activation)
    if extras:
        raise SourceError(
            f"its ONNX file lacks {', '.join(extras)}; serve the original model, which has PyTorch weights"
        )


def _open_pipeline(source: Source, text: TextModel) -> Callable[..., Any]:
    pipeline = open_pipeline("text-classification", source, tokenizer=text.tokenizer)

    def predict(value: Any, top_k: int = 0, prompt_name: str | None = None, **zero_shot: Any) -> Any:
        if zero_shot:
            pipeline.tokenizer.model_max_length = text.limit
            chooser = transformers.pipeline(
                "zero-shot-classification", pipeline.model, tokenizer=pipeline.tokenizer, device="cpu"
            )
            found = chooser(value, **zero_shot)
            return [{"label": label, "score": x} for label, x in zip(found["labels"], found["scores"], strict=True)]
        texts = value if isinstance(value, dict) else {"text": value}
        texts = texts | {"text": text.prompt_text(prompt_name) + texts["text"]}
        return pipeline([texts], top_k=top_k, truncation=True, max_length=text.limit)[0]

    return predict


def _load_cross_encoder(source: Source, folder: Path) -> LoadedModel:
    cross_encoder = SavedModel("CrossEncoder", source)
    text = SentenceModel(cross_encoder, folder)
    model = cross_encoder.model
    labels = Labels.model_validate(labels_of(text.model.config))
    if len(model) > 1:  # the scores come from a module, which the config does not describe
        names = [f"LABEL_{index}" for index in range(model.num_labels)]
        labels = Labels(labels=names, activation="sigmoid" if len(names) == 1 else "softmax")
    saved = model.activation_fn
    in_graph = torch.nn.Identity()
    if isinstance(saved, torch.nn.Sigmoid):
        labels.activation = "sigmoid"
    elif not isinstance(saved, torch.nn.Identity):
        labels.activation = "none"
        in_graph = saved
    activation = {"sigmoid": torch.nn.Sigmoid(), "softmax": torch.nn.Softmax(-1), "none": saved}[labels.activation]

    def open_reference() -> Callable[..., Any]:
        reference = cross_encoder.open_reference()

        def predict(pair: dict[str, str], top_k: int, prompt_name: str | None = None) -> Any:
            (scores,) = reference.predict([tuple(pair.values())], prompt_name=prompt_name, activation_fn=activation)
            ranked = sorted(zip(labels.labels, np.ravel(scores).tolist(), strict=True), key=lambda each: -each[1])
            return [{"label": label, "score": score} for label, score in ranked]

        return predict

    texts = [*probe_texts(source.samples), text.longest_text(), ""]
    probes = [{"text": texts[1], "text_pair": each} for each in texts] + [{"text": texts[5], "text_pair": texts[0]}]
    return text.loaded(
        "text-classification",
        text.original("logits", lambda features: in_graph(features["scores"])),
        labels.model_dump() | {"cross_encoder": True},
        probes,
        _as_pairs(evaluation_texts(source.samples)),
        Reference("CrossEncoder.predict", open_reference, text.cases(probes, top_k=len(labels.labels))),
    )


def _as_pairs(texts: list[str]) -> list[dict[str, str]]:
    """Makes a pair for each text. Half of the pairs are related, and half are not."""
    related = [" ".join(each.split()[::2]) for each in texts]
    return [{"text": related[index - index % 2], "text_pair": each} for index, each in enumerate(texts)]

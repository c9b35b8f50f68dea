"""Masked language models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import Checkpoint, open_pipeline
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._text import TextModel, joined_punctuation, only_position
from ortserve.bundle.manifest import InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError


def fits(checkpoint: Checkpoint) -> bool:
    return "ForMaskedLM" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    require_pytorch_weights(source, "fill-mask")
    text = TextModel.from_pretrained(transformers.AutoModelForMaskedLM, source, folder)
    tokenizer = text.tokenizer
    if tokenizer.mask_token_id is None:
        raise SourceError(
            "the tokenizer has no mask token, so there is nothing to fill in; set `task: tensor` for its logits"
        )
    tokenizer.truncation_side = "right"

    def masked(sentence: str) -> str:
        first, _, rest = sentence.strip().partition(" ")
        return sentence if tokenizer.mask_token in sentence else f"{first[:8]} {tokenizer.mask_token} {rest}"

    settings = {
        "mask_token": tokenizer.mask_token,
        "mask_id": tokenizer.mask_token_id,
        "pad_id": tokenizer.pad_token_id,
        "joins": joined_punctuation(tokenizer),
    }
    text.more_inputs = (InputSpec(name="position", dtype="int64", shape=()),)
    probes = list(map(masked, [*probe_texts(source.samples), text.longest_text()]))
    several = f"{tokenizer.mask_token} {probes[1]}"
    reference = Reference(
        "transformers' fill-mask pipeline", partial(_open_pipeline, source, text.limit), text.cases([*probes, several])
    )
    evaluation = list(map(masked, evaluation_texts(source.samples)))
    return text.loaded(
        "fill-mask", TorchOriginal(text.model, _logits_at_position), settings, probes, evaluation, reference
    )


def _logits_at_position(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    with only_position(model, inputs.pop("position")):
        return {"logits": model(**inputs, return_dict=True).logits[:, 0]}


def _open_pipeline(source: Source, limit: int) -> Callable[[str], Any]:
    pipeline = open_pipeline("fill-mask", source)
    pipeline.tokenizer.truncation_side = "right"
    return lambda value: _without_ids(pipeline(value, tokenizer_kwargs={"truncation": True, "max_length": limit}))


def _without_ids(found: Any) -> Any:
    return (
        list(map(_without_ids, found))
        if isinstance(found, list)
        else {key: found[key] for key in found.keys() - {"token"}}
    )

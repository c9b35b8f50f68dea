"""Masked language models."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import Checkpoint
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.builder.tasks._text import TextModel
from ortserve.bundle.manifest import InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError

INFERRED = False  # clients of earlier releases send such a model tensors
_JOINS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # some tokenizers close these up


def fits(checkpoint: Checkpoint) -> bool:
    return "ForMaskedLM" in checkpoint.architecture


def load(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(transformers.AutoModelForMaskedLM, source, folder)
    tokenizer = text.tokenizer
    if tokenizer.mask_token_id is None:
        raise SourceError("the tokenizer has no mask token, so there is nothing to fill in")
    tokenizer.truncation_side = "right"

    def masked(sentence: str) -> str:
        first, _, rest = sentence.strip().partition(" ")
        return sentence if tokenizer.mask_token in sentence else f"{first[:8]} {tokenizer.mask_token} {rest}"

    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"  # transformers leaves their spaces alone
    settings = {
        "mask_token": tokenizer.mask_token,
        "mask_id": tokenizer.mask_token_id,
        "pad_id": tokenizer.pad_token_id,
        "joins": _JOINS if tokenizer.clean_up_tokenization_spaces and not is_bpe else (),
    }
    return text.loaded(
        "fill-mask",
        TorchOriginal(text.model, _logits_at_position),
        settings,
        probes=list(map(masked, [*probe_texts(source.samples), text.too_long()])),
        evaluation=list(map(masked, evaluation_texts(source.samples))),
        more_inputs=[InputSpec(name="position", dtype="int64", shape=())],
    )


def _logits_at_position(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The head gets only the masked token. On every token, it would cost as much as several layers."""
    position = inputs.pop("position")[:, None, None]

    def keep_the_mask(encoder: Any, arguments: Any, outputs: Any) -> None:
        name, states = next(iter(outputs.items()))
        outputs[name] = states.gather(1, position.expand(-1, 1, states.shape[-1]))

    with model.base_model.register_forward_hook(keep_the_mask):
        return {"logits": model(**inputs, return_dict=True).logits[:, 0]}

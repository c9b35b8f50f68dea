"""Embedding models, loaded by sentence-transformers itself, so that pooling is exported from the reference's code."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.sources.original import LoadedModel
from ortserve.builder.sources.pretrained import (
    MODEL_OPTIONS,
    Checkpoint,
    load_pretrained,
)
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.builder.tasks._text import TextModel, real_limit
from ortserve.config.source import Source
from ortserve.errors import ConversionError, SourceError
from ortserve.runtime.agreement import TOLERANCE, relative_error

INFERRED = True
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.saved_as == "SentenceTransformer"


def load(source: Source, folder: Path) -> LoadedModel:
    _require_supported_modules(source.path)
    from sentence_transformers import SentenceTransformer  # takes seconds, and only this task needs it

    model = SentenceTransformer(
        source.location, device="cpu", trust_remote_code=source.trust_remote_code, model_kwargs=dict(MODEL_OPTIONS)
    ).eval()
    _require_all_weights(model[0].auto_model, source)
    model[0].auto_model.config.use_cache = False
    model.max_seq_length = real_limit(model[0].auto_model, model.tokenizer)
    prompt = model.prompts.get(model.default_prompt_name) or ""
    if prompt and not all(getattr(module, "include_prompt", True) for module in model):
        raise SourceError("a default prompt that pooling leaves out (`include_prompt: false`) is not supported")
    text = TextModel(model[0].auto_model, model.tokenizer, folder)
    original = TorchOriginal(torch.nn.Sequential(*model), partial(_embedding, size=model.truncate_dim))
    probes, evaluation = [*probe_texts(source.samples), text.too_long()], evaluation_texts(source.samples)
    loaded = text.loaded(
        "embedding", original, {"prompt": prompt}, probes, evaluation, lambda each: model.preprocess([each], prompt)
    )
    (graph,) = loaded.graphs.values()
    ours = original.run({name: array[None] for name, array in graph.rows[0].items()})["embedding"]
    if relative_error(ours, model.encode(probes[:1])) > TOLERANCE["fp32"]:
        raise ConversionError("sentence-transformers' encode() does more to this model's text than ortserve can")
    return loaded


def _embedding(modules: Any, inputs: dict[str, torch.Tensor], size: int | None) -> dict[str, torch.Tensor]:
    vectors = modules(inputs)["sentence_embedding"]
    return {"embedding": vectors if size is None else vectors[:, :size]}


def _require_supported_modules(folder: Path) -> None:
    listing = folder / "modules.json"
    for module in json.loads(listing.read_bytes()) if listing.exists() else []:
        path = module["type"].split(".")
        if path[0] != "sentence_transformers" or path[-1] not in _MODULES:
            raise SourceError(f"the module {module['type']} is not supported, only {', '.join(_MODULES)}")


def _require_all_weights(encoder: Any, source: Source) -> None:
    """sentence-transformers does not pass on which weights were missing. Embeddings never use the pooler's."""
    listing = source.path / "modules.json"
    subfolder = json.loads(listing.read_bytes())[0]["path"] if listing.exists() else ""
    load_pretrained(type(encoder), source, subfolder=subfolder, unused=("pooler.",))

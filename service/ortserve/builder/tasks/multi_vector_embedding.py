"""Late-interaction models, such as ColBERT, as sentence-transformers, PyLate or Stanford's library saved them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.hub import COLBERT_SETTINGS
from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.pretrained import Checkpoint, describe_checkpoint
from ortserve.builder.tasks._saved_model import STANFORD_COLBERT, SavedModel, saved_class
from ortserve.builder.tasks._sentence_transformers import SentenceModel
from ortserve.builder.tasks._sides import EmbeddingKind, load_sides
from ortserve.config.source import Source
from ortserve.errors import ConfigError, SourceError

_CLASS = "MultiVectorEncoder"


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.saved_as == _CLASS


def load(source: Source, folder: Path) -> LoadedModel:
    checkpoint = describe_checkpoint(source)
    if checkpoint.is_onnx:
        raise SourceError("multi-vector embeddings need PyTorch weights, and this folder has only an ONNX file")
    if saved_class(source) != _CLASS:
        raise SourceError(
            "it was not saved as a multi-vector model, so its projection would be random; serve a model such as "
            "ColBERT, or name no `task`"
        )
    if source.default_prompt:
        raise ConfigError("`default_prompt` has no effect here, since every text is a query or a document; remove it")
    saved = SavedModel(_CLASS, source)
    kind = EmbeddingKind(
        "multi-vector-embedding",
        output=partial(_token_vectors, saved.model.truncate_dim),
        settings=lambda text: {"skipped_ids": _skipped_ids(text), "similarity": saved.model.similarity_fn_name},
        prediction=torch.Tensor.numpy,
        default_side="document",
    )
    loaded = load_sides(saved, kind, folder)
    if checkpoint.architecture == STANFORD_COLBERT and not (source.path / COLBERT_SETTINGS).exists():
        return loaded.with_warnings(
            f"it has no {COLBERT_SETTINGS}, so it gets sentence-transformers' defaults for its markers and lengths. "
            "If it was trained with others, put that file beside it"
        )
    return loaded


def _token_vectors(size: int | None, features: dict[str, Any]) -> torch.Tensor:
    vectors: torch.Tensor = features["token_embeddings"]
    return torch.nn.functional.normalize(vectors[..., :size], dim=-1) if size else vectors


def _skipped_ids(text: SentenceModel) -> list[int]:
    """The ids of the tokens whose vectors are dropped, found by running the library's mask on the vocabulary."""
    ids = torch.arange(len(text.tokenizer))[None]
    features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for module in text.modules:
        if type(module).__name__ == "MultiVectorMask":
            features = module(features, task=text.side)
    return list(ids[features["attention_mask"] == 0].tolist())

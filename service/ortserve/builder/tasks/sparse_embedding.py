"""Sparse embedding models, such as SPLADE."""

from pathlib import Path
from typing import Any

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.pretrained import Checkpoint, describe_checkpoint
from ortserve.builder.tasks._saved_model import SavedModel
from ortserve.builder.tasks._sides import EmbeddingKind, load_sides
from ortserve.config.source import Source
from ortserve.errors import SourceError


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.saved_as == "SparseEncoder"


def load(source: Source, folder: Path) -> LoadedModel:
    checkpoint = describe_checkpoint(source)
    if checkpoint.is_onnx:
        raise SourceError("sparse embeddings need PyTorch weights, and this folder has only an ONNX file")
    if not (checkpoint.saved_as or checkpoint.architecture.endswith("ForMaskedLM")):
        raise SourceError(
            "it is neither a SparseEncoder nor a masked language model, so its sparse layer would be random"
        )
    saved = SavedModel("SparseEncoder", source)
    kind = EmbeddingKind(
        "sparse-embedding",
        output=lambda features: features["sentence_embedding"],
        settings=lambda text: {"max_active_dims": saved.model.max_active_dims},
        prediction=_listed,
    )
    return load_sides(saved, kind, folder)


def _listed(vector: Any) -> list[dict[str, Any]]:
    return [{"index": index, "value": each} for index, each in enumerate(vector.to_dense().tolist()) if each]

"""Sparse embedding models, such as SPLADE."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.pretrained import Checkpoint, describe_checkpoint
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._sentence_transformers import SentenceModel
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
    text = SentenceModel("SparseEncoder", source, folder)

    def open_reference() -> Callable[..., Any]:
        reference = text.open()

        def encode(value: str, prompt_name: str | None = None) -> Any:
            vector = reference.encode(value, prompt_name=prompt_name, convert_to_sparse_tensor=False).tolist()
            return [{"index": index, "value": each} for index, each in enumerate(vector) if each]

        return encode

    probes = [*probe_texts(source.samples), text.longest_text()]
    return text.loaded(
        "sparse-embedding",
        text.original("embedding", lambda features: features["sentence_embedding"]),
        {"max_active_dims": text.library_model.max_active_dims},
        probes,
        evaluation_texts(source.samples),
        Reference("SparseEncoder.encode", open_reference, text.cases(probes)),
    )

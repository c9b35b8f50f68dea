"""Embedding models."""

import re
from pathlib import Path

from ortserve.builder.originals.base import LoadedModel
from ortserve.builder.originals.onnx_checkpoint import onnx_file_of
from ortserve.builder.originals.pretrained import (
    Checkpoint,
    read_json,
)
from ortserve.builder.tasks._onnx_embedder import load_onnx_embedder
from ortserve.builder.tasks._saved_model import SavedModel, has_saved_modules
from ortserve.builder.tasks._sentence_transformers import pooling_settings
from ortserve.builder.tasks._sides import EmbeddingKind, load_sides
from ortserve.config.source import Source
from ortserve.errors import ConfigError

_SEARCH = '{query: "Represent this sentence for searching relevant passages: "}'
_FAMILIES = {
    r"\be5-(small|base|large)(?!-instruct)": '{query: "query: ", document: "passage: "}',
    r"\bnomic-embed-text": '{query: "search_query: ", document: "search_document: "}',
    r"\bbge-(small|base|large)-en|\bmxbai-embed-large": _SEARCH,
}
OWN_KEYS = ("pooling",)


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.saved_as == "SentenceTransformer" or (
        checkpoint.is_onnx
        and checkpoint.architecture.endswith("Model")
        and not checkpoint.saved_as
        and checkpoint.reads == "text"
    )


def load(source: Source, folder: Path) -> LoadedModel:
    loaded = load_onnx_embedder(source, folder) if onnx_file_of(source.path) else _load_saved(source, folder)
    pooling = loaded.settings["pooling"]
    if source.pooling not in (None, pooling):
        raise ConfigError(
            f"pooling is {source.pooling}, but the model has its own ({pooling or 'inside its graph'}); remove the key"
        )
    if not (source.pooling or has_saved_modules(source.path) or onnx_file_of(source.path)):
        loaded = loaded.with_warnings(
            f"it was saved without pooling settings, so it gets sentence-transformers' default, {pooling}. If it was "
            "trained with another, set `pooling` in model.yaml"
        )
    has_prompts = any(each["text"] for each in loaded.settings["prompts"].values())
    if not has_prompts and (prompts := _prompts_of_family(source)):
        return loaded.with_warnings(
            f"this family of models was trained with prefixes, and has none stored; without them it retrieves worse. "
            f"Add `prompts: {prompts}` to model.yaml and send `input_type`, unless your clients add them"
        )
    return loaded


def _load_saved(source: Source, folder: Path) -> LoadedModel:
    saved = SavedModel("SentenceTransformer", source)
    size = saved.model.truncate_dim
    kind = EmbeddingKind(
        "embedding",
        output=lambda features: features["sentence_embedding"][:, :size],
        settings=lambda text: pooling_settings(text.modules),
        prediction=lambda vector: vector,
    )
    return load_sides(saved, kind, folder)


def _prompts_of_family(source: Source) -> str | None:
    is_download = source.path.parent.name == "snapshots"  # models--<owner>--<name>/snapshots/<commit>
    own_name = source.path.parents[1].name if is_download else source.path.name
    names = f"{own_name} {read_json(source.path / 'config.json').get('_name_or_path', '')}".lower()
    return next((prompts for pattern, prompts in _FAMILIES.items() if re.search(pattern, names)), None)

"""CLIP and SigLIP, as a graph for each tower."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.builder.originals.base import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import Checkpoint, load_pretrained, open_pipeline
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._images import Preprocessing, opened
from ortserve.builder.tasks._siglip_tokenizer import with_tokenizer_json
from ortserve.builder.tasks._text import TextModel
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.image_text_embedding import TEXT_GRAPH

_LABELS = ["a dog", "the cat", "a very good meal"]


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture in ("CLIPModel", "SiglipModel")


def load(source: Source, folder: Path) -> LoadedModel:
    require_pytorch_weights(source, "image-text-embedding")
    images = Preprocessing(source)
    model = load_pretrained(transformers.AutoModel, source)
    if not all(hasattr(model, name) for name in ("get_image_features", "text_model", "logit_scale")):
        raise SourceError(f"{type(model).__name__} does not have an image tower and a text tower, as CLIP has")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=source.trust_remote_code)
    text = TextModel(model.text_model, with_tokenizer_json(tokenizer), source, folder)
    is_siglip = hasattr(model, "logit_bias")
    options = {"padding": is_siglip and "max_length", "truncation": True, "max_length": text.limit}

    def row_of(value: str) -> dict[str, Any]:
        return {each.name: np.array(tokenizer(value, **options)[each.name], np.int64) for each in spec.inputs}

    texts = [*probe_texts(None), text.longest_text()]
    spec = text.graph_spec(tokenizer(texts[0]))
    of_text = TorchOriginal(model, lambda model, inputs: _unit(model.get_text_features(**inputs)))
    graphs = {
        MAIN_GRAPH: images.graph(TorchOriginal(model, lambda model, inputs: _unit(model.get_image_features(**inputs)))),
        TEXT_GRAPH: SourceGraph(of_text, spec, list(map(row_of, texts)), map(row_of, evaluation_texts(None))),
    }
    settings = {
        "logit_scale": model.logit_scale.exp().item(),
        "logit_bias": model.logit_bias.item() if is_siglip else None,
        "always_pads_with": tokenizer.pad_token_id if is_siglip else None,
    }
    cases = [*images.cases(), *images.cases(candidate_labels=_LABELS), *(Case({"text": each}, {}) for each in texts)]
    open_reference = partial(_open_pipeline, source, images, options)
    return LoadedModel(
        "image-text-embedding",
        graphs,
        text.write_tokenizer() | images.recipe.model_dump() | settings,
        reference=Reference(
            "transformers' zero-shot-image-classification pipeline and its model", open_reference, cases
        ),
    )


def _unit(features: Any) -> dict[str, torch.Tensor]:
    vectors = getattr(features, "pooler_output", features)
    return {"embedding": vectors / vectors.norm(dim=-1, keepdim=True)}


def _open_pipeline(source: Source, images: Preprocessing, options: dict[str, Any]) -> Callable[..., Any]:
    pipeline = open_pipeline("zero-shot-image-classification", source, image_processor=images.processor)

    def predict(value: Any, candidate_labels: list[str] | None = None) -> Any:
        if candidate_labels:
            return pipeline(opened(value), candidate_labels=candidate_labels, tokenizer_kwargs=options)
        is_text = isinstance(value, dict)
        tokens = pipeline.tokenizer([value["text"] if is_text else "a"], **options, return_tensors="pt")
        pixels = pipeline.image_processor(images.images[0] if is_text else opened(value), return_tensors="pt")
        with torch.no_grad():
            return pipeline.model(**tokens, **pixels)["text_embeds" if is_text else "image_embeds"][0].numpy()

    return predict

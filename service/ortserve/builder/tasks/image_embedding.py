"""Image backbones of transformers and timm."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_checkpoint import require_pytorch_weights
from ortserve.builder.originals.pretrained import Checkpoint, load_pretrained, open_pipeline
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.tasks._images import Preprocessing, opened
from ortserve.builder.tasks._timm import open_timm
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.config.source import Source
from ortserve.errors import SourceError


def fits(checkpoint: Checkpoint) -> bool:
    return checkpoint.reads == "image" and checkpoint.architecture.endswith("Model") and not checkpoint.generates


def load(source: Source, folder: Path) -> LoadedModel:
    require_pytorch_weights(source, "image-embedding")
    images = Preprocessing(source)
    try:
        model = load_pretrained(transformers.AutoModel, source)
        pools = True
    except SourceError:  # a ViT that was saved without its pooling layer is represented by its first token
        model = load_pretrained(transformers.AutoModel, source, unused=("pooler.",))
        pools = False
    if model.main_input_name != "pixel_values":
        raise SourceError(f"{type(model).__name__} reads more than images; for CLIP, use `task: image-text-embedding`")
    if images.processor:
        name = "transformers' image-feature-extraction pipeline"
        reference = Reference(name, partial(_open_pipeline, source, images.processor, pools), images.cases())
    else:
        reference = Reference("timm's transform and model", partial(open_timm, source, False), images.cases())
    graph = images.graph(TorchOriginal(model, partial(_embedding, pools=pools)))
    return LoadedModel("image-embedding", {MAIN_GRAPH: graph}, images.recipe.model_dump(), reference=reference)


def _embedding(model: Any, inputs: dict[str, torch.Tensor], pools: bool) -> dict[str, torch.Tensor]:
    outputs = model(**inputs, return_dict=True)
    if pools and "pooler_output" not in outputs:
        raise SourceError(
            f"{type(model).__name__} does not pool an image to one vector; set `task: tensor` for its outputs"
        )
    return {"embedding": outputs.pooler_output.flatten(1) if pools else outputs.last_hidden_state[:, 0]}


def _open_pipeline(source: Source, processor: Any, pools: bool) -> Callable[[bytes], Any]:
    pipeline = open_pipeline("image-feature-extraction", source, image_processor=processor)
    return lambda file: np.ravel(pipeline(opened(file), pool=True) if pools else pipeline(opened(file))[0][0])

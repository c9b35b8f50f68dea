"""timm's preprocessing, and timm itself as the reference."""

import io
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.image_recipe import ImageRecipe


def timm_recipe(config: Any) -> ImageRecipe:
    import timm

    data = timm.data.resolve_data_config(config.pretrained_cfg)
    (channels, height, width) = data["input_size"]
    mode = data["crop_mode"]
    if channels != 3 or mode not in ("center", "squash") or (mode == "center" and height != width):
        raise SourceError(
            f"timm prepares its images as {channels}x{height}x{width} with crop_mode {mode}, which is not supported; "
            "serve the model with `task: tensor` and prepare the pixels in the client"
        )
    larger = math.floor(height / data["crop_pct"]), math.floor(width / data["crop_pct"])
    return ImageRecipe(
        resize=larger if mode == "squash" else larger[0],
        resample=Image.Resampling[data["interpolation"].upper()],
        crop=(height, width),
        rounds_crop=True,
        scale=1 / 255,
        mean=data["mean"],
        std=data["std"],
    )


def open_timm(source: Source, with_head: bool) -> Callable[[bytes], Any]:
    """Returns a function from an image file to its logits or, without the head, to its features."""
    import timm

    model = timm.create_model(f"local-dir:{source.location}", pretrained=True).eval()
    if not with_head:
        model.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.no_grad()(lambda file: model(transform(Image.open(io.BytesIO(file)))[None])[0].numpy())

"""Predictions computed by timm."""

import io

import timm
from PIL import Image


def timm_scores(model, photo):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.eval()(transform(Image.open(io.BytesIO(photo)).convert("RGB"))[None])[0].softmax(0).detach()

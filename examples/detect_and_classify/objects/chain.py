"""Finds the objects in a photo, and asks a classifier what kind each one is."""

import asyncio

import pydantic

import ortserve


class Parameters(pydantic.BaseModel):
    threshold: float = pydantic.Field(0.9, ge=0, le=1)


async def predict(photo, models, *, parameters):
    image = await asyncio.to_thread(ortserve.open_image, photo)
    (found,) = await models["detector"].predict([image], threshold=parameters.threshold)
    boxes = [each["box"] for each in found]
    # A box may be less than a pixel wide.
    crops = [image.crop((box["xmin"], box["ymin"], box["xmax"] + 1, box["ymax"] + 1)) for box in boxes]
    rankings = await models["classifier"].predict(crops, top_k=1)
    return [each | {"kind": best["label"]} for each, (best,) in zip(found, rankings, strict=True)]

"""`image` and `labels`: what your own image model needs besides its weights."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ortserve.config.fields import AS_LIST, LOWER, RAW_TASK, Section
from ortserve.errors import ConfigError

CLASSIFIES_IMAGES = "image-classification"
EMBEDS_IMAGES = "image-embedding"
SEGMENTS_IMAGES = "image-segmentation"
DETECTS_OBJECTS = "object-detection"
_TASKS_WITH_IMAGE = (CLASSIFIES_IMAGES, EMBEDS_IMAGES, SEGMENTS_IMAGES)
USUAL_IMAGE = "image: {resize: 256, crop: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"

_Edge = Annotated[PositiveInt, Field(le=4096)]


class ImageConfig(Section):
    """torchvision's Resize, CenterCrop, ToTensor and Normalize. A pair of sizes is the height and the width."""

    resize: _Edge | tuple[_Edge, _Edge]  # one number is the shorter edge
    crop: _Edge | tuple[_Edge, _Edge] | None = None
    mean: Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], AS_LIST]
    std: Annotated[tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], AS_LIST]
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], LOWER] = "bilinear"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ValueError("mean and std each need three values, or one for a model of grey images")
        if max(self.mean) > 1:
            raise ValueError("mean and std are for pixels from 0 to 1; divide them by 255")
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels, height and width. A size is -1 where it depends on the photo's proportions."""
        size = self.crop or (-1 if isinstance(self.resize, int) else self.resize)
        return len(self.mean), *((size, size) if isinstance(size, int) else size)


def own_task(task: str | None, image: ImageConfig | None, has_labels: bool) -> str | None:
    """Checks and returns the task of a model without a config.json, which takes raw tensors or has `image`."""
    task = task or (CLASSIFIES_IMAGES if has_labels else None)
    if task in _TASKS_WITH_IMAGE and not image:
        usual = USUAL_IMAGE.replace("256, crop: 224", "520") if task == SEGMENTS_IMAGES else USUAL_IMAGE
        raise ConfigError(
            f"task {task} needs `image` in model.yaml, to prepare pictures as your training did. For a model that "
            f"started from ImageNet weights, that is usually:\n{usual}"
        )
    if task not in (None, RAW_TASK, DETECTS_OBJECTS, *_TASKS_WITH_IMAGE):
        raise ConfigError(
            f"task {task} needs the config.json and the other settings of a Hugging Face folder; name that folder as "
            f"the source. This file can be served as {', '.join((RAW_TASK, *_TASKS_WITH_IMAGE))} or {DETECTS_OBJECTS}"
        )
    if image and task == DETECTS_OBJECTS:
        raise ConfigError("`image` has no effect here: YOLO and torchvision's detectors say how they prepare pictures")
    if image and task in (None, RAW_TASK):
        raise ConfigError(f"`image` needs {' or '.join(f'`task: {each}`' for each in _TASKS_WITH_IMAGE)}")
    if image and task == SEGMENTS_IMAGES and image.crop:
        raise ConfigError("image: a mask must cover the whole picture, so remove `crop`")
    if image and task != SEGMENTS_IMAGES and -1 in image.shape:
        raise ConfigError("image: one number for resize is the shorter edge, so add `crop`; or write [height, width]")
    if has_labels and task in (RAW_TASK, EMBEDS_IMAGES):
        raise ConfigError(f"`labels` has no effect on the task {task}; remove it")
    return task


def read_labels(file: Path) -> tuple[str, ...]:
    """The file has one label a line; or JSON, as a list or in any form of TorchServe's index_to_name.json."""
    try:
        text = file.read_text("utf-8-sig")
        if file.suffix.lower() == ".json":
            return listed_labels(json.loads(text))
        return listed_labels([line for line in text.split("\n") if line.strip()])
    except (OSError, ValueError) as error:
        raise ConfigError(f"labels: {file}: {error}") from error


def listed_labels(written: Any) -> tuple[str, ...]:
    if isinstance(written, dict):
        written = written.get("object_type_names", written)
    if isinstance(written, dict):
        by_index = {str(index): label for index, label in written.items()}
        if missing := [index for index in map(str, range(len(by_index))) if index not in by_index]:
            raise ValueError(f'expected a label for each index from 0, as in {{"0": "cat"}}, and {missing[0]} has none')
        written = [by_index[str(index)] for index in range(len(by_index))]
    if not (isinstance(written, list | tuple) and written):
        raise ValueError("expected a list of labels")
    return tuple(str(each[-1] if isinstance(each, list) and each else each).strip() for each in written)

"""Gives a model of raw tensors the image task that its model.yaml describes."""

import io
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from PIL import Image

from ortserve.builder.labelled_samples import in_class_folders
from ortserve.builder.originals.base import Case, LoadedModel, Reference, SourceGraph
from ortserve.builder.sample_media import VARYING_SIZES, as_png, probe_images, sample_images
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec
from ortserve.config.own_images import CLASSIFIES_IMAGES, SEGMENTS_IMAGES, ImageConfig
from ortserve.config.source import Source
from ortserve.errors import ConfigError, OrtserveError, SourceError, first_line
from ortserve.graph.activation import ends_in_sigmoid
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.image import open_upright_rgb
from ortserve.tasks.common.image_recipe import ImageRecipe
from ortserve.tasks.common.labels import LabelParameters, Labels
from ortserve.tasks.image_segmentation import segments

_REFERENCE = "torchvision's transforms and the model"
_MAP_NAMES = ("out", "logits")  # torchvision's and transformers'

Run = Callable[[NDArray[Any]], NDArray[Any]]  # from one image's pixels to the model's output, flat


def with_image_task(loaded: LoadedModel, source: Source, image: ImageConfig) -> LoadedModel:
    raw = loaded.graphs[MAIN_GRAPH]
    images = probe_images(source.samples, VARYING_SIZES) if -1 in image.shape else probe_images(source.samples)
    spec = _image_spec(raw.spec, image)
    name = spec.inputs[0].name
    run = partial(_run, raw)
    recipe = ImageRecipe(
        resize=image.resize,
        crop=None if -1 in image.shape else image.shape[1:],
        rounds_crop=True,
        resample=Image.Resampling[image.interpolation.upper()],
        scale=1 / 255,
        mean=image.mean,
        std=image.std,
    )
    rows = [{name: recipe.apply(each)} for each in images]
    evaluation = ({name: recipe.apply(each)} for each in sample_images(source.samples))
    loaded = replace(
        loaded, task=str(source.task), graphs={MAIN_GRAPH: SourceGraph(raw.original, spec, rows, evaluation)}
    )
    cases = [Case(as_png(each), {}) for each in images]
    has_reference = find_spec("torchvision")
    if source.task == SEGMENTS_IMAGES:
        maps = _map_settings(source, [_outputs(raw, row[name]) for row in rows])
        reference = Reference(_REFERENCE, partial(_open_segmenter, image, partial(_outputs, raw), maps), cases)
        return replace(loaded, settings=recipe.model_dump() | maps, reference=reference if has_reference else None)
    outputs = np.array([run(row[name]) for row in rows])
    labels = _labels(source, outputs, partial(_has_sigmoid, raw, rows[0])) if source.task == CLASSIFIES_IMAGES else None

    def row_of(file: bytes) -> Tensors:
        return {name: recipe.apply(open_upright_rgb(file))}

    reference = Reference(_REFERENCE, partial(_open_reference, image, run, labels), cases)
    return replace(
        loaded,
        settings=recipe.model_dump() | (labels.model_dump() if labels else {}),
        reference=reference if has_reference else None,
        labelled=in_class_folders(source.samples, labels.labels, row_of) if labels else (),
    )


def _image_spec(spec: GraphSpec, image: ImageConfig) -> GraphSpec:
    first, *others = spec.inputs
    fits = len(first.shape) == 3 and all(
        size in (-1, ours) for size, ours in zip(first.shape, image.shape, strict=True)
    )
    if others or first.dtype != "float32" or not fits:
        takes = ", ".join(f"{each.dtype} {list(each.shape)}" for each in spec.inputs)
        raise ConfigError(
            f"`image` makes one float32 input of the shape {list(image.shape)}, but the model takes {takes}"
        )
    return GraphSpec(inputs=(first.model_copy(update={"shape": image.shape}),), fixed_batch=spec.fixed_batch)


def _outputs(graph: SourceGraph, pixels: NDArray[Any]) -> Tensors:
    try:
        return graph.original.run({graph.spec.inputs[0].name: np.array([pixels] * (graph.spec.fixed_batch or 1))})
    except Exception as error:
        raise SourceError(
            f"the model fails on an image of the shape {list(pixels.shape)}: {first_line(error)}"
        ) from error


def _run(graph: SourceGraph, pixels: NDArray[Any]) -> NDArray[Any]:
    outputs = _outputs(graph, pixels)
    (first, *others) = outputs.values()
    if others or first.dtype.kind != "f" or not first.ndim or first[0].size != max(first[0].shape, default=1):
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise SourceError(f"an image task needs one output, a vector for each image, but the model returns {shapes}")
    return np.ravel(first[0])


def _labels(source: Source, outputs: NDArray[Any], has_sigmoid: Callable[[], bool]) -> Labels:
    count = outputs.shape[1]
    names = source.labels or tuple(map(str, range(count)))
    if len(names) != count:
        raise ConfigError(f"labels: there are {len(names)}, but the model gives {count} scores")
    ends_in_softmax = count > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-4)
    if ends_in_softmax or (outputs.min() >= 0 and outputs.max() <= 1 and has_sigmoid()):
        return Labels(labels=list(names), activation="none")  # a second activation would flatten the scores
    return Labels(labels=list(names), activation="softmax" if count > 1 else "sigmoid")


def _has_sigmoid(graph: SourceGraph, row: Tensors) -> bool:
    """For a model whose test scores all lie between 0 and 1, as a few small logits may by chance."""
    batch = {name: np.array([pixels] * (graph.spec.fixed_batch or 2)) for name, pixels in row.items()}
    with tempfile.TemporaryDirectory() as folder:
        try:
            graph.original.write_graph(file := Path(folder, "model.onnx"), [batch])
        except OrtserveError:  # it runs only on PyTorch, so those scores are all the evidence
            return True
        return ends_in_sigmoid(ir.load(file))


def _map_settings(source: Source, outputs: list[Tensors]) -> dict[str, Any]:
    """The task settings of a segmentation model, inferred from its `outputs` for some images."""
    shapes = {name: list(array.shape) for name, array in outputs[0].items()}
    name = next((each for each in shapes if each in _MAP_NAMES or len(shapes) == 1), "")
    if len(shapes.get(name, ())) != 4 or outputs[0][name].dtype.kind != "f":
        raise SourceError(
            f"the task {source.task} needs one output of the shape [batch, labels, height, width], or one that is "
            f"named `out`, but the model returns {shapes}"
        )
    count = shapes[name][1]
    labels = list(source.labels or map(str, range(max(count, 2))))
    if count == 1 and len(labels) <= 2:
        are_probabilities = all(each[name].min() >= 0 and each[name].max() <= 1 for each in outputs)
        return {"output": name, "labels": ["background", *labels][-2:], "threshold": 0.5 if are_probabilities else 0}
    if len(labels) != count:
        raise ConfigError(f"labels: there are {len(labels)}, but the model gives {count} maps of scores")
    return {"output": name, "labels": labels}


def _transform(image: ImageConfig) -> Callable[[bytes], NDArray[Any]]:
    from torchvision import transforms

    steps = transforms.Compose(
        [
            *[transforms.Grayscale()] * (len(image.mean) == 1),
            transforms.Resize(image.resize, transforms.InterpolationMode(image.interpolation)),
            *([] if -1 in image.shape else [transforms.CenterCrop(image.shape[1:])]),
            transforms.ToTensor(),
            transforms.Normalize(image.mean, image.std),
        ]
    )
    return lambda file: steps(Image.open(io.BytesIO(file))).numpy()


def _open_reference(image: ImageConfig, run: Run, labels: Labels | None) -> Callable[[bytes], Any]:
    prepare = _transform(image)
    return lambda file: labels.rank(run(prepare(file)), LabelParameters()) if labels else run(prepare(file))


def _open_segmenter(
    image: ImageConfig, outputs_for: Callable[[NDArray[Any]], Tensors], maps: dict[str, Any]
) -> Callable[[bytes], Any]:
    import torch

    prepare = _transform(image)

    def predict(file: bytes) -> Any:
        scores = torch.tensor(outputs_for(prepare(file))[maps["output"]][:1])
        (scores,) = torch.nn.functional.interpolate(scores, Image.open(io.BytesIO(file)).size[::-1], mode="bilinear")
        numbers = (scores[0] > maps["threshold"]).long() if "threshold" in maps else scores.argmax(0)
        return segments(numbers.numpy(), maps["labels"])

    return predict

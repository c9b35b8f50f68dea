"""Named tensors to a task's inputs, and its predictions to named tensors, as its `Signature` says."""

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ortserve.bundle.manifest import TensorSpec
from ortserve.errors import InvalidInputError, MalformedBodyError
from ortserve.tasks.common.signature import BYTES, Signature


def to_inputs(signature: Signature, tensors: dict[str, NDArray[Any]], parse_json: Callable[[bytes], Any]) -> list[Any]:
    if signature.takes == "numbers":
        for spec in (each for each in signature.inputs if each.dtype == BYTES):
            given = tensors[spec.name]
            texts = np.array([_value(signature, each, spec.name, parse_json) for each in given.flat], BYTES)
            # One string a row may come with or without an axis of its own.
            tensors[spec.name] = texts.reshape(
                given.shape if given.ndim == len(signature.shape_of(spec)) else (-1, *spec.shape)
            )
    if signature.whole:
        return [tensors]
    counts = {len(tensor) for tensor in tensors.values()}
    if len(counts) > 1:
        raise InvalidInputError("the inputs must have the same first dimension, which is the batch")
    if signature.takes == "numbers":
        return [{name: tensor[index, ...] for name, tensor in tensors.items()} for index in range(counts.pop())]
    rows = [
        {name: _value(signature, x.flat[index], f"{name}[{index}]", parse_json) for name, x in tensors.items()}
        for index in range(counts.pop())
    ]
    return rows if len(signature.inputs) > 1 else [row[signature.inputs[0].name] for row in rows]


def example_tensors(signature: Signature, value: Any) -> dict[str, NDArray[Any]]:
    """The reverse of `to_inputs`, for one input."""
    if signature.takes == "json":
        value = orjson.dumps(value).decode()
    named = value if isinstance(value, dict) else {signature.inputs[0].name: value}
    specs = {spec.name: spec for spec in signature.inputs}
    row = {name: np.array(x, specs[name].dtype, ndmin=len(specs[name].shape)) for name, x in named.items()}
    return row if signature.whole else {name: array[None] for name, array in row.items()}


def _value(signature: Signature, element: str | bytes, place: str, parse_json: Callable[[bytes], Any]) -> Any:
    if isinstance(element, bytes):
        if signature.takes == "file" and b"\0" in element:  # as in every format of picture and sound, and in no text
            return element
        try:
            element = element.decode()
        except UnicodeDecodeError:
            if signature.takes == "file":
                return element
            raise InvalidInputError(f"{place} is not UTF-8 text") from None
    assert isinstance(element, str)
    try:
        return parse_json(element.encode()) if signature.takes == "json" else element
    except MalformedBodyError:
        raise InvalidInputError(f"{place} must be JSON, since the model has hooks") from None


def to_tensor(signature: Signature, spec: TensorSpec, predictions: list[Any]) -> NDArray[Any]:
    is_ranking = isinstance(predictions[0], list)
    if signature.gives == "vector or objects" and is_ranking == (spec == signature.outputs[0]):
        rows: list[Any] = [[] for _ in predictions]
    elif signature.gives == "vector or objects" and not is_ranking:
        rows = predictions
    elif signature.gives in ("objects", "vector or objects"):
        rows = [[each[spec.name] for each in objects] for objects in predictions]
    elif signature.gives == "object":
        values = [each.get(spec.name, []) for each in predictions]
        rows = [[orjson.dumps(each).decode() if isinstance(each, list) else each] for each in values]
    elif signature.gives == "json":
        rows = [[orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY).decode()] for each in predictions]
    else:
        rows = [each[spec.name] for each in predictions] if len(signature.outputs) > 1 else predictions
        rows = list(map(_without_classes, rows))
        if len(set(map(np.shape, rows))) > 1:
            raise InvalidInputError(f"the rows' {spec.name} differ in shape; send them in separate requests")
    return np.array(rows[0] if signature.whole else rows, spec.dtype)


def _without_classes(scores: Any) -> Any:
    if isinstance(scores, dict):
        return list(scores.values())
    return list(map(_without_classes, scores)) if isinstance(scores, list) else scores

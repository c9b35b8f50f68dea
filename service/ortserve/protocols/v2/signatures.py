"""Named tensors to a task's inputs, and its predictions to named tensors, as its `Signature` says."""

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ortserve.bundle.manifest import TensorSpec
from ortserve.errors import InvalidInputError, MalformedBodyError
from ortserve.tasks.common.signature import BYTES, Signature


def to_inputs(signature: Signature, tensors: dict[str, Any], parse_json: Callable[[bytes], Any]) -> list[Any]:
    counts = {len(tensor) for tensor in tensors.values()}
    if len(counts) > 1:
        raise InvalidInputError("the inputs must have the same first dimension, which is the batch")
    if signature.takes == "numbers":
        for spec in signature.inputs:
            if spec.dtype == BYTES:
                texts = [_value(signature, each, spec.name, parse_json) for each in tensors[spec.name]]
                tensors[spec.name] = np.array(texts, BYTES).reshape(-1, *[1] * len(spec.shape))
            if tensors[spec.name].ndim != 1 + len(spec.shape):
                given = list(tensors[spec.name].shape)
                raise InvalidInputError(
                    f"{spec.name} has shape {given}, but must have {[-1, *spec.shape]}, batch first"
                )
        return [{name: tensor[index, ...] for name, tensor in tensors.items()} for index in range(counts.pop())]
    rows = [
        {name: _value(signature, tensor[index], f"{name}[{index}]", parse_json) for name, tensor in tensors.items()}
        for index in range(counts.pop())
    ]
    return rows if len(signature.inputs) > 1 else [row[signature.inputs[0].name] for row in rows]


def example_tensors(signature: Signature, value: Any) -> dict[str, NDArray[Any]]:
    """The reverse of `to_inputs`, for one input."""
    if signature.takes == "json":
        value = orjson.dumps(value).decode()
    named = value if isinstance(value, dict) else {signature.inputs[0].name: value}
    specs = {spec.name: spec for spec in signature.inputs}
    return {name: np.array(x, specs[name].dtype, ndmin=len(specs[name].shape))[None] for name, x in named.items()}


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
        rows = [[each[spec.name]] for each in predictions]
    elif signature.gives == "json":
        rows = [[orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY).decode()] for each in predictions]
    else:
        rows = [each[spec.name] for each in predictions] if len(signature.outputs) > 1 else predictions
        rows = [list(row.values()) if isinstance(row, dict) else row for row in rows]  # scores by class
        if len(set(map(np.shape, rows))) > 1:
            raise InvalidInputError(f"the rows' {spec.name} differ in shape; send them in separate requests")
    return np.array(rows, spec.dtype)

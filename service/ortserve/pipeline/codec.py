"""Checks of what goes into a task, and of what comes out of a model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import ValidationError

from ortserve.config.fields import explain
from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.pipeline.call import Call
from ortserve.runtime.session import Tensors
from ortserve.tasks import all_parameters
from ortserve.tasks.common.base import Parameters, Task

_OBJECT_BYTES = 48
_FEW_VALUES = 32  # up to this many values, plain Python is faster than a call to NumPy


def read_parameters(task: Task[Any], call: Call) -> Parameters:
    known = task.parameters.model_fields.keys()
    given = dict(call.parameters)
    try:
        if call.ignores_unknown_parameters:
            given = {name: given[name] for name in given if name in known or name in all_parameters()}
        texts = call.text_parameters
        return task.parameters.from_text(texts, given) if texts else task.parameters.model_validate(given)
    except ValidationError as error:
        raise InvalidInputError(
            f"parameters.{explain(error)}; this model has {', '.join([*known, 'timeout_ms'])}"
        ) from None


def split_inputs(task: Task[Any], inputs: Any, max_inputs: int) -> Sequence[Any]:
    values = task.split(inputs)
    if not len(values):
        raise InvalidInputError("inputs: the list is empty; send at least one input")
    if len(values) > max_inputs:
        raise TooLargeError(f"inputs: there are {len(values)}, and max_inputs is {max_inputs}; split the request")
    return values


def finite(outputs: list[Tensors]) -> list[Tensors]:
    for row in outputs:
        for name, array in row.items():
            if array.dtype.kind == "f" and not _is_finite(array):
                raise InvalidInputError(f"the model's {name!r} is NaN or infinite for this input")
    return outputs


def _is_finite(array: NDArray[Any]) -> bool:
    if array.size <= _FEW_VALUES:
        return all(map(math.isfinite, array.ravel().tolist()))
    return bool(np.isfinite(array).all())


def as_plain_json(predictions: list[Any]) -> list[Any]:
    """Converts predictions to plain Python types, with exactly the numbers that /predict gives."""
    return list(orjson.loads(orjson.dumps(predictions, option=orjson.OPT_SERIALIZE_NUMPY)))


def prediction_bytes(prediction: Any) -> int:
    """Estimates a prediction's size from each list's first element. Arrays are counted already, as model outputs."""
    if isinstance(prediction, list):
        return _OBJECT_BYTES + (len(prediction) and len(prediction) * prediction_bytes(prediction[0]))
    if isinstance(prediction, dict):
        return 4 * _OBJECT_BYTES + sum(map(prediction_bytes, prediction.values()))
    return _OBJECT_BYTES + (len(prediction) if isinstance(prediction, str) else 0)

"""Refuses runs that a provider would get wrong without raising. See ortserve.graph.alarms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.errors import InvalidInputError

EXACT_INTEGERS = 2**24 - 1
USE_CPU = "use ONNX Runtime's own CPU provider (provider 'cpu')"

# Extra outputs of a graph, each positive when its alarm goes off.
LARGE_INTEGER = "ortserve.large_integer"
BAD_INDEX = "ortserve.bad_index"
BAD_DIVISOR = "ortserve.bad_divisor"

MESSAGES = {
    BAD_DIVISOR: "an integer is divided by zero, or its quotient overflows",
    BAD_INDEX: "an index is out of range",
    LARGE_INTEGER: f"an integer overflows or passes 2**24, beyond which OpenVINO's int64 is not exact; {USE_CPU}",
}


def check_inputs(inputs: Mapping[str, NDArray[Any]]) -> None:
    for name, array in inputs.items():
        if array.dtype.kind == "f":
            if array.size and np.isnan(array.max()):
                raise InvalidInputError(f"{name} holds NaN, which some of OpenVINO's operators turn into 0; {USE_CPU}")
        elif array.itemsize > 2 and array.size and _magnitude(array) > EXACT_INTEGERS:
            raise InvalidInputError(f"in {name}, {MESSAGES[LARGE_INTEGER]}")


def _magnitude(integers: NDArray[Any]) -> int:
    if integers.size <= 256:  # NumPy's reductions take longer to start than this takes to finish
        return int(max(map(abs, integers.ravel().tolist())))
    return max(int(integers.max()), -int(integers.min()))


def check_outputs(alarms: Mapping[str, NDArray[Any]]) -> None:
    for name, alarm in alarms.items():
        if not alarm[0] <= 0:
            raise InvalidInputError(f"the model failed on this input: {MESSAGES[name]}")

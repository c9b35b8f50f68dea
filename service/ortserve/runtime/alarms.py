"""Refuses runs that a provider would get wrong without raising. See ortserve.graph.alarms."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ortserve.errors import InvalidInputError
from ortserve.graph.alarm_outputs import EXACT_INTEGERS, LARGE_INTEGER, MESSAGES


def check_inputs(inputs: Mapping[str, NDArray[Any]]) -> None:
    for name, array in inputs.items():
        if array.dtype.kind in "iu" and array.itemsize > 2 and array.size and _magnitude(array) > EXACT_INTEGERS:
            raise InvalidInputError(f"in {name}, {MESSAGES[LARGE_INTEGER]}")


def _magnitude(integers: NDArray[Any]) -> int:
    if integers.size <= 256:  # for so few values, plain Python is faster than NumPy's reductions
        return int(max(map(abs, integers.ravel().tolist())))
    return max(int(integers.max()), -int(integers.min()))


def check_outputs(alarms: Mapping[str, NDArray[Any]]) -> None:
    for name, alarm in alarms.items():
        if not alarm[0] <= 0:
            raise InvalidInputError(f"the model failed on this input: {MESSAGES[name]}")

"""Rows of numbers or strings in and out, for any model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import Interface, TensorSpec
from ortserve.config.server import InputLimits
from ortserve.errors import InvalidInputError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import DIFFERENT, Agreement, OutputPairs, cosines, same_labels
from ortserve.tasks.common.arrays import checked_array
from ortserve.tasks.common.base import INLINE_INPUTS, Cost, Encoded, Parameters, Task
from ortserve.tasks.common.scoring import Scoring, top_two_gap
from ortserve.tasks.common.signature import BYTES, Signature
from ortserve.tasks.common.values import json_type

_QUICK_ARRAY_BYTES = 2**21  # an array that already has the right dtype needs only a quick check


class Tensor(Task[Parameters]):
    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        self._specs = interface.graph.inputs
        self._classes = interface.settings.get("classes", {})  # by output, for one that has a score for each class
        self.signature = Signature(
            self._specs, interface.graph.outputs, takes="numbers", gives="arrays", whole=interface.graph.whole
        )

    def split(self, inputs: Any) -> Sequence[Any]:
        if self.signature.whole and (isinstance(inputs, dict) or self.signature.is_bare_tensor(inputs)):
            return [inputs]
        if not isinstance(inputs, list | np.ndarray):
            raise InvalidInputError(f"inputs: expected a list of rows, not {json_type(inputs)}; wrap one row in [...]")
        return cast(Sequence[Any], inputs)

    def cost(self, values: Sequence[Any], parameters: Parameters) -> Cost:
        if len(values) <= INLINE_INPUTS and type(row := values[0]) is dict:
            arrays = [row.get(spec.name) for spec in self._specs]
            if all(
                type(x) is np.ndarray and x.dtype == spec.dtype for x, spec in zip(arrays, self._specs, strict=True)
            ):
                size_bytes = len(values) * sum(row[spec.name].nbytes for spec in self._specs)
                return Cost.INLINE if size_bytes <= _QUICK_ARRAY_BYTES else super().cost(values, parameters)
        return super().cost(values, parameters)

    def encode(self, value: Any, parameters: Parameters) -> Encoded:
        specs = self._specs
        if not isinstance(value, dict):
            if len(specs) == 1:
                return Encoded([{specs[0].name: checked_array(value, specs[0])}])
            raise InvalidInputError(f"expected an object with the keys {self._names()}, not {json_type(value)}")
        if len(value) != len(specs) or any(spec.name not in value for spec in specs):
            raise InvalidInputError(f"expected the keys {self._names()}, not {quoted(list(value), 200)}")
        return Encoded([{spec.name: checked_array(_feature(value[spec.name], spec), spec) for spec in specs}])

    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: Parameters) -> Any:
        values = {name: _as_json(array, self._classes.get(name)) for name, array in outputs[0].items()}
        return values if len(values) > 1 else next(iter(values.values()))

    def example(self) -> Any:
        shapes = self.interface.settings["example_shapes"]
        words = self.interface.settings.get("example_words", {})
        row = {
            spec.name: np.full(shapes[spec.name], words.get(spec.name, 1), spec.dtype).tolist() for spec in self._specs
        }
        return [row if len(row) > 1 else next(iter(row.values()))]

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        """A vector may be logits, so its largest value must stay in its place too."""
        return Agreement(same_labels(pairs) if pairs[0][1].ndim == 1 else None, cosines(pairs))

    @staticmethod
    def scoring(interface: Interface) -> Scoring:
        return Scoring(np.asarray, lambda output: top_two_gap(output) if output.ndim == 1 else np.inf)

    def similarity(self, ours: Any, theirs: Any) -> float:
        if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
            if all(isinstance(each, np.floating) for each in ours.values()) and self._classes:
                return self.similarity(np.array(list(ours.values())), np.array([theirs[name] for name in ours]))
            return min(self.similarity(ours[name], theirs[name]) for name in ours)
        may_be_logits = isinstance(ours, np.ndarray) and ours.ndim == 1 and ours.size > 1
        moved = may_be_logits and np.argmax(ours) != np.argmax(theirs)
        return DIFFERENT if moved else super().similarity(ours, theirs)

    def _names(self) -> list[str]:
        return [spec.name for spec in self._specs]


def _feature(value: Any, spec: TensorSpec) -> Any:
    """A named input of one value, such as a column of a table, needs no brackets."""
    return [value] if spec.shape == (1,) and isinstance(value, int | float | str | np.generic | None) else value


def _as_json(array: NDArray[Any], classes: list[str] | None) -> Any:
    if classes:
        return [_as_json(row, classes) for row in array] if array.ndim > 1 else dict(zip(classes, array, strict=True))
    return array.tolist() if array.dtype == BYTES or not array.ndim else np.ascontiguousarray(array)


TASK = Tensor

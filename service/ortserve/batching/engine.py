"""Runs rows of tensors as one batch, and hands each row its own outputs."""

import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.batcher import Item
from ortserve.bundle.manifest import GraphSpec
from ortserve.errors import InvalidInputError
from ortserve.graph.guards import Guard, describe, holds
from ortserve.runtime.session import Runner, Tensors


class Engine:
    """A loaded graph. Each thread that runs batches gets its own engine from `for_stream`."""

    def __init__(
        self, spec: GraphSpec, runner: Runner, idle_runner: Runner | None = None, longest_padded: int = sys.maxsize
    ) -> None:
        """`idle_runner` uses all the cores, and runs a batch when the model has no other work."""
        self.spec = spec
        self.runner = runner
        self._idle_runner = idle_runner
        self._longest_padded = longest_padded
        self._check_shapes = lru_cache(4096)(partial(_require_guards, spec.guards))
        self._padded = {each.name: each for each in spec.sequences} if spec.can_be_padded else {}

    def for_stream(self) -> "Engine":
        idle_runner = self._idle_runner and self._idle_runner.for_stream()
        return Engine(self.spec, self.runner.for_stream(), idle_runner, self._longest_padded)

    def item(self, row: Tensors, padding: bool, most_rows: int | None = None) -> Item:
        """Describes `row` to the batcher. Without `padding`, only rows of equal shapes share a batch."""
        length = self.spec.length_of(row)
        group = None if padding and length <= self._longest_padded else tuple([array.shape for array in row.values()])
        return Item(row, length, group, most_rows or sys.maxsize)

    def run(self, rows: Sequence[Tensors], alone: bool = False) -> list[Tensors]:
        count = len(rows)
        if self.spec.fixed_batch:
            rows = [*rows, *[rows[-1]] * (self.spec.fixed_batch - count)]
        batch = {name: self._stacked(name, [row[name] for row in rows]) for name in rows[0]}
        self._check_shapes(tuple([(name, array.shape) for name, array in batch.items()]))
        outputs = ((alone and self._idle_runner) or self.runner).run(batch)
        results: list[Tensors] = [{} for _ in range(count)]
        for spec in self.spec.outputs:
            name = spec.name
            axis = spec.length_axis
            array = outputs[spec.graph_name]
            split = spec.batch_first and array.shape[:1] == (len(rows),)
            if not split and count > 1:
                raise InvalidInputError(f"the output {name!r} does not have the batch as its first axis")
            for index, result in enumerate(results):
                own = array[index, ...] if split else array
                if axis is not None:
                    own = own[_up_to(self.spec.length_of(rows[index]), axis)]
                # A view would keep the whole batch in ONNX Runtime's arena, which grows for that and never shrinks.
                result[name] = own.copy()
        return results

    def _stacked(self, name: str, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        if name not in self._padded or len(arrays) == 1:
            return np.array(arrays)
        axis = self._padded[name].length_axis or 0
        shape = max([array.shape for array in arrays])  # they differ only in length
        padded = np.empty((len(arrays), *shape), arrays[0].dtype)
        padded.fill(self._padded[name].pad_value)
        by_length = padded.swapaxes(1, axis + 1)
        for index, array in enumerate(arrays):
            by_length[index, : array.shape[axis]] = array.swapaxes(0, axis) if axis else array
        return padded


def shortened(spec: GraphSpec, row: Tensors, length: int) -> Tensors:
    """The first `length` tokens of a row."""
    return row | {each.name: row[each.name][_up_to(length, each.length_axis or 0)] for each in spec.sequences}


def _up_to(length: int, axis: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(length),)


def _require_guards(guards: Sequence[Guard], shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> None:
    for guard in guards:
        if not holds(guard, dict(shapes)):
            raise InvalidInputError(f"this model only takes shapes where {describe(guard)}; axis 0 is the batch")

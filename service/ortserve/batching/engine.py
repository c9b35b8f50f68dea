"""Runs rows of tensors as one batch, and hands each row its own outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.batcher import Item
from ortserve.bundle.manifest import Manifest
from ortserve.errors import InvalidInputError
from ortserve.graph.guards import describe, holds
from ortserve.runtime.session import Runner, Tensors


class Engine:
    """`run` is thread-safe."""

    def __init__(self, manifest: Manifest, session: Runner) -> None:
        self.manifest = manifest
        self.session = session

    def item(self, row: Tensors, padding: bool) -> Item:
        """Describes `row` to the batcher. Without `padding`, only rows of equal shapes meet."""
        shapes = tuple([array.shape for array in row.values()])
        length = shapes[0][0] if "input_ids" in row and self.manifest.task != "tensor" else 1
        return Item(row, length, None if padding else shapes)

    def run(self, rows: Sequence[Tensors]) -> list[Tensors]:
        count = len(rows)
        if self.manifest.fixed_batch:
            rows = [*rows, *[rows[-1]] * (self.manifest.fixed_batch - count)]
        batch = {name: self._stacked(name, [row[name] for row in rows]) for name in rows[0]}
        shapes = {name: array.shape for name, array in batch.items()}
        for guard in self.manifest.guards:
            if not holds(guard, shapes):
                raise InvalidInputError(f"this model only takes shapes where {describe(guard)}; axis 0 is the batch")
        outputs = self.session.run(batch)
        results: list[Tensors] = [{} for _ in range(count)]
        for spec in self.manifest.outputs:
            array = outputs[spec.graph_name]
            split = spec.batch_first and array.shape[:1] == (len(rows),)
            if not split and count > 1:
                raise InvalidInputError(f"the output {spec.name!r} does not have the batch as its first axis")
            for index, result in enumerate(results):
                result[spec.name] = array[index, ...] if split else array
        return results

    def _stacked(self, name: str, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        if self.manifest.pad_values is None or len(arrays) == 1:
            return np.array(arrays)
        padded = np.full((len(arrays), max(map(len, arrays))), self.manifest.pad_values[name], arrays[0].dtype)
        for line, array in zip(padded, arrays, strict=True):
            line[: len(array)] = array
        return padded

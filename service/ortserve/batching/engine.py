"""Runs rows of tensors as one batch, and hands each row its own outputs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.batcher import Item
from ortserve.bundle.manifest import Manifest
from ortserve.errors import InvalidInputError
from ortserve.graph.guards import Guard, describe, holds
from ortserve.runtime.session import Runner, Tensors


class Engine:
    """`run` is thread-safe."""

    def __init__(self, manifest: Manifest, session: Runner, idle_session: Runner | None = None) -> None:
        """`idle_session` has all the cores, for a batch that need not share them."""
        self._idle_session = idle_session or session
        self.manifest = manifest
        self.session = session
        self._check_shapes = lru_cache(4096)(partial(_require_guards, manifest.guards))

    def item(self, row: Tensors, padding: bool) -> Item:
        """Describes `row` to the batcher. Without `padding`, only rows of equal shapes meet."""
        shapes = tuple([array.shape for array in row.values()])
        length = shapes[0][0] if "input_ids" in row and self.manifest.task != "tensor" else 1
        return Item(row, length, None if padding else shapes)

    def run(self, rows: Sequence[Tensors], alone: bool = False) -> list[Tensors]:
        count = len(rows)
        if self.manifest.fixed_batch:
            rows = [*rows, *[rows[-1]] * (self.manifest.fixed_batch - count)]
        batch = {name: self._stacked(name, [row[name] for row in rows]) for name in rows[0]}
        self._check_shapes(tuple([(name, array.shape) for name, array in batch.items()]))
        outputs = (self._idle_session if alone else self.session).run(batch)
        results: list[Tensors] = [{} for _ in range(count)]
        for spec in self.manifest.outputs:
            array = outputs[spec.graph_name]
            split = spec.batch_first and array.shape[:1] == (len(rows),)
            if not split and count > 1:
                raise InvalidInputError(f"the output {spec.name!r} does not have the batch as its first axis")
            for index, result in enumerate(results):
                result[spec.name] = array[index, ...] if split else array
                if self.manifest.pad_values and spec.shape[:1] == (-1,):  # a value for each token, padding included
                    result[spec.name] = result[spec.name][: len(rows[index]["input_ids"])]
        return results

    def _stacked(self, name: str, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        if self.manifest.pad_values is None or len(arrays) == 1:
            return np.array(arrays)
        padded = np.full((len(arrays), max(map(len, arrays))), self.manifest.pad_values[name], arrays[0].dtype)
        for line, array in zip(padded, arrays, strict=True):
            line[: len(array)] = array
        return padded


def _require_guards(guards: Sequence[Guard], shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> None:
    for guard in guards:
        if not holds(guard, dict(shapes)):
            raise InvalidInputError(f"this model only takes shapes where {describe(guard)}; axis 0 is the batch")

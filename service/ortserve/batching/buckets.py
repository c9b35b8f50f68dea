"""Static shapes: a few graphs, compiled at load, and each batch padded up to the smallest that holds it."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.engine import shortened
from ortserve.bundle.manifest import GraphSpec
from ortserve.config.model import BucketsConfig
from ortserve.errors import ConversionError, InvalidInputError
from ortserve.graph.guards import describe, holds
from ortserve.runtime.session import Runner, Tensors

Bucket = tuple[int, int]  # rows and tokens; 0 tokens where rows have a fixed shape


def buckets_for(spec: GraphSpec, config: BucketsConfig) -> list[Bucket]:
    """Smallest first. The model's own limit is always the last length, so buckets cut no text."""
    lengths = [0]
    if any(-1 in each.shape for each in spec.inputs):
        if not (spec.can_be_padded and spec.max_length):
            raise ConversionError("static shapes need rows of a fixed shape, or text and a tokenizer with a pad token")
        lengths = sorted({min(length, spec.max_length) for length in (*config.length, spec.max_length)})
    buckets = list(product([spec.fixed_batch] if spec.fixed_batch else sorted(set(config.batch)), lengths))
    for bucket, guard in product(buckets, spec.guards):
        if not holds(guard, bucket_shapes(spec, bucket)):
            raise ConversionError(f"buckets: the model only takes shapes where {describe(guard)}; set `buckets` to fit")
    return buckets


def bucket_shapes(spec: GraphSpec, bucket: Bucket) -> dict[str, tuple[int, ...]]:
    rows, length = bucket
    return {each.name: (rows, *(length if size == -1 else size for size in each.shape)) for each in spec.inputs}


class BucketedRunner:
    def __init__(self, spec: GraphSpec, runners: Mapping[Bucket, Runner]) -> None:
        self._spec, self._runners = spec, runners
        first = next(iter(runners.values()))
        self.target, self.execution = first.target, first.execution

    def for_stream(self) -> "BucketedRunner":
        return BucketedRunner(self._spec, {bucket: runner.for_stream() for bucket, runner in self._runners.items()})

    def warm_up(self, row: Tensors) -> None:
        """Runs each bucket once, since some devices only compile at the first run."""
        for bucket, runner in self._runners.items():
            fitting = shortened(self._spec, row, bucket[1])
            runner.run(self._padded({name: array[None] for name, array in fitting.items()}, bucket))

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        shape = next(iter(inputs.values())).shape
        longest = self._spec.length_of({name: array[0] for name, array in inputs.items()})
        for (rows, length), runner in self._runners.items():
            if shape[0] <= rows and (not length or longest <= length):
                outputs = runner.run(self._padded(inputs, (rows, length)))
                per_row = {spec.graph_name for spec in self._spec.outputs if spec.batch_first}
                return {name: array[: shape[0]] if name in per_row else array for name, array in outputs.items()}
        raise InvalidInputError(f"no bucket holds the shape {list(shape)}")

    def _padded(self, inputs: Mapping[str, NDArray[Any]], bucket: Bucket) -> Tensors:
        """Spare rows repeat a real one: a row of nothing but padding can make NaNs."""
        shapes = bucket_shapes(self._spec, bucket)
        padded = {name: array[np.arange(bucket[0]).clip(max=len(array) - 1)] for name, array in inputs.items()}
        for spec in self._spec.sequences:
            array = padded[spec.name]
            widths = [(0, wanted - size) for wanted, size in zip(shapes[spec.name], array.shape, strict=True)]
            padded[spec.name] = np.pad(array, widths, constant_values=spec.pad_value or 0)
        return padded

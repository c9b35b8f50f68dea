"""Static shapes: a few graphs, compiled at load, and each batch padded up to the smallest that holds it."""

from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.batching.engine import shortened
from ortserve.bundle.manifest import GraphSpec
from ortserve.config.model import BucketsConfig
from ortserve.errors import ConversionError, InvalidInputError, RunError
from ortserve.graph.guards import describe, holds
from ortserve.runtime.session import Runner, Tensors

Bucket = tuple[int, int]  # rows and tokens; 0 tokens where rows have a fixed shape
_ALIGNMENT = 8  # tokens, for CUDA's attention kernel in FP16


def buckets_for(spec: GraphSpec, config: BucketsConfig) -> list[Bucket]:
    """The buckets to compile, smallest first. The last length is the model's own limit, so no text is cut to fit."""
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


def filling(spec: GraphSpec, row: Tensors, bucket: Bucket) -> Tensors:
    """Builds a batch of exactly the bucket's shape from one row."""
    return _padded(spec, {name: array[None] for name, array in shortened(spec, row, bucket[1]).items()}, bucket)


class BucketedRunner:
    def __init__(self, spec: GraphSpec, runners: Mapping[Bucket, Runner], otherwise: Runner | None = None) -> None:
        """`otherwise` takes the batches that no bucket holds, and those on which a bucket fails."""
        self._spec = spec
        self._runners = runners
        self._otherwise = otherwise
        first = next(iter(runners.values()))
        self.target = first.target
        self.execution = first.execution

    def for_stream(self) -> "BucketedRunner":
        runners = {bucket: runner.for_stream() for bucket, runner in self._runners.items()}
        return BucketedRunner(self._spec, runners, self._otherwise and self._otherwise.for_stream())

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        count, longest = _size_of(self._spec, inputs)
        for (rows, length), runner in self._runners.items():
            if count <= rows and (not length or longest <= length):
                try:
                    outputs = runner.run(_padded(self._spec, inputs, (rows, length)))
                except RunError:
                    if self._otherwise:  # only the fallback runner decides whether the input or the device is at fault
                        break
                    raise
                per_row = {spec.graph_name for spec in self._spec.outputs if spec.batch_first}
                return {name: array[:count] if name in per_row else array for name, array in outputs.items()}
        if self._otherwise:
            return self._otherwise.run(inputs)
        raise InvalidInputError(f"no bucket holds the shape {list(next(iter(inputs.values())).shape)}")


class RoundedRunner:
    """Pads each batch to a multiple of 8 tokens, if the model takes that length."""

    def __init__(self, spec: GraphSpec, runner: Runner) -> None:
        self._spec = spec
        self._runner = runner
        self.target = runner.target
        self.execution = runner.execution
        self._rounded = lru_cache(4096)(partial(_rounded, spec))

    def for_stream(self) -> "RoundedRunner":
        return RoundedRunner(self._spec, self._runner.for_stream())

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        return self._runner.run(_padded(self._spec, inputs, self._rounded(*_size_of(self._spec, inputs))))


def _rounded(spec: GraphSpec, rows: int, length: int) -> Bucket:
    bucket = rows, length + -length % _ALIGNMENT
    fits = bucket[1] <= (spec.max_length or 0) and all(holds(each, bucket_shapes(spec, bucket)) for each in spec.guards)
    return bucket if fits else (rows, length)


def _size_of(spec: GraphSpec, batch: Mapping[str, NDArray[Any]]) -> Bucket:
    return len(next(iter(batch.values()))), spec.length_of({name: array[0] for name, array in batch.items()})


def _padded(spec: GraphSpec, inputs: Mapping[str, NDArray[Any]], bucket: Bucket) -> Tensors:
    """Pads a batch to the bucket's shape. Extra rows repeat a real row, since a row of only padding can cause NaNs."""
    shapes = bucket_shapes(spec, bucket)
    padded = dict(inputs)
    for name, array in inputs.items():
        if len(array) < bucket[0]:
            padded[name] = array[np.arange(bucket[0]).clip(max=len(array) - 1)]
    for each in spec.sequences:
        if (array := padded[each.name]).shape != shapes[each.name]:
            padded[each.name] = np.full(shapes[each.name], each.pad_value or 0, array.dtype)
            padded[each.name][tuple(map(slice, array.shape))] = array
    return padded

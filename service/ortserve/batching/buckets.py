"""Static shapes: a few graphs, compiled at load, and each batch padded up to the smallest that holds it."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.manifest import Manifest
from ortserve.config.model import BucketsConfig
from ortserve.errors import ConversionError, InvalidInputError
from ortserve.graph.guards import describe, holds
from ortserve.runtime.session import Session, Tensors

Bucket = tuple[int, int]  # rows and tokens; 0 tokens where rows have a fixed shape


def buckets_for(manifest: Manifest, config: BucketsConfig) -> list[Bucket]:
    """Smallest first. The model's own limit is always the last length, so buckets cut no text."""
    lengths = [0]
    if any(-1 in spec.shape for spec in manifest.inputs):
        if manifest.pad_values is None:
            raise ConversionError("static shapes need rows of a fixed shape, or text and a tokenizer with a pad token")
        limit = manifest.settings["max_length"]
        lengths = sorted({min(length, limit) for length in (*config.length, limit)})
    buckets = list(product([manifest.fixed_batch] if manifest.fixed_batch else sorted(set(config.batch)), lengths))
    for bucket, guard in product(buckets, manifest.guards):
        if not holds(guard, bucket_shapes(manifest, bucket)):
            raise ConversionError(f"buckets: the model only takes shapes where {describe(guard)}; set `buckets` to fit")
    return buckets


def bucket_shapes(manifest: Manifest, bucket: Bucket) -> dict[str, tuple[int, ...]]:
    rows, length = bucket
    return {spec.name: (rows, *(length if size == -1 else size for size in spec.shape)) for spec in manifest.inputs}


class BucketedSession:
    def __init__(self, manifest: Manifest, sessions: dict[Bucket, Session], row: Tensors) -> None:
        """Runs each bucket once on `row`, since some devices only compile at the first run."""
        self._manifest, self._sessions = manifest, sessions
        first = next(iter(sessions.values()))
        self.target, self.execution = first.target, first.execution
        for bucket, session in sessions.items():
            session.run(
                self._padded({name: x[None, : bucket[1]] if bucket[1] else x[None] for name, x in row.items()}, bucket)
            )

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        shape = next(iter(inputs.values())).shape
        for (rows, length), session in self._sessions.items():
            if shape[0] <= rows and (not length or shape[1] <= length):
                outputs = session.run(self._padded(inputs, (rows, length)))
                per_row = {spec.graph_name for spec in self._manifest.outputs if spec.batch_first}
                return {name: array[: shape[0]] if name in per_row else array for name, array in outputs.items()}
        raise InvalidInputError(f"no bucket holds the shape {list(shape)}")

    def _padded(self, inputs: Mapping[str, NDArray[Any]], bucket: Bucket) -> Tensors:
        """Spare rows repeat a real one: a row of nothing but padding can make NaNs."""
        rows, length = bucket
        padded = {}
        for name, array in inputs.items():
            if length and self._manifest.pad_values:
                array = np.pad(
                    array, ((0, 0), (0, length - array.shape[1])), constant_values=self._manifest.pad_values[name]
                )
            padded[name] = array[np.arange(rows).clip(max=len(array) - 1)]
        return padded

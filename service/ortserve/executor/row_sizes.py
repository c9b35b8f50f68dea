"""How much memory a row needs while it waits and while it runs, and whether that is allowed."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ortserve.bundle.manifest import GraphSpec
from ortserve.errors import TooLargeError
from ortserve.runtime.session import Tensors
from ortserve.tuning.plan import Growth

_ARRAY_BYTES = 256  # overhead per array: the object, and its entries in the queue and in the results
_BATCH_BYTES = 2**26  # rows that need more than this together gain nothing from sharing a batch


class RowSizes:
    def __init__(
        self, spec: GraphSpec, growth: Growth | None, max_run_bytes: int, max_shapes: Mapping[str, Sequence[int]]
    ) -> None:
        """`max_shapes` come from the config.

        If they bound every variable axis, they limit a row's size in place of the estimate of its memory.
        """
        self._is_limited_by_hand = not (growth and growth.sizing_inputs()) and all(
            size != -1 or (each.name in max_shapes and max_shapes[each.name][axis] != -1)
            for each in spec.inputs
            for axis, size in enumerate(each.shape)
        )
        self._spec = spec
        self._growth = growth
        self._max_run_bytes = max_run_bytes
        self._max_shapes = max_shapes
        self._copies = 1  # how many copies of each row and its outputs are held
        self._fixed_bytes = _ARRAY_BYTES * (len(spec.inputs) + len(spec.outputs))
        self._token_bytes = 0
        if spec.decoder:
            self._fixed_bytes += 16 * spec.decoder.positions  # its tokens, and their times
        for output in () if spec.decoder else spec.outputs:
            size = math.prod(map(abs, output.shape)) * np.dtype(output.dtype).itemsize
            if output.length_axis is None:
                self._fixed_bytes += size
            else:
                self._token_bytes += size

    def in_two_processes(self) -> "RowSizes":
        doubled = copy.copy(self)
        doubled._copies = 2
        return doubled

    @property
    def generates(self) -> bool:
        return self._spec.decoder is not None

    def tokens(self, rows: Iterable[Tensors]) -> int:
        return sum(map(self._spec.length_of, rows))

    def held_bytes(self, row: Tensors) -> int:
        """The memory that the row and its outputs hold. Raises `TooLargeError` for a row that must not run."""
        size = self._fixed_bytes
        for array in row.values():
            size += array.nbytes
        if self._token_bytes:  # twice: the outputs keep their padding, and the task has notes on each token
            size += 2 * self._token_bytes * self._spec.length_of(row)
        for name, most in self._max_shapes.items():
            if any(size > limit != -1 for size, limit in zip(row[name].shape, most, strict=True)):
                raise TooLargeError(f"{name} has shape {list(row[name].shape)}, and its max_shape is {list(most)}")
        if self._spec.decoder and (needed := self._spec.cache_bytes(row)) > self._max_run_bytes:
            raise TooLargeError(
                f"generating this answer could take {needed} bytes, and max_run_bytes is {self._max_run_bytes}; ask "
                "for fewer beams or tokens, or raise ORTSERVE_MAX_RUN_BYTES"
            )
        if self._growth:
            if not self._is_limited_by_hand and (needed := self._growth.running_bytes(row)) > self._max_run_bytes:
                shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in row.items())
                shapes += "".join(f", with these values of {name}," for name in self._growth.sizing_inputs())
                raise TooLargeError(
                    f"running a row of the shape {shapes} would take about {needed} bytes, and max_run_bytes is "
                    f"{self._max_run_bytes}; send a smaller one, or raise ORTSERVE_MAX_RUN_BYTES"
                )
            size += self._growth.output_bytes(row)
        return size * self._copies

    def most_rows(self, row: Tensors) -> int | None:
        """The most rows of this size that may share a batch, or None if their size sets no limit."""
        return max(_BATCH_BYTES // max(self._growth.running_bytes(row), 1), 1) if self._growth else None

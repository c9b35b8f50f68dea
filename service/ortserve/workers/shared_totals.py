"""The numbers that the server's limits go by, in memory that all its processes share.

It is a table with a row for each total and a column for each worker. The memory has no name, so it goes with the last
process that holds it, however that ends.
"""

import math
import mmap
import os
import tempfile
from collections.abc import MutableSequence
from typing import Self, cast

import numpy as np

from ortserve.config.keys import MOST_CALLERS
from ortserve.pipeline.admission import WorkTotals
from ortserve.pipeline.totals import SharedTotal

MOST_VERSIONS = 4096
_MEMORY, _CONNECTIONS, _ARRIVING, _FIRST_VERSION = range(4)
_ROWS_FOR_EACH_VERSION = 3
_FIRST_CALLER = _FIRST_VERSION + _ROWS_FOR_EACH_VERSION * MOST_VERSIONS
_ROWS = _FIRST_CALLER + MOST_CALLERS


class SharedTotals:
    def __init__(self, descriptor: int, column: int) -> None:
        """The server's own process has the last column, and the workers the others."""
        self.descriptor = descriptor
        self._column = column
        self._table = np.frombuffer(mmap.mmap(descriptor, 0), np.float64).reshape(_ROWS, -1)
        self.workers: int = self._table.shape[1] - 1

    @classmethod
    def create(cls, workers: int) -> Self:
        with tempfile.TemporaryFile() as file:  # conda's Python has no memfd_create
            descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, _ROWS * (workers + 1) * np.float64().itemsize)
        totals = cls(descriptor, workers)
        totals._table[_ARRIVING] = math.inf
        return totals

    def clear(self, column: int) -> None:
        """For a worker that has ended."""
        self._table[:, column] = 0
        self._table[_ARRIVING, column] = math.inf

    def clear_work(self, column: int) -> None:
        """For a worker that does not respond, whose figures would stay as they are while its work gets done."""
        self._table[_FIRST_VERSION:, column] = 0

    def memory(self) -> SharedTotal:
        return self._total(_MEMORY, self.workers + 1)

    def connections(self) -> SharedTotal:
        return self._total(_CONNECTIONS, self.workers)

    def arriving_connections(self) -> SharedTotal:
        return self._total(_ARRIVING, self.workers)

    def rates(self) -> MutableSequence[float]:
        """A cell for each caller, which all workers write. It is in the server's column, to outlast a worker."""
        return cast(MutableSequence[float], self._table[_FIRST_CALLER:, self.workers])

    def work(self, slot: int) -> WorkTotals:
        first = _FIRST_VERSION + _ROWS_FOR_EACH_VERSION * slot
        return cast(WorkTotals, tuple(self._total(first + row, self.workers) for row in range(_ROWS_FOR_EACH_VERSION)))

    def _total(self, row: int, columns: int) -> SharedTotal:
        return SharedTotal(cast(MutableSequence[float], self._table[row, :columns].data), self._column)

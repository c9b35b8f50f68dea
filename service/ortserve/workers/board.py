"""The numbers that the server's limits go by, in memory that all its processes share.

It is a table with a row for each total and a column for each worker. The memory has no name, so it goes with the last
process that holds it, however that ends.
"""

import math
import mmap
import os
from collections.abc import MutableSequence
from typing import Self, cast

import numpy as np

from ortserve.serving.admission import QueueShares
from ortserve.serving.shares import Share

MOST_DEPLOYMENTS = 4096
_MEMORY, _CONNECTIONS, _ARRIVING, _FIRST_QUEUE = range(4)
_ROWS = _FIRST_QUEUE + 2 * MOST_DEPLOYMENTS


class Board:
    def __init__(self, descriptor: int, column: int) -> None:
        """The server's own process has the last column, and the workers the others."""
        self.descriptor, self._column = descriptor, column
        self._table = np.frombuffer(mmap.mmap(descriptor, 0), np.float64).reshape(_ROWS, -1)
        self.workers: int = self._table.shape[1] - 1

    @classmethod
    def create(cls, workers: int) -> Self:
        os.ftruncate(descriptor := os.memfd_create("ortserve"), _ROWS * (workers + 1) * np.float64().itemsize)
        board = cls(descriptor, workers)
        board._table[_ARRIVING] = math.inf
        return board

    def clear(self, column: int) -> None:
        """For a worker that has ended."""
        self._table[:, column] = 0
        self._table[_ARRIVING, column] = math.inf

    def clear_queues(self, column: int) -> None:
        """For a worker that does not respond, whose figures would stay as they are while its work gets done."""
        self._table[_FIRST_QUEUE:, column] = 0

    def memory(self) -> Share:
        return self._share(_MEMORY, self.workers + 1)

    def connections(self) -> Share:
        return self._share(_CONNECTIONS, self.workers)

    def arriving_connections(self) -> Share:
        return self._share(_ARRIVING, self.workers)

    def queue(self, key: int) -> QueueShares:
        return QueueShares(*(self._share(_FIRST_QUEUE + 2 * key + row, self.workers) for row in (0, 1)))

    def _share(self, row: int, columns: int) -> Share:
        return Share(cast(MutableSequence[float], self._table[row, :columns].data), self._column)

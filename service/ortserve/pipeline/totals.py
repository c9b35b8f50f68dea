"""Totals that hold for the whole server, however many processes take its requests."""

from array import array
from collections.abc import MutableSequence


class SharedTotal:
    """This process's part of a total. Each process writes only its own part, so they need no lock between them."""

    __slots__ = ("_index", "parts")

    def __init__(self, parts: MutableSequence[float] | None = None, index: int = 0) -> None:
        """`parts` is in shared memory. Without it, this process is the only one."""
        self.parts = array("d", [0]) if parts is None else parts
        self._index = index

    @property
    def own(self) -> float:
        return self.parts[self._index]

    @property
    def total(self) -> float:
        return sum(self.parts)

    def add(self, amount: float) -> float:
        """Returns the new total. It is read after the write, so two processes cannot both claim the last space."""
        self.parts[self._index] += amount
        return sum(self.parts)

    def set(self, amount: float) -> float:
        """Returns the new total."""
        self.parts[self._index] = amount
        return sum(self.parts)

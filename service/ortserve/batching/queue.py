"""Which waiting rows run together.

Padding a first-come batch to its longest text costs more than batching gains, so a batch is the oldest row plus
rows of about its length. Always starting from the oldest row means that none starves.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


@dataclass(frozen=True)
class Limits:
    max_rows: int
    max_tokens: int  # rows times the longest length; a longer row runs alone
    max_padding: float = 0.15  # of those tokens


class Waiting(Protocol):
    length: int
    group: Hashable  # only rows of one group can share a batch
    taken: bool


Entry = TypeVar("Entry", bound=Waiting)


class RowQueue(Generic[Entry]):
    """Not thread-safe. Rows that are no longer `wanted` are dropped when their turn comes."""

    def __init__(self, wanted: Callable[[Entry], bool]) -> None:
        self._wanted = wanted
        self._by_age: deque[Entry] = deque()  # taken rows stay until they reach the front
        self._by_length: dict[Hashable, dict[int, deque[Entry]]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, entry: Entry) -> None:
        self._by_age.append(entry)
        self._by_length.setdefault(entry.group, {}).setdefault(entry.length, deque()).append(entry)
        self._size += 1

    def oldest(self) -> Entry | None:
        while self._by_age:
            entry = self._by_age[0]
            if not entry.taken:
                if self._wanted(entry):
                    return entry
                self._pop(entry.group, entry.length)
            self._by_age.popleft()
        return None

    def take(self, limits: Limits) -> list[Entry]:
        first = self.oldest()
        if first is None:
            return []
        lengths = self._by_length[first.group]
        batch: list[Entry] = []
        longest = tokens = 0
        for length in sorted(lengths, key=lambda length: abs(length - first.length)):
            while length in lengths and len(batch) < limits.max_rows:
                padded = (len(batch) + 1) * max(longest, length)
                if batch and (padded > limits.max_tokens or tokens + length < padded * (1 - limits.max_padding)):
                    break
                entry = self._pop(first.group, length)
                if self._wanted(entry):
                    batch.append(entry)
                    longest, tokens = max(longest, length), tokens + length
        self.oldest()  # lets go of the taken rows now, not when the next request comes
        return batch

    def _pop(self, group: Hashable, length: int) -> Entry:
        lengths = self._by_length[group]
        entry = lengths[length].popleft()
        entry.taken = True
        self._size -= 1
        if not lengths[length]:
            del lengths[length]
        if not lengths:
            del self._by_length[group]
        return entry

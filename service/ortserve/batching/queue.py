"""Which waiting rows run together.

Padding a first-come batch to its longest text costs more than batching gains, so a batch is one row plus rows of about
its length. Requests take turns at giving that first row: none starves, and a small one never waits for a large one.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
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
    most_rows: int  # in a batch of this group
    taken: bool


Entry = TypeVar("Entry", bound=Waiting)


class RowQueue(Generic[Entry]):
    """Not thread-safe. Rows that are no longer `wanted` are dropped when their turn comes."""

    def __init__(self, wanted: Callable[[Entry], bool]) -> None:
        self._wanted = wanted
        self._turns: deque[deque[Entry]] = deque()  # each request's rows; taken ones stay until they reach the front
        self._by_length: dict[Hashable, dict[int, OrderedDict[Entry, None]]] = {}  # oldest first
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, request: Iterable[Entry]) -> None:
        self._turns.append(rows := deque(request))
        self._size += len(rows)
        for entry in rows:
            lengths = self._by_length.setdefault(entry.group, {})
            if entry.length not in lengths:
                lengths[entry.length] = OrderedDict()
            lengths[entry.length][entry] = None

    def next_row(self) -> Entry | None:
        """The row that the next batch starts from."""
        while self._turns:
            rows = self._turns[0]
            while rows:
                if not rows[0].taken:
                    if self._wanted(rows[0]):
                        return rows[0]
                    self._remove(rows[0])
                rows.popleft()
            self._turns.popleft()
        return None

    def take(self, limits: Limits, most_rows: int) -> list[Entry]:
        first = self.next_row()
        if first is None:
            return []
        lengths = self._by_length[first.group]
        most_rows = min(limits.max_rows, most_rows, first.most_rows)
        self._remove(first)
        batch = [first]
        longest = first.length
        tokens = first.length
        for length in sorted(lengths, key=lambda length: abs(length - first.length)):
            while length in lengths and len(batch) < most_rows:
                padded = (len(batch) + 1) * max(longest, length)
                if padded > limits.max_tokens or tokens + length < padded * (1 - limits.max_padding):
                    break
                self._remove(entry := next(iter(lengths[length])))
                if self._wanted(entry):
                    batch.append(entry)
                    longest = max(longest, length)
                    tokens = tokens + length
        rows = self._turns.popleft()
        while rows and rows[0].taken:
            rows.popleft()
        if rows:
            self._turns.append(rows)
        self.next_row()  # lets go of the taken rows now, not when the next request comes
        return batch

    def _remove(self, entry: Entry) -> None:
        lengths = self._by_length[entry.group]
        del lengths[entry.length][entry]
        entry.taken = True
        self._size -= 1
        if not lengths[entry.length]:
            del lengths[entry.length]
        if not lengths:
            del self._by_length[entry.group]

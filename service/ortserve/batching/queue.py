"""Chooses which waiting rows run together.

Padding a first-come batch to its longest text costs more than batching gains, so a batch is one row plus rows of
similar length. Requests take turns to supply that first row, so none starves and a small request never waits for a
large one. Callers take turns in the same way, and a batch is filled from the current caller's rows before any others.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


@dataclass(frozen=True)
class Limits:
    max_rows: int
    max_tokens: int  # rows times the longest length; a longer row runs alone
    max_padding: float = 0.15  # the share of a batch's tokens that may be padding


class Waiting(Protocol):
    length: int
    group: Hashable  # only rows of one group can share a batch
    most_rows: int  # the row limit for a batch of this group
    taken: bool


Entry = TypeVar("Entry", bound=Waiting)


class RowQueue(Generic[Entry]):
    """Not thread-safe. Rows that are no longer `wanted` are dropped when their turn comes."""

    def __init__(self, wanted: Callable[[Entry], bool]) -> None:
        self._wanted = wanted
        # Each request's rows, by caller. Rows that were taken stay here until they reach the front.
        self._turns: OrderedDict[str, deque[deque[Entry]]] = OrderedDict()
        # By group, caller and length; oldest first.
        self._waiting: dict[Hashable, dict[str, dict[int, OrderedDict[Entry, None]]]] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, request: Iterable[Entry], caller: str = "") -> None:
        if caller not in self._turns:
            self._turns[caller] = deque()
        self._turns[caller].append(rows := deque(request))
        self._size += len(rows)
        for entry in rows:
            lengths = self._waiting.setdefault(entry.group, {}).setdefault(caller, {})
            if entry.length not in lengths:
                lengths[entry.length] = OrderedDict()
            lengths[entry.length][entry] = None

    def next_row(self) -> Entry | None:
        """The row that the next batch starts from."""
        while self._turns:
            caller, requests = next(iter(self._turns.items()))
            while requests:
                rows = requests[0]
                while rows:
                    if not rows[0].taken:
                        if self._wanted(rows[0]):
                            return rows[0]
                        self._remove(rows[0], caller)
                    rows.popleft()
                requests.popleft()
            del self._turns[caller]
        return None

    def take(self, limits: Limits, most_rows: int) -> list[Entry]:
        first = self.next_row()
        if first is None:
            return []
        caller, requests = next(iter(self._turns.items()))
        by_caller = self._waiting[first.group]
        most_rows = min(limits.max_rows, most_rows, first.most_rows)
        self._remove(first, caller)
        batch = [first]
        longest = first.length
        tokens = first.length
        for owner in self._turns:
            if len(batch) >= most_rows:
                break
            lengths = by_caller.get(owner, {})
            for length in sorted(lengths, key=lambda length: abs(length - first.length)):
                while length in lengths and len(batch) < most_rows:
                    padded = (len(batch) + 1) * max(longest, length)
                    if padded > limits.max_tokens or tokens + length < padded * (1 - limits.max_padding):
                        break
                    self._remove(entry := next(iter(lengths[length])), owner)
                    if self._wanted(entry):
                        batch.append(entry)
                        longest = max(longest, length)
                        tokens += length
        rows = requests.popleft()
        while rows and rows[0].taken:
            rows.popleft()
        if rows:
            requests.append(rows)
        self._turns.move_to_end(caller)
        self.next_row()  # lets go of the taken rows now, not when the next request comes
        return batch

    def _remove(self, entry: Entry, caller: str) -> None:
        by_caller = self._waiting[entry.group]
        lengths = by_caller[caller]
        del lengths[entry.length][entry]
        entry.taken = True
        self._size -= 1
        if not lengths[entry.length]:
            del lengths[entry.length]
            if not lengths:
                del by_caller[caller]
                if not by_caller:
                    del self._waiting[entry.group]

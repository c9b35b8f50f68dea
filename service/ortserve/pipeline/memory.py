"""One bound on the memory that requests hold, from the first byte of a body to the last byte of its reply."""

import sys
import threading
from collections import defaultdict

from ortserve.errors import OverloadedError, TooLargeError
from ortserve.pipeline.totals import SharedTotal

_SMALL_REQUEST_BYTES = 2**17
_SHARE_FOR_LARGE_REQUESTS = 7 / 8  # so that large requests cannot shut out small ones


class MemoryBudget:
    """Thread-safe."""

    def __init__(self, limit_bytes: int, used: SharedTotal | None = None) -> None:
        self.limit_bytes = limit_bytes
        self.used = used or SharedTotal()
        self.by_model: defaultdict[str, int] = defaultdict(int)  # under "" until a request's model is known
        self.by_caller: defaultdict[str, int] = defaultdict(int)
        self.large_growths = 0  # how many times a large request has reserved more
        self.lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        """The bytes reserved by all of the server's processes, whereas `by_model` covers only this process."""
        return int(self.used.total)


class Reservation:
    """One request's part of a budget. Whoever allocates memory for the request grows it."""

    __slots__ = ("_budget", "_is_admitted", "_model", "_released", "caller", "size_bytes")

    def __init__(self, budget: MemoryBudget, model: str = "", is_admitted: bool = False) -> None:
        """`is_admitted` is for a step of a chain, which is refused only if it could never fit."""
        self._is_admitted = is_admitted
        self._budget = budget
        self._model = model
        self._released = False
        self.caller = ""  # see `Call`. Set it before anything is reserved
        self.size_bytes = 0

    def grow(self, more_bytes: int, regardless: bool = False) -> None:
        """Reserves more memory, or raises. `regardless` is for memory already in use, which cannot be refused."""
        budget = self._budget
        with budget.lock:
            if self._released:  # stops a thread that is still working for the request
                raise OverloadedError("the request has ended", 1)
            total = budget.used.add(more_bytes)
            regardless |= self._is_admitted and self.size_bytes + more_bytes <= budget.limit_bytes
            if 2 * total > budget.limit_bytes and not (regardless or self._has_room(more_bytes, total)):
                budget.used.add(-more_bytes)
                self.require_possible(more_bytes)
                raise OverloadedError(
                    f"the queue is full (max_queue_bytes is {budget.limit_bytes}); try again later", 1
                )
            self.size_bytes += more_bytes
            if self.size_bytes > _SMALL_REQUEST_BYTES:
                budget.large_growths += 1
            budget.by_model[self._model] += more_bytes
            budget.by_caller[self.caller] += more_bytes

    def require_possible(self, more_bytes: int) -> None:
        if (own := self.size_bytes + more_bytes) > (limit := self._budget.limit_bytes):
            raise TooLargeError(
                f"the request needs over {own} bytes of memory, and max_queue_bytes is {limit}; split it"
            )

    def count_for(self, model: str) -> None:
        if model != self._model:
            with self._budget.lock:
                self._budget.by_model[self._model] -= self.size_bytes
                self._budget.by_model[model] += self.size_bytes
                self._model = model

    def release(self) -> None:
        budget = self._budget
        with budget.lock:
            budget.used.add(-self.size_bytes)
            budget.by_model[self._model] -= self.size_bytes
            budget.by_caller[self.caller] -= self.size_bytes
            self.size_bytes = 0
            self._released = True

    def _has_room(self, more_bytes: int, total: float) -> bool:
        own = self.size_bytes + more_bytes
        limit = self._budget.limit_bytes
        # A caller's other requests may hold only as much as is still free, so flooding callers leave room for the rest.
        of_caller = (self._budget.by_caller[self.caller] - self.size_bytes) * len(self._budget.used.parts)
        if self.caller and of_caller > max(limit - total, _SMALL_REQUEST_BYTES):
            return False
        if own <= _SMALL_REQUEST_BYTES:  # an otherwise idle model takes a small request even if the budget is full
            return total <= limit or (own <= limit and self._budget.by_model[self._model] == self.size_bytes)
        return total <= (limit * _SHARE_FOR_LARGE_REQUESTS if total - own > _SMALL_REQUEST_BYTES else limit)


def unlimited() -> Reservation:
    """For a call whose caller bounds the memory in another way."""
    return Reservation(MemoryBudget(sys.maxsize))

"""One bound on the memory that requests hold, from the first byte of a body to the last byte of its reply."""

import threading
import time
from collections import defaultdict

from ortserve.errors import OverloadedError, TooLargeError
from ortserve.runtime.memory import trim_heap

_SMALL_REQUEST_BYTES = 2**17
_SHARE_FOR_LARGE_REQUESTS = 7 / 8  # so that they cannot shut out the small ones
_BUSY_SHARE = 1 / 8
_TRIM_EVERY_S, _TRIM_AFTER_BUSY_S = 0.1, 1


class MemoryBudget:
    """Thread-safe."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self.by_model: defaultdict[str, int] = defaultdict(int)  # under "" until a request's model is known
        self.lock = threading.Lock()

    def keep_heap_trimmed(self) -> None:
        """Never returns. glibc keeps freed small blocks, so a burst of large ones would come on top of a past burst."""
        until = 0.0
        while True:
            time.sleep(_TRIM_EVERY_S)
            if self.used_bytes > self.limit_bytes * _BUSY_SHARE:
                until = time.monotonic() + _TRIM_AFTER_BUSY_S
            if time.monotonic() < until:
                trim_heap()


class Reservation:
    """One request's share of a budget. Whoever allocates memory for the request grows it."""

    __slots__ = ("_budget", "_model", "_released", "size_bytes")

    def __init__(self, budget: MemoryBudget, model: str = "") -> None:
        self._budget, self._model, self.size_bytes, self._released = budget, model, 0, False

    def grow(self, more_bytes: int, regardless: bool = False) -> None:
        """`regardless` is for memory that is already in use, and cannot be refused any more."""
        budget = self._budget
        with budget.lock:
            if self._released or (budget.used_bytes + more_bytes > budget.limit_bytes // 2 and not regardless):
                self._require_room(more_bytes)
            self.size_bytes += more_bytes
            budget.used_bytes += more_bytes
            budget.by_model[self._model] += more_bytes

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
            budget.used_bytes -= self.size_bytes
            budget.by_model[self._model] -= self.size_bytes
            self.size_bytes, self._released = 0, True

    def _require_room(self, more_bytes: int) -> None:
        if self._released:  # stops a thread that still works for it
            raise OverloadedError("the request has ended", 1)
        self.require_possible(more_bytes)
        budget = self._budget
        own, total, limit = self.size_bytes + more_bytes, budget.used_bytes + more_bytes, budget.limit_bytes
        if own <= _SMALL_REQUEST_BYTES:  # whatever the others hold, a model that has nothing else to do takes one
            fits = total <= limit or budget.by_model[self._model] == self.size_bytes
        else:
            fits = total <= (limit * _SHARE_FOR_LARGE_REQUESTS if total - own > _SMALL_REQUEST_BYTES else limit)
        if not fits:
            raise OverloadedError(f"the queue is full (max_queue_bytes is {limit}); try again later", 1)

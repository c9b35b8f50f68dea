"""One bound on the memory that requests hold, from the first byte of a body to the last byte of its reply."""

import threading

from ortserve.errors import OverloadedError, TooLargeError

_SMALL_REQUEST_BYTES = 2**17
_SHARE_FOR_LARGE_REQUESTS = 7 / 8  # so that they cannot shut out the small ones


class MemoryBudget:
    """Thread-safe."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self.lock = threading.Lock()


class Reservation:
    """One request's share of a budget. Whoever is about to allocate memory for the request grows it first."""

    __slots__ = ("_budget", "_released", "size_bytes")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.size_bytes, self._released = budget, 0, False

    def grow(self, more_bytes: int) -> None:
        budget = self._budget
        with budget.lock:
            if self._released:  # a thread is finishing its step for a request that has gone
                return
            own, total, limit = self.size_bytes + more_bytes, budget.used_bytes + more_bytes, budget.limit_bytes
            if own > limit:
                raise TooLargeError(
                    f"the request needs over {own} bytes of memory, and max_queue_bytes is {limit}; split it"
                )
            both_large = min(own, total - own) > _SMALL_REQUEST_BYTES
            if total > (limit * _SHARE_FOR_LARGE_REQUESTS if both_large else limit):
                raise OverloadedError(f"the queue is full (max_queue_bytes is {limit}); try again later", 1)
            self.size_bytes, budget.used_bytes = own, total

    def shrink(self, fewer_bytes: int) -> None:
        with self._budget.lock:
            fewer_bytes = min(fewer_bytes, self.size_bytes)
            self.size_bytes -= fewer_bytes
            self._budget.used_bytes -= fewer_bytes

    def release(self) -> None:
        with self._budget.lock:
            self._budget.used_bytes -= self.size_bytes
            self.size_bytes, self._released = 0, True

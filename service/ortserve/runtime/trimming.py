"""Gives back the device memory that large batches took, once they have stopped coming."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from ortserve.errors import RunError
from ortserve.runtime.types import Tensors

QUIET_S = 10  # freeing stalls the GPU, and so does allocating again
_LARGE = 8  # a batch is large if it is over this many times the smallest so far

_running = threading.Lock()
atexit.register(_running.acquire, timeout=5)  # a thread that is inside ONNX Runtime at the exit aborts the process


class Trimmer:
    """Trims one session's arena. ONNX Runtime shrinks it only at the end of a run, so the smallest batch is rerun."""

    def __init__(self, run_and_shrink: Callable[[Tensors], None]) -> None:
        """`run_and_shrink` must be a bound method. It is held weakly, so the session can still be freed."""
        self._run_and_shrink = weakref.WeakMethod(run_and_shrink)
        self._lock = threading.Lock()
        self._smallest: Tensors | None = None
        self._peak = 0  # the size of the largest batch since the last trim
        self._due = 0.0

    def note(self, batch: Tensors, has_worked: bool) -> None:
        size = _size_of(batch)
        with self._lock:
            if has_worked and (self._smallest is None or size < _size_of(self._smallest)):
                self._smallest = {name: array.copy() for name, array in batch.items()}
            if self._smallest is None or size <= max(_LARGE * _size_of(self._smallest), self._peak / 2):
                return
            self._due = time.monotonic() + QUIET_S
            if not self._peak:
                threading.Thread(target=self._trim_when_due, name="trimming", daemon=True).start()
            self._peak = max(self._peak, size)

    def _trim_when_due(self) -> None:
        while (left_s := self._due - time.monotonic()) > 0:
            time.sleep(left_s)
        with self._lock:
            self._peak = 0
        if (run_and_shrink := self._run_and_shrink()) and self._smallest is not None:
            with _running, suppress(RunError):  # if the device has failed, the next request will detect it
                run_and_shrink(self._smallest)


def _size_of(batch: Tensors) -> int:
    return sum(array.nbytes for array in batch.values())

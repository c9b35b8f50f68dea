"""Keeps all other use of a GPU away while a CUDA graph is captured.

ONNX Runtime captures in CUDA's global mode, in which an allocation or a copy on any other thread fails, and spoils the
capture too. That thread may be serving another model.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ortserve.errors import RuntimeFailedError

_PATIENCE_S = 0.5  # short, because other models wait while a capture does
_TRIES = 20


class CaptureGate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users = 0
        self._capturing: int | None = None  # the id of the thread that is capturing

    def __enter__(self) -> None:
        """Enters for ordinary use of the GPU, which any number of threads may do at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._capturing in (None, threading.get_ident()))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify_all()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        for _ in range(_TRIES):
            with self._changed:
                self._changed.wait_for(lambda: self._capturing is None)
                self._capturing = threading.get_ident()
                if self._changed.wait_for(lambda: not self._users, _PATIENCE_S):
                    break
            self._open()
            time.sleep(_PATIENCE_S)
        else:
            raise RuntimeFailedError("another model kept the GPU busy, so no CUDA graph could be recorded")
        try:
            yield
        finally:
            self._open()

    def _open(self) -> None:
        with self._changed:
            self._capturing = None
            self._changed.notify_all()


GPU_GATE = CaptureGate()

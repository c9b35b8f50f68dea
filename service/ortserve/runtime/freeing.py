"""Frees a device's memory inside its provider's gate, like any other use of the device.

Python may drop the last reference on any thread, including the event loop's or one that is already inside the gate. So
freeing is left to a dedicated thread, which can wait for the gate.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any

Gate = AbstractContextManager[Any]

_waiting = SimpleQueue[tuple[Gate, Callable[[], object]]]()  # the only queue that is safe in a finalizer
_starting = threading.Lock()
_thread: threading.Thread | None = None


def free_after(owner: object, gate: Gate, free: Callable[[], object]) -> None:
    """Calls `free` once `owner` is gone."""
    _start()
    weakref.finalize(owner, _waiting.put, (gate, free)).atexit = False


def free_attributes_after(owner: object, gate: Gate) -> None:
    """Frees `owner`'s attributes once it is gone. None of them may refer to `owner`, or it is never collected."""
    free_after(owner, gate, vars(owner).clear)


def wait_until_freed() -> None:
    """Waits for the memory of every owner collected so far to be freed. The caller must be outside every gate."""
    _start()
    is_done = False
    while not is_done:  # freeing one object may drop the last reference to another owner
        _waiting.put((nullcontext(), (reached := threading.Event()).set))
        reached.wait()
        is_done = _waiting.empty()


def _start() -> None:
    global _thread
    with _starting:
        if not (_thread and _thread.is_alive()):  # the thread does not survive a fork
            _thread = threading.Thread(target=_free_in_turn, name="freeing", daemon=True)
            _thread.start()


def _free_in_turn() -> None:
    while True:
        gate, free = _waiting.get()
        with gate:
            free()

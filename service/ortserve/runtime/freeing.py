"""Frees a device's memory inside its provider's gate, as any other use of the device.

Python may drop the last reference on any thread, also the event loop's or one that is inside the gate. So the work is
left to a thread that can wait.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any

Gate = AbstractContextManager[Any]

_waiting = SimpleQueue[tuple[Gate, Callable[[], object]]]()  # the one kind of queue that a finalizer may fill
_starting = threading.Lock()
_thread: threading.Thread | None = None


def free_after(owner: object, gate: Gate, free: Callable[[], object]) -> None:
    """Calls `free` once `owner` is gone."""
    _start()
    weakref.finalize(owner, _waiting.put, (gate, free)).atexit = False


def free_attributes_after(owner: object, gate: Gate) -> None:
    """None of them may refer to `owner`, which would then never go."""
    free_after(owner, gate, vars(owner).clear)


def wait_until_freed() -> None:
    """For all that is gone by now. The caller must be outside every gate."""
    _start()
    is_done = False
    while not is_done:  # what is freed may have been the last to hold another owner
        _waiting.put((nullcontext(), (reached := threading.Event()).set))
        reached.wait()
        is_done = _waiting.empty()


def _start() -> None:
    global _thread
    with _starting:
        if not (_thread and _thread.is_alive()):  # a fork leaves it behind
            _thread = threading.Thread(target=_free_in_turn, name="freeing", daemon=True)
            _thread.start()


def _free_in_turn() -> None:
    while True:
        gate, free = _waiting.get()
        with gate:
            free()

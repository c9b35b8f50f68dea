"""Lets one load at a time do some heavy work."""

import threading
import time

from ortserve.loading.load import Load

_LOOK_EVERY_S = 0.05
_IDLE_S = 5  # a child that uses no CPU for this long disturbs nobody
_LONGEST_HOLD_S = 600  # a load that spins for ever must not stop all others


class LoadLock:
    """A holder that has gone quiet, or has held it for too long, loses it."""

    def __init__(self, work: str) -> None:
        self._work = work
        self._released = threading.Condition()
        self._holder: Load | None = None
        self._cpu_s: float | None = None  # of the holder's children
        self._taken = 0.0
        self._last_active = 0.0

    def acquire(self, load: Load) -> None:
        """Its holder may acquire it again."""
        with self._released:
            if not self._is_free_for(load):
                load.progress(f"waiting for another model's {self._work}")
            while not self._is_free_for(load):
                started = time.monotonic()
                self._released.wait(_LOOK_EVERY_S)
                load.waited_s += time.monotonic() - started
                load.require_wanted()
            self._holder = load
            self._cpu_s = None
            self._taken = time.monotonic()

    def release(self, load: Load) -> None:
        """Does nothing unless `load` holds it."""
        with self._released:
            if self._holder is load:
                self._holder = None
                self._released.notify()

    def _is_free_for(self, load: Load) -> bool:
        holder = self._holder
        if holder is None or holder is load or holder.is_cancelled:
            return True
        now = time.monotonic()
        if (cpu_s := holder.children.cpu_seconds()) is None or cpu_s != self._cpu_s:
            self._cpu_s = cpu_s
            self._last_active = now
        return now - self._last_active >= _IDLE_S or now - self._taken >= _LONGEST_HOLD_S

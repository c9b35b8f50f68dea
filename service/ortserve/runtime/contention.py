"""Whether other work is competing for this process's cores."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from ortserve.runtime.cpu import usable_cores

_SPIN_S = 0.04  # several of the scheduler's time slices
_QUIET_SPINS = 6
IDLE_SHARE = 0.85  # a thread gets at least this share of the wall time as CPU time if nothing competes


def machine_is_busy(patience_s: float = 0.25) -> bool:
    """Spins a thread on each core, and compares its CPU time with the wall time.

    A disturbance that is over within `patience_s`, such as writing a model to disk, does not count.
    """
    cores = usable_cores()
    with ThreadPoolExecutor(cores) as pool:
        spins = range(round(patience_s / _SPIN_S))
        return all(sum(pool.map(_cpu_share, range(cores))) / cores < IDLE_SHARE for _ in spins)


def becomes_idle(within_s: float) -> bool:
    """Waits up to `within_s` for the machine to be idle. A short lull in other work does not count."""
    quiet = 0
    for _ in range(round(within_s / _SPIN_S)):
        quiet = 0 if machine_is_busy(_SPIN_S) else quiet + 1
        if quiet == _QUIET_SPINS:
            return True
    return False


def _cpu_share(_: int) -> float:
    block = bytes(2**21)
    started = time.perf_counter()
    cpu_started = time.thread_time()
    while (wall_s := time.perf_counter() - started) < _SPIN_S:
        hashlib.sha512(block)  # hashing releases the GIL
    return (time.thread_time() - cpu_started) / wall_s

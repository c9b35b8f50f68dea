"""How much memory this process may use, and giving freed memory back to the system."""

import ctypes
import gc
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def release_unused_memory() -> None:
    """glibc keeps what a dropped model or a rewrite leaves behind, unless it is asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def total_memory() -> int:
    """In bytes: the machine's, or a container's limit."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path(file).read_text()))
    return int(min(limits))

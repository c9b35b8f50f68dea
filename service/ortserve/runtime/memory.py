"""How much memory this process may use, and giving freed memory back to the system."""

import ctypes
import gc
import platform
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def release_unused_memory() -> None:
    """Returns freed memory to the system. Unless asked, glibc keeps what a dropped model or a rewrite has freed."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def memory_without_code() -> int:
    """Resident memory without shared libraries. Other mapped files count, since ONNX Runtime maps its weights."""
    process = psutil.Process()
    maps = process.memory_maps() if sys.platform == "linux" else ()
    return resident_memory() - sum(int(each.rss) for each in maps if ".so" in Path(each.path).name)


def total_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path(file).read_text()))
    return int(min(limits))


def return_large_blocks_at_once() -> None:
    """Fixes glibc's thresholds, which by default rise until each thread keeps freed blocks of up to 32 MB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**21)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**24)

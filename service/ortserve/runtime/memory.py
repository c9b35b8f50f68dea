"""How much memory this process may use, and giving freed memory back to the system."""

import ctypes
import gc
import platform
import sys
from pathlib import Path

import psutil

from ortserve.runtime.cgroups import cgroup_values

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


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


def total_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the tightest cgroup limit if that is lower."""
    files = ("memory.max", "memory.limit_in_bytes")
    words = [word for file in files for each in cgroup_values("memory", file, root) for word in each]
    return int(min([psutil.virtual_memory().total, *(int(word) for word in words if word != "max")]))


def return_large_blocks_at_once() -> None:
    """Fixes glibc's thresholds, which by default rise until each thread keeps freed blocks of up to 32 MB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**21)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**24)

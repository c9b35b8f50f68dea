"""Gives freed memory back to the system."""

import ctypes
import gc
import platform


def release_unused_memory() -> None:
    """glibc keeps what a dropped model or a rewrite leaves behind, unless it is asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

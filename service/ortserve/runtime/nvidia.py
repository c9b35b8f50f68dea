"""Calls to the NVIDIA driver. ONNX Runtime lists CUDA as available on machines that have no GPU."""

import ctypes
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortserve.runtime.capture_gate import GPU_GATE
from ortserve.runtime.freeing import free_after

NO_GPU = "the NVIDIA driver is missing or finds no GPU; it must be 580 or newer (check with nvidia-smi)"
_CAPABILITY = (75, 76)  # the driver's attribute ids for the major and minor compute capability
_PORTABLE = 1  # page-locked for every context


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def gpu_count() -> int:
    driver = _driver()
    count = ctypes.c_int(0)
    return 0 if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


class GPU(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda_version: tuple[int, int]  # the newest that its driver supports


def gpu(number: int) -> GPU:
    device, version, major, minor = (ctypes.c_int(0) for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if driver := _driver():
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDriverGetVersion(ctypes.byref(version))
        for part, attribute in zip((major, minor), _CAPABILITY, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    cuda_version = version.value // 1000, version.value % 1000 // 10
    return GPU(name.value.decode(errors="replace"), (major.value, minor.value), cuda_version)


def gpu_identity(number: int) -> list[str]:
    """The GPU's model, and the driver's version."""
    facts = [str(gpu(number))]
    with suppress(OSError):  # the call above only gives the CUDA version that the driver supports
        facts.append(Path("/proc/driver/nvidia/version").read_text())
    return facts


def gpu_memory(number: int) -> tuple[int, int] | None:
    """The GPU's used bytes (by all processes) and total bytes, or None if the driver cannot tell."""
    driver = _driver()
    free, total = ctypes.c_size_t(0), ctypes.c_size_t(0)
    with GPU_GATE:
        if not (driver and hasattr(driver, "cuMemGetInfo_v2")) or driver.cuCtxPushCurrent_v2(_context(number)):
            return None
        code = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return None if code or not total.value else (total.value - free.value, total.value)


def page_locked_bytes(number: int, size: int) -> NDArray[np.uint8]:
    """Host memory that the GPU can copy by itself. It is freed with the last array that views it."""
    driver = _driver()
    address = ctypes.c_void_p()
    assert driver
    with GPU_GATE:
        if code := driver.cuCtxPushCurrent_v2(_context(number)):
            raise MemoryError(f"CUDA error {code} on entering the context of GPU {number}")
        code = driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE)
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    if code or not address.value:
        raise MemoryError(f"CUDA error {code} on locking {size} bytes")
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    free_after(memory, GPU_GATE, partial(driver.cuMemFreeHost, address))
    return np.frombuffer(memoryview(memory), np.uint8)


@cache
def _context(number: int) -> ctypes.c_void_p:
    """The device's primary context, which ONNX Runtime uses too."""
    driver = _driver()
    device = ctypes.c_int(0)
    context = ctypes.c_void_p()
    assert driver
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return context

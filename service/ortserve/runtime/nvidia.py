"""Asks the NVIDIA driver which GPUs there are. ONNX Runtime lists CUDA as available on machines that have none."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

NO_GPU = "the NVIDIA driver is missing or finds no GPU; it must be 580 or newer (check with nvidia-smi)"


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def gpu_count() -> int:
    driver, count = _driver(), ctypes.c_int(0)
    return 0 if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def gpu_identity(number: int) -> list[str]:
    """The GPU's model, and the driver's version."""
    device, version, name = ctypes.c_int(0), ctypes.c_int(0), ctypes.create_string_buffer(256)
    if driver := _driver():
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDriverGetVersion(ctypes.byref(version))
    facts = [name.value.decode(errors="replace"), str(version.value)]
    with suppress(OSError):  # the call above only gives the CUDA version that the driver supports
        facts.append(Path("/proc/driver/nvidia/version").read_text())
    return facts

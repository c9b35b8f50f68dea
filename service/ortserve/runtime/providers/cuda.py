"""NVIDIA GPUs, through onnxruntime-gpu."""

import ctypes
import sys
from functools import cache
from typing import Any

from ortserve.runtime.ort import onnxruntime
from ortserve.runtime.providers.base import Device, Provider, Resources, Target

NO_GPU = "the NVIDIA driver is missing or finds no GPU; it must be 580 or newer (check with nvidia-smi)"


@cache
def _preload_libraries() -> None:
    """Finds CUDA and cuDNN in their pip packages."""
    onnxruntime().preload_dlls()


@cache
def gpu_count() -> int:
    """Asks the driver, since ORT lists CUDA as available on machines that have no GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


class CUDAProvider(Provider):
    name = "cuda"
    ort_name = "CUDAExecutionProvider"
    default_backend = "GPU"

    def devices(self) -> list[Device]:
        if self.ort_name not in onnxruntime().get_available_providers():
            problem = "onnxruntime-gpu is not installed; install ortserve with the [cuda] extra, in its own venv"
        elif not gpu_count():
            problem = NO_GPU
        else:
            return [Device(self.name, f"GPU.{index}") for index in range(gpu_count())]
        return [Device(self.name, "GPU", problem)]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "fp16")

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        _preload_libraries()
        options.intra_op_num_threads = 1
        settings = {
            "device_id": target.backend.partition(".")[2] or "0",
            # ORT's default would round FP32 products to 10 bits.
            "use_tf32": str(int(resources.tf32)),
            # The default, an exhaustive search, is repeated whenever the batch size changes.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        return [(self.ort_name, settings)]

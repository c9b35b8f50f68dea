"""NVIDIA GPUs, through onnxruntime-gpu."""

from functools import cache, partial
from typing import Any

from ortserve.runtime.nvidia import NO_GPU, gpu_count, gpu_identity, page_locked_bytes
from ortserve.runtime.ort import onnxruntime
from ortserve.runtime.providers.base import Device, FastPath, Provider, Resources, Target
from ortserve.runtime.staging import StagedRunner
from ortserve.runtime.types import Runner, SharedSession


@cache
def _preload_libraries() -> None:
    """Finds CUDA and cuDNN in their pip packages."""
    onnxruntime().preload_dlls()


class CUDAProvider(Provider):
    name = "cuda"
    ort_name = "CUDAExecutionProvider"
    device_kinds = ("GPU",)
    reads_cuda_memory = True
    memory_type = "cuda"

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

    def has_tf32(self, target: Target) -> bool:
        return True

    def identity(self, target: Target) -> list[str]:
        return super().identity(target) + gpu_identity(target.device_number)

    def fast_paths(self, target: Target) -> tuple[FastPath, ...]:
        return tuple(FastPath)

    def stream_runner(self, session: SharedSession) -> Runner:
        if FastPath.STAGED not in session.resources.fast_paths:
            return session
        return StagedRunner(session, partial(page_locked_bytes, session.target.device_number))

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        _preload_libraries()
        options.intra_op_num_threads = 1
        settings = {
            "device_id": str(target.device_number),
            # ORT's default would round FP32 products to 10 bits.
            "use_tf32": str(int(resources.tf32)),
            # The default, an exhaustive search, is repeated whenever the batch size changes.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        if FastPath.FUSED in resources.fast_paths:  # or the fused layer norm would add up its squares in FP16
            settings["enable_skip_layer_norm_strict_mode"] = "1"
        if FastPath.REPLAY in resources.fast_paths:
            settings["enable_cuda_graph"] = "1"
        return [(self.ort_name, settings)]

"""NVIDIA GPUs, through onnxruntime-gpu."""

import platform
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ortserve.runtime.capture_gate import GPU_GATE
from ortserve.runtime.nvidia import GPU, NO_GPU, gpu, gpu_count, gpu_identity, gpu_memory, page_locked_bytes
from ortserve.runtime.ort import onnxruntime, runtime_version
from ortserve.runtime.providers.base import Device, FastPath, Provider, Resources, Target
from ortserve.runtime.staging import StagedRunner
from ortserve.runtime.types import Runner, SharedSession

if TYPE_CHECKING:
    from ortserve.graph.files import GraphModel

_CUDA = (13, 0)
# The compute capabilities that the x86 wheel has code for. It has no PTX, from which a driver could compile more.
_CAPABILITIES = {(7, 5), *((8, minor) for minor in range(10)), (9, 0), (12, 0)}
_NEWEST_INSPECTED = (1, 32)  # a later wheel may add newer GPUs
# Every attention kernel but cuDNN's, which builds a plan for each new batch shape, at about 400 ms each.
_ATTENTION_KERNELS = 119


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
    gate = GPU_GATE
    has_arena = True

    def devices(self) -> list[Device]:
        if self.ort_name not in onnxruntime().get_available_providers():
            problem = "onnxruntime-gpu is not installed; install ortserve with the [cuda] extra, in its own venv"
        elif not gpu_count():
            problem = NO_GPU
        else:
            return [Device(self.name, f"GPU.{index}", _problem_with(gpu(index))) for index in range(gpu_count())]
        return [Device(self.name, "GPU", problem)]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "fp16")

    def has_tf32(self, target: Target) -> bool:
        return True

    def device_memory(self, target: Target) -> tuple[int, int] | None:
        return gpu_memory(target.device_number)

    def identity(self, target: Target) -> list[str]:
        return super().identity(target) + gpu_identity(target.device_number)

    def make_safe_to_train(self, model: "GraphModel", target: Target) -> None:
        """Leaves out the NaN check: a scaled gradient may overflow, and checking would read every weight again."""
        from ortserve.graph.alarms import guard_integer_division, watch_indices

        guard_integer_division(model)
        watch_indices(model)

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
            "sdpa_kernel": str(_ATTENTION_KERNELS),
        }
        if FastPath.REPLAY in resources.fast_paths:
            settings["enable_cuda_graph"] = "1"
        return [(self.ort_name, settings)]


def _problem_with(found: GPU) -> str | None:
    if not onnxruntime().cuda_version.startswith("13."):  # someone's own build
        return None
    if found.cuda_version < _CUDA:
        major, minor = found.cuda_version
        return f"the NVIDIA driver supports CUDA {major}.{minor}, and CUDA 13 needs driver 580 or newer"
    is_inspected = runtime_version() <= _NEWEST_INSPECTED and platform.machine() in ("x86_64", "AMD64")
    if found.capability in _CAPABILITIES or (found.capability > (9, 0) and not is_inspected):
        return None
    return (
        f"onnxruntime-gpu {onnxruntime().__version__} has no code for the {found.name}, whose compute capability is "
        f"{found.capability[0]}.{found.capability[1]}; use `provider: webgpu`"
    )

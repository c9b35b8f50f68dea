"""PyTorch itself, for models that do not convert. It makes no ONNX Runtime session: see builder.torch_session."""

from importlib import metadata
from typing import Any

from ortserve.extras import MAIN_EXTRAS
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.nvidia import NO_GPU, gpu_count, gpu_identity, gpu_memory
from ortserve.runtime.providers.base import Device, Layout, Provider, Resources, Target


class TorchProvider(Provider):
    name = "torch"
    ort_name = ""
    device_kinds = ("CPU", "GPU")
    automatic = False
    runs_original = True

    def devices(self) -> list[Device]:
        version = next((each.version for each in metadata.distributions(name="torch")), None)
        if version is None:
            return [Device(self.name, "CPU", f"PyTorch is not installed; install ortserve with {MAIN_EXTRAS}")]
        if version.endswith("+cpu"):
            gpus = [Device(self.name, "GPU", f"PyTorch {version} is built without CUDA; install a CUDA build")]
        else:
            gpus = [Device(self.name, f"GPU.{index}") for index in range(gpu_count())]
        return [Device(self.name, "CPU"), *(gpus or [Device(self.name, "GPU", NO_GPU)])]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "fp16")

    def has_tf32(self, target: Target) -> bool:
        return target.device_kind == "GPU"

    def device_memory(self, target: Target) -> tuple[int, int] | None:
        return gpu_memory(target.device_number) if target.device_kind == "GPU" else None

    def identity(self, target: Target) -> list[str]:
        return super().identity(target) + (gpu_identity(target.device_number) if target.device_kind == "GPU" else [])

    def layouts(self, target: Target, thorough: bool) -> list[Layout]:
        return [Layout(1, usable_cores())]  # PyTorch has one thread pool, and user code need not be thread-safe

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        raise ValueError("the torch provider runs no ONNX graph")

"""PyTorch itself, for models that do not convert. It makes no ONNX Runtime session: see convert.torch_session."""

from importlib import metadata
from typing import Any

from ortserve.runtime.providers.base import Device, Provider, Resources, Target
from ortserve.runtime.providers.cuda import NO_GPU, gpu_count


class TorchProvider(Provider):
    name = "torch"
    ort_name = ""
    automatic = False

    def devices(self) -> list[Device]:
        version = next((each.version for each in metadata.distributions(name="torch")), None)
        if version is None:
            return [Device(self.name, "CPU", "PyTorch is not installed; install the [openvino], [cuda] or [cpu] extra")]
        if version.endswith("+cpu"):
            gpus = [Device(self.name, "GPU", f"PyTorch {version} is built without CUDA; install a CUDA build")]
        else:
            gpus = [Device(self.name, f"GPU.{index}") for index in range(gpu_count())]
        return [Device(self.name, "CPU"), *(gpus or [Device(self.name, "GPU", NO_GPU)])]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32",)

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        raise ValueError("the torch provider runs no ONNX graph")

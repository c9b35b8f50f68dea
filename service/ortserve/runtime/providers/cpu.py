"""ONNX Runtime's own CPU provider."""

from typing import Any

from ortserve.runtime.providers.base import Device, Provider, Resources, Target


class CPUProvider(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    checks_indices = True

    def devices(self) -> list[Device]:
        return [Device(self.name, "CPU")]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "int8", "fp16")  # FP16 is no faster here; it lets a CPU try the graph that CUDA would run

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        options.intra_op_num_threads = resources.threads
        return [self.ort_name]

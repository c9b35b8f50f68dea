"""ONNX Runtime's own CPU provider."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortserve.graph.attention import Kernels
from ortserve.runtime.ort import runtime_version
from ortserve.runtime.providers.base import Device, Provider, Resources, Target

if TYPE_CHECKING:
    from ortserve.graph.files import GraphModel

_FIRST_WITH_CAUSAL_FLASH = (1, 28)


class CPUProvider(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    device_kinds = ("CPU",)
    saves_optimised = True

    def devices(self) -> list[Device]:
        return [Device(self.name, "CPU")]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return ("fp32", "int8", "fp16")  # FP16 is no faster here; it lets a CPU try the graph that CUDA would run

    def make_safe(self, model: "GraphModel", target: Target) -> None:
        """Adds no watch on indices, since this provider raises for an index out of range by itself."""
        from ortserve.graph.alarms import guard_integer_division
        from ortserve.graph.edge_cases import mend_for_cpu
        from ortserve.graph.half import to_half
        from ortserve.graph.scatter import serialise_scatters
        from ortserve.graph.top_k import fill_empty_top_k

        serialise_scatters(model)
        fill_empty_top_k(model)
        mend_for_cpu(model)
        if target.precision == "fp16":
            to_half(model)
        guard_integer_division(model)

    def attention_kernels(self, target: Target) -> Kernels | None:
        if target.precision == "fp16":
            return None
        return Kernels(branches=True, causal=runtime_version() >= _FIRST_WITH_CAUSAL_FLASH)

    def packs_tokens(self, target: Target) -> bool:
        return target.precision != "fp16"

    def quantize_matrices(self, model: "GraphModel") -> None:
        from ortserve.graph.int8 import quantize_per_token
        from ortserve.runtime.offline import largest_int8_weight

        quantize_per_token(model, largest_int8_weight())

    def save_graph(self, model: "GraphModel", file: Path) -> None:
        from ortserve.runtime.offline import save_for_this_cpu

        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            super().save_graph(model, plain := Path(scratch, "plain.onnx"))
            save_for_this_cpu(plain, file)

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any]:
        options.intra_op_num_threads = resources.threads
        return [self.ort_name]

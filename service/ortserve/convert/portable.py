"""Converts a module to a file that any device can run, without PyTorch. The bundle build uses this."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import nn

from ortserve.convert.conversion import converting
from ortserve.convert.module import ORTInferenceModule
from ortserve.convert.options import OpenVINOProviderOptions
from ortserve.convert.reference import Outcome
from ortserve.graph.files import save_graph
from ortserve.graph.guards import Guard
from ortserve.runtime.providers import CPU


class PortableGraph(NamedTuple):
    output_names: dict[str, str]  # the graph's name for each of the module's outputs
    guards: list[Guard]  # the shapes for which it holds


def save_portable_graph(
    module: nn.Module, calls: Sequence[dict[str, torch.Tensor]], file: Path, tolerance: float | None = None
) -> PortableGraph:
    """`module` takes and returns named tensors. The graph serves the first call, and the others if it can."""
    wrapper = ORTInferenceModule(module, provider_options=OpenVINOProviderOptions(CPU.provider))
    wrapper._ort_runner.tolerance = tolerance
    graph = wrapper._graph_for(**calls[0])
    for call in calls[1:]:
        if graph.trusts(tuple(tuple(tensor.shape) for tensor in call.values())) is None:
            with converting():
                graph.check(list(call.values()), Outcome(module(**call), {}))
    save_graph(ir.load(graph.file), file)
    _, items = graph.result_layout
    return PortableGraph({key[2]: graph.output_names[leaf[1]] for key, leaf in items}, graph.portable_guards())

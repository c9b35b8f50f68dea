"""One trace of a module into an ONNX graph. Nothing here checks the result."""

import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as passes
import onnxscript.optimizer
import torch
from torch import nn

from ortserve import torch_internals
from ortserve.convert.onnx_registry import cached_onnx_registry
from ortserve.convert.quiet import quiet
from ortserve.convert.recurrent import dynamic_recurrent_layers
from ortserve.convert.shape_guards import ShapeAssumptions
from ortserve.convert.structure import Layout, flatten, unflatten
from ortserve.convert.translations import TRANSLATIONS
from ortserve.errors import ConversionError, first_line
from ortserve.graph.guards import Guard

_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_LARGEST_FOLDED_TENSOR = 2**30
_GRAPH_DTYPES = {
    *(torch.float16, torch.float32, torch.float64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}


class Dynamism(Enum):
    """Which input sizes may vary, from the most general graph to the safest."""

    ALL = auto()  # assumes that a size of 1 behaves like any other, which squeeze and broadcasting do not
    ABOVE_ONE = auto()
    NONE = auto()


class UntraceableError(ConversionError):
    """No choice of dynamic sizes would help."""


@dataclass
class Export:
    model: ir.Model
    input_names: list[str]
    output_names: list[str]  # the result's leaves, then the new values of `changed_inputs`
    output_devices: list[torch.device]
    result_layout: Layout
    number_outputs: list[int]  # leaves that the module returns as Python numbers
    changed_inputs: list[int]
    guards: list[Guard]  # outside these, the module's Python code takes another path
    lowering_guards: list[Guard]  # torch's own assumptions: outside these the graph may be right or wrong


def export(
    module: nn.Module,
    layout: Layout,
    tensors: Sequence[torch.Tensor],
    names: list[str],
    changed_inputs: list[int],
    dynamism: Dynamism,
    verbose: bool = False,
) -> Export:
    """Not thread-safe: torch.export changes global state while it runs."""
    seen: dict[str, Any] = {}

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module
            self.training = False

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            seen["assumptions"] = ShapeAssumptions(names, inputs)
            own = [tensor.clone() if index in changed_inputs else tensor for index, tensor in enumerate(inputs)]
            args, kwargs = unflatten(layout, own)
            leaves, seen["layout"] = flatten(self.model(*args, **kwargs), (torch.Tensor, *_NUMBER_TYPES))
            seen["guards"] = seen["assumptions"].guards(ignore_strides=True)
            seen["numbers"] = [index for index, leaf in enumerate(leaves) if type(leaf) in _NUMBER_TYPES]
            for index in seen["numbers"]:
                leaves[index] = torch.scalar_tensor(leaves[index], dtype=_NUMBER_TYPES[type(leaves[index])])
            if not leaves:
                raise UntraceableError("the module returns no tensor, so there is nothing for ONNX Runtime to compute")
            outputs = (*leaves, *(own[index] for index in changed_inputs))
            require_graph_types(outputs)
            seen["devices"] = [output.device for output in outputs]
            return outputs

    # Fresh, contiguous copies: the trace must not learn strides or aliasing from one call.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    smallest = {Dynamism.ALL: 1, Dynamism.ABOVE_ONE: 2, Dynamism.NONE: float("inf")}[dynamism]
    dims = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size >= smallest} for x in examples
    )
    try:
        with quiet(verbose), dynamic_recurrent_layers(), cached_onnx_registry():
            with torch_internals.size_oblivious(dynamism is Dynamism.ALL):
                program = torch.export.export(Flat(), examples, dynamic_shapes=(dims,) if dims else None, strict=False)
            converted = torch.onnx.export(
                program, dynamo=True, optimize=False, custom_translation_table=TRANSLATIONS, verbose=verbose
            )
            assert converted is not None
            model = converted.model
            _optimize(model)
    except ConversionError:
        raise
    except Exception as error:
        raise _conversion_error(error) from error
    outputs = [f"output-{index}" for index in range(len(model.graph.outputs))]
    for value, name in zip((*model.graph.inputs, *model.graph.outputs), (*names, *outputs), strict=True):
        value.name = name
    passes.NameFixPass()(model)
    later = [guard for guard in seen["assumptions"].guards() if guard not in seen["guards"]]
    return Export(
        model, names, outputs, seen["devices"], seen["layout"], seen["numbers"], changed_inputs, seen["guards"], later
    )


def require_graph_types(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype not in _GRAPH_DTYPES:
            raise UntraceableError(
                f"ONNX Runtime does not compute in {tensor.dtype}; use float32, as with model.float()"
            )
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UntraceableError("ONNX Runtime does not take sparse or nested tensors; use dense ones")


def _optimize(model: ir.Model) -> None:
    """The exact part of onnxscript's optimiser. Its rewrite rules are left out: they delete `+ 1e-8` as if it were 0.

    Folding is not optional. Without it weights reach their MatMul through a Transpose, and OpenVINO splits the graph.
    """
    onnxscript.optimizer.inline(model)
    onnxscript.optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        input_size_limit=_LARGEST_FOLDED_TENSOR,
        output_size_limit=_LARGEST_FOLDED_TENSOR,
    )
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with this machine's paths
    )(model)


def _conversion_error(error: BaseException) -> ConversionError:
    while error.__cause__:
        error = error.__cause__
    library = str(Path(torch.__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not frame.filename.startswith((library, str(Path(__file__).parent)))
    ]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    if torch_internals.is_data_dependent_error(error):
        return UntraceableError(
            f"the module has data-dependent control flow: it branches on a tensor's values{place}, "
            "and a graph would keep only one branch. Use torch.where or torch.cond"
        )
    if ".numpy()" in str(error):
        return UntraceableError(f"the module computes in NumPy{place}, which a graph cannot follow")
    return ConversionError(f"the export failed{place}: {first_line(error)}")

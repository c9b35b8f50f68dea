"""Which of torch's operators a training graph may hold, and their translation to ONNX."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import fx

from ortserve import torch_internals
from ortserve.convert.export import require_graph_types
from ortserve.convert.quiet import quiet
from ortserve.convert.translations import TRANSLATIONS
from ortserve.errors import ConversionError
from ortserve.training.dropout import DROPOUT_DECOMPOSITIONS
from ortserve.training.translations import TRAINING_TRANSLATIONS

aten = torch.ops.aten

OPSET = 18
# The exporter's own versions are written for inference: batch norm ignores `training`, and the loss's total weight is
# a dummy that would scale every gradient.
_ALWAYS_DECOMPOSED = [
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit,
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.native_group_norm,
    aten.silu_backward,
]


@cache
def _registry() -> Any:
    with quiet(verbose=False):
        return torch_internals.new_onnx_registry(TRANSLATIONS | TRAINING_TRANSLATIONS)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    kept = {
        target: function
        for target, function in torch_internals.onnx_decompositions(_registry()).items()
        if not torch_internals.decomposes_itself(target) and not is_random(target)
    }
    del kept[aten.lift_fresh.default]  # which is how a constant enters a graph
    return kept | torch_internals.decompositions_of(_ALWAYS_DECOMPOSED) | DROPOUT_DECOMPOSITIONS


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_view(target: Any) -> bool:
    return target is aten._unsafe_view.default or getattr(target, "is_view", False)


def to_onnx(graph: fx.GraphModule) -> ir.Model:
    """Changes `graph`. Not optimised, since onnxscript's rules would delete `+ 1e-8`."""
    values = [node.meta.get("val") for node in graph.graph.nodes]
    require_graph_types(value for value in values if isinstance(value, torch.Tensor))
    with torch_internals.suppress_shape_guards(values):
        torch_internals.insert_type_promotions(graph)
    torch_internals.remove_assertions(graph)
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            if not torch_internals.has_onnx_translation(node, _registry()):
                raise ConversionError(f"ONNX has no form of {node.target}")
        elif node.op == "get_attr":
            node.meta["val"] = getattr(graph, node.target)
    model = ir.Model(ir.Graph([], [], nodes=[], name="training", opset_imports={"": OPSET}), ir_version=10)
    torch_internals.translate_into(model, graph.graph, _registry())
    onnxscript.optimizer.inline(model)
    return model

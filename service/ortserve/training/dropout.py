"""Dropout as a draw and one product, forward and backward."""

import torch
from torch import fx

from ortserve.errors import ConversionError
from ortserve.training.strides import inverse, memory_order

aten = torch.ops.aten


def _dropout(source: torch.Tensor, rate: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Keeps the factors in place of a mask, as PyTorch does on the CPU. That saves three passes of six."""
    order = memory_order(source)  # in which PyTorch would draw
    kept = aten.bernoulli.p(source.permute(order) if order else source, 1 - rate)
    factors = kept * (1 / (1 - rate) if rate < 1 else 0)
    factors = factors.permute(inverse(order)) if order else factors
    return source * factors, factors


DROPOUT_DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten.native_dropout_backward.default: lambda gradient, factors, scale: gradient * factors,
}


def refuse_native_dropout(graph: fx.GraphModule) -> None:
    """A model that calls it directly would get the factors where it expects a mask."""
    if any("native_dropout" in str(node.target) for node in graph.graph.nodes if node.op == "call_function"):
        raise ConversionError("native_dropout's mask is not available; call dropout")

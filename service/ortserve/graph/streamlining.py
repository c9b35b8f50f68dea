"""The rewrites of a transformer that depend on each other, in their order."""

import onnx_ir as ir

from ortserve.graph.attention import AttentionLayers, Kernels
from ortserve.graph.attention.lowering import lower_attention
from ortserve.graph.attention.pattern import count_attention
from ortserve.graph.editing import Editor, can_be_rewritten, infer_types
from ortserve.graph.projections import split_projections
from ortserve.graph.pruning import prune_unread_positions


def streamline(model: ir.Model, kernels: Kernels | None, ignores_padding: bool) -> AttentionLayers:
    """Without `kernels`, attention stays as it is."""
    infer_types(model)
    if can_be_rewritten(model):
        if kernels:
            split_projections(model)
        prune_unread_positions(model)
        if kernels:
            return lower_attention(model, kernels, ignores_padding)
    return AttentionLayers(plain=count_attention(Editor(model)))

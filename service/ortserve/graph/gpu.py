"""Keeps a GPU's kernels from turning NaN, or a result that has overflowed, into an ordinary number."""

import onnx_ir as ir

from ortserve.graph.alarms import unwatched_body
from ortserve.graph.edge_cases import mend_for_gpu
from ortserve.graph.editing import Editor, data_dependent_values, infer_types
from ortserve.graph.non_finite import Suspects, watch_non_finite


def guard_for_gpu(model: ir.Model, floats_are_half: bool) -> None:
    infer_types(model)
    editor = Editor(model)
    dependent = data_dependent_values(model.graph)
    suspects = Suspects(model.graph, dependent)
    for node in model.graph.all_nodes():
        if node.graph is not model.graph and node.outputs[0] in dependent and node in suspects.sources:
            raise unwatched_body(node)
    nodes = [node for node in model.graph if node.outputs[0] in dependent]
    watch_non_finite(editor, suspects, nodes)
    mend_for_gpu(editor, suspects, nodes, floats_are_half)
    editor.finish()

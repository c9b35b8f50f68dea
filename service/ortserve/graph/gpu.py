"""Keeps a GPU's kernels from turning NaN, or a result that has overflowed, into an ordinary number."""

import onnx_ir as ir

from ortserve.graph.edge_cases import mend_for_gpu
from ortserve.graph.editing import Editor, data_dependent_values, infer_types
from ortserve.graph.non_finite import watch_non_finite


def guard_for_gpu(model: ir.Model, floats_are_half: bool) -> None:
    infer_types(model)
    editor = Editor(model)
    suspects, nodes = watch_non_finite(editor, data_dependent_values(model.graph))
    mend_for_gpu(editor, suspects, nodes, floats_are_half)
    editor.finish()

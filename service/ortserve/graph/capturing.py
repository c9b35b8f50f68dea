"""Makes a graph safe to record as a CUDA graph."""

import numpy as np
import onnx_ir as ir

from ortserve.errors import ConversionError
from ortserve.graph.editing import Editor, infer_types


def replace_gather_nd(model: ir.Model) -> None:
    """Turns each GatherND into a Gather on the flattened table.

    Some versions of GatherND's CUDA kernel copy from host memory that is gone by the time of a replay. transformers
    looks each attention mask up with a GatherND.
    """
    infer_types(model)
    editor = Editor(model)
    for node in editor.nodes("GatherND"):
        table, indices = node.inputs
        rank = len(table.shape) if table and table.shape else 0
        if node.attributes.get_int("batch_dims", 0) or not (indices and indices.shape and indices.shape[-1] == rank):
            raise ConversionError("the graph has a GatherND that cannot be recorded")
        sizes = editor.add("Shape", table)
        flat = editor.constant(np.int64(0))
        for axis in range(rank):
            size = editor.add("Gather", sizes, axis)
            index = editor.add("Mod", editor.add("Gather", indices, axis, axis=-1), size)  # -1 is the last
            flat = editor.add("Add", editor.add("Mul", flat, size), index)
        gathered = editor.add("Gather", editor.add("Reshape", table, [-1]), flat)
        gathered.type = node.outputs[0].type
        gathered.shape = node.outputs[0].shape
        editor.replace(node.outputs[0], gathered)
    editor.finish()

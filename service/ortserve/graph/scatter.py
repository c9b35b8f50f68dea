"""ONNX Runtime's ScatterND adds from several threads without a lock, so repeated indices lose some of their updates."""

import onnx_ir as ir

from ortserve.graph.editing import Editor, nodes_at_any_depth


def serialise_scatters(model: ir.Model) -> bool:
    """Turns each ScatterND that has a reduction into a ScatterElements over rows, which has no race. True if it did."""
    scatters = nodes_at_any_depth(model, "ScatterND")
    nodes = [node for node in scatters if node.attributes.get_string("reduction", "none") != "none"]
    for node in nodes:
        editor = Editor(model, node.graph)
        add = editor.add
        data, indices, updates = node.inputs
        shape = add("Shape", data)
        depth = add("Shape", indices, start=-1)
        indexed = add("Slice", shape, [0], depth)
        count = add("ReduceProd", indexed)
        width = add("ReduceProd", add("Slice", add("Concat", shape, [1], axis=0), depth, [99]))
        numbers = add("Reshape", add("Range", 0, add("Squeeze", count), 1), indexed, allowzero=1)
        rows = add("Reshape", add("GatherND", numbers, indices), [-1, 1])
        extent = add("Concat", add("Shape", rows, end=1), width, axis=0)
        scattered = add(
            "ScatterElements",
            add("Reshape", data, add("Concat", count, width, axis=0), allowzero=1),
            add("Expand", rows, extent),
            add("Reshape", updates, extent, allowzero=1),
            reduction=node.attributes.get_string("reduction"),
        )
        editor.replace(node.outputs[0], add("Reshape", scattered, shape, allowzero=1))
    if nodes:
        Editor(model).finish()
    return bool(nodes)

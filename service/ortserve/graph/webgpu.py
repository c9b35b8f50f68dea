"""Avoids the operators that the WebGPU plugin gets wrong."""

import onnx_ir as ir

from ortserve.graph.editing import Editor, infer_types, nodes_at_any_depth

_ON_NUMBERS = {"And": "Mul", "Or": "Add", "Xor": "Sub", "Equal": "Equal"}


def broadcast_booleans_as_numbers(model: ir.Model) -> None:
    """The plugin keeps one shader for a boolean operator, whichever of its operands is broadcast.

    So an attention mask would be wrong at some lengths, depending on what the process had run before.
    """
    infer_types(model)
    for node in nodes_at_any_depth(model, *_ON_NUMBERS):
        if node.op_type == "Equal" and not any(each and each.dtype == ir.DataType.BOOL for each in node.inputs):
            continue
        editor = Editor(model, node.graph)
        numbers = (editor.add("Cast", each, to=ir.DataType.FLOAT.value) for each in node.inputs)
        editor.replace(
            node.outputs[0],
            editor.add("Cast", editor.add(_ON_NUMBERS[node.op_type], *numbers), to=ir.DataType.BOOL.value),
        )
    Editor(model).finish()

"""Packs a padded batch's real tokens into one row, wherever the graph treats each token on its own.

That is nearly all of a transformer's arithmetic. Pooling and most kernels for attention still see rows, in which a
padded place now holds a copy of some real token. Only a model that ignores padded places is ever padded, which is
checked at load.
"""

import numpy as np
import onnx_ir as ir

from ortserve.graph.alarms import IN_RANGE
from ortserve.graph.attention import MASKS_ONLY_KEYS
from ortserve.graph.editing import ELEMENTWISE, Editor, constant_of, data_dependent_values, same_size


def pack_tokens(model: ir.Model, mask_name: str, through_attention: bool = False) -> None:
    """Needs inferred shapes. The input `mask_name` is [batch, length], with 1 for a real token and 0 for padding.

    `through_attention` uses an operator that only CUDA has.
    """
    editor = Editor(model)
    mask = next((value for value in model.graph.inputs if value.name == mask_name), None)
    if mask is None or not mask.shape:
        return
    nodes = list(model.graph)
    input_shapes = [value.shape for value in model.graph.inputs if value.shape and len(value.shape) == 2]
    flat = editor.add("Reshape", mask, [-1])
    real = editor.add("NonZero", flat)  # [1, tokens]
    ranks = editor.add("Max", editor.add("Sub", editor.add("CumSum", flat, 0), 1), 0)
    places = editor.add("Reshape", ranks, editor.add("Shape", mask))
    real.meta[IN_RANGE] = places.meta[IN_RANGE] = True
    packed: dict[ir.Value, ir.Value] = {}  # a value in rows, and its packed form
    made_packed: set[ir.Value] = set()

    def width_of(value: ir.Value | None) -> int:
        """0 unless `value` is [batch, length, a fixed width]."""
        shape = value.shape if value else None
        in_rows = (
            shape
            and len(shape) == 3
            and all(any(same_size(shape[axis], each[axis]) for each in input_shapes) for axis in (0, 1))
        )
        return shape[2] if shape and in_rows and isinstance(shape[2], int) else 0

    def gathered(value: ir.Value | None, width: int, indices: ir.Value) -> ir.Value:
        return editor.add("Gather", editor.add("Reshape", value, [-1, width]), indices)

    def packed_form(value: ir.Value) -> ir.Value:
        if value not in packed:
            packed[value] = gathered(value, width_of(value), real)
            packed[value].type = value.type
            packed[value].shape = ir.Shape([1, "tokens", width_of(value)])
        return packed[value]

    def hand_over(old: ir.Value, new: ir.Value, width: int) -> None:
        """Consumers read the result unpacked into rows. Packed consumers bypass that, and it is dropped if unused."""
        as_matrix = editor.add("Reshape", None, [-1, width])
        in_rows = editor.add("Gather", as_matrix, places)
        in_rows.type = new.type = old.type
        in_rows.shape = old.shape
        editor.replace(old, in_rows)
        reshape = as_matrix.producer()
        assert reshape
        reshape.replace_input_with(0, new)
        new.shape = ir.Shape([1, "tokens", width])
        packed[in_rows] = new
        made_packed.add(in_rows)

    attention = _masked_only_by(mask, model.graph) if through_attention else set()
    layout = _token_layout(editor, mask) if attention else ()
    for node in nodes:
        operands = [value for value in node.inputs[:3] if value and width_of(value)]
        if node in attention and len(operands) == 3:
            joined = _packed_attention(editor, node, list(map(packed_form, operands)), layout)
            hand_over(node.outputs[0], joined, width_of(node.outputs[0]))
            continue
        tokens = [value for value in node.inputs if value and constant_of(value) is None]
        result = node.outputs[0]
        width = width_of(node.outputs[0])
        # An operand that is not packed yet may be the mask, which has to meet the padded places.
        follows = not made_packed.isdisjoint(tokens) and all(value in packed for value in tokens)
        if not (width and all(map(width_of, tokens)) and (follows or node.op_type == "MatMul") and _per_token(node)):
            continue
        for index, value in enumerate(node.inputs):
            if value and value in tokens:
                node.replace_input_with(index, packed_form(value))
        hand_over(result, result, width)
    editor.finish()


def _masked_only_by(mask: ir.Value, graph: ir.Graph) -> set[ir.Node]:
    """The attention nodes that mask the padding and nothing else."""
    by_others = data_dependent_values(graph, among=[value for value in graph.inputs if value is not mask])
    return {node for node in graph if node.meta.get(MASKS_ONLY_KEYS) and node.inputs[-1] not in by_others}


def _token_layout(editor: Editor, mask: ir.Value) -> tuple[ir.Value, ...]:
    """The token offsets and row starts for PackedMultiHeadAttention, which needs the padding on the right."""
    add = editor.add
    lengths = add("ReduceSum", add("Cast", mask, to=ir.DataType.INT32), [1])
    positions = add("Cast", add("Range", 0, add("Squeeze", editor.size(mask, 1)), 1), to=ir.DataType.INT32)
    is_real = add("Reshape", add("Less", positions, lengths), [-1])
    real_first = add("Concat", add("NonZero", is_real), add("NonZero", add("Not", is_real)), axis=1)
    places = add("Reshape", add("Cast", real_first, to=ir.DataType.INT32), add("Shape", mask))
    return places, add("CumSum", add("Concat", np.zeros(1, np.int32), add("Reshape", lengths, [-1]), axis=0), 0)


def _packed_attention(
    editor: Editor, node: ir.Node, operands: list[ir.Value], layout: tuple[ir.Value, ...]
) -> ir.Value:
    matrices = [editor.add("Squeeze", each, [0]) for each in operands]
    joined = editor.add("PackedMultiHeadAttention", *matrices, None, *layout, domain=node.domain, **node.attributes)
    joined.type = node.outputs[0].type
    return editor.add("Unsqueeze", joined, [0])


def _per_token(node: ir.Node) -> bool:
    constants = [constant_of(value) for value in node.inputs]
    if node.domain or len(node.outputs) > 1:
        return False
    if node.op_type == "MatMul":
        return constants[1] is not None and constants[1].ndim == 2
    normalises = node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) in (-1, 2)
    return (normalises or node.op_type in ELEMENTWISE) and all(array is None or array.ndim <= 1 for array in constants)

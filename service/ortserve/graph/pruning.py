"""Computes only the token that is read.

A classifier reads one position of its last layer. Everything between that read and the last operator that mixes
positions can run on that position alone: the last layer's feed-forward block, its output projection and its queries.
"""

import math

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import ELEMENTWISE, Editor, constant_of, same_size

_ENDS = {0: (0, 1), -1: (-1, np.iinfo(np.int64).max)}  # slices that are also right for an axis that broadcasts

Need = tuple[int, int]  # an axis, counted from the end, and the one index along it that is read: 0 or -1


def prune_unread_positions(model: ir.Model) -> None:
    """Needs inferred shapes."""
    editor = Editor(model)
    reads: dict[tuple[ir.Node, int], Need] = {}  # by consumer and input number
    narrowed: dict[ir.Value, Need] = {}
    for node in reversed(model.graph):
        if need := _single_position_read(node):
            reads[node, 0] = need
        elif len(node.outputs) == 1 and not node.domain and not (output := node.outputs[0]).is_graph_output():
            needs = {reads.get((use.node, use.idx)) for use in output.uses()}
            need = needs.pop() if len(needs) == 1 else None
            if need and (axes := _input_axes(node, need[0])) is not None:
                narrowed[output] = need
                reads |= {(node, number): (axis, need[1]) for number, axis in axes.items()}

    for (node, number), (axis, index) in reads.items():
        value = node.inputs[number]
        if value not in narrowed and node.outputs[0] in narrowed:
            start, end = _ENDS[index]
            sliced = editor.add("Slice", value, [start], [end], [axis])
            sliced.type = value.type if value else None
            sliced.shape = _with_one(value, axis)
            node.replace_input_with(number, sliced)
    for value, (axis, _) in narrowed.items():
        value.shape = _with_one(value, axis)
        if (producer := value.producer()) and producer.op_type == "Reshape":
            producer.replace_input_with(1, editor.constant([0, 1, *value.shape[2:]]))
            producer.attributes.pop("allowzero", None)
    editor.finish()


def _single_position_read(node: ir.Node) -> Need | None:
    if node.op_type != "Gather" or not (data := node.inputs[0]) or not data.shape:
        return None
    index = constant_of(node.inputs[1])
    rank = len(data.shape)
    if index is None or index.size != 1 or index.item() not in _ENDS:
        return None
    return (node.attributes.get_int("axis", 0) or 0) % rank - rank, int(index.item())


def _input_axes(node: ir.Node, axis: int) -> dict[int, int] | None:
    """For each input that varies along the output's `axis`, its own such axis. None if the node mixes positions."""
    shapes = [value.shape if value else ir.Shape([]) for value in node.inputs]
    result = node.outputs[0].shape
    known = [shape for shape in shapes if shape is not None]
    if result is None or len(known) < len(shapes):
        return None
    rank = len(result)
    match node.op_type:
        case op if op in ELEMENTWISE:
            return {number: axis for number, shape in enumerate(known) if len(shape) >= -axis and shape[axis] != 1}
        case "LayerNormalization" | "Softmax" if axis < -1 and node.attributes.get_int("axis", -1) in (-1, rank - 1):
            return {0: axis} if all(len(shape) <= 1 for shape in known[1:]) else None
        case "MatMul" if axis == -2 and min(map(len, known)) >= 2:
            return {0: axis}
        case "Transpose" if order := node.attributes.get_ints("perm"):
            return {0: order[axis] - rank}
        case "Slice" if len(known) > 3 and (axes := constant_of(node.inputs[3])) is not None:
            return None if axis % rank in axes % rank else {0: axis}
        case "Concat" if (node.attributes.get_int("axis") or 0) % rank != axis % rank:
            return dict.fromkeys(range(len(known)), axis)
        case "Reshape" if axis == 1 - rank and len(known[0]) > 2:
            # Splitting or joining heads: the batch and position axes stay, and what follows them is fixed.
            before = ir.Shape(known[0][2:])
            after = ir.Shape(result[2:])
            fixed = before.is_static() and after.is_static() and math.prod(before.numpy()) == math.prod(after.numpy())
            kept = fixed and same_size(known[0][1], result[1])
            return {0: 1 - len(known[0])} if kept else None
    return None


def _with_one(value: ir.Value | None, axis: int) -> ir.Shape:
    assert value is not None
    sizes = list(value.shape or ())
    sizes[axis] = 1
    return ir.Shape(sizes)

"""Fuses softmax(q k' * scale + mask) v, with its splitting and joining of heads, into one ORT operator."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor, constant_of, only_reader, producer_of, same_size

_BY_HEAD = [0, 2, 1, 3]
_BY_HEAD_TRANSPOSED = [0, 2, 3, 1]
_MASK = 5  # among the fused operator's inputs


def fuse_attention(model: ir.Model) -> None:
    """Needs inferred shapes."""
    editor = Editor(model)
    for softmax in editor.nodes("Softmax"):
        if softmax.attributes.get_int("axis", -1) in (-1, 3) and softmax.outputs[0].dtype == ir.DataType.FLOAT:
            _fuse(editor, softmax)
    editor.finish()


def bound_attention_masks(model: ir.Model, lowest: float) -> None:
    """FP32's lowest number would overflow to minus infinity, and a row that is all masked would then be NaN."""
    editor = Editor(model)
    bounded = dict[ir.Value, ir.Value]()
    for node in list(model.graph):
        mask = node.inputs[_MASK] if node.op_type == "MultiHeadAttention" and len(node.inputs) > _MASK else None
        if mask is not None:
            if mask not in bounded:
                bounded[mask] = editor.add("Max", mask, np.float32(lowest))
                bounded[mask].type = ir.TensorType(ir.DataType.FLOAT)
            node.replace_input_with(_MASK, bounded[mask])
    editor.finish()


def _fuse(editor: Editor, softmax: ir.Node) -> None:
    scores = softmax.inputs[0]
    mask = None
    scale = 1.0
    if add := producer_of(scores, "Add"):
        scores, mask = add.inputs
    if (scaling := producer_of(scores, "Mul", "Div")) and (factor := constant_of(scaling.inputs[1])) is not None:
        if factor.size != 1 or not factor.item():
            return
        scores = scaling.inputs[0]
        scale = factor.item() if scaling.op_type == "Mul" else 1 / factor.item()
    product = producer_of(scores, "MatMul")
    mixing = only_reader(softmax.outputs[0], "MatMul")
    if not (product and mixing and mixing.inputs[0] is softmax.outputs[0]):
        return
    query = _before_split(product.inputs[0], _BY_HEAD)
    key = _before_split(product.inputs[1], _BY_HEAD_TRANSPOSED)
    value = _before_split(mixing.inputs[1], _BY_HEAD)
    back = only_reader(mixing.outputs[0], "Transpose")
    joined = only_reader(back.outputs[0], "Reshape") if back else None
    if not (query and key and value and back and joined) or list(back.attributes.get_ints("perm") or ()) != _BY_HEAD:
        return
    sources = [query[0], key[0], value[0]]
    (batch, length, heads, width) = query[1]
    result = joined.outputs[0].shape
    if not all(same_size(shape[0], batch) and shape[2:] == (heads, width) for _, shape in (key, value)):
        return
    if not result or len(result) != 3 or not same_size(result[1], length) or result[2] != heads * width:
        return
    if mask is not None:
        if not mask.shape or len(mask.shape) != 4 or not all(map(_broadcasts, mask.shape[:2], (batch, heads))):
            return
        if not (same_size(mask.shape[2], length) and same_size(mask.shape[3], key[1][1])):
            lengths = [editor.add("Shape", each, start=1, end=2) for each in sources[:2]]
            mask = editor.add("Expand", mask, editor.add("Concat", [1, 1], *lengths, axis=0))
    fused = editor.add(
        "MultiHeadAttention", *sources, None, None, mask, domain="com.microsoft", num_heads=heads, scale=float(scale)
    )
    fused.type = joined.outputs[0].type
    fused.shape = result
    editor.replace(joined.outputs[0], fused)


def _broadcasts(size: int | ir.SymbolicDim, to: int | ir.SymbolicDim) -> bool:
    return size == 1 or same_size(size, to)


def _before_split(value: ir.Value | None, order: list[int]) -> tuple[ir.Value, tuple[Any, ...]] | None:
    """If `value` is [batch, length, hidden] reshaped into heads and transposed to `order`: that, and their shape."""
    seen = list(range(4))
    while transpose := producer_of(value, "Transpose"):
        step = transpose.attributes.get_ints("perm") or ()
        if len(step) != 4:
            return None
        seen = [step[axis] for axis in seen]
        value = transpose.inputs[0]
    reshape = producer_of(value, "Reshape")
    source = reshape.inputs[0] if reshape else None
    if seen != order or not (value and value.shape and source and source.shape) or len(source.shape) != 3:
        return None
    _, length, heads, width = value.shape
    fixed = isinstance(heads, int) and isinstance(width, int)
    splits = fixed and source.shape[2] == heads * width and same_size(source.shape[1], length)
    return (source, tuple(value.shape)) if splits else None

"""Splits a weight matrix whose product is only read in parts, such as one for queries, keys and values together.

That saves copying each part, and lets the other rewrites see each as a layer of its own.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor, constant_of, only_reader, same_size, slice_of


class _Part(NamedTuple):
    value: ir.Value
    columns: range


def split_projections(model: ir.Model) -> None:
    """Needs inferred shapes."""
    editor = Editor(model)
    for node in editor.nodes("MatMul"):
        weights = constant_of(node.inputs[1])
        product = node.outputs[0]
        if weights is None or weights.ndim != 2 or not product.shape or len(product.shape) != 3:
            continue
        add = None if product.is_graph_output() else only_reader(product, "Add")
        bias = constant_of(add.inputs[1]) if add else None
        if add and bias is not None and bias.shape == weights.shape[1:]:
            product = add.outputs[0]
        else:
            bias = None
        for value, columns in _parts_of(product):
            assert product.shape
            assert value.shape
            own = slice(columns.start, columns.stop)
            steps = [editor.add("MatMul", node.inputs[0], np.ascontiguousarray(weights[:, own]))]
            steps += [] if bias is None else [editor.add("Add", steps[0], bias[own].copy())]
            for step in steps:
                step.type = value.type
                step.shape = ir.Shape([*product.shape[:2], len(columns)])
            part = steps[-1]
            if len(value.shape) > 3:
                part = editor.add("Reshape", part, [0, 0, *value.shape[2:]])
                part.type = value.type
                part.shape = value.shape
            editor.replace(value, part)
    editor.finish()


def _parts_of(product: ir.Value) -> list[_Part]:
    """The column ranges in which `product` is read. Empty if it is also read in another way, or two overlap."""
    reshape = only_reader(product, "Reshape")
    whole = reshape.outputs[0] if reshape else product
    if not (whole.shape and product.shape) or whole.is_graph_output() or product.is_graph_output():
        return []
    sizes = [size for size in whole.shape[2:] if isinstance(size, int)]
    if not sizes or len(sizes) != len(whole.shape) - 2 or not all(map(same_size, whole.shape[:2], product.shape)):
        return []
    stride = math.prod(sizes[1:])
    parts = []
    for reader in whole.consumers():
        if not (ranges := _ranges_read(reader, whole, sizes[0])):
            return []
        for value, taken in zip(reader.outputs, ranges, strict=True):
            squeeze = None if value.is_graph_output() else only_reader(value, "Squeeze")
            value = squeeze.outputs[0] if squeeze else value
            if not (value.shape and len(value.shape) > 2 and all(map(same_size, value.shape[:2], product.shape))):
                return []
            parts.append(_Part(value, range(taken.start * stride, taken.stop * stride)))
    is_fixed = all(isinstance(size, int) and size for each in parts for size in (each.value.shape or ())[2:])
    read = [column for each in parts for column in each.columns]
    return parts if is_fixed and len(read) == len(set(read)) else []


def _ranges_read(reader: ir.Node, whole: ir.Value, size: int) -> list[range]:
    """The range of the third axis of `whole` that each output of `reader` holds."""
    assert whole.shape
    third = 2, 2 - len(whole.shape)
    if (cut := slice_of(reader.outputs[0])) and cut.source is whole and cut.axis in third:
        return [range(size)[cut.start : cut.end]]
    if (reader.domain, reader.op_type) == ("", "Split") and reader.attributes.get_int("axis", 0) in third:
        widths = [each.shape[2] for each in reader.outputs if each.shape and isinstance(each.shape[2], int)]
        ends = np.cumsum(widths).tolist() if len(widths) == len(reader.outputs) else []
        return list(map(range, [0, *ends], ends))
    return []

"""Queries, keys and values as ONNX Runtime's kernels take them: [batch, length, heads * width]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor, constant_of, number_of, producer_of, same_size, slice_of

BY_HEAD = (0, 2, 1, 3)


class _Rotation(NamedTuple):
    """source * cos + (its halves swapped, and the new first one negated) * sin."""

    source: ir.Value
    cos: ir.Value
    sin: ir.Value


class Operands:
    def __init__(self, editor: Editor, fuses_rotations: bool) -> None:
        self._editor = editor
        self._fuses_rotations = fuses_rotations

    def joined(self, value: ir.Value, is_key: bool = False, shared: bool = False) -> ir.Value:
        """With `shared`, a key or value head that several query heads share is not repeated."""
        assert value.shape
        if len(value.shape) == 3:
            return self._transposed(value, (0, 2, 1) if is_key else (0, 1, 2))
        value = self._transposed(value, (0, 1, 3, 2) if is_key else (0, 1, 2, 3))
        once = _before_sharing(value)
        joined = self._joined(once or value)
        if shared or not once:
            return joined
        assert once.shape
        assert value.shape
        batch, heads, length, width = once.shape
        add = self._editor.add
        copies = [1, 1, 1, value.shape[1] // heads, 1]  # type: ignore[operator]
        repeated = add("Reshape", add("Expand", add("Reshape", joined, [0, 0, heads, 1, width]), copies), [0, 0, -1])
        return _typed(repeated, (batch, length, value.shape[1] * width))

    def _joined(self, value: ir.Value) -> ir.Value:
        assert value.shape
        batch, heads, length, width = value.shape
        shape = batch, length, heads * width
        if self._fuses_rotations and (rotation := _rotation_of(value)):
            return _typed(self._rotated(self._joined(rotation.source), rotation), shape)
        by_token = self._transposed(value, BY_HEAD)
        split = producer_of(by_token, "Reshape")
        source = split.inputs[0] if split else None
        if source and source.shape and len(source.shape) == 3 and all(map(same_size, source.shape[1:], shape[1:])):
            return source
        return _typed(self._editor.add("Reshape", by_token, [0, 0, shape[2]]), shape)

    def _rotated(self, tokens: ir.Value, rotation: _Rotation) -> ir.Value:
        """Applies RotaryEmbedding, which looks its cos and sin tables up by position.

        The graph's tables have a row for each token, either of one text or of the whole batch.
        """
        add = self._editor.add
        assert rotation.source.shape
        half = rotation.source.shape[3] // 2
        cos, sin = (add("Reshape", add("Slice", each, [0], [half], [-1]), [-1, half]) for each in rotation[1:])
        rows = add("Range", 0, add("Gather", add("Shape", cos), 0), 1)
        by_text = add("Reshape", rows, add("Concat", [-1], self._editor.size(tokens, 1), axis=0))
        positions = add("Expand", by_text, add("Concat", self._editor.size(tokens, 0), [1], axis=0))
        return add("RotaryEmbedding", tokens, positions, cos, sin, domain="com.microsoft")

    def _transposed(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """Transposes `value`, merging with any Transpose nodes that produced it."""
        assert value.shape
        shape = [value.shape[axis] for axis in order]
        while list(order) != sorted(order) and (node := producer_of(value, "Transpose")) and node.inputs[0]:
            if not (step := node.attributes.get_ints("perm")):
                break
            order = [step[axis] for axis in order]
            value = node.inputs[0]
        if list(order) != sorted(order):
            value = self._editor.add("Transpose", value, perm=list(order))
        return _typed(value, shape)


def _typed(value: ir.Value, shape: Sequence[int | ir.SymbolicDim]) -> ir.Value:
    value.dtype = ir.DataType.FLOAT
    value.shape = ir.Shape(shape)
    return value


def _before_sharing(value: ir.Value) -> ir.Value | None:
    """The tensor whose heads `value` repeats, as in grouped-query attention. None if there is none."""
    reshape = producer_of(value, "Reshape")
    expand = reshape and producer_of(reshape.inputs[0], "Expand")
    source = expand.inputs[0] if expand else None
    while (cut := slice_of(source)) and cut.is_whole:
        source = cut.source
    unsqueeze = producer_of(source, "Unsqueeze")
    if not (unsqueeze and number_of(unsqueeze.inputs[-1]) in (2, -3)):
        return None
    source = unsqueeze.inputs[0]
    while (cut := slice_of(source)) and cut.is_whole:
        source = cut.source
    if not (source and source.shape and value.shape and len(source.shape) == 4):
        return None
    fits = all(same_size(source.shape[axis], value.shape[axis]) for axis in (0, 2, 3))
    return source if fits and isinstance(source.shape[1], int) and source.shape[1] > 0 else None


def _rotation_of(value: ir.Value) -> _Rotation | None:
    total = producer_of(value, "Add")
    straight, turned = (producer_of(each, "Mul") for each in total.inputs) if total else (None, None)
    swap = turned and producer_of(turned.inputs[0], "Concat")
    if not (straight and turned and swap and len(swap.inputs) == 2 and swap.attributes.get_int("axis") in (-1, 3)):
        return None
    source, cos = straight.inputs
    sin = turned.inputs[1]
    negation = producer_of(swap.inputs[0], "Neg")
    first, second = slice_of(swap.inputs[1]), negation and slice_of(negation.inputs[0])
    if not (source and cos and sin and first and second and value.shape and source.shape == value.shape):
        return None
    width = value.shape[3]
    if not isinstance(width, int) or width % 2:
        return None
    halves = [(cut.source, cut.axis, range(width)[cut.start : cut.end]) for cut in (first, second)]
    if halves != [(source, -1, range(width // 2)), (source, -1, range(width // 2, width))]:
        return None
    for table in (cos, sin):
        shape = table.shape
        if not (shape and shape == cos.shape and 2 <= len(shape) <= 4 and shape[-3:-2] in ((), (1,))):
            return None
        if not (all(map(same_size, shape[-2:], value.shape[-2:])) and _has_equal_halves(table)):
            return None
    return _Rotation(source, cos, sin)


def _has_equal_halves(table: ir.Value | None) -> bool:
    """Whether the two halves of the table's last axis are equal, as the kernel assumes."""
    if (array := constant_of(table)) is not None:
        half = array.shape[-1] // 2 if array.ndim else 0
        return half > 0 and np.array_equal(array[..., :half], array[..., half:])
    node = producer_of(table, "Concat", "Cos", "Sin", "Cast", "Mul", "Unsqueeze", "Slice", "Gather")
    if not (node and table and table.shape and (source := node.inputs[0]) and source.shape):
        return False
    last = -1, len(table.shape) - 1
    if node.op_type == "Concat":
        return list(node.inputs) == [source, source] and node.attributes.get_int("axis") in last
    keeps_last_axis = {
        "Mul": number_of(node.inputs[-1]) is not None,
        "Gather": len(source.shape) > 1 and node.attributes.get_int("axis", 0) == 0,
        "Slice": len(node.inputs) == 4 or number_of(node.inputs[-1]) == 1,
    }
    is_kept = keeps_last_axis.get(node.op_type, True) and same_size(source.shape[-1], table.shape[-1])
    return is_kept and _has_equal_halves(source)

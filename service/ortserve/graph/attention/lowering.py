"""Replaces each attention with the quickest of ONNX Runtime's kernels that its mask allows."""

import math
from collections.abc import Callable, Hashable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ortserve.graph.attention import LONGEST_PADDED, MASKS_ONLY_KEYS, AttentionLayers, Kernels
from ortserve.graph.attention.masks import EVERYWHERE, Band, Mask
from ortserve.graph.attention.operands import BY_HEAD, Operands
from ortserve.graph.attention.pattern import Attention, count_attention, find_attention
from ortserve.graph.editing import Editor, only_reader, same_size

_BIAS = 5  # among the inputs of MultiHeadAttention
_CAUSAL = Band(after=0)
_FEWEST_BLOCK_QUERIES = 64  # each block has a fixed cost, and copies its keys
_MOST_BLOCK_QUERIES = 256

Kernel = Callable[[Editor], ir.Value]  # adds its nodes to that graph, and returns [batch, length, heads * width]


def lower_attention(model: ir.Model, kernels: Kernels, ignores_padding: bool = False) -> AttentionLayers:
    """Needs inferred shapes. With `ignores_padding`, nothing reads the results at padded positions."""
    lowering = _Lowering(editor := Editor(model), kernels, ignores_padding)
    masks = []
    for attention in find_attention(editor):
        lowering.replace(attention)
        masks.append(attention.mask)
    editor.finish()
    linear = len(masks) - masks.count(None) if kernels.branches else 0
    return AttentionLayers(linear, len(masks) - linear, count_attention(editor))


def bound_attention_masks(model: ir.Model, lowest: float) -> None:
    """FP32's lowest number would overflow to minus infinity, and a row that is all masked would then be NaN."""
    editor = Editor(model)
    bounded = dict[ir.Value, ir.Value]()
    for node in list(model.graph):
        mask = node.inputs[_BIAS] if node.op_type == "MultiHeadAttention" and len(node.inputs) > _BIAS else None
        if mask is not None:
            if mask not in bounded:
                bounded[mask] = editor.add("Max", mask, np.float32(lowest))
                bounded[mask].dtype = ir.DataType.FLOAT
            node.replace_input_with(_BIAS, bounded[mask])
    editor.finish()


class _Lowering:
    def __init__(self, editor: Editor, kernels: Kernels, ignores_padding: bool) -> None:
        self._editor = editor
        self._kernels = kernels
        self._ignores_padding = ignores_padding
        self._operands = Operands(editor, fuses_rotations=kernels.branches)
        self._made: dict[Hashable, ir.Value] = {}

    def replace(self, attention: Attention) -> None:
        editor = self._editor
        operands = self._operands
        query = operands.joined(attention.query)
        key = operands.joined(attention.key, is_key=True)
        value = operands.joined(attention.value)
        joined = self._kernel(attention, query, key, value)(editor)
        assert query.shape
        assert value.shape
        joined.dtype = ir.DataType.FLOAT
        joined.shape = ir.Shape([*query.shape[:2], value.shape[2]])
        self._hand_over(attention, joined)
        mask = attention.mask
        if node := joined.producer():
            node.meta[MASKS_ONLY_KEYS] = mask and mask.band == EVERYWHERE and mask.has_padding and not mask.key_bias
        if attention.sees_a_key and mask and mask.band != EVERYWHERE and not mask.queries:
            editor.replace(attention.sees_a_key, self._sees_a_key(mask, key))

    def _kernel(self, attention: Attention, query: ir.Value, key: ir.Value, value: ir.Value) -> Kernel:
        def whole(bias: ir.Value | None) -> Kernel:
            return lambda editor: _multi_head(editor, attention, query, key, value, bias)

        mask = attention.mask
        if mask and mask.band == EVERYWHERE and not mask.has_padding:
            return whole(None)
        if not (mask and self._kernels.branches):
            return whole(self._dense_bias(attention, query, key))
        if mask.queries:
            return whole(self._bias_of_slice(mask, query, key))
        if mask.band == EVERYWHERE:  # the flash kernel takes no mask
            return self._unless_padded(mask, key, whole(None), whole(self._padding_bias(mask, query, key)))
        in_blocks = partial(self._in_blocks, attention, mask, query, key, value)
        if mask.band == _CAUSAL and self._kernels.causal and _suits_causal_kernel(attention):
            return self._unless_padded(mask, key, self._causal(attention, query), in_blocks)
        return in_blocks

    def _unless_padded(self, mask: Mask, key: ir.Value, unpadded: Kernel, padded: Kernel) -> Kernel:
        if not mask.has_padding:
            return unpadded
        return lambda editor: editor.choice(self._is_long_and_unpadded(mask, key), unpadded, padded)

    def _causal(self, attention: Attention, query: ir.Value) -> Kernel:
        key = self._operands.joined(attention.key, is_key=True, shared=True)
        value = self._operands.joined(attention.value, shared=True)
        if key.shape != value.shape:
            key = self._operands.joined(attention.key, is_key=True)
            value = self._operands.joined(attention.value)
        assert key.shape
        assert attention.query.shape
        key_heads = key.shape[2] // attention.query.shape[-1]  # type: ignore[operator]

        def kernel(editor: Editor) -> ir.Value:
            add = editor.add
            length = add("Cast", editor.size(query, 1), to=ir.DataType.INT32)
            last = add("Expand", add("Sub", length, np.int32(1)), editor.size(query, 0))
            inputs = query, key, value, None, None, last, add("Squeeze", length)
            sizes = {"num_heads": attention.heads, "kv_num_heads": key_heads, "scale": attention.scale}
            return editor.add_with_outputs(3, "GroupQueryAttention", *inputs, domain="com.microsoft", **sizes)[0]

        return kernel

    def _in_blocks(
        self, attention: Attention, mask: Mask, query: ir.Value, key: ir.Value, value: ir.Value, editor: Editor
    ) -> ir.Value:
        """Each block of queries meets only the keys in its band, so memory grows with the length and not its square."""
        outer = self._editor
        rows = int(np.clip(sum(mask.band) / 2, _FEWEST_BLOCK_QUERIES, _MOST_BLOCK_QUERIES))
        length = outer.size(key, 1)
        # A query whose keys are all masked gets the mean of all values, so skip keys only if that result is unused.
        skips_keys = not mask.has_padding or self._ignores_padding or attention.sees_a_key
        before, after = (
            outer.constant([int(reach)]) if skips_keys and reach < math.inf else length for reach in mask.band
        )

        def block_bias() -> ir.Value:
            """For a block that is far from both ends. Its first query is at position 0."""
            last = outer.add("Add", after, [rows])
            keys = outer.add("Range", outer.add("Squeeze", outer.add("Neg", before)), outer.add("Squeeze", last), 1)
            return self._band_bias(mask, outer.constant(np.arange(rows)), keys)

        table = self._once(("block", mask.band, mask.fill, bool(skips_keys), _length_name(key)), block_bias)
        padding = self._key_bias(mask, key) if mask.has_padding else None

        def block(body: Editor, number: ir.Value) -> ir.Value:
            add = body.add
            start = add("Mul", number, [rows])
            end = add("Min", add("Add", start, [rows]), length)
            table_start = add("Sub", start, before)
            keys = add("Max", table_start, [0]), add("Min", add("Add", end, after), length)
            first, last = (add("Sub", each, table_start) for each in keys)
            corners = add("Concat", [0], first, axis=0), add("Concat", add("Sub", end, start), last, axis=0)
            bias = add("Slice", table, *corners, [2, 3])
            if padding:
                bias = add("Min", bias, add("Slice", padding, *keys, [3]))
            seen = (add("Slice", each, *keys, [1]) for each in (key, value))
            return _multi_head(body, attention, add("Slice", query, start, end, [1]), *seen, bias)

        count = editor.add("Div", editor.add("Add", length, [rows - 1]), [rows])
        return editor.add("ConcatFromSequence", editor.collected(editor.add("Squeeze", count), block), axis=1)

    def _hand_over(self, attention: Attention, joined: ir.Value) -> None:
        editor = self._editor
        result = attention.result
        assert result.shape
        if len(result.shape) == 3:
            editor.replace(result, joined)
            return
        by_token = editor.add("Reshape", joined, [0, 0, attention.heads, result.shape[3]])
        back = None if result.is_graph_output() else only_reader(result, "Transpose")
        if back and tuple(back.attributes.get_ints("perm") or ()) == BY_HEAD:
            result = back.outputs[0]
            if (flat := _with_heads_joined(result)) and _has_shape_of(flat, joined):
                editor.replace(flat, joined)
                return
        else:
            by_token = editor.add("Transpose", by_token, perm=BY_HEAD)
        by_token.type = result.type
        by_token.shape = result.shape
        editor.replace(result, by_token)

    # Masks. Layers that have the same one share its nodes.

    def _once(self, name: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def _dense_bias(self, attention: Attention, query: ir.Value, key: ir.Value) -> ir.Value:
        editor = self._editor

        def dense() -> ir.Value:
            total = reduce(partial(editor.add, "Add"), attention.biases)
            if attention.query.shape and len(attention.query.shape) == 3:
                total = editor.add("Unsqueeze", editor.add("Expand", total, [1, 1, 1]), [1])
            elif total.shape and len(total.shape) == 4 and total.shape[2:] == (_length_name(query), _length_name(key)):
                return total
            return self._expanded(total, editor.size(query, 1), key)

        return self._once((*attention.biases, _length_name(query), _length_name(key)), dense)

    def _padding_bias(self, mask: Mask, query: ir.Value, key: ir.Value) -> ir.Value:
        """The kernel needs a bias row for each query. If the unmasked branch will run, only one row is made."""
        editor = self._editor

        def square() -> ir.Value:
            rows = editor.add("Where", self._is_long_and_unpadded(mask, key), [1], editor.size(query, 1))
            return self._expanded(self._key_bias(mask, key), rows, key)

        return self._once((mask, _length_name(query), _length_name(key)), square)

    def _bias_of_slice(self, mask: Mask, query: ir.Value, key: ir.Value) -> ir.Value:
        editor = self._editor
        assert mask.queries
        keys = self._positions(key)
        bias = self._key_bias(mask, key)
        if mask.band != EVERYWHERE:
            queries = editor.add("Slice", keys, *([each] for each in mask.queries))
            bias = editor.add("Min", bias, self._band_bias(mask, queries, keys))
        return self._expanded(bias, editor.size(query, 1), key)

    def _band_bias(self, mask: Mask, queries: ir.Value, keys: ir.Value) -> ir.Value:
        """[1, 1, queries, keys], from their positions."""
        add = self._editor.add
        ahead = add("Sub", keys, add("Reshape", queries, [1, 1, -1, 1]))
        before, after = (int(min(reach, np.iinfo(np.int32).max)) for reach in mask.band)
        inside = add("And", add("GreaterOrEqual", ahead, -before), add("LessOrEqual", ahead, after))
        return add("Where", inside, np.float32(0), np.float32(mask.fill))

    def _key_bias(self, mask: Mask, key: ir.Value) -> ir.Value:
        """[batch or 1, 1, 1, keys]."""
        bias = partial(self._expanded, self._bias_by_key(mask), [1], key)
        return self._once((mask.conditions, mask.fill, mask.key_bias, _length_name(key)), bias)

    def _bias_by_key(self, mask: Mask) -> ir.Value:
        def from_conditions() -> ir.Value:
            bias = self._editor.constant(np.float32(0))
            for condition, wanted in mask.conditions:
                choices = bias, np.float32(mask.fill)
                bias = self._editor.add("Where", condition, *(choices if wanted else choices[::-1]))
            return bias

        return mask.key_bias or self._once((mask.conditions, mask.fill), from_conditions)

    def _is_long_and_unpadded(self, mask: Mask, key: ir.Value) -> ir.Value:
        add = self._editor.add
        bias = self._bias_by_key(mask)

        def holds() -> ir.Value:
            is_masked = add("Cast", add("Not", add("Equal", bias, np.float32(0))), to=ir.DataType.INT64)
            is_long = add("Greater", self._editor.size(key, 1), LONGEST_PADDED)
            return add("And", is_long, add("Equal", add("ReduceSum", is_masked, keepdims=0), 0))

        return self._once(("unpadded", bias, _length_name(key)), holds)

    def _sees_a_key(self, mask: Mask, key: ir.Value) -> ir.Value:
        """Whether each query attends to any key, from running counts of the keys that are not padding."""
        add = self._editor.add
        is_real = add("Cast", add("Equal", self._key_bias(mask, key), np.float32(0)), to=ir.DataType.INT64)
        counts = add("CumSum", add("Pad", is_real, [0, 0, 0, 1, 0, 0, 0, 0]), 3)
        before, after = (int(min(reach, np.iinfo(np.int32).max)) for reach in mask.band)
        positions = self._positions(key)
        first = add("Max", add("Sub", positions, before), 0)
        end = add("Min", add("Add", positions, after + 1), self._editor.size(key, 1))
        sees = add("Greater", add("Gather", counts, end, axis=3), add("Gather", counts, first, axis=3))
        return add("Transpose", sees, perm=[0, 1, 3, 2]) if mask.has_padding else self._editor.constant(True)

    def _positions(self, tokens: ir.Value) -> ir.Value:
        return self._editor.add("Range", 0, self._editor.add("Squeeze", self._editor.size(tokens, 1)), 1)

    def _expanded(self, bias: ir.Value, rows: ir.Value | list[int], key: ir.Value) -> ir.Value:
        add = self._editor.add
        return add("Expand", bias, add("Concat", [1, 1], rows, self._editor.size(key, 1), axis=0))


def _multi_head(editor: Editor, attention: Attention, *operands: ir.Value | None) -> ir.Value:
    """`operands` are the query, key, value and bias."""
    inputs = operands[:3] if operands[3] is None else (*operands[:3], None, None, operands[3])
    sizes = {"num_heads": attention.heads, "scale": attention.scale}
    return editor.add("MultiHeadAttention", *inputs, domain="com.microsoft", **sizes)


def _with_heads_joined(by_token: ir.Value) -> ir.Value | None:
    reshape = None if by_token.is_graph_output() else only_reader(by_token, "Reshape")
    return reshape.outputs[0] if reshape else None


def _suits_causal_kernel(attention: Attention) -> bool:
    assert attention.query.shape
    assert attention.value.shape
    width = attention.query.shape[-1]
    return isinstance(width, int) and width % 8 == 0 and width == attention.value.shape[-1]


def _has_shape_of(first: ir.Value, second: ir.Value) -> bool:
    shapes = first.shape or (), second.shape or ()
    return len(shapes[0]) == len(shapes[1]) and all(map(same_size, *shapes))


def _length_name(tokens: ir.Value) -> Hashable:
    """A key for the length of `tokens`. Two values get equal keys only if their lengths are always equal."""
    size = tokens.shape[1] if tokens.shape else None
    return size if isinstance(size, int) or (size is not None and size.value is not None) else tokens

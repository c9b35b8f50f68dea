"""Finds softmax(q k' * scale + mask) v."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortserve.graph.attention.masks import Mask, Size, meaning_of_bias, meaning_of_condition
from ortserve.graph.editing import Editor, constant_of, number_of, only_reader, producer_of, same_size

_REPLACING = -1e9  # a score that is replaced by this or less counts no more than one that gets `_LOWEST` added
_LOWEST = -1e30
_STEPS_TO_MIXING = 3  # such as a cast, a guard against NaN and a reshape


@dataclass(frozen=True)
class Attention:
    """The tensors are [batch, heads, length, width], or have no axis of heads. `key` has its last two axes swapped."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    result: ir.Value
    scale: float
    biases: list[ir.Value]  # that are added to the scores
    mask: Mask | None  # what they mean, if that is known
    sees_a_key: ir.Value | None  # whether each query attends to any key; if not, its result is zeroed

    @property
    def heads(self) -> int:
        assert self.query.shape
        return int(self.query.shape[1]) if len(self.query.shape) == 4 else 1  # type: ignore[arg-type]


def find_attention(editor: Editor) -> Iterator[Attention]:
    """Needs inferred shapes. The caller may replace each attention before the next is found."""
    for softmax in editor.nodes("Softmax"):
        if found := _attention_at(editor, softmax):
            yield found


def count_attention(editor: Editor) -> int:
    """Counts each softmax whose weights mix other values, including the kinds that `find_attention` skips."""

    def reaches_a_product(weights: ir.Value, steps: int) -> bool:
        for reader in weights.consumers():
            if reader.op_type in ("MatMul", "Einsum"):
                return all(constant_of(each) is None for each in reader.inputs)
        return steps > 0 and any(reaches_a_product(each.outputs[0], steps - 1) for each in weights.consumers())

    return sum(reaches_a_product(softmax.outputs[0], _STEPS_TO_MIXING) for softmax in editor.nodes("Softmax"))


def _attention_at(editor: Editor, softmax: ir.Node) -> Attention | None:
    weights = softmax.outputs[0]
    rank = len(weights.shape or ())
    is_by_query = softmax.attributes.get_int("axis", -1) in (-1, rank - 1)
    mixing = only_reader(weights, "MatMul")
    if not (rank in (3, 4) and is_by_query and weights.dtype == ir.DataType.FLOAT and mixing):
        return None
    scores, biases = _without_biases(editor, softmax.inputs[0])
    scores, scale = _without_scale(scores)
    if mixing.inputs[0] is not weights or not (product := producer_of(scores, "MatMul")):
        return None
    query, query_scale = _without_scale(product.inputs[0])
    key, key_scale = _without_scale(product.inputs[1])
    value = mixing.inputs[1]
    result = mixing.outputs[0]
    if not (query and key and value and key.shape and _have_the_same_heads(rank, query, key, value, result)):
        return None
    if not all(bias.shape is not None and len(bias.shape) <= rank for bias in biases):
        return None
    length = key.shape[-1]
    mask = Mask() if not biases else meaning_of_bias(biases[0], length) if len(biases) == 1 else None
    if mask and rank == 3 and mask.has_padding:  # its first axis would be taken for the heads
        mask = None
    scale *= query_scale * key_scale
    sees_a_key = _sees_a_key(result, mask, length) if mask else None
    return Attention(query, key, value, result, scale, biases, mask, sees_a_key)


def _without_biases(editor: Editor, scores: ir.Value | None) -> tuple[ir.Value | None, list[ir.Value]]:
    biases: list[ir.Value] = []
    while node := producer_of(scores, "Add", "Where"):
        operands = node.inputs[-2:]
        side = next((side for side in (0, 1) if _are_scores(operands[side])), None)
        if side is None or not (other := operands[1 - side]):
            break
        if node.op_type == "Where":  # as `masked_fill` writes it
            condition = node.inputs[0]
            if (fill := number_of(other)) is None or fill > _REPLACING or biases or not condition:
                break
            choices = [np.float32(each) for each in (0, min(fill, _LOWEST))]
            other = editor.add("Where", condition, *choices[:: 1 - 2 * side])
            other.dtype = ir.DataType.FLOAT
            other.shape = condition.shape
        biases.append(other)
        scores = operands[side]
    return scores, biases


def _are_scores(value: ir.Value | None, depth: int = 4) -> bool:
    if not (node := producer_of(value, "MatMul", "Mul", "Div", "Add", "Where")) or not depth:
        return False
    if node.op_type == "MatMul":
        return all(constant_of(each) is None for each in node.inputs)
    return any(_are_scores(each, depth - 1) for each in node.inputs)


def _without_scale(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    scale = 1.0
    while (node := producer_of(value, "Mul", "Div")) and (factor := number_of(node.inputs[1])) and factor > 0:
        scale *= factor if node.op_type == "Mul" else 1 / factor
        value = node.inputs[0]
    return value, scale


def _have_the_same_heads(rank: int, query: ir.Value, key: ir.Value, value: ir.Value, result: ir.Value) -> bool:
    """Whether no operand is broadcast, and the number and widths of the heads are fixed."""
    shapes = [each.shape for each in (query, key, value, result) if each.shape and len(each.shape) == rank]
    if len(shapes) < 4 or not all(all(map(same_size, shape[:-2], shapes[0][:-2])) for shape in shapes):
        return False
    fixed = [*shapes[0][1:-2], shapes[0][-1], shapes[1][-2], shapes[2][-1]]
    return all(isinstance(size, int) for size in fixed) and same_size(shapes[0][-2], shapes[3][-2])


def _sees_a_key(result: ir.Value, mask: Mask, key_length: Size) -> ir.Value | None:
    """Finds the condition that zeroes fully masked queries in ortserve's export of `scaled_dot_product_attention`."""
    zeroing = only_reader(result, "Where")
    if not zeroing or zeroing.inputs[1] is not result or number_of(zeroing.inputs[2]) != 0 or result.is_graph_output():
        return None
    as_boolean = producer_of(zeroing.inputs[0], "Cast")
    largest = as_boolean and producer_of(as_boolean.inputs[0], "ReduceMax")
    as_number = largest and producer_of(largest.inputs[0], "Cast")
    if not (largest and as_number and (allowed := as_number.inputs[0]) and allowed.dtype == ir.DataType.BOOL):
        return None
    is_by_query = number_of(largest.inputs[-1]) == -1 and largest.attributes.get_int("keepdims", 1) == 1
    same = meaning_of_condition(allowed, True, key_length)
    return zeroing.inputs[0] if is_by_query and same and replace(same, fill=mask.fill) == mask else None

"""Operators for which the stock exporter's graph is right on ordinary values only, so that no check would notice."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core, nn
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TInt, TTensor, TTensor2

aten = torch.ops.aten


def _like(number: float, tensor: Any) -> Any:
    return op.CastLike(op.Constant(value=ir.tensor(number, dtype=ir.DataType.DOUBLE)), tensor)


def _reject_negative(indices: Any, table: Any, dim: int) -> Any:
    """ONNX counts a negative index from the end, so a token id of -1 would silently read the last embedding.

    Such indices are moved out of range, where the run fails as PyTorch's does.
    """
    past_the_end = op.CastLike(op.Gather(op.Shape(table), op.Constant(value_int=dim)), indices)
    strict: Any = op.Where(op.Less(indices, _like(0, indices)), past_the_end, indices)
    strict.shape = indices.shape
    strict.type = indices.type
    return strict


def _embedding(
    weight: TTensor, indices: TInt, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    return op.Gather(weight, _reject_negative(indices, weight, 0))


def _gather(self: TTensor, dim: int, index: TInt, sparse_grad: bool = False) -> Any:
    return core.aten_gather(self, dim, _reject_negative(index, self, dim) if len(self.shape) else index)


def _index_select(self: TTensor, dim: int, index: TInt) -> Any:
    return core.aten_index_select(self, dim, _reject_negative(index, self, dim) if len(self.shape) else index)


def _one_hot(self: TInt, num_classes: int = -1) -> Any:
    if num_classes == -1:
        raise ValueError("one_hot needs num_classes, or the width of its result depends on the values")
    classes = op.Range(op.Constant(value_int=0), num_classes, op.Constant(value_int=1))
    checked = op.Gather(classes, _reject_negative(self, classes, 0))
    return op.Cast(op.Equal(op.Unsqueeze(checked, [-1]), classes), to=ir.DataType.INT64)


def _attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """In a form that ortserve.graph.attention finds. A query that sees no key, as in left padding, gets zeros."""
    shapes: list[Any] = [each.shape for each in (query, key, value)]
    has_fixed_heads = all(len(shape) > 2 and isinstance(shape[-3], int) for shape in shapes)
    if dropout_p or not isinstance(width := shapes[0][-1], int) or (enable_gqa and not has_fixed_heads):
        result = nn.aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    else:
        if enable_gqa:
            key, value = (_with_heads(each, shapes[0][-3]) for each in (key, value))
        allowed = _causal_mask(query, key) if is_causal else attn_mask
        result = _plain_attention(query, key, value, allowed, width**-0.5 if scale is None else scale)
    if attn_mask is None:
        return result
    allowed = attn_mask if attn_mask.dtype == ir.DataType.BOOL else op.Greater(attn_mask, _like(-math.inf, attn_mask))
    attends = op.Cast(op.ReduceMax(op.Cast(allowed, to=ir.DataType.FLOAT), [-1]), to=ir.DataType.BOOL)
    return op.Where(attends, result, _like(0, query))


def _plain_attention(query: Any, key: Any, value: Any, mask: Any, scale: float) -> Any:
    root = math.sqrt(abs(scale))  # each factor is scaled, since the unscaled product may overflow FP16
    rank = len(key.shape)
    swapped = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.MatMul(op.Mul(query, _like(math.copysign(root, scale), query)), op.Mul(swapped, _like(root, query)))
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        mask = op.Where(mask, _like(0, query), _like(float(query.dtype.min), query))
    return op.MatMul(op.Softmax(scores if mask is None else op.Add(scores, mask), axis=-1), value)


def _causal_mask(query: Any, key: Any) -> Any:
    positions = []
    for tensor in (query, key):
        numbers: Any = op.Range(0, op.Squeeze(op.Shape(tensor, start=-2, end=-1)), 1)
        numbers.dtype = ir.DataType.INT64
        numbers.shape = ir.Shape([tensor.shape[-2]])
        positions.append(numbers)
    allowed: Any = op.LessOrEqual(positions[1], op.Unsqueeze(positions[0], [1]))
    allowed.dtype = ir.DataType.BOOL
    return allowed


def _with_heads(tensor: Any, heads: int) -> Any:
    """Repeats each head of `tensor` until there are `heads`, for grouped-query attention."""
    *batch, own, length, width = tensor.shape
    if own == heads:
        return tensor
    copies = op.Expand(op.Unsqueeze(tensor, [-3]), op.Constant(value_ints=[heads // own, 1, 1]))
    shape = op.Concat(op.Shape(tensor, end=-3), op.Constant(value_ints=[heads]), op.Shape(tensor, start=-2), axis=0)
    repeated: Any = op.Reshape(copies, shape, allowzero=1)
    repeated.dtype = tensor.dtype
    repeated.shape = ir.Shape([*batch, heads, length, width])
    return repeated


def _log1p(self: TFloat) -> Any:
    """Near zero, `1 + x` loses x's digits. Dividing by what is left of them cancels that error (Kahan's method)."""
    one = _like(1, self)
    rounded = op.Add(one, self)
    corrected = op.Where(op.Equal(rounded, one), self, op.Mul(op.Log(rounded), op.Div(self, op.Sub(rounded, one))))
    return op.Where(op.Less(op.Abs(self), _like(0.5, self)), corrected, op.Log(rounded))


def _expm1(self: TFloat) -> Any:
    one = _like(1, self)
    power = op.Exp(self)
    corrected = op.Where(op.Equal(power, one), self, op.Mul(op.Sub(power, one), op.Div(self, op.Log(power))))
    return op.Where(op.Less(op.Abs(self), _like(0.5, self)), corrected, op.Sub(power, one))


def _log_sigmoid(self: TFloat) -> Any:
    return op.Sub(op.Min(self, _like(0, self)), _log1p(op.Exp(op.Neg(op.Abs(self)))))


def _logaddexp(self: TFloat, other: TFloat) -> Any:
    gap = op.Where(op.Equal(self, other), _like(0, self), op.Abs(op.Sub(self, other)))  # inf - inf would be NaN
    return op.Add(op.Max(self, other), _log1p(op.Exp(op.Neg(gap))))


def _logaddexp2(self: TFloat, other: TFloat) -> Any:
    base = _like(math.log(2), self)
    return op.Div(_logaddexp(op.Mul(self, base), op.Mul(other, base)), base)


def _logsumexp(self: TFloat, dim: list[int], keepdim: bool = False) -> Any:
    """Subtracts the largest value first, because OpenVINO's ReduceLogSumExp overflows for inputs from 89 up."""
    if not len(self.shape):
        return op.Identity(self)
    axes = op.Constant(value_ints=list(dim) or list(range(len(self.shape))))
    largest = op.ReduceMax(self, axes)
    shift = op.Where(op.Less(op.Abs(largest), _like(math.inf, self)), largest, _like(0, self))
    result = op.Add(op.Log(op.ReduceSum(op.Exp(op.Sub(self, shift)), axes)), shift)
    return result if keepdim else op.Squeeze(result, axes)


def _logcumsumexp(self: TFloat, dim: int) -> Any:
    raise ValueError("ONNX has no logcumsumexp that keeps small terms beside large ones")


def _atan2(self: TFloat, other: TFloat) -> Any:
    """On the negative axis the angle is pi, unless y is a negative zero."""
    zero = _like(0, self)
    on_axis = op.And(op.Equal(op.Reciprocal(self), _like(math.inf, self)), op.Less(other, zero))
    return op.Where(op.And(on_axis, op.Equal(self, zero)), _like(math.pi, self), core.aten_atan2(self, other))


def _floor_divide(self: TTensor, other: TTensor) -> Any:
    if isinstance(self, int | float):
        self = op.Constant(value=ir.tensor(self, dtype=other.dtype))
        self.dtype = other.dtype
    return core.aten_floor_divide(self, other)


def _scatter_reduce(self: TTensor, dim: int, index: TInt, src: TTensor2, reduce: str, include_self: bool = True) -> Any:
    if reduce != "mean":
        return core.aten_scatter_reduce(self, dim, index, src, reduce, include_self)
    if not self.dtype.is_floating_point():
        raise ValueError("ONNX has no scatter_reduce that takes the mean of integers")
    total = core.aten_scatter_reduce(self, dim, index, src, "sum", include_self)
    start = op.Expand(_like(include_self, self), op.Shape(self))
    ones = op.Expand(_like(1, self), op.Shape(index))
    counts = op.ScatterElements(start, index, ones, axis=dim, reduction="add")
    return op.Div(total, op.Max(counts, _like(1, self)))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    aten.index_select.default: _index_select,
    aten.one_hot.default: _one_hot,
    aten.scaled_dot_product_attention.default: _attention,
    aten.log1p.default: _log1p,
    aten.special_log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.special_expm1.default: _expm1,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _logaddexp,
    aten.logaddexp2.default: _logaddexp2,
    aten.logsumexp.default: _logsumexp,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.atan2.default: _atan2,
    aten.floor_divide.default: _floor_divide,
    aten.scatter_reduce.two: _scatter_reduce,
}

"""ONNX for the operators of training that the exporter lacks, or writes in a slow form.

They are translated and not decomposed, so that the check of a new graph compares them with PyTorch's own kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import INT64
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import nn
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TInt, TTensor

aten = torch.ops.aten


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _swapped(tensor: Any, rank: int) -> Any:
    return op.Transpose(tensor, perm=[1, 0, *range(2, rank)])


def _window(tensor: Any, starts: Sequence[int], sizes: Any) -> Any:
    """Of the axes after the channels."""
    return op.Slice(tensor, _ints(*starts), op.Add(_ints(*starts), sizes), _ints(*range(2, 2 + len(starts))))


def _spread(
    gradient: Any, weight: Any, sizes: Any, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Any:
    """A convolution's gradient for its input. Cutting afterwards keeps the input's `sizes` out of the attributes."""
    if set(stride) == {1}:
        return op.ConvTranspose(gradient, weight, pads=padding * 2, dilations=dilation, group=groups)
    extra = [step - 1 for step in stride]
    whole = op.ConvTranspose(gradient, weight, strides=stride, output_padding=extra, dilations=dilation, group=groups)
    return _window(whole, padding, sizes)


def _convolution_backward(
    grad_output: TFloat,
    input: TFloat,
    weight: TFloat,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[int],
) -> Any:
    rank = len(weight.shape)
    stride, padding, dilation = (_each(values, rank - 2) for values in (stride, padding, dilation))
    origin = [0] * (rank - 2)
    sizes = op.Shape(input, start=2)
    if transposed:
        gathered = op.Conv(grad_output, weight, strides=stride, pads=padding * 2, dilations=dilation, group=groups)
        for_input = _window(gathered, origin, sizes)
        image = grad_output
        kernel = input
    else:
        for_input = _spread(grad_output, weight, sizes, stride, padding, dilation, groups)
        image = input
        kernel = grad_output
    # With the batch in the place of the channels, the weight's gradient is itself a convolution.
    extent = op.Shape(image, start=2)
    grouped = op.Reshape(image, op.Concat(_ints(0, groups, -1), extent, axis=0))
    turned = op.Transpose(grouped, perm=[2, 1, 0, *range(3, rank + 1)])
    image = op.Reshape(turned, op.Concat(_ints(0, -1), extent, axis=0))
    summed = op.Conv(image, _swapped(kernel, rank), strides=dilation, pads=padding * 2, dilations=stride, group=groups)
    for_weight = _window(_swapped(summed, rank), origin, op.Shape(weight, start=2))
    return for_input, for_weight, op.ReduceSum(grad_output, _ints(0, *range(2, rank)), keepdims=False)


def _filled(sizes: Any, like: Any) -> Any:
    """Ones, as one image of one channel."""
    return op.Expand(op.CastLike(1.0, like), op.Concat(_ints(1, 1), sizes, axis=0))


def _avg_pool2d(
    self: TFloat,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """ONNX Runtime counts what a last window hangs over the edge as padding. A check sees that only at some sizes."""
    counts_padding = count_include_pad and any(padding)
    if divisor_override or (ceil_mode and counts_padding):
        raise ValueError("ONNX has no average pooling with divisor_override, or with ceil_mode and counted padding")
    return nn.aten_avg_pool2d(self, kernel_size, stride, padding, ceil_mode, counts_padding)


def _avg_pool2d_backward(
    grad_output: TFloat,
    self: TFloat,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Any:
    kernel = _each(kernel_size, 2)
    stride = _each(stride or kernel_size, 2)
    padding = _each(padding, 2)
    ones = _filled(_ints(*kernel), self)
    sizes = op.Shape(self, start=-2)
    windows = op.Shape(grad_output, start=-2)
    if divisor_override:
        raise ValueError("ONNX has no average pooling with divisor_override")
    counted = op.Pad(
        _filled(sizes, self), _ints(0, 0, *padding, 0, 0, *padding), op.CastLike(float(count_include_pad), self)
    )
    counts = _window(op.Conv(counted, ones, strides=stride, pads=[0, 0, *kernel]), [0, 0], windows)
    shares = op.Div(op.Reshape(grad_output, op.Concat(_ints(-1, 1), windows, axis=0)), counts)
    return op.Reshape(_spread(shares, ones, sizes, stride, padding, [1, 1], 1), op.Shape(self))


def _averaging(size: Any, windows: Any, like: Any) -> Any:
    """The matrix [windows, size] that adaptive pooling multiplies an axis by."""
    zero = op.Constant(value_int=0)
    one = op.Constant(value_int=1)
    places = op.Range(zero, size, one)
    starts = op.Mul(op.Unsqueeze(op.Range(zero, windows, one), _ints(1)), size)
    inside = op.And(
        op.Less(starts, op.Mul(op.Add(places, one), windows)), op.Less(op.Mul(places, windows), op.Add(starts, size))
    )
    weights = op.CastLike(inside, like)
    return op.Div(weights, op.ReduceSum(weights, _ints(1)))


def _adaptive_avg_pool2d_backward(grad_output: TFloat, self: TFloat) -> Any:
    down, across = (
        _averaging(op.Gather(op.Shape(self), axis), op.Gather(op.Shape(grad_output), axis), self)
        for axis in (op.Constant(value_int=-2), op.Constant(value_int=-1))
    )
    return op.MatMul(op.MatMul(op.Transpose(down), grad_output), across)


def _embedding_backward(
    grad_output: TFloat, indices: TInt, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Any:
    """Sums into one slot for each distinct token, so that the table, which is far larger, is written only once."""
    tokens = op.Reshape(op.Cast(indices, to=INT64.dtype), _ints(-1))
    count = op.Shape(tokens)
    width = op.Shape(grad_output, start=-1)
    places = op.Range(op.Constant(value_int=0), op.Size(tokens), op.Constant(value_int=1))
    slots = op.ScatterElements(op.Expand(count, _ints(num_weights)), tokens, places)  # the last slot stays empty
    rows = op.Gather(slots, tokens)
    updates = op.Reshape(grad_output, op.Concat(count, width, axis=0))

    def summed(values: Any) -> Any:
        zeros = op.Expand(op.CastLike(0.0, grad_output), op.Concat(op.Add(count, _ints(1)), width, axis=0))
        return op.ScatterElements(
            zeros, op.Expand(op.Unsqueeze(rows, _ints(1)), op.Shape(values)), values, reduction="add"
        )

    sums = summed(updates)
    if scale_grad_by_freq:
        one = op.CastLike(1.0, grad_output)
        sums = op.Div(sums, op.Max(summed(op.Expand(one, op.Shape(updates))), one))
    return op.Gather(sums, op.ScatterElements(slots, _ints(padding_idx), count) if padding_idx >= 0 else slots)


def _safe_softmax(self: TFloat, dim: int, dtype: int | None = None) -> Any:
    """A row of nothing but minus infinity gives zeros. `Where` is slow, so it runs on one number a row."""
    x: Any = self if dtype in (None, -1) else op.Cast(self, to=dtype)
    zero = op.CastLike(0.0, x)
    lowest = op.CastLike(-math.inf, x)
    empty = op.Equal(op.ReduceMax(x, _ints(dim)), lowest)
    return op.Mul(op.Softmax(op.Max(x, op.Where(empty, zero, lowest)), axis=dim), op.CastLike(op.Not(empty), x))


def _gelu(self: TFloat, approximate: str = "none") -> Any:
    """In the order that ONNX Runtime recognises and fuses."""
    if approximate != "none":
        return nn.aten_gelu(self, approximate)
    root, one, half = (op.Constant(value=ir.tensor(each, dtype=self.dtype)) for each in (math.sqrt(2), 1, 0.5))
    return op.Mul(op.Mul(self, op.Add(op.Erf(op.Div(self, root)), one)), half)


def _size(self: TTensor) -> Any:
    return op.Size(self)


TRAINING_TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution_backward.default: _convolution_backward,
    aten.avg_pool2d.default: _avg_pool2d,
    aten.avg_pool2d_backward.default: _avg_pool2d_backward,
    aten._adaptive_avg_pool2d_backward.default: _adaptive_avg_pool2d_backward,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten._safe_softmax.default: _safe_softmax,
    aten.gelu.default: _gelu,
    aten.sym_numel.default: _size,
}

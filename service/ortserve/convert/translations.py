"""Operators that the stock exporter translates too leniently.

ONNX counts a negative index from the end, where these PyTorch operators refuse it. A token id of -1 would silently
read the last embedding, so negative indices are moved out of range, where the run fails as PyTorch's does.
"""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core
from onnxscript.function_libs.torch_lib.tensor_typing import TInt, TTensor


def _strict(indices: Any, table: Any, dim: int) -> Any:
    past_the_end = op.CastLike(op.Gather(op.Shape(table), op.Constant(value_int=dim)), indices)
    strict: Any = op.Where(op.Less(indices, op.CastLike(op.Constant(value_int=0), indices)), past_the_end, indices)
    strict.shape, strict.type = indices.shape, indices.type
    return strict


def _embedding(
    weight: TTensor, indices: TInt, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    return op.Gather(weight, _strict(indices, weight, 0))


def _gather(self: TTensor, dim: int, index: TInt, sparse_grad: bool = False) -> Any:
    return core.aten_gather(self, dim, _strict(index, self, dim) if len(self.shape) else index)


def _index_select(self: TTensor, dim: int, index: TInt) -> Any:
    return core.aten_index_select(self, dim, _strict(index, self, dim) if len(self.shape) else index)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.embedding.default: _embedding,
    torch.ops.aten.gather.default: _gather,
    torch.ops.aten.index_select.default: _index_select,
}

"""Writes ONNX graphs."""

from pathlib import Path

import onnx_ir as ir

GraphModel = ir.Model  # for code that only passes a graph from one rewrite to the next

_INLINE_LIMIT_BYTES = 1_900_000_000  # one protobuf cannot exceed 2 GB
_SMALL_TENSOR_BYTES = 4096  # shape inference reads small constants, and only finds them in the graph file


def save_graph(model: ir.Model, path: Path, inline: bool = False) -> None:
    """Weights go to `<path>.data`, which ONNX Runtime maps instead of copying; with `inline`, only if they must."""
    weights = sum(
        value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None
    )
    if inline and weights < _INLINE_LIMIT_BYTES:
        ir.save(model, path)
    else:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=_SMALL_TENSOR_BYTES)

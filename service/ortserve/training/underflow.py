"""Finds the values of a graph that depend on subnormal numbers, on which two correct implementations differ.

ONNX Runtime's softmax gives 0 for a probability under about 1e-38 with AVX2, and keeps it with AVX-512, as PyTorch
does. The two are as close as can be, but their logarithms are minus infinity and about -90.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ortserve.runtime.agreement import TOLERANCE


class _FlushToZero(fx.Interpreter):
    """Not `torch.set_flush_denormal`, which misses torch's worker threads and cannot be read back to restore it."""

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float64):
            subnormal = (value != 0) & (value.abs() < torch.finfo(value.dtype).smallest_normal)
            if subnormal.any():
                return value * ~subnormal
        return value


def excuse_underflow(
    graph: fx.GraphModule, inputs: Sequence[Any], actual: Sequence[torch.Tensor], expected: Sequence[Any]
) -> list[Any]:
    """`expected`, but with `actual`'s values wherever PyTorch's own would change if subnormal numbers were 0."""
    excused = []
    for ours, theirs, flushed in zip(actual, expected, _FlushToZero(graph).run(*inputs), strict=True):
        if isinstance(theirs, torch.Tensor) and ours.shape == theirs.shape == flushed.shape:
            stable = torch.isclose(flushed, theirs, rtol=TOLERANCE["fp32"], atol=0, equal_nan=True)
            theirs = torch.where(stable, theirs, ours.to(theirs))
        excused.append(theirs)
    return excused

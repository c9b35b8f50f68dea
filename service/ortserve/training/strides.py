"""The order in which a traced tensor's axes lie in memory."""

from typing import Any

import torch

from ortserve.torch_internals import size_hint


def memory_order(value: Any) -> list[int] | None:
    """The axes from the largest stride to the smallest, unless that is the usual order."""
    if not isinstance(value, torch.Tensor):
        return None
    sizes = [size_hint(each) for each in value.shape]
    strides: list[Any] = [size_hint(each) for each in value.stride()]
    if None in strides:
        return None
    axes = [axis for axis in range(value.ndim) if sizes[axis] != 1 and strides[axis]]
    moved = dict(zip(axes, sorted(axes, key=lambda axis: -strides[axis]), strict=True))
    order = [moved.get(axis, axis) for axis in range(value.ndim)]
    return None if order == sorted(order) else order


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)

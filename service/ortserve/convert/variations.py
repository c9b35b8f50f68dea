"""Makes other inputs from one call's, to try a graph on shapes and values that its export never saw."""

from collections.abc import Callable, Iterator, Sequence

import torch

Resize = Callable[[int, int], int]  # (axis, size) -> size

# Equal sizes on equal axes stay equal, as a mask's and its ids' must. Guards rule out the resizes that do not fit.
_RESIZES: tuple[Resize, ...] = (
    lambda axis, size: size + 1 if size < 4 and axis == 0 else 3 if axis == 0 else size,
    lambda axis, size: 1 if axis == 0 else size,
    lambda axis, size: size + 3 if axis == 1 else size,
    lambda axis, size: max(size, 2) if axis == 0 else size - 1 if axis == 1 and size > 2 else size,
    lambda axis, size: size + 8 * (axis - 1) if axis > 1 else size,
    lambda axis, size: size + 2,
)


def variations(
    tensors: Sequence[torch.Tensor], accepts: Callable[[tuple[tuple[int, ...], ...]], bool]
) -> Iterator[list[torch.Tensor]]:
    """Other values at the same shapes, then at each other shape that `accepts` allows."""
    generator = torch.Generator().manual_seed(0)
    same = tuple(tuple(tensor.shape) for tensor in tensors)
    resized = [
        tuple(tuple(resize(axis, size) if size else 0 for axis, size in enumerate(shape)) for shape in same)
        for resize in _RESIZES
    ]
    others = [shapes for shapes in dict.fromkeys(resized) if shapes != same and accepts(shapes)]
    for shapes in (same, *(others or [same])):
        yield [_varied(tensor, shape, generator) for tensor, shape in zip(tensors, shapes, strict=True)]


def _varied(tensor: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Integers are only repeated and moved, since ids, masks and indices have ranges that we do not know."""
    varied = tensor.detach()
    for axis, size in enumerate(shape):
        if size:
            shift = 1 if axis == 0 else 0
            varied = varied.index_select(axis, (torch.arange(size, device=tensor.device) + shift) % tensor.shape[axis])
    if not varied.is_floating_point():
        return varied.clone()
    noise = torch.rand(varied.shape, generator=generator).to(varied)
    return varied * (0.5 + noise / 2) if varied.any() else noise

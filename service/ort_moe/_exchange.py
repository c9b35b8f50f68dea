"""Takes tokens to the ranks that hold their experts, and the results back. Nothing is padded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any, gradient_scale: float
    ) -> Tensor:
        ctx.back = (received, sent, group, 1)
        ctx.gradient_scale = gradient_scale
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.back) * ctx.gradient_scale, None, None, None, None


def run_remotely(pieces: Sequence[Tensor], experts: Sequence[Callable[[Tensor], Tensor]], group: Any) -> Tensor:
    """`pieces` has this rank's tokens for each expert of the group. Returns their results, joined in that order."""
    size = dist.get_world_size(group)
    rows = torch.cat(list(pieces))
    outgoing = torch.tensor([len(piece) for piece in pieces], device=rows.device).view(size, len(experts))
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent = outgoing.sum(1).tolist()
    received = incoming.sum(1).tolist()
    if torch.is_grad_enabled() and not rows.requires_grad:
        rows.requires_grad_()  # another rank's may, and every rank must join each exchange of the backward pass
    # An expert hears from every rank's loss. Between the two exchanges gradients are divided by the number of ranks,
    # so that an expert's is that of the mean loss, as every other weight's is once it has been averaged.
    arrived = _AllToAll.apply(rows, sent, received, group, size).split(incoming.flatten().tolist())
    results = [
        expert(torch.cat(arrived[number :: len(experts)])).split(incoming[:, number].tolist())
        for number, expert in enumerate(experts)
    ]
    by_rank = torch.cat([result[rank] for rank in range(size) for result in results])
    returned: Tensor = _AllToAll.apply(by_rank, received, sent, group, 1 / size)
    return returned

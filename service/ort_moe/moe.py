"""The mixture-of-experts layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ort_moe._exchange import run_remotely
from ort_moe._options import Options, read_options
from ort_moe.experts import Function, MergedFFNExpert
from ort_moe.grids import DistributionGrid
from ort_moe.topKgate import TopKGate

__all__ = ["MixtureOfExperts", "MixtureOfExpertsEP", "MixtureOfExpertsES", "MixtureOfExpertsFunc"]


class MixtureOfExperts(nn.Module):
    """`experts_` are this rank's share: a `MergedFFNExpert`, or modules from [tokens, d_model] to the same."""

    def __init__(
        self,
        gate: TopKGate,
        experts_: MergedFFNExpert | nn.ModuleList | Sequence[nn.Module],
        distribution_grid: DistributionGrid | None = None,
        is_encoder: bool = True,
        options: Options = None,
    ) -> None:
        super().__init__()
        self._checkpoints = read_options(options)["checkpoint_experts"]
        self.gate = gate
        self.is_encoder = is_encoder
        self.grid = distribution_grid or DistributionGrid()
        self.moe_experts = experts_ if isinstance(experts_, MergedFFNExpert) else nn.ModuleList(experts_)
        self.num_experts = experts_.local_num_experts if isinstance(experts_, MergedFFNExpert) else len(experts_)
        if self.num_experts != (share := len(self.grid.local_experts(gate.wg.out_features))):
            raise ValueError(
                f"this rank must hold {share} of the gate's {gate.wg.out_features} experts, not {self.num_experts}"
            )
        self._mark_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parameters()  # a copy of a parameter loses its attributes

    def forward(
        self, input: Tensor, nonpadding: Tensor | None = None, lid: int = -1, shuffle_group: None = None
    ) -> Tensor:
        """`input` is [..., d_model], and `nonpadding` has its leading axes. Padding and dropped tokens give zeros."""
        if shuffle_group is not None:
            raise NotImplementedError("shuffle_group is not supported")
        if nonpadding is not None and nonpadding.ndim > 1 and nonpadding.shape != input.shape[:-1]:
            raise ValueError(f"nonpadding must have the shape {list(input.shape[:-1])}, not {list(nonpadding.shape)}")
        tokens = input.flatten(0, -2)
        routing = self.gate(tokens, nonpadding)
        claims = routing.experts.flatten()
        by_expert = _places_by_expert(claims, self.gate.wg.out_features)
        owners = torch.arange(tokens.shape[0], device=tokens.device).repeat(self.gate.k)
        pieces = [tokens.index_select(0, owners.index_select(0, places)) for places in by_expert]
        if group := self.grid.get_expert_parallel_group():
            results = [run_remotely(pieces, self._experts(), group)]
        else:
            results = [expert(piece) for expert, piece in zip(self._experts(), pieces, strict=True)]
        # Each claim reads its row of the results; one that was not routed reads the row of zeros before them.
        places = torch.cat(by_expert)
        rows = torch.zeros_like(claims).scatter(0, places, torch.ones_like(places).cumsum(0))
        answers = torch.cat([results[0].new_zeros(1, input.shape[-1]), *results]).index_select(0, rows)
        weighted = answers * routing.weights.reshape(-1, 1)
        mixed: Tensor = weighted if self.gate.k == 1 else weighted.unflatten(0, routing.weights.shape).sum(0)
        return mixed.reshape(input.shape).to(input.dtype)

    def _experts(self) -> list[Function]:
        held = self.moe_experts
        experts: list[Function] = held.separately() if isinstance(held, MergedFFNExpert) else list(held)
        if self._checkpoints and self.training:
            return [partial(checkpoint, expert, use_reentrant=False) for expert in experts]
        return experts

    def _mark_parameters(self) -> None:
        for module, mark in ((self.moe_experts, "is_moe_param"), (self.gate, "is_gate_param")):
            for parameter in module.parameters():
                setattr(parameter, mark, True)


def _places_by_expert(claims: Tensor, count: int) -> list[Tensor]:
    if torch.compiler.is_exporting():  # ONNX has no stable sort
        return [(claims == number).nonzero()[:, 0] for number in range(count)]
    return list(claims.argsort(stable=True).split(torch.bincount(claims + 1, minlength=count + 1).tolist())[1:])


MixtureOfExpertsEP = MixtureOfExpertsFunc = MixtureOfExperts


class MixtureOfExpertsES(MixtureOfExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("expert slicing (MixtureOfExpertsES) is not supported; use expert parallelism")

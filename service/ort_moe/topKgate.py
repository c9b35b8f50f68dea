"""Chooses one or two experts for each token."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from ort_moe._losses import LOSSES, STATISTICS, Choice, Ratios, loss_weights, wanted_statistics
from ort_moe._options import Options, read_options
from ort_moe.grids import DistributionGrid

__all__ = ["Routing", "TopKGate", "top1gating", "top2gating"]

_DROP_TYPES = ("cut", "random", "routing_weight")
_MIN_CAPACITY = 4


class Routing(NamedTuple):
    experts: Tensor  # [k, tokens]; -1 where a choice was dropped, or the token is padding
    weights: Tensor  # [k, tokens]; 0 in those places
    loss: Tensor | None  # None only while the gate is being exported
    log: dict[str, Tensor]


def _gating(
    k: int,
    logits: Tensor,
    capacity_factor: float | None,
    *,
    nonpadding: Tensor | None = None,
    logits_gumbel: float = 0.0,
    token_drop_type: str = "cut",
    second_place_loss_ratio: float = 0.0,
    straight_through: bool = False,
    straight_through_temperature: float = 1.0,
    balance_ratio: Ratios = 0.01,
    gate_log_req: Mapping[str, bool] | None = None,
) -> Routing:
    """`logits` is [tokens, experts]. A `capacity_factor` of None drops nothing."""
    probabilities = logits.softmax(1)
    # Noise only moves the last choice, so that top-2 always keeps the best expert.
    noisy = logits - logits_gumbel * torch.empty_like(logits).exponential_().log() if logits_gumbel else logits
    first = (noisy if k == 1 else logits).argmax(1)
    taken = torch.arange(logits.shape[1], device=logits.device) == first[:, None]
    chosen = torch.stack([first] if k == 1 else [first, noisy.masked_fill(taken, -math.inf).argmax(1)])
    weights = probabilities.gather(1, chosen.T).T
    real = torch.ones_like(first, dtype=torch.bool) if nonpadding is None else nonpadding.reshape(-1).bool()
    experts = chosen if nonpadding is None else chosen.masked_fill(~real, -1)
    if capacity_factor is not None:
        capacity = math.ceil(max(_MIN_CAPACITY, min(len(logits), k * len(logits) / logits.shape[1] * capacity_factor)))
        experts = _within_capacity(experts, weights, capacity, token_drop_type)
    weights = weights.masked_fill(experts < 0, 0)
    if k == 2:
        weights = weights / weights.sum(0).clamp(min=1e-9)
    if torch.compiler.is_exporting():
        return Routing(experts, weights, None, {})

    loss = logits[:0].sum()
    log = dict[str, Tensor]()
    for place, (share, suffix) in enumerate([(1, ""), (second_place_loss_ratio, "_2nd")][:k]):
        open_logits = logits.masked_fill(taken, -math.inf) if place else logits
        soft = (open_logits[real] / straight_through_temperature).softmax(1) if straight_through else None
        choice = Choice(
            logits[real],
            probabilities[real],
            open_logits[real].softmax(1),
            chosen[place, real],
            experts[place, real] >= 0,
            soft,
        )
        if share:
            loss = loss + share * sum(
                weight * LOSSES[name](choice) for name, weight in loss_weights(balance_ratio).items()
            )
        log |= {name + suffix: STATISTICS[name](choice).detach() for name in wanted_statistics(gate_log_req)}
    return Routing(experts, weights, loss, log)


top1gating = partial(_gating, 1)
top2gating = partial(_gating, 2)


def _within_capacity(experts: Tensor, weights: Tensor, capacity: int, drop_type: str) -> Tensor:
    """Lines each expert's claims up, and drops those past its capacity. Flattened, second choices come last."""
    claims = experts.flatten()
    if drop_type == "routing_weight":
        order = weights.flatten().argsort(descending=True, stable=True)
    else:
        order = (torch.randperm if drop_type == "random" else torch.arange)(len(claims), device=claims.device)
    queued, by_expert = claims[order].sort(stable=True)
    places = torch.arange(len(claims), device=claims.device) - torch.searchsorted(queued, queued)
    return claims.index_fill(0, order[by_expert][places >= capacity], -1).view_as(experts)


# Beside the gates and not in them: a module that holds part of an autograd graph can be neither copied nor converted.
_latest: WeakKeyDictionary["TopKGate", tuple[Tensor | None, dict[str, Tensor]]] = WeakKeyDictionary()


class TopKGate(nn.Module):
    """`loss` and `gate_log` are the latest call's. Eval mode drops tokens only with `eval_capacity_factor`."""

    def __init__(
        self,
        model_dim: int,
        num_experts: int,
        dgrid: DistributionGrid | None = None,
        balance_ratio: Ratios = 0.01,
        gate_log_req: Mapping[str, bool] | None = None,
        capacity_factor: float | None = 1.0,
        eval_capacity_factor: float | None = None,
        k: int = 2,
        switch_jitter: float = 0.0,
        switch_dropout: float = 0.0,
        logits_gumbel: float = 0.0,
        random_token_drop: bool = False,
        token_drop_type: str | None = None,
        second_place_loss_ratio: float = 0.0,
        straight_through: bool = False,
        straight_through_temperature: float = 1.0,
        options: Options = None,
    ) -> None:
        super().__init__()
        read_options(options)
        wanted_statistics(gate_log_req)
        self.token_drop_type = token_drop_type or ("random" if random_token_drop else "cut")
        if self.token_drop_type not in _DROP_TYPES:
            raise ValueError(f"token_drop_type must be one of {', '.join(_DROP_TYPES)}, not {token_drop_type!r}")
        if k not in (1, 2) or k > num_experts:
            raise ValueError(f"k must be 1 or 2, and at most num_experts; it is {k}")
        self.wg = nn.Linear(model_dim, num_experts, bias=False)
        self.k = k
        self.balance_ratio = loss_weights(balance_ratio)
        self.gate_log_req = gate_log_req
        self.capacity_factor = capacity_factor
        self.eval_capacity_factor = eval_capacity_factor
        self.switch_jitter = switch_jitter
        self.switch_dropout = switch_dropout
        self.logits_gumbel = logits_gumbel
        self.second_place_loss_ratio = second_place_loss_ratio
        self.straight_through = straight_through
        self.straight_through_temperature = straight_through_temperature

    @property
    def loss(self) -> Tensor | None:
        return _latest.get(self, (None, {}))[0]

    @loss.setter
    def loss(self, value: Tensor | None) -> None:
        _latest[self] = value, self.gate_log

    @property
    def gate_log(self) -> dict[str, Tensor]:
        return _latest.get(self, (None, {}))[1]

    def forward(self, input: Tensor, nonpadding: Tensor | None = None, lid: int = -1) -> Routing:
        """`input` is [tokens, model_dim]. `lid`, a layer's number, is not used."""
        tokens = input.to(torch.promote_types(input.dtype, torch.float32))
        if self.training and self.k == 1 and self.switch_jitter:
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - self.switch_jitter, 1 + self.switch_jitter)
        elif self.training and self.k == 1:
            tokens = functional.dropout(tokens, self.switch_dropout)
        gating = partial(
            _gating,
            self.k,
            capacity_factor=self.capacity_factor if self.training else self.eval_capacity_factor,
            nonpadding=nonpadding,
            logits_gumbel=self.logits_gumbel * self.training,
            token_drop_type=self.token_drop_type,
            second_place_loss_ratio=self.second_place_loss_ratio,
            straight_through=self.straight_through,
            straight_through_temperature=self.straight_through_temperature,
            balance_ratio=self.balance_ratio,
            gate_log_req=self.gate_log_req,
        )
        with torch.autocast(tokens.device.type, enabled=False):
            routing = gating(functional.linear(tokens, self.wg.weight.to(tokens.dtype)))
        if routing.loss is not None:
            _latest[self] = routing.loss, routing.log
        return routing

"""Feed-forward experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ort_moe.grids import DistributionGrid

__all__ = ["FFNExpert", "MergedFFNExpert"]

Function = Callable[[Tensor], Tensor]


class FFNExpert(nn.Module):
    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        dgrid: DistributionGrid | None = None,
        activation_fn: Function = functional.relu,
        expert_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.linear1 = nn.Linear(d_model, dim_feedforward, bias=False)
        self.linear2 = nn.Linear(dim_feedforward, d_model, bias=False)
        self.activation_fn = activation_fn
        self.dropout = nn.Dropout(expert_dropout)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear2(self.dropout(self.activation_fn(self.linear1(x))))
        return result


class MergedFFNExpert(nn.Module):
    """All of a rank's experts in two weights. It also loads them one by one, from keys such as `3.weight1`."""

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        local_num_experts: int,
        dgrid: DistributionGrid | None = None,
        activation_fn: Function = functional.relu,
        expert_dropout: float = 0.0,
    ) -> None:
        super().__init__()

        def like_linear(inputs: int, outputs: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(local_num_experts, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))

        self.weight1 = like_linear(d_model, dim_feedforward)
        self.weight2 = like_linear(dim_feedforward, d_model)
        self.local_num_experts = local_num_experts
        self.activation_fn = activation_fn
        self.dropout = nn.Dropout(expert_dropout)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [..., experts, tokens, d_model]."""
        return self._feed(self.weight1, self.weight2, x)

    def separately(self) -> list[Function]:
        """Each expert as a function, for any number of tokens."""
        return [partial(self._feed, *pair) for pair in zip(self.weight1.unbind(), self.weight2.unbind(), strict=True)]

    def _feed(self, first: Tensor, second: Tensor, x: Tensor) -> Tensor:
        hidden: Tensor = self.dropout(self.activation_fn(x @ first))
        return hidden @ second

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("weight1", "weight2"):
            keys = [f"{prefix}{number}.{name}" for number in range(self.local_num_experts)]
            if all(key in state_dict for key in keys):
                state_dict[prefix + name] = torch.stack([state_dict.pop(key) for key in keys])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

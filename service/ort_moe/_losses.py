"""A gate's auxiliary losses and statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Ratios = float | Sequence[float] | Mapping[str, float]


@dataclass
class Choice:
    """The first or the second choice of each token that is not padding."""

    logits: Tensor
    probabilities: Tensor
    candidates: Tensor  # the probabilities among the experts that were still open
    experts: Tensor
    kept: Tensor
    soft: Tensor | None  # stands in for the choice in the backward pass

    def mean(self, values: Tensor) -> Tensor:
        return values.sum(0) / max(len(self.experts), 1)

    def share(self, weights: Tensor | None = None) -> Tensor:
        """Of the tokens, for each expert."""
        counts = torch.bincount(self.experts, weights, minlength=self.logits.shape[1])
        return counts.to(self.logits.dtype) / max(len(self.experts), 1)

    def load(self) -> Tensor:
        return self.share() if self.soft is None else self.share() + self.mean(self.soft - self.soft.detach())


def _spread(first: Tensor, second: Tensor) -> Tensor:
    return len(first) * (first * second).sum()


LOSSES: dict[str, Callable[[Choice], Tensor]] = {
    "load_balance": lambda choice: _spread(choice.mean(choice.candidates), choice.load()),
    "sparsity_l1": lambda choice: choice.mean(functional.normalize(choice.probabilities, dim=1).sum(1)),
    "mean_importance": lambda choice: _spread(*[choice.mean(choice.candidates)] * 2),
    "z_loss": lambda choice: choice.mean(choice.logits.logsumexp(1).square()),
    "ideal_load_balance": lambda choice: _spread(*[choice.load()] * 2),
}
STATISTICS: dict[str, Callable[[Choice], Tensor]] = {
    "gate_entropy": lambda choice: choice.mean(torch.special.entr(choice.probabilities).sum(1)),
    "gate_probability": lambda choice: choice.mean(
        choice.probabilities.gather(1, choice.experts[:, None])[:, 0] * choice.kept
    ),
    "gate_routed": lambda choice: choice.mean(choice.kept),
    "expert_fraction": lambda choice: choice.share(),
    "expert_routed_fraction": lambda choice: choice.share(choice.kept.float()),
}


def loss_weights(ratios: Ratios) -> dict[str, float]:
    if not isinstance(ratios, Mapping):
        listed = ratios if isinstance(ratios, Sequence) else [ratios]
        if len(listed) > len(LOSSES):
            raise ValueError(f"balance_ratio lists at most the weights of {', '.join(LOSSES)}")
        ratios = dict(zip(LOSSES, listed, strict=False))
    for name in ratios.keys() - LOSSES.keys():
        raise ValueError(f"balance_ratio has no {name!r}; it has {', '.join(LOSSES)}")
    return {name: weight for name, weight in ratios.items() if weight}


def wanted_statistics(requested: Mapping[str, bool] | None) -> list[str]:
    for name in set(requested or ()) - STATISTICS.keys():
        raise ValueError(f"gate_log_req has no {name!r}; it has {', '.join(STATISTICS)}")
    return [name for name, wanted in (requested or {}).items() if wanted]

"""torch-ort's `FusedAdam`, on torch's multi-tensor operations."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ortserve import torch_internals


class AdamWMode(IntEnum):
    ADAM_L2_REGULARIZATION = 0  # the decay joins the gradient
    ADAMW_TRANSFORMERS = 1  # it follows the update, and eps is added before the bias correction
    ADAMW_TORCH = 2  # as torch.optim.AdamW


class FusedAdam(torch.optim.Optimizer):
    """Steps are counted for each group. Moments are kept in float32, since float16 would round most squares to 0."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        if not (min(lr, eps, weight_decay) >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError("lr, eps and weight_decay must not be negative, and each beta must be in [0, 1)")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        # A plain number, so that torch.load takes the state dict.
        mode = int(AdamWMode(adam_w_mode))
        super().__init__(
            params, defaults | {"weight_decay": weight_decay, "adam_w_mode": mode, "set_grad_none": set_grad_none}
        )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast each moment to its parameter's dtype, and otherwise shares it with `state_dict`.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            for number, parameter in zip(saved["params"], group["params"], strict=True):
                for name, moment in state_dict["state"].get(number, {}).items():
                    self.state[parameter][name] = moment.to(parameter.device, torch.float32, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [(group, [each for each in group["params"] if each.grad is not None]) for group in self.param_groups]
        for parameter in (each for _, parameters in groups for each in parameters):
            if parameter.grad.is_sparse or parameter.dtype not in (torch.float16, torch.bfloat16, torch.float32):
                raise RuntimeError("FusedAdam takes dense float32, float16 and bfloat16 parameters only")
        with torch.no_grad():
            for group, parameters in groups:
                if parameters:
                    self._update(group, parameters)
        return loss

    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            for name in ("exp_avg", "exp_avg_sq"):
                if name not in self.state[parameter]:
                    self.state[parameter][name] = torch.zeros_like(parameter, dtype=torch.float32)
        means, squares = ([self.state[each][name] for each in parameters] for name in ("exp_avg", "exp_avg_sq"))
        weights = [each.float() for each in parameters]
        gradients = [each.grad.float() for each in parameters]
        group["step"] = group.get("step", 0) + 1
        mode = group["adam_w_mode"]
        rate = group["lr"]
        decay = group["weight_decay"]
        (beta1, beta2) = group["betas"]
        first, second = (1 - beta ** group["step"] if group["bias_correction"] else 1 for beta in (beta1, beta2))

        if decay and mode == AdamWMode.ADAM_L2_REGULARIZATION:
            gradients = list(torch_internals.foreach_add(gradients, weights, alpha=decay))
        if decay and mode == AdamWMode.ADAMW_TORCH:
            torch_internals.foreach_mul_(weights, 1 - rate * decay)
        torch_internals.foreach_lerp_(means, gradients, 1 - beta1)
        torch_internals.foreach_mul_(squares, beta2)
        torch_internals.foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch_internals.foreach_sqrt(squares)
        torch_internals.foreach_add_(roots, group["eps"] * (math.sqrt(second) if mode == AdamWMode.ADAMW_TORCH else 1))
        torch_internals.foreach_addcdiv_(weights, means, roots, -rate * math.sqrt(second) / first)
        if decay and mode == AdamWMode.ADAMW_TRANSFORMERS:
            torch_internals.foreach_mul_(weights, 1 - rate * decay)

        for parameter, weight in zip(parameters, weights, strict=True):
            if weight is not parameter:
                parameter.copy_(weight)

"""Helpers for training a model that has mixture-of-experts layers."""

from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ort_moe._checkpoints import (
    get_state_dict_partition_names_for_loading,
    get_state_dict_partitions_for_saving,
    load_checkpoint,
    merge_checkpoint,
    save_checkpoint,
    translate_state_dict_global_to_local,
    translate_state_dict_key_global_to_local,
    translate_state_dict_key_local_to_global,
    translate_state_dict_local_to_global,
)
from ort_moe.grids import DistributionGrid
from ort_moe.moe import MixtureOfExperts
from ort_moe.topKgate import TopKGate

__all__ = [
    "Synchronizer",
    "broadcast_parameters",
    "clear_moe_loss",
    "exclude_moe_params_in_ddp",
    "get_expert_parameters_list",
    "get_moe_loss",
    "get_non_expert_parameters_list",
    "get_state_dict_partition_names_for_loading",
    "get_state_dict_partitions_for_saving",
    "is_gate_parameter",
    "is_moe_parameter",
    "load_checkpoint",
    "merge_checkpoint",
    "moe_module_all_reduce",
    "moe_module_all_reduce_experts",
    "save_checkpoint",
    "translate_state_dict_global_to_local",
    "translate_state_dict_key_global_to_local",
    "translate_state_dict_key_local_to_global",
    "translate_state_dict_local_to_global",
]


def get_moe_loss(
    model: nn.Module, layer_level: bool = False, dtype: torch.dtype = torch.float32, condition: str | None = None
) -> tuple[Tensor | None, dict[str, Tensor], int]:
    """The sums of the gates' latest losses and statistics, and the number of gates.

    `layer_level` adds each gate's own figures, as `<key>_l<number>`. `condition` keeps the gates whose names hold it.
    """
    gates = [gate for gate in _gates(model, condition) if gate.loss is not None]
    log = dict[str, Tensor]()
    for number, gate in enumerate(gates):
        if _lacks_gradient(gate):
            raise RuntimeError(
                "a gate ran without gradients, so its loss would train nothing; checkpoint with use_reentrant=False, "
                "or call get_moe_loss under torch.no_grad() if you only want to read the loss"
            )
        for key, value in gate.gate_log.items():
            log[key] = log.get(key, 0) + value
            if layer_level and not value.ndim:
                log[f"{key}_l{number}"] = value
    losses = [gate.loss.to(dtype) for gate in gates if gate.loss is not None]
    return torch.stack(losses).sum() if losses else None, log, len(gates)


def _lacks_gradient(gate: TopKGate) -> bool:
    loss = gate.loss
    return (
        gate.training
        and torch.is_grad_enabled()
        and loss is not None
        and not loss.requires_grad
        and bool(loss)
        and all(each.requires_grad for each in gate.parameters())
    )


def clear_moe_loss(model: nn.Module, condition: str | None = None) -> None:
    for gate in _gates(model, condition):
        gate.loss = None


def _gates(model: nn.Module, condition: str | None) -> Iterator[TopKGate]:
    return (each for name, each in model.named_modules() if isinstance(each, TopKGate) and (condition or "") in name)


def is_moe_parameter(p: Tensor) -> bool:
    return getattr(p, "is_moe_param", False)


def is_gate_parameter(p: Tensor) -> bool:
    return getattr(p, "is_gate_param", False)


def get_expert_parameters_list(model: nn.Module) -> list[nn.Parameter]:
    layers = [each for each in model.modules() if isinstance(each, MixtureOfExperts)]
    return list(dict.fromkeys(parameter for layer in layers for parameter in layer.moe_experts.parameters()))


def get_non_expert_parameters_list(model: nn.Module) -> list[nn.Parameter]:
    experts = set(get_expert_parameters_list(model))
    return [parameter for parameter in model.parameters() if parameter not in experts]


def broadcast_parameters(model: nn.Module, dgrid: DistributionGrid) -> None:
    """Every rank takes rank 0's weights, and each copy of an expert takes the first copy's."""
    if dist.is_initialized():
        for parameter in get_non_expert_parameters_list(model):
            dist.broadcast(parameter.detach(), 0)
    if replicas := dgrid.get_expert_replica_group():
        for parameter in get_expert_parameters_list(model):
            dist.broadcast(parameter.detach(), dgrid.get_expert_parallel_rank(), replicas)


def moe_module_all_reduce(model: nn.Module, dgrid: DistributionGrid) -> None:
    """Averages gradients over the ranks. An expert's is only averaged with its own copies', if it has any."""
    if dist.is_initialized():
        _average(get_non_expert_parameters_list(model), dist.group.WORLD)
    moe_module_all_reduce_experts(model, dgrid)


def moe_module_all_reduce_experts(model: nn.Module, dgrid: DistributionGrid) -> None:
    if replicas := dgrid.get_expert_replica_group():
        _average(get_expert_parameters_list(model), replicas)


def _average(parameters: list[nn.Parameter], group: Any) -> None:
    """What no rank has a gradient for keeps none, so that the optimiser skips it as it would in one process."""
    if not parameters:
        return
    used = torch.tensor([each.grad is not None for each in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(used, group=group)
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if count:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(dist.get_world_size(group)), group=group)


def exclude_moe_params_in_ddp(model: nn.Module, moe_name: str | None = None) -> None:
    """Call it before wrapping `model` in DistributedDataParallel. `moe_name` picks the parameters by name instead."""
    experts = set(get_expert_parameters_list(model))
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    names = [
        name for name, each in tensors if (moe_name in name if moe_name else each in experts or "moe_experts." in name)
    ]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


class Synchronizer:
    """For evaluating on uneven data: a rank that has run out calls `module(dummy_batch)` until all the others have."""

    def __init__(
        self,
        module: nn.Module,
        dummy_batch: Any,
        *forward_args: Any,
        enabled: bool = True,
        debug: bool = False,
        dgrid: DistributionGrid | None = None,
        **forward_kwargs: Any,
    ) -> None:
        self._module = module
        self._args = (dummy_batch, *forward_args)
        self._kwargs = forward_kwargs
        self._group = dgrid.get_expert_parallel_group() if dgrid else dist.group.WORLD
        self._enabled = enabled and self._group is not None

    def __enter__(self) -> Self:
        if self._enabled:
            self._hook = self._module.register_forward_pre_hook(self._announce)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._enabled:
            self._hook.remove()
            while error_type is None and self._anyone_has_work(False):
                self._module(*self._args, **self._kwargs)

    def _announce(self, *_: object) -> None:
        self._anyone_has_work(True)

    def _anyone_has_work(self, here: bool) -> bool:
        busy = torch.tensor(int(here), device=next(self._module.parameters()).device)
        dist.all_reduce(busy, group=self._group)
        return bool(busy)

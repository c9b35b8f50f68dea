"""State dicts in which experts have global numbers, so that any number of ranks can load them."""

import re
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ort_moe.grids import DistributionGrid
from ort_moe.moe import MixtureOfExperts

State = dict[str, Tensor]

_FORMAT = 1
_EXPERT_KEY = re.compile(r"((?:.*\.)?moe_experts\.)(\d+)(\..+)")
_MERGED_KEY = re.compile(r"((?:.*\.)?moe_experts\.)(weight[12])")


def translate_state_dict_key_local_to_global(local_key: str, dgrid: DistributionGrid, total_num_experts: int) -> str:
    return _renumbered(local_key, dgrid.local_experts(total_num_experts).__getitem__)


def translate_state_dict_key_global_to_local(global_key: str, dgrid: DistributionGrid, total_num_experts: int) -> str:
    return _renumbered(global_key, dgrid.local_experts(total_num_experts).index)


def translate_state_dict_local_to_global(
    local_state_dict: Mapping[str, Tensor], dgrid: DistributionGrid, total_num_experts: int
) -> State:
    """Merged experts are taken apart. The union of every rank's result is the state of the model in one process."""
    return {
        translate_state_dict_key_local_to_global(key, dgrid, total_num_experts): value
        for key, value in _split_merged_experts(local_state_dict).items()
    }


def translate_state_dict_global_to_local(
    global_state_dict: Mapping[str, Tensor], dgrid: DistributionGrid, total_num_experts: int
) -> State:
    """Leaves the other ranks' experts out."""
    own = dgrid.local_experts(total_num_experts)
    state = _split_merged_experts(global_state_dict)
    if (highest := max((_expert_number(key) or 0 for key in state), default=0)) >= total_num_experts:
        raise ValueError(
            f"the checkpoint has an expert number {highest}, and the model has {total_num_experts} experts"
        )
    return {_renumbered(key, own.index): value for key, value in state.items() if _expert_number(key) in (None, *own)}


def get_state_dict_partitions_for_saving(
    model: nn.Module, dgrid: DistributionGrid, total_num_experts: int
) -> dict[str, State]:
    """This rank's share of the partitions `skeleton`, `expert0`, `expert1` and so on."""
    partitions: dict[str, State] = {}
    for key, value in translate_state_dict_local_to_global(model.state_dict(), dgrid, total_num_experts).items():
        if _is_ours_to_save(key, dgrid):
            partitions.setdefault("skeleton" if _expert_number(key) is None else f"expert{_expert_number(key)}", {})[
                key
            ] = value
    return partitions


def get_state_dict_partition_names_for_loading(
    model: nn.Module, dgrid: DistributionGrid, total_num_experts: int
) -> list[str]:
    return ["skeleton", *(f"expert{number}" for number in dgrid.local_experts(total_num_experts))]


def save_checkpoint(model: nn.Module, dgrid: DistributionGrid, folder: str | PathLike[str]) -> None:
    """Every rank calls it, with the same new folder. When it returns, the checkpoint is whole."""
    folder = Path(folder)
    taken = any(folder.glob("part-*.pt"))
    _wait_for_all()
    if taken:
        raise FileExistsError(f"{folder} already holds a checkpoint; name a new folder")
    state = _by_layer(model, model.state_dict(), dgrid, translate_state_dict_local_to_global)
    if own := {key: value for key, value in state.items() if _is_ours_to_save(key, dgrid)}:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"part-{dgrid.get_expert_parallel_rank()}.partial"
        torch.save({"format": _FORMAT, "parts": dgrid.get_expert_parallel_world_size(), "state": own}, partial)
        partial.replace(partial.with_suffix(".pt"))
    _wait_for_all()


def merge_checkpoint(folder: str | PathLike[str]) -> State:
    """The state dict of the model in one process. Its tensors are mapped from the files, and read when used."""
    state: State = {}
    number = 0
    parts = 1
    while number < parts:
        part = torch.load(Path(folder, f"part-{number}.pt"), map_location="cpu", weights_only=True, mmap=True)
        if part["format"] != _FORMAT:
            raise ValueError(f"{folder} is a checkpoint of format {part['format']}; upgrade ortserve to read it")
        state = state | part["state"]
        number = number + 1
        parts = part["parts"]
    return state


def load_checkpoint(model: nn.Module, dgrid: DistributionGrid, folder: str | PathLike[str]) -> None:
    model.load_state_dict(_by_layer(model, merge_checkpoint(folder), dgrid, translate_state_dict_global_to_local))


def _by_layer(model: nn.Module, state: State, dgrid: DistributionGrid, translate: Callable[..., State]) -> State:
    """Layers may differ in their numbers of experts."""
    state = dict(state)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, MixtureOfExperts):
            keys = [key for key in state if key.startswith(f"{name}.moe_experts.".lstrip("."))]
            own = {key: state.pop(key) for key in keys}
            state |= translate(own, dgrid, layer.gate.wg.out_features)
    return state


def _split_merged_experts(state: Mapping[str, Tensor]) -> State:
    separate: State = {}
    for key, value in state.items():
        if match := _MERGED_KEY.fullmatch(key):  # cloned, since saving a view saves all that it is a view of
            separate |= {f"{match[1]}{number}.{match[2]}": each.clone() for number, each in enumerate(value)}
        else:
            separate[key] = value
    return separate


def _expert_number(key: str) -> int | None:
    return int(match[2]) if (match := _EXPERT_KEY.fullmatch(key)) else None


def _renumbered(key: str, new_number: Callable[[int], int]) -> str:
    return _EXPERT_KEY.sub(lambda match: f"{match[1]}{new_number(int(match[2]))}{match[3]}", key)


def _is_ours_to_save(key: str, dgrid: DistributionGrid) -> bool:
    return not dgrid.get_expert_parallel_replica_rank() and (
        _expert_number(key) is not None or not dgrid.get_expert_parallel_rank()
    )


def _wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()

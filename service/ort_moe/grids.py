"""Which process holds which experts."""

from typing import Any, Self

import torch.distributed as dist

__all__ = ["DistributionGrid"]


class DistributionGrid:
    """Without arguments, one process.

    Each run of `expert_parallel_group_size` neighbouring ranks shares one copy of the experts, and every rank has all
    the other weights. Every rank must make its grid at the same point; torch.distributed is started if it has not been.
    """

    def __init__(
        self,
        data_parallel_group_size: int | None = None,
        expert_parallel_group_size: int | None = None,
        expert_parallel_replica_group_size: int | None = None,
        expert_slicing_group_size: int | None = None,
        num_of_nodes_in_pipeline: int | None = None,
        num_of_pipeline_stage: int | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        unsupported = {
            "expert_slicing_group_size": expert_slicing_group_size,
            "num_of_nodes_in_pipeline": num_of_nodes_in_pipeline,
            "num_of_pipeline_stage": num_of_pipeline_stage,
        }
        given = [name for name, value in unsupported.items() if value not in (None, 1)]
        for name in given + [name for name, value in (options or {}).items() if value not in (False, "row_major")]:
            raise NotImplementedError(f"{name} is not supported; use expert_parallel_group_size")
        self._sharers: Any = None
        self._replicas: Any = None
        self._size = expert_parallel_group_size or 1
        self._rank = 0
        self._world = 1
        copies = expert_parallel_replica_group_size or data_parallel_group_size
        if not dist.is_initialized():
            if self._size * (copies or 1) == 1:
                return
            dist.init_process_group()
        self._rank = dist.get_rank()
        self._world = dist.get_world_size()
        if self._world % self._size or copies not in (None, self._world // self._size):
            raise ValueError(f"{self._world} processes do not make {copies or 'whole'} groups of {self._size}")
        ranks = list(range(self._world))
        if self._size > 1:
            sharers = [ranks[start : start + self._size] for start in ranks[:: self._size]]
            self._sharers = dist.new_subgroups_by_enumeration(sharers)[0]
        if self._world > self._size and (expert_parallel_group_size or copies):
            self._replicas = dist.new_subgroups_by_enumeration([ranks[at :: self._size] for at in range(self._size)])[0]
        elif self._world > self._size:  # no distribution was asked for, so this rank may be making its grid alone
            self._replicas = dist.group.WORLD

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a process group cannot be copied

    def get_expert_parallel_group(self) -> Any:
        """The ranks that share the experts; None if this one has them all."""
        return self._sharers

    def get_expert_parallel_world_size(self) -> int:
        return self._size

    def get_expert_parallel_rank(self) -> int:
        return self._rank % self._size

    def get_expert_replica_group(self) -> Any:
        """The ranks that hold the same experts; None if no other does."""
        return self._replicas

    def get_expert_parallel_replica_rank(self) -> int:
        return self._rank // self._size

    get_expert_group = get_expert_parallel_group
    get_expert_world_size = get_expert_parallel_world_size
    get_expert_rank = get_expert_parallel_rank

    def local_experts(self, total_num_experts: int) -> range:
        """The global numbers of this rank's experts."""
        count, rest = divmod(total_num_experts, self._size)
        if rest:
            raise ValueError(f"{total_num_experts} experts cannot be shared equally by {self._size} ranks")
        return range(self.get_expert_parallel_rank() * count, (self.get_expert_parallel_rank() + 1) * count)

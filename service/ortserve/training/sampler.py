"""Samplers that give every rank work of a similar cost at each step."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler


class LoadBalancingDistributedSampler(Sampler[int]):
    """Sorts samples by `complexity_fn`, and deals neighbours out to the ranks. Call `set_epoch` before each epoch.

    With `group_size`, only blocks of that many samples are sorted, and `shuffle` moves whole blocks. `random_level`,
    from 0 to 1, blurs the costs by that share of their range.
    """

    def __init__(
        self,
        dataset: Any,
        complexity_fn: Callable[[Any], int],
        world_size: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        group_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        random_level: float = 0,
    ) -> None:
        self.world_size = dist.get_world_size() if world_size is None else world_size
        self.rank = dist.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1 ({self.world_size - 1}), not {self.rank}")
        if not 0 <= random_level <= 1:
            raise ValueError(f"random_level must be from 0 to 1, not {random_level}")
        if group_size is not None and group_size < 1:
            raise ValueError(f"group_size must be at least 1, not {group_size}")
        self.dataset = dataset
        self.shuffle = shuffle
        self.group_size = group_size
        self.seed = seed
        self.drop_last = drop_last
        self.random_level = random_level
        self.epoch = 0
        costs = [float(complexity_fn(dataset[index])) for index in range(len(dataset))]
        self._costs = torch.tensor(costs, dtype=torch.float64)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return (len(self._costs) + (0 if self.drop_last else self.world_size - 1)) // self.world_size

    def __iter__(self) -> Iterator[int]:
        return iter(self._for_all_ranks()[self.rank])

    def _for_all_ranks(self) -> list[list[int]]:
        count = len(self._costs)
        wanted = len(self) * self.world_size
        if not wanted:
            return [[] for _ in range(self.world_size)]
        generator = torch.Generator().manual_seed(self.seed + self.epoch)

        def mixed(size: int) -> torch.Tensor:
            return torch.randperm(size, generator=generator) if self.shuffle else torch.arange(size)

        spread = int((self._costs.max() - self._costs.min()) * self.random_level + 1)
        costs = self._costs + torch.randint(spread, (count,), generator=generator)
        order = mixed(count)[:wanted]  # drop_last drops at random, and equal costs meet in a new order each epoch
        order = order[costs[order].argsort(stable=True)]
        if self.group_size:
            places = mixed(-(-count // self.group_size))
            order = order[places[order // self.group_size].argsort(stable=True)]
        # The last step is filled up with its own samples, which cost about the same.
        indices = order.tolist()
        indices += islice(cycle(indices[wanted - self.world_size :]), wanted - len(indices))
        steps = torch.tensor(indices).view(-1, self.world_size)
        by_rank: list[list[int]] = (steps if self.group_size else steps[mixed(len(steps))]).T.tolist()
        return by_rank


class LoadBalancingDistributedBatchSampler(Sampler[list[int]]):
    """`batch_fn` cuts one rank's indices into batches of any size, and must give the same cuts on every rank.

    All ranks get as many batches as the longest, by repeating their first; or with `drop_last`, as the shortest.
    """

    def __init__(
        self,
        sampler: LoadBalancingDistributedSampler,
        batch_fn: Callable[[list[int]], list[list[int]]],
        drop_last: bool = False,
    ) -> None:
        if not isinstance(sampler, LoadBalancingDistributedSampler) or sampler.drop_last:
            raise ValueError("sampler must be a LoadBalancingDistributedSampler without drop_last")
        self.sampler = sampler
        self.batch_fn = batch_fn
        self.drop_last = drop_last
        self._made: tuple[int, list[list[int]]] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def _batches(self) -> list[list[int]]:
        if self._made is None or self._made[0] != self.sampler.epoch:
            by_rank = [list(self.batch_fn(indices)) for indices in self.sampler._for_all_ranks()]
            counts = list(map(len, by_rank))
            if not self.drop_last and min(counts) == 0 < max(counts):
                raise ValueError("batch_fn made no batch for one rank, which would leave the others waiting")
            count = min(counts) if self.drop_last else max(counts)
            self._made = self.sampler.epoch, list(islice(cycle(by_rank[self.sampler.rank]), count))
        return self._made[1]

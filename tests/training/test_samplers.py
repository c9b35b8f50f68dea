import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from torch_ort.utils.data import LoadBalancingDistributedBatchSampler, LoadBalancingDistributedSampler

costs = st.lists(st.integers(1, 100), max_size=40)
worlds = st.integers(1, 5)
options = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "group_size": st.none() | st.integers(1, 9),
        "random_level": st.floats(0, 1),
        "seed": st.integers(0, 99),
    }
)


def samplers(data, world, **options):
    return [LoadBalancingDistributedSampler(data, int, world, rank, **options) for rank in range(world)]


@given(costs, worlds, options, st.booleans())
def test_ranks_get_equal_counts_and_every_sample_appears(data, world, options, drop_last):
    ranks = samplers(data, world, drop_last=drop_last, **options)
    count = len(data) // world if drop_last else -(-len(data) // world)
    assert {(len(each), len(list(each))) for each in ranks} == {(count, count)}
    assert len({index for each in ranks for index in each} & set(range(len(data)))) == min(count * world, len(data))


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 5), st.sampled_from([None, 20]))
def test_epochs_differ_and_steps_are_more_even_than_with_distributed_sampler(seed, world, group_size):
    data = np.random.default_rng(seed).integers(1, 500, 203)
    ours = samplers(data, world, seed=seed, group_size=group_size)
    theirs = [DistributedSampler(data, world, rank, seed=seed) for rank in range(world)]
    ours_spread, their_spread = (
        np.ptp(data[[list(each) for each in ranks]], axis=0).mean() for ranks in (ours, theirs)
    )
    assert ours_spread < their_spread / 2
    first = list(ours[0])
    ours[0].set_epoch(1)
    assert list(ours[0]) != first


def test_drop_last_does_not_always_drop_the_costliest():
    ranks, dropped = samplers(range(9), 2, drop_last=True), set()
    for epoch in range(10):
        for each in ranks:
            each.set_epoch(epoch)
        dropped |= set(range(9)).difference(*ranks)
    assert len(dropped) > 3


@given(costs, worlds, options, st.booleans(), st.integers(0, 3))
def test_every_rank_gets_as_many_batches(data, world, options, drop_last, epoch):
    def cut(indices):
        return [
            part.tolist() for part in np.split(indices, [at for at in range(1, len(indices)) if data[indices[at]] % 2])
        ]

    ranks = [LoadBalancingDistributedBatchSampler(each, cut, drop_last) for each in samplers(data, world, **options)]
    for each in ranks:
        len(each)
        each.set_epoch(epoch)
    own = [cut(list(each.sampler)) for each in ranks]
    count = (min if drop_last else max)(map(len, own))
    assert [(len(each), list(each)) for each in ranks] == [(count, (batches * count)[:count]) for batches in own]


@pytest.mark.parametrize("wrong", [{"rank": 2}, {"random_level": 1.5}, {"group_size": 0}])
def test_invalid_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LoadBalancingDistributedSampler([1], int, **{"world_size": 2, "rank": 0} | wrong)

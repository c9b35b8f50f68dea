"""Several gloo ranks against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ort_moe import utils
from ort_moe.grids import DistributionGrid
from ort_moe.layers import TransformerMoEEncoderLayer
from ort_moe.topKgate import TopKGate
from tests.support.processes import run_ranks

ROWS = {2: [5, 2], 4: [1, 3, 0, 3]}  # of the batch, for each rank
BATCH = torch.randn(3, 7, 6, generator=torch.Generator().manual_seed(0))


def build(grid=None):
    def layer(k, merged):
        gate = TopKGate(6, 4, grid, k=k, capacity_factor=None)
        return TransformerMoEEncoderLayer(
            6, 2, 8, 0, gate=gate, distribution_grid=grid, options={"merged_experts": merged}
        )

    return nn.Sequential(layer(1, merged=True), layer(2, merged=False))


def step(model, x, scale=1):
    output = model(x)
    ((output * x).sum() * scale).backward()
    return output.detach()


def gradients(model, grid):
    return utils.translate_state_dict_local_to_global({name: p.grad for name, p in model.named_parameters()}, grid, 4)


def _on_each_rank(sharers, source, out):
    world, results = dist.get_world_size(), []
    x = BATCH.split(ROWS[world], 1)[dist.get_rank()]
    for size in sharers:
        grid = DistributionGrid(expert_parallel_group_size=size, expert_parallel_replica_group_size=world // size)
        model = build(grid)
        utils.load_checkpoint(model, grid, source)
        if dist.get_rank():  # the broadcast must fix this
            nn.init.zeros_(model[0].norm1.weight)
        utils.broadcast_parameters(model, grid)
        output = step(model, x)
        utils.moe_module_all_reduce(model, grid)
        results.append((output, gradients(model, grid)))
    utils.save_checkpoint(model, grid, out)

    model.zero_grad()
    utils.exclude_moe_params_in_ddp(model)
    output = step(nn.parallel.DistributedDataParallel(model), x)
    utils.moe_module_all_reduce_experts(model, grid)
    results.append((output, gradients(model, grid)))

    with torch.no_grad(), utils.Synchronizer(model.eval(), BATCH[:, :1], dgrid=grid):
        for _ in range(dist.get_rank()):
            torch.testing.assert_close(model(x), output)
    return results, utils.get_state_dict_partitions_for_saving(model, grid, 4)


@pytest.mark.slow
def test_two_and_four_ranks_equal_one_and_checkpoints_pass_between_them(tmp_path):
    torch.manual_seed(0)
    model, alone = build(), DistributionGrid()
    utils.save_checkpoint(model, alone, tmp_path / "1")
    for source, world, sharers in (("1", 4, [2, 4]), ("4", 2, [1, 2])):
        model.zero_grad()
        expected, wanted = step(model, BATCH, 1 / world), gradients(model, alone)
        ranks = run_ranks(_on_each_rank, world, tmp_path, sharers, tmp_path / source, tmp_path / str(world))
        for run in zip(*(results for results, _ in ranks), strict=True):
            torch.testing.assert_close(torch.cat([output for output, _ in run], 1), expected)
            assert {name for _, found in run for name in found} == wanted.keys()
            for _, found in run:
                torch.testing.assert_close(found, {name: wanted[name] for name in found})
        partitions = [item for _, own in ranks for item in own.items()]
        assert [name for name, _ in partitions] == utils.get_state_dict_partition_names_for_loading(model, alone, 4)
        for state in (
            utils.merge_checkpoint(tmp_path / str(world)),
            {k: v for _, part in partitions for k, v in part.items()},
        ):
            (merged := build()).load_state_dict(state)
            torch.testing.assert_close(merged.state_dict(), model.state_dict(), atol=0, rtol=0)

    with pytest.raises(FileExistsError):
        utils.save_checkpoint(model, alone, tmp_path / "4")
    (tmp_path / "4/part-3.pt").unlink()
    with pytest.raises(FileNotFoundError, match="part-3"):
        utils.load_checkpoint(model, alone, tmp_path / "4")

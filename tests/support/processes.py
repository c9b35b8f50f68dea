"""Runs a function on several gloo ranks, over loopback."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def run_ranks(function, world, folder, *arguments):
    """Returns each rank's result."""
    torch.multiprocessing.spawn(_rank, (function, world, folder, arguments), world)
    return [torch.load(folder / f"result-{world}-{rank}", weights_only=False) for rank in range(world)]


def _rank(rank, function, world, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{world}", timedelta(seconds=180), world, rank)
    torch.save(function(*arguments), folder / f"result-{world}-{rank}")
    dist.barrier()
    dist.destroy_process_group()

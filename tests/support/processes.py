"""Runs a function on several gloo ranks, over loopback."""

import multiprocessing
import os
import random
import sys
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

# Ranks are forked from one clean process that has imported these, which takes longer than all that the ranks then do.
_SHARED_IMPORTS = ["torch", "torch._dynamo", "pytest"]


def run_ranks(function, world, folder, *arguments):
    """Returns each rank's result."""
    multiprocessing.set_forkserver_preload(_SHARED_IMPORTS)
    common = (function, world, folder, arguments, dict(os.environ))
    torch.multiprocessing.start_processes(_rank, common, world, start_method="forkserver")
    return [torch.load(folder / f"result-{world}-{rank}", weights_only=False) for rank in range(world)]


def _rank(rank, function, world, folder, arguments, environment):
    os.environ.clear()  # it is that of the test that started the fork server
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(rank)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{world}", timedelta(seconds=180), world, rank)
    torch.save(function(*arguments), folder / f"result-{world}-{rank}")
    dist.barrier()
    dist.destroy_process_group()

"""How much CPU this process may use. Neither ONNX Runtime nor OpenVINO reads a container's quota."""

import math
import operator
import os
import platform
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ortserve.runtime.cgroups import cgroup_values, text_of


def usable_cores(root: Path = Path("/")) -> int:
    """The CPU affinity, capped by the tightest cgroup quota. Threads beyond a quota only get throttled."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([affinity, *(math.floor(quota) for quota in _quotas(root))]))


def processor_identity() -> list[str]:
    """The processor's name and instruction sets, which virtual machines vary independently."""
    facts = [
        line
        for line in text_of(Path("/proc/cpuinfo")).splitlines()
        if line.startswith(("model name", "flags", "Features"))
    ]
    return [platform.machine(), *sorted(set(facts))]


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Emulating that is slower than FP32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(" ".join(processor_identity()).split())


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's cgroup and of each one above it."""
    values = partial(cgroup_values, "cpu", root=root)
    in_two_files = map(operator.add, values("cpu.cfs_quota_us"), values("cpu.cfs_period_us"))  # in version 1
    for words in filter(None, (*values("cpu.max"), *in_two_files)):
        if words[0].isdigit():  # "max" and "-1" mean no quota
            yield int(words[0]) / int(words[1])

"""How much CPU this process may use. Neither ONNX Runtime nor OpenVINO reads a container's quota."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The CPU affinity, capped by the tightest cgroup quota. Threads beyond a quota only get throttled."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([affinity, *(math.floor(quota) for quota in _quotas(root))]))


def processor_identity() -> list[str]:
    """The processor's name and instruction sets, which virtual machines vary independently."""
    facts = [
        line
        for line in _text(Path("/proc/cpuinfo")).splitlines()
        if line.startswith(("model name", "flags", "Features"))
    ]
    return [platform.machine(), *sorted(set(facts))]


def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Emulating that is slower than FP32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(" ".join(processor_identity()).split())


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's cgroup and of each one above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                quota, _, period = _text(root / "sys/fs/cgroup" / level / "cpu.max").partition(" ")
            elif "cpu" in controllers.split(","):
                folder = root / "sys/fs/cgroup/cpu" / level
                quota = _text(folder / "cpu.cfs_quota_us")
                period = _text(folder / "cpu.cfs_period_us")
            else:
                break
            if quota.isdigit():  # "max" and "-1" mean no quota
                yield int(quota) / int(period)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

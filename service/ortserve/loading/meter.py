"""Measures the memory that a version takes, on each device."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ortserve.bundle.manifest import Manifest
from ortserve.runtime.memory import memory_without_code, resident_memory
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import Target

HOST = "CPU"
Sizes = Mapping[str, int]  # bytes, by device

_SHARE_OF_FP32 = {"fp16": 1 / 2, "bf16": 1 / 2, "int8": 1 / 4}
_PATIENCE_S = 2  # with another load's step, whose memory would otherwise be counted for both
_measuring = threading.Lock()
_measured_before: set[Target | None] = set()


class Meter:
    """Adds up what the steps of one load make the process grow by."""

    def __init__(self) -> None:
        self.sizes = Counter[str]()
        self.capacities: dict[str, int] = {}  # of the devices that can tell

    @contextmanager
    def measuring(self, target: Target | None = None) -> Iterator[None]:
        has_turn = _measuring.acquire(timeout=_PATIENCE_S)
        try:
            # Only the first use of a library reads in much of its code, and telling that apart is slow.
            host = resident_memory if target in _measured_before else memory_without_code
            before = self._used(host, target)
            yield
            self.sizes += self._used(host, target) - before
            _measured_before.add(target)
        finally:
            if has_turn:
                _measuring.release()

    def _used(self, host: Callable[[], int], target: Target | None) -> Counter[str]:
        used = Counter({HOST: host()})
        if target and (memory := provider_of(target).device_memory(target)):
            used[device_of(target)], self.capacities[device_of(target)] = memory
        return used


def weight_sizes(manifest: Manifest, precision: str, backends: str) -> Counter[str]:
    """The least that it takes. A measurement misses weights that are not read yet, or that reuse freed memory."""
    stored = sum(size for name, size in manifest.files.items() if ".onnx" in name and name not in manifest.own_files)
    size_bytes = int(stored * _SHARE_OF_FP32.get(precision, 1))
    return Counter({device_of(Target("", backend)): size_bytes for backend in backends.split(",")})


def device_of(target: Target) -> str:
    return HOST if target.device_kind == HOST else f"{target.device_kind}.{target.device_number}"

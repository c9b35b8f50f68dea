"""The CUDA provider's rewrites, runners and tuning, with ONNX Runtime's CPU provider in place of two GPUs."""

import numpy as np

from ortserve.runtime.providers import PROVIDERS, cuda
from ortserve.runtime.providers.base import Device, FastPath


class SimulatedCUDA(cuda.CUDAProvider):
    ort_name, memory_type = "CPUExecutionProvider", "cpu"
    has_arena = False

    def __init__(self):
        self.backends = ["GPU.0", "GPU.1"]

    def devices(self):
        return [Device(self.name, backend) for backend in self.backends]

    def fast_paths(self, target):
        return [path for path in FastPath if path is not FastPath.PACKED]

    def configure(self, options, target, resources):
        options.intra_op_num_threads = 1
        return [self.ort_name]


def simulate_cuda(monkeypatch):
    """While it lasts, every session counts as CUDA's, so models must be built beforehand."""
    monkeypatch.setitem(PROVIDERS, "cuda", provider := SimulatedCUDA())
    monkeypatch.setattr(cuda, "page_locked_bytes", lambda number, size: np.zeros(size, np.uint8))
    return provider

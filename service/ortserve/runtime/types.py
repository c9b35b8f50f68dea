"""The plain types that sessions, providers and their callers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

_TITLES = {
    "cpu": "ONNX Runtime",
    "openvino": "OpenVINO",
    "cuda": "CUDA",
    "webgpu": "WebGPU",
    "torch": "PyTorch",
    "python": "Python",
}


def title_of(provider: str) -> str:
    """The provider's name as it is written in messages."""
    return _TITLES.get(provider, provider)


@dataclass(frozen=True)
class Target:
    """A fully resolved way to run a graph: provider, device and precision."""

    provider: str
    backend: str = "CPU"
    precision: str = "fp32"

    def __str__(self) -> str:
        """As in "OpenVINO on the CPU, FP32"."""
        return f"{self.place}, {self.precision.upper()}" if self.precision else self.place

    @property
    def place(self) -> str:
        devices = self.backend.replace(".", " ").replace(",", " and ") if "." in self.backend else f"the {self.backend}"
        return f"{title_of(self.provider)} on {devices}"

    @property
    def device_kind(self) -> str:
        """CPU, GPU or NPU: the backend without its number."""
        return self.backend.partition(".")[0]

    @property
    def device_number(self) -> int:
        return int(self.backend.partition(".")[2] or 0)

    @property
    def needs_static_shapes(self) -> bool:
        return self.device_kind == "NPU"


class FastPath(StrEnum):
    """Something that may be faster than the plain session. The tuner checks and times each, and may keep it."""

    FUSED = "fused graph"  # attention is one operator, and FP16 stays FP16 through it and the normalisations
    PACKED = "unpadded attention"  # the fused graph, on a batch's real tokens alone; see ortserve.graph.packing
    ROUNDED = "rounded lengths"  # to the multiple that the fastest attention kernel needs
    BYTES = "uint8 images"  # normalised in the graph
    FIXED = "fixed batch sizes"  # a session for each, since cuDNN plans a convolution again at each change of shape
    STAGED = "page-locked buffers"  # see ortserve.runtime.staging
    REPLAY = "CUDA graphs"  # see ortserve.runtime.replay


@dataclass(frozen=True)
class Resources:
    """What a session may use."""

    threads: int  # for each run
    streams: int = 1  # runs at the same time
    cache_dir: Path | None = None  # for compiled models
    tf32: bool = False
    keeps_memory: bool = True  # reuses memory between runs, which is faster, but never shrinks after a large run
    fast_paths: frozenset[FastPath] = frozenset()


@dataclass(frozen=True)
class Execution:
    """What runs a model, as read from its live session."""

    provider: str
    backend: str
    precision: str
    nodes: dict[str, int]  # how many of the graph's nodes each provider took
    partitions: int  # pieces that OpenVINO compiled the graph into; 0 elsewhere
    software: bool = False  # the GPU is only a driver that computes on the CPU

    def __str__(self) -> str:
        return str(Target(self.provider, self.backend, self.precision))


class Runner(Protocol):
    """What the server needs of a session."""

    target: Target
    execution: Execution

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors: ...

    def for_stream(self) -> "Runner":
        """A runner for one more stream, on the same weights."""


class SharedSession(Runner, Protocol):
    """What a provider needs of a session, to give each stream a runner on it."""

    resources: Resources
    input_names: list[str]

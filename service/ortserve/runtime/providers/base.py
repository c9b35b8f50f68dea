"""What the rest of ortserve knows of an execution provider."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Target:
    """One way to run a graph, with nothing left open."""

    provider: str
    backend: str = "CPU"
    precision: str = "fp32"

    def __str__(self) -> str:
        return f"{self.provider} {self.backend} {self.precision}"

    @property
    def device_kind(self) -> str:
        """CPU, GPU or NPU: the backend without its number."""
        return self.backend.partition(".")[0]

    @property
    def needs_static_shapes(self) -> bool:
        return self.device_kind == "NPU"


@dataclass(frozen=True)
class Resources:
    """What a session may use."""

    threads: int  # for each run
    streams: int = 1  # runs at the same time
    cache_dir: Path | None = None  # for compiled models
    tf32: bool = False


@dataclass(frozen=True)
class Device:
    provider: str
    backend: str
    problem: str | None = None  # why it cannot be used here, and the mend


class Provider(ABC):
    name: str
    ort_name: str
    default_backend = "CPU"
    automatic = True  # a candidate for `provider: auto`
    checks_indices = False  # raises for an index out of range
    narrows_numbers = False  # see ortserve.graph.openvino

    @abstractmethod
    def devices(self) -> list[Device]:
        """Every kind of device that this provider can drive, present or not."""

    @abstractmethod
    def precisions(self, device_kind: str) -> tuple[str, ...]: ...

    @abstractmethod
    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any] | None:
        """Adjusts ORT's `SessionOptions`, and returns the session's `providers` argument."""

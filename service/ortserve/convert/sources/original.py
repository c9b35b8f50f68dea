"""A loaded model, in the one form that the build works with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ortserve.bundle.manifest import Interface
from ortserve.graph.guards import Guard
from ortserve.runtime.session import Tensors


@dataclass(frozen=True)
class WrittenGraph:
    output_names: dict[str, str]  # the graph's name for each of the model's outputs
    guards: list[Guard]


class Original(ABC):
    """The model as its author ran it."""

    name: str

    @abstractmethod
    def run(self, batch: Tensors) -> Tensors: ...

    @abstractmethod
    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        """Writes a graph that serves the first of `batches`, and as many of the others as it can."""


@dataclass(frozen=True)
class LoadedModel:
    original: Original
    interface: Interface
    rows: list[Tensors] = field(
        default_factory=list
    )  # valid inputs, a typical one first; if none, the build invents some
    pad_values: dict[str, int] | None = None
    evaluation: Iterable[Tensors] = ()  # real inputs, to judge a lower precision on
    fixed_batch: int | None = None
    known_shapes: dict[str, tuple[int, ...]] | None = None  # of a row that the model is known to accept
    files: list[Path] = field(default_factory=list)  # read while loading, besides those that the source names

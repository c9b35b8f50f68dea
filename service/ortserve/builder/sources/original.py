"""A loaded model, in the one form that the build works with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.source import RAW_TASK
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
class SourceGraph:
    """The part of a model that becomes one graph of the bundle."""

    original: Original
    spec: GraphSpec  # without what the build finds out
    rows: Sequence[Tensors] = ()  # valid inputs, a typical one first; for raw inputs the build invents them
    evaluation: Iterable[Tensors] = ()  # real inputs, to judge a lower precision on
    known_shapes: dict[str, tuple[int, ...]] | None = None  # of a row that the model is known to accept


@dataclass(frozen=True)
class LoadedModel:
    task: str
    graphs: dict[str, SourceGraph]
    settings: dict[str, Any] = field(default_factory=dict)  # the task's own
    files: Sequence[Path] = ()  # read while loading, besides those that the source names
    notes: tuple[str, ...] = ()  # for the user, at each start

    @property
    def interface(self) -> Interface:
        specs = {name: graph.spec for name, graph in self.graphs.items()}
        return Interface(task=self.task, graphs=specs, settings=self.settings)


def tensor_model(
    original: Original,
    inputs: Sequence[InputSpec],
    *,
    fixed_batch: int | None = None,
    known_shapes: dict[str, tuple[int, ...]] | None = None,
    files: Sequence[Path] = (),
) -> LoadedModel:
    spec = GraphSpec(inputs=tuple(inputs), raw_inputs=True, fixed_batch=fixed_batch)
    return LoadedModel(RAW_TASK, {MAIN_GRAPH: SourceGraph(original, spec, known_shapes=known_shapes)}, files=files)

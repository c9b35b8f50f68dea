"""A loaded model, in the one form that the build works with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ortserve.bundle.folder import Probe
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.fields import RAW_TASK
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
    unordered: tuple[str, ...] = ()  # outputs; see `OutputSpec`
    known_shapes: dict[str, tuple[int, ...]] | None = None  # of a row that the model is known to accept
    known_words: dict[str, list[str]] = field(default_factory=dict)  # for each input of strings, some that it accepts


class Case(NamedTuple):
    value: Any  # one input, as a request holds it
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Reference:
    """The top-level library call that the user would make without ortserve."""

    name: str
    # Loads the model afresh, in the library's own way. The result takes a case's value and parameters, and returns the
    # library's prediction in the task's format.
    open: Callable[[], Callable[..., Any]]
    cases: Sequence[Case]


class Finding(NamedTuple):
    text: str
    is_warning: bool


@dataclass(frozen=True)
class LoadedModel:
    task: str
    graphs: dict[str, SourceGraph]
    settings: dict[str, Any] = field(default_factory=dict)  # the task's own
    files: Sequence[Path] = ()  # read while loading, besides those that the source names
    notes: tuple[str, ...] = ()  # for the user, at each start
    warnings: tuple[str, ...] = ()
    reference: Reference | None = None  # raw tensors have none
    judge: Callable[[Sequence[Probe]], Finding | None] | None = None  # of the main graph's answers for its `evaluation`

    @property
    def interface(self) -> Interface:
        specs = {name: graph.spec for name, graph in self.graphs.items()}
        return Interface(task=self.task, graphs=specs, settings=self.settings)

    def with_warnings(self, *warnings: str) -> "LoadedModel":
        return replace(self, warnings=(*self.warnings, *warnings))


def tensor_model(
    original: Original,
    inputs: Sequence[InputSpec],
    *,
    fixed_batch: int | None = None,
    files: Sequence[Path] = (),
    **known: Any,
) -> LoadedModel:
    """`known` are the fields of `SourceGraph` that start so."""
    spec = GraphSpec(inputs=tuple(inputs), raw_inputs=True, fixed_batch=fixed_batch)
    return LoadedModel(RAW_TASK, {MAIN_GRAPH: SourceGraph(original, spec, **known)}, files=files)

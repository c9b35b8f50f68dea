"""A loaded model, in the one form that the build works with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.fields import RAW_TASK
from ortserve.config.model import WHOLE_ADVICE
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.graph.guards import Guard
from ortserve.runtime.session import Tensors


class WeightsNeeded(BaseException):
    """A loader has found nothing wrong with a hub model's settings, and cannot go on without its weights."""


def require_weights(source: Source) -> None:
    """Call before reading a Hugging Face folder's weights, and after every check that needs only its settings."""
    if not source.has_weights:
        raise WeightsNeeded


@dataclass(frozen=True)
class WrittenGraph:
    output_names: dict[str, str]  # the graph's name for each of the model's outputs
    guards: list[Guard]


class Original(ABC):
    """The model as its author ran it."""

    name: str
    runs_in_torch = False

    @abstractmethod
    def run(self, batch: Tensors) -> Tensors: ...

    def generate(self, spec: GraphSpec, rows: Sequence[Tensors]) -> list[Tensors]:
        """Generates the outputs for `rows`, for a graph that has a decoder. `spec` is that of the written graph."""
        raise NotImplementedError

    @abstractmethod
    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        """Writes a graph that serves the first of `batches`, and as many of the others as it can."""

    @abstractmethod
    def with_batch_axis(self) -> "Original":
        """The same model, with an axis of size 1 in front of each of its inputs and outputs."""


@dataclass(frozen=True)
class SourceGraph:
    """The part of a model that becomes one graph of the bundle."""

    original: Original
    spec: GraphSpec  # the build fills in the rest, such as the outputs and guards
    rows: Sequence[Tensors] = ()  # valid inputs, a typical one first; for raw inputs the build invents them
    evaluation: Iterable[Tensors] = ()  # real inputs, to judge a lower precision on
    unordered: tuple[str, ...] = ()  # the outputs whose order may vary; see `OutputSpec`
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
    settings: dict[str, Any] = field(default_factory=dict)  # these override the task's settings during the check


LabelledRows = Iterable[tuple[Tensors, int]]  # each with the number of its label


@dataclass(frozen=True)
class LoadedModel:
    task: str
    graphs: dict[str, SourceGraph]
    settings: dict[str, Any] = field(default_factory=dict)  # the task's own
    files: Sequence[Path] = ()  # read while loading, besides those that the source names
    notes: tuple[str, ...] = ()  # for the user, at each start
    warnings: tuple[str, ...] = ()
    reference: Reference | None = None  # raw tensors have none
    labelled: LabelledRows = ()  # a classifier's labelled `samples`, as rows of its main graph
    # For a user's own code. Loads it a second time, and raises unless that gives the same model, also for the batch
    # that it is given. Returns a digest of what the model holds.
    load_again: Callable[[Tensors], str] | None = None

    @property
    def interface(self) -> Interface:
        specs = {name: graph.spec for name, graph in self.graphs.items()}
        return Interface(task=self.task, graphs=specs, settings=self.settings)

    def with_warnings(self, *warnings: str) -> "LoadedModel":
        return replace(self, warnings=(*self.warnings, *warnings))


def tensor_model(source: Source, original: Original, inputs: Sequence[InputSpec], **known: Any) -> LoadedModel:
    """`inputs` have the shapes that the model itself takes. `known` sets the `known_*` fields of `SourceGraph`."""
    if source.whole:
        spec = GraphSpec(inputs=tuple(inputs), raw_inputs=True, fixed_batch=1, whole=True)
        return LoadedModel(RAW_TASK, {MAIN_GRAPH: SourceGraph(original.with_batch_axis(), spec, **known)})
    fixed = {each.shape[:1] for each in inputs} - {(-1,)}
    if () in fixed or len(fixed) > 1:
        shapes = {each.name: list(each.shape) for each in inputs}
        raise SourceError(f"its inputs {shapes} share no first axis for the batch; {WHOLE_ADVICE}")
    rows = tuple(each.model_copy(update={"shape": each.shape[1:]}) for each in inputs)
    spec = GraphSpec(inputs=rows, raw_inputs=True, fixed_batch=fixed.pop()[0] if fixed else None)
    return LoadedModel(RAW_TASK, {MAIN_GRAPH: SourceGraph(original, spec, **known)})

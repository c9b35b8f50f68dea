"""bundle.json. Released bundles must stay readable: add fields with defaults, or raise FORMAT and add a migration."""

from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict

from ortserve.bundle.decoder import START, DecoderSpec, Options
from ortserve.graph.guards import holds

FORMAT = 2
# Raise this when the build refuses or decides something new. Cached bundles are then built again, under the same ids.
BUILD_RULES = 1
MAIN_GRAPH = "model"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TensorSpec(_Record):
    name: str
    dtype: str
    shape: tuple[int, ...]  # of one row; -1 where it varies

    def plain(self) -> "TensorSpec":
        """Without what only the batcher needs."""
        return TensorSpec(name=self.name, dtype=self.dtype, shape=self.shape)


class InputSpec(TensorSpec):
    length_axis: int | None = None  # of a row: the axis that counts its tokens. Batches are formed by this length
    pad_value: int | float | None = None  # fills the end of that axis
    takes_missing: bool = False  # the graph reads NaN as a missing value


class OutputSpec(TensorSpec):
    graph_name: str
    batch_first: bool  # if not, each row runs alone and gets the whole tensor
    length_axis: int | None = None  # has a value for each token of the input, so padding is cut off it
    unordered: bool = False  # a row's first axis is a set, such as of detections, which rounding may reorder


class GraphSpec(_Record):
    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...] = ()  # the build fills in these and the next four
    reference: str = ""  # what computed the test inputs' outputs
    guards: tuple[Any, ...] = ()  # see ortserve.graph.guards
    summarises_the_batch: bool = False  # see ortserve.graph.rows
    raw_inputs: bool = False  # callers send the tensors themselves, so they may hold any values
    fixed_batch: int | None = None  # the graph takes exactly this many rows
    whole: bool = False  # a row is all of a request's tensors. The graph was given a batch axis of 1 in front of them
    max_length: int | None = None
    mask: str | None = None  # the input that is 1 for a real token and 0 for padding
    decoder: DecoderSpec | None = None  # then the other fields describe its encoder, but `outputs` are the decoder's

    @cached_property
    def sequences(self) -> tuple[InputSpec, ...]:
        """The inputs that have a length. In one row they all have the same."""
        return tuple(spec for spec in self.inputs if spec.length_axis is not None)

    @cached_property
    def can_be_padded(self) -> bool:
        return bool(self.sequences) and all(spec.pad_value is not None for spec in self.sequences)

    def holds_for_batch(self, row: dict[str, Any], size: int) -> bool:
        """Whether the model's code takes the graph's path for so many rows like `row`."""
        shapes = {name: (size, *array.shape) for name, array in row.items()}
        return all(holds(guard, shapes) for guard in self.guards)

    def length_of(self, row: dict[str, Any]) -> int:
        """1 for a row that has no length."""
        for spec in self.sequences:
            length: int = row[spec.name].shape[spec.length_axis]
            return length
        return 1

    def cache_bytes(self, row: dict[str, Any]) -> int:
        """The most that a decoder holds for this row."""
        if not (decoder := self.decoder):
            return 0
        options = Options.of(row)
        tokens = (decoder.source_length or self.length_of(row)) + len(row[START]) + options.max_new_tokens
        return options.beams * decoder.cache_bytes(tokens)


class Interface(_Record):
    """What a task needs to turn a request into rows."""

    task: str
    graphs: dict[str, GraphSpec]
    settings: dict[str, Any] = {}  # the task's own
    hooks: bool = False  # the user's own code decides the form of its inputs and predictions
    own_files: tuple[str, ...] = ()  # those that `files` named, and a chain's own
    outside_files: dict[str, str] = {}  # that the user's code read from outside the bundle: SHA-256 by absolute path

    @property
    def graph(self) -> GraphSpec:
        """The first, which is the only one for most tasks."""
        return next(iter(self.graphs.values()))


class Manifest(Interface):
    format: int = FORMAT
    version: str
    graphs_of: str = ""  # the version whose graphs it took over, if only its hooks differ from that one's
    own_rows: str = ""  # a digest of the rows that its hooks made for the build
    build_rules: int = 0
    source: str
    compared_with: str | None = None  # the reference library's call, where the task has one
    has_evaluation: bool = True  # false if it was built for FP32 alone, and recording that was skipped
    notes: tuple[str, ...] = ()  # what the build wants the user to know; logged at each start
    warnings: tuple[str, ...] = ()  # the same, where answers may be worse than the user expects
    files: dict[str, int] = {}  # sizes in bytes
    sha256: dict[str, str] = {}  # of the same files

    @property
    def graphs_version(self) -> str:
        """Names what is made from its graphs in the cache."""
        return self.graphs_of or self.version

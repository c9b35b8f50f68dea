"""bundle.json, format 1. Released bundles must stay readable: add fields with defaults, never change one."""

from typing import Any

from pydantic import BaseModel, ConfigDict

FORMAT = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class InputSpec(_Record):
    name: str
    dtype: str
    shape: tuple[int, ...]  # of one row; -1 where it varies


class OutputSpec(_Record):
    name: str
    graph_name: str
    dtype: str
    shape: tuple[int, ...]
    batch_first: bool  # if not, each row runs alone and gets the whole tensor


class Interface(_Record):
    """What a task needs to turn a request into rows."""

    task: str
    inputs: tuple[InputSpec, ...]
    settings: dict[str, Any] = {}  # the task's own
    hooks: bool = False


class Manifest(Interface):
    format: int = FORMAT
    version: str
    source: str
    reference: str  # what computed the probes' outputs
    outputs: tuple[OutputSpec, ...]
    guards: tuple[Any, ...] = ()  # see ortserve.graph.guards
    fixed_batch: int | None = None  # the graph takes exactly this many rows
    summarises_the_batch: bool = False  # see ortserve.graph.rows
    pad_values: dict[str, int] | None = None  # by input, for padding a row's first axis
    files: dict[str, int] = {}  # sizes in bytes
    sha256: dict[str, str] = {}  # of the same files

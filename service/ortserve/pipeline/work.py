"""One call on its way through a pipeline."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortserve.batching.batcher import BatchRun, Job
from ortserve.errors import DeviceFailedError, InvalidInputError, NotReadyError, TooLargeError
from ortserve.executor.queue import Queue
from ortserve.pipeline.call import Call
from ortserve.pipeline.memory import Reservation
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import Cost, Encoded, Parameters


@dataclass(slots=True, eq=False)
class Work:
    """A call's state. Only one thread uses it at a time: the event loop, an encoder or a stream."""

    call: Call
    values: Sequence[Any]
    parameters: Parameters
    memory: Reservation
    cost: Cost  # decides which threads encode and decode the call
    started: float  # by `time.monotonic`, like all times here
    woken: "asyncio.Future[None]"  # awaited while an encoding round or a queue has the call

    steps: list[Encoded | None] = field(default_factory=list)  # each input's latest step; None if it failed
    outputs: dict[int, list[Tensors]] = field(default_factory=dict)  # by input, the outputs of its latest step
    truncated: list[int] = field(default_factory=list)
    predictions: list[Any] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)
    next_step: Encoded | None = None  # of the first input that has no prediction yet

    # What admission counts.
    is_large: bool = False
    is_long: bool = False  # one of its inputs runs in many steps
    unencoded_inputs: int = 0
    unqueued_tokens: int = 0
    undecoded_inputs: int = 0
    running: tuple[Queue, Job] | None = None

    held_bytes: int = 0
    tokens: int = 0  # that have run
    encoding_s: float = 0
    submitted: float = 0
    first_run: float = math.inf
    last_run: float = 0
    batches: tuple[BatchRun, ...] = ()  # the batches that ran its rows, if they are traced

    @property
    def has_failed(self) -> bool:
        return bool(self.errors) and not self.call.keeps_going

    def rows_of(self, indices: Iterable[int]) -> tuple[list[Tensors], list[int]]:
        """The rows of these inputs' latest steps, and the index of the input that each row belongs to."""
        rows: list[Tensors] = []
        owners: list[int] = []
        for index in indices:
            if step := self.steps[index]:
                rows += step.rows
                owners += [index] * len(step.rows)
        return rows, owners

    def fail(self, index: int, error: BaseException) -> None:
        """Notes that one input has no answer."""
        if isinstance(error, KeyboardInterrupt):
            raise error
        if not isinstance(error, Exception):  # a panic in a library that is written in Rust
            cause = error
            error = RuntimeError(f"it raised {type(cause).__name__}")
            error.__cause__ = cause
        if isinstance(error, InvalidInputError | TooLargeError):
            error.input_index = index
        self.errors[index] = error

    def raise_if_failed(self) -> None:
        for error in self.errors.values():
            if self.has_failed or isinstance(error, DeviceFailedError | NotReadyError):  # these are no input's fault
                raise error

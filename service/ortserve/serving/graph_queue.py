"""The queue and streams of one graph, and an estimate of how long its waiting rows will take."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ortserve.batching.batcher import Batcher, BatchReport, Job
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.batching.second_pass import SecondOpinion, TwoPassEngine
from ortserve.runtime.session import Tensors
from ortserve.serving.device_watch import DeviceWatch
from ortserve.serving.row_sizes import RowSizes
from ortserve.serving.running_ratio import RunningRatio
from ortserve.serving.tracing import exporter_names
from ortserve.tuning.plan import Plan
from ortserve.tuning.verification import Verification


@dataclass(frozen=True)
class CheckedEngine:
    """A graph that is loaded on its device, and has passed its checks there."""

    engine: Engine
    plan: Plan
    verification: Verification
    test_row: Tensors  # typical, and known to work
    architecture_key: str = ""  # see `Tuner`
    replicas: tuple[Engine, ...] = ()  # on the model's other devices
    second: SecondOpinion | None = None  # only on a CPU, which has no replicas

    @property
    def limits(self) -> Limits:
        return self.plan.setup.limits if self.verification.batching else Limits(1, 1)

    def with_second_pass(self, observe: Callable[[int, int], None] = lambda again, rows: None) -> Engine:
        return TwoPassEngine(self.engine, self.second, observe) if self.second else self.engine


class Queue(Protocol):
    """What a pipeline needs of a graph's queue, which may be in another process."""

    sizes: RowSizes
    limits: Limits
    streams: int
    last_batch: float  # when it ended, by `time.monotonic`

    @property
    def work(self) -> int:
        """The tokens that wait or run."""

    @property
    def depth(self) -> int:
        """The rows that wait."""

    @property
    def token_seconds(self) -> float:
        """What recent tokens have cost."""

    @property
    def row_seconds(self) -> float: ...

    def submit(self, rows: Sequence[Tensors]) -> Job:
        """On the event loop."""

    def add(self, rows: Sequence[Tensors], on_end: Callable[[Job], object]) -> Job:
        """From any thread, which must follow with `wake`."""

    def wake(self) -> None: ...

    def abandon(self, job: Job) -> None: ...

    def fault(self, stuck_s: float) -> str | None: ...

    def close(self, timeout_s: float | None) -> bool:
        """Returns whether its threads ended in time."""


class GraphQueue:
    def __init__(
        self,
        checked: CheckedEngine,
        sizes: RowSizes,
        device: DeviceWatch,
        max_wait_s: float,
        observe: Callable[[BatchReport], None],
        clock: Callable[[], float] = time.monotonic,
        observe_second_pass: Callable[[int, int], None] = lambda again, rows: None,
    ) -> None:
        engine, setup = checked.engine, checked.plan.setup
        self._engine, self._padding, self._observe = engine, checked.verification.padding, observe
        engines = [checked.with_second_pass(observe_second_pass), *checked.replicas]
        self.streams, self._runs_on_event_loop = setup.streams * len(engines), setup.tiny and not max_wait_s
        self._is_starting, self.last_batch = False, 0.0
        self.sizes, self.limits = sizes, checked.limits
        length = engine.spec.length_of(checked.test_row)
        self._token_s = RunningRatio(1 / checked.plan.winner.rows_per_second / len(engines) / length)
        self._row_length = RunningRatio(length)
        self._batcher = Batcher(
            device.streams(engines, checked.test_row),
            checked.limits,
            streams=self.streams,
            max_wait_s=max_wait_s,
            observe=self._note_batch,
            clock=clock,
            is_traced=bool(exporter_names()),
        )

    @property
    def work(self) -> int:
        return self._batcher.work

    @property
    def depth(self) -> int:
        return self._batcher.depth

    @property
    def token_seconds(self) -> float:
        return self._token_s.value

    @property
    def row_seconds(self) -> float:
        return self._row_length.value * self._token_s.value

    def submit(self, rows: Sequence[Tensors]) -> Job:
        """Idle streams are woken once the event loop has queued everything that arrived with these rows."""
        job = self.add(rows)
        if not self._is_starting:
            self._is_starting = True
            asyncio.get_running_loop().call_soon(self._start)
        return job

    def add(self, rows: Sequence[Tensors], on_end: Callable[[Job], object] | None = None) -> Job:
        items = [self._engine.item(row, self._padding, self.sizes.most_rows(row)) for row in rows]
        return self._batcher.submit(items, on_end)

    def wake(self) -> None:
        self._batcher.wake()

    def abandon(self, job: Job) -> None:
        self._batcher.abandon(job)

    def fault(self, stuck_s: float) -> str | None:
        return self._batcher.fault(stuck_s)

    def close(self, timeout_s: float | None) -> bool:
        return self._batcher.close(timeout_s)

    def _start(self) -> None:
        self._is_starting = False
        if self._runs_on_event_loop:
            self._batcher.run_here()
        else:
            self._batcher.wake()

    def _note_batch(self, report: BatchReport) -> None:
        tokens, self.last_batch = sum(report.lengths), time.monotonic()
        self._token_s.add(report.run_s / self.streams, tokens)
        self._row_length.add(tokens, len(report.lengths))
        self._observe(report)

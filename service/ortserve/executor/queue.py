"""The queue and streams of one graph, and an estimate of how long its waiting rows will take."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ortserve.batching.batcher import Batcher, BatchReport, Job
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.batching.stepping import SteppingBatcher
from ortserve.executor.checked import CheckedPlan
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.row_sizes import RowSizes
from ortserve.executor.running_ratio import RunningRatio
from ortserve.runtime.session import Tensors


class Queue(Protocol):
    """A graph's queue, which may be in another process. Use it from one event loop."""

    sizes: RowSizes
    limits: Limits
    streams: int
    last_used: float  # when a batch of callers' rows last ended, by `time.monotonic`

    @property
    def work(self) -> int:
        """The number of tokens that are waiting or running. A row that is not text counts as one."""

    @property
    def depth(self) -> int:
        """The number of waiting rows."""

    @property
    def token_seconds(self) -> float:
        """The recent cost of one token in seconds, with all streams busy."""

    @property
    def row_length(self) -> float:
        """The average number of tokens in recent rows."""

    def submit(
        self, rows: Sequence[Tensors], on_end: Callable[[Job], object], is_spare: bool = False, caller: str = ""
    ) -> Job:
        """Queues rows, from any thread. Call `start` or `wake` next. `is_spare` means that no caller is waiting."""

    def start(self) -> None:
        """Starts the queued rows after this pass of the event loop, so that rows arriving together share a batch."""

    def wake(self) -> None:
        """Starts the queued rows at once. May be called from any thread."""

    def abandon(self, job: Job) -> None: ...

    def fault(self, stuck_s: float) -> str | None: ...

    def close(self, timeout_s: float | None) -> bool:
        """Returns whether its threads ended in time."""


class GraphQueue:
    def __init__(
        self,
        engines: Sequence[Engine],
        checked: CheckedPlan,
        sizes: RowSizes,
        devices: DeviceWatch,
        observe: Callable[[BatchReport], None],
        max_wait_s: float = 0,
        is_traced: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`engines` has one engine for each device."""
        setup = checked.plan.setup
        length = sizes.tokens([checked.test_row])
        self.sizes = sizes
        self.limits = checked.limits
        self.streams = setup.streams * len(engines)
        self.last_used = 0.0
        self._engine = engines[0]
        self._padding = checked.verification.padding
        self._observe = observe
        self._runs_on_event_loop = setup.tiny and not max_wait_s
        self._is_starting = False
        self._latest_is_spare = False
        self._token_s = RunningRatio(1 / checked.plan.winner.rows_per_second / len(engines) / length)
        self._row_length = RunningRatio(length)
        new_stream = devices.streams(engines, checked.test_row)
        options: dict[str, Any] = {
            "streams": self.streams,
            "max_wait_s": max_wait_s,
            "clock": clock,
            "is_traced": is_traced,
        }
        self._batcher = (
            SteppingBatcher(new_stream, checked.limits, self._note_cost, observe=observe, **options)
            if self._engine.spec.decoder
            else Batcher(new_stream, checked.limits, observe=self._note_batch, **options)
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
    def row_length(self) -> float:
        return self._row_length.value

    def submit(
        self, rows: Sequence[Tensors], on_end: Callable[[Job], object], is_spare: bool = False, caller: str = ""
    ) -> Job:
        items = [self._engine.item(row, self._padding, self.sizes.most_rows(row)) for row in rows]
        self._latest_is_spare = is_spare
        return self._batcher.submit(items, on_end, caller)

    def start(self) -> None:
        if not self._is_starting:
            self._is_starting = True
            asyncio.get_running_loop().call_soon(self._start)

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
        self._note_cost(report.lengths, report.run_s)
        self._observe(report)

    def _note_cost(self, lengths: list[int], run_s: float) -> None:
        tokens = sum(lengths)
        if not self._latest_is_spare:
            self.last_used = time.monotonic()
        self._token_s.add(run_s / self.streams, tokens)
        self._row_length.add(tokens, len(lengths))

"""Times an engine."""

import math
import sys
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean, median

import numpy as np

from ortserve.batching.engine import Engine, shortened
from ortserve.batching.queue import Limits, RowQueue
from ortserve.runtime import contention
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import provider_of
from ortserve.runtime.session import Tensors

_ENOUGH_BATCHES = 200
_CLIENTS = 32
_LONG_BATCH_S = 0.005  # shorter ones may wait for the GIL, as a PyTorch model may for anything
_FILLINGS = (1, 0.8, 0.95, 0.6)  # of the budget: in service, a batch holds whatever was waiting


@dataclass(eq=False)
class _Waiting:
    row: Tensors
    length: int
    group: Hashable
    most_rows: int = sys.maxsize
    taken: bool = False


@dataclass
class Stopwatch:
    """Sizes and rates are in rows as long as `row`."""

    row: Tensors
    window_s: float
    padding: float = 0  # the most that a batch's rows differ in length, as they do in service
    texts: Sequence[Tensors] = ()  # of the lengths that real ones have
    most_rows: int = sys.maxsize  # in a batch of `texts`
    was_busy: bool = False  # during any timing so far

    def quickest_rate(self, engine: Engine, streams: int, rows: int, row_s: float = 0) -> float:
        """Rows a second on a CPU, where each stream has its own cores, and a disturbance only ever adds time.

        Given about what a row takes, `row_s`, it runs a mix of the `texts`. On a busy machine the wall time says more
        about the other work than about ours, so there the CPU time counts.
        """
        batches, useful = self._mix(engine, rows, row_s) if self.texts and row_s else self._alike(engine, rows)

        def quickest_s(_: int) -> tuple[float, float]:
            """The sum of each batch's quickest time, and how many rounds of the batches ran."""
            durations = self._durations(engine.for_stream(), batches)
            quickest = sum(min(durations[first :: len(batches)]) for first in range(len(batches)))
            return quickest, len(durations) / len(batches)

        cpu_started = time.process_time()
        with ThreadPoolExecutor(streams) as pool:
            seconds, rounds = zip(*pool.map(quickest_s, range(streams)), strict=True)
        cpu_s = time.process_time() - cpu_started
        # Work that comes in bursts may be over by now. It shows if even the quickest runs spent time waiting.
        if min(seconds) > _LONG_BATCH_S * len(batches) and not provider_of(engine.runner.target).runs_original:
            self.was_busy |= cpu_s / sum(rounds) < contention.IDLE_SHARE * fmean(seconds)
        if self._notice_other_work():
            return float(usable_cores() * useful * sum(rounds) / cpu_s)
        return float(sum(useful / each for each in seconds))

    def sustained_rate(self, engine: Engine, streams: int, rows: int) -> float:
        """Rows a second on an accelerator, where streams wait for each other, and a change of shape has a price."""
        batches, useful = zip(*(self._batch(engine, math.ceil(rows * each)) for each in _FILLINGS), strict=True)

        def rows_run(own: Engine) -> float:
            return sum(useful[index % len(useful)] for index in range(len(self._durations(own, list(batches)))))

        engines = [engine.for_stream() for _ in range(streams)]
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(lambda own: [own.run(batch) for batch in batches], engines))  # the first runs allocate
            started = time.perf_counter()
            rate = sum(pool.map(rows_run, engines)) / (time.perf_counter() - started)
        self._notice_other_work()
        return rate

    def lone_ms(self, engine: Engine) -> float:
        return 1000 * median(self._durations(engine.for_stream(), [[self.row]], alone=True))

    def _notice_other_work(self) -> bool:
        """Whether the machine has been busy in any timing.

        It never resets, because rates by CPU time and by wall time do not compare well.
        """
        self.was_busy = self.was_busy or contention.machine_is_busy()
        return self.was_busy

    def _mix(self, engine: Engine, rows: int, row_s: float) -> tuple[list[list[Tensors]], float]:
        """The batches that the server's queue makes while clients keep it full, and the rows that they amount to."""
        length = engine.spec.length_of(self.row)
        queue = RowQueue[_Waiting](bool)
        upcoming = cycle(self.texts)
        limits = Limits(sys.maxsize, rows * length, self.padding)
        batches = list[list[Tensors]]()
        tokens = 0
        while tokens < length * min(max(self.window_s / 2 / row_s, rows), _CLIENTS * rows):
            while len(queue) < max(_CLIENTS, 2 * rows):
                queue.add([_Waiting(*engine.item(next(upcoming), padding=True)[:3])])
            batch = queue.take(limits, self.most_rows)
            batches.append([each.row for each in batch])
            tokens += sum(each.length for each in batch)
        return batches, tokens / length

    def _alike(self, engine: Engine, rows: int) -> tuple[list[list[Tensors]], float]:
        batch, useful = self._batch(engine, rows)
        return [batch], useful

    def _batch(self, engine: Engine, rows: int) -> tuple[list[Tensors], float]:
        """A batch with the allowed padding, and how many full-length rows its tokens amount to."""
        if not self.padding:
            return [self.row] * rows, rows
        length = engine.spec.length_of(self.row)
        lengths = np.linspace(length, length * (1 - self.padding), rows).round().astype(int).clip(1)
        return [shortened(engine.spec, self.row, size) for size in lengths], lengths.sum() / length

    def _durations(self, engine: Engine, batches: list[list[Tensors]], alone: bool = False) -> list[float]:
        durations: list[float] = []
        upcoming = cycle(batches)
        fewest = 2 * len(batches)  # a shape's first run allocates
        while len(durations) < fewest or (sum(durations) < self.window_s and len(durations) < _ENOUGH_BATCHES):
            started = time.perf_counter()
            engine.run(next(upcoming), alone)
            durations.append(time.perf_counter() - started)
        return durations

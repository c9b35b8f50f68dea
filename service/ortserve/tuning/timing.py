"""Times an engine."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from statistics import median

import numpy as np

from ortserve.batching.engine import Engine, shortened
from ortserve.runtime.session import Tensors

_ENOUGH_BATCHES = 200
_FILLINGS = (1, 0.8, 0.95, 0.6)  # of the budget: in service, a batch holds whatever was waiting


@dataclass
class Stopwatch:
    row: Tensors
    padding: float  # the most that a batch's rows differ in length, as they do in service
    window_s: float

    def quickest_rate(self, engine: Engine, streams: int, rows: int) -> float:
        """Rows a second on a CPU, where each stream has its own cores, and a busy neighbour only ever adds time."""
        batch, useful = self._batch(engine, rows)

        def quickest_s(_: int) -> float:
            return min(self._durations(engine.for_stream(), [batch]))

        with ThreadPoolExecutor(streams) as pool:
            return sum(useful / seconds for seconds in pool.map(quickest_s, range(streams)))

    def sustained_rate(self, engine: Engine, streams: int, rows: int) -> float:
        """Rows a second on an accelerator, where streams wait for each other, and a change of shape has a price."""
        batches, useful = zip(*(self._batch(engine, math.ceil(rows * each)) for each in _FILLINGS), strict=True)

        def rows_run(own: Engine) -> float:
            return sum(useful[index % len(useful)] for index in range(len(self._durations(own, list(batches)))))

        engines = [engine.for_stream() for _ in range(streams)]
        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(lambda own: [own.run(batch) for batch in batches], engines))  # the first runs allocate
            started = time.perf_counter()
            return sum(pool.map(rows_run, engines)) / (time.perf_counter() - started)

    def lone_ms(self, engine: Engine) -> float:
        return 1000 * median(self._durations(engine.for_stream(), [[self.row]], alone=True))

    def _batch(self, engine: Engine, rows: int) -> tuple[list[Tensors], float]:
        """Also how many whole rows it amounts to."""
        if not self.padding:
            return [self.row] * rows, rows
        length = engine.spec.length_of(self.row)
        lengths = np.linspace(length, length * (1 - self.padding), rows).round().astype(int).clip(1)
        return [shortened(engine.spec, self.row, size) for size in lengths], lengths.sum() / length

    def _durations(self, engine: Engine, batches: list[list[Tensors]], alone: bool = False) -> list[float]:
        durations: list[float] = []
        upcoming = cycle(batches)
        while len(durations) < 3 or (sum(durations) < self.window_s and len(durations) < _ENOUGH_BATCHES):
            started = time.perf_counter()
            engine.run(next(upcoming), alone)
            durations.append(time.perf_counter() - started)
        return durations

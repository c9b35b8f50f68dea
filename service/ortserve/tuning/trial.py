"""Checks and times one target.

Each runs in its own process: that gives a true figure for memory, and a crash costs one candidate.
"""

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from ortserve.batching.buckets import buckets_for
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.child import Progress, end_after
from ortserve.config.model import AccuracyConfig, BucketsConfig
from ortserve.config.source import Source
from ortserve.errors import OutOfMemoryError, RuntimeFailedError
from ortserve.graph.guards import holds
from ortserve.runtime.agreement import TOLERANCE
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.memory import release_unused_memory
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.accuracy import measure
from ortserve.tuning.fast_paths import FIXED_BATCHES, as_fed, small_buckets, suited_paths
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Candidate, Setup, Timing
from ortserve.tuning.timing import Stopwatch
from ortserve.tuning.variants import variant
from ortserve.tuning.verification import require_independent_streams, verify

WINDOW_S = {False: 0.3, True: 0.7}  # for timing one setting, by whether the trial is thorough
_LONGEST_BATCH_S = 0.25  # larger batches add more delay than they gain
# Streams suffer less than one thread pool from sharing cores with the web server, which a trial does not see.
_WORTH_FEWER_STREAMS = 1.15
_WORTH_ALL_CORES_S = 0.001  # a quicker row is done before other threads have woken
_TINY_S = 0.002  # for a full batch
_MOST_ROWS, _MOST_ACCELERATOR_ROWS = 256, 1024
# In service, smaller batches of texts pay more for bookkeeping than a trial sees, and larger ones more for padding.
_USUAL_TEXTS, _NEAR_TIE = 8, 0.95
_PADDING = {False: 0.15, True: 0.3}  # the most in a batch, by whether only attention pays for it
_ACCELERATOR_PADDING = 0.5  # there, one more batch costs more than a longer one


class TrialRequest(BaseModel):
    folder: Path
    graph: str
    target: Target
    thorough: bool
    max_size: int | None
    buckets: BucketsConfig | None
    tf32: bool
    accuracy: AccuracyConfig
    cache_dir: Path
    source: Source | None
    like: Candidate | None  # a winner whose timings are taken over
    fast_paths: list[FastPath] = []
    limit_s: float | None = None  # after which the process ends, wherever it is stuck


def trial(request: dict[str, Any], progress: Progress) -> Any:
    asked = TrialRequest.model_validate(request)
    if asked.limit_s:
        end_after(asked.limit_s)
    return _Trial(asked).run().model_dump()


class _Trial:
    def __init__(self, asked: TrialRequest) -> None:
        self._asked, self._cache = asked, Cache(asked.cache_dir)
        self._graph = as_fed(Bundle(asked.folder).graphs[asked.graph], asked.fast_paths)
        self._provider, self._on_cpu = provider_of(asked.target), asked.target.device_kind == "CPU"
        self._layouts = self._provider.layouts(asked.target, asked.thorough)
        self._row = self._graph.probes[0].inputs
        self._stopwatch, self._growth = Stopwatch(self._row, 0, WINDOW_S[asked.thorough]), 2 if asked.thorough else 3
        self._timings: list[Timing] = []

    def run(self) -> Candidate:
        asked, graph, target = self._asked, self._graph, self._asked.target
        setup = asked.like.setup if asked.like and asked.like.setup else self._first_setup()
        setup.tolerance = math.inf if target.precision == "int8" else None  # the accuracy budget judges it, below
        engine = open_engine(graph, setup, self._cache, asked.source)
        verification = verify(engine, graph.probes, setup)
        if setup.tolerance:
            setup.tolerance = 2 * verification.max_error + TOLERANCE["fp32"]
        candidate = asked.like or Candidate(target=target, fast_paths=asked.fast_paths, setup=setup)
        candidate.max_error = verification.max_error
        if target.precision != "fp32" and graph.evaluation:
            calibrated = target.precision == "int8" and variant(graph, target, setup.buckets, self._cache).calibrated
            candidate.accuracy = measure(engine.for_stream(), graph.manifest.task, graph.evaluation[calibrated:])
            if shortfall := candidate.accuracy.shortfall(asked.accuracy):
                candidate.rejected, candidate.verdict = True, shortfall
        if asked.like:
            return candidate

        if verification.padding and not setup.buckets:
            packs = self._provider.packs_tokens(target)
            self._stopwatch.padding = _PADDING[packs] if self._on_cpu else _ACCELERATOR_PADDING
        if not asked.fast_paths:
            candidate.suited_paths = suited_paths(graph, setup, verification.padding)
        candidate.batching, candidate.padding = verification.batching, verification.padding
        most_rows = self._most_rows(setup)
        best = self._best_batch_size(engine, setup, most_rows if verification.batching else 1)
        # The budget is in tokens, so short texts make larger batches. A size from the config is not second-guessed.
        length = graph.spec.length_of(self._row)
        budget = (most_rows if asked.max_size and length == 1 else best.rows) * length
        setup.limits = Limits(most_rows, budget, max(self._stopwatch.padding, _PADDING[False]))
        candidate.lone_ms = None if self._on_cpu else round(self._stopwatch.lone_ms(engine), 4)
        release_unused_memory()
        candidate.memory_mb = psutil.Process().memory_info().rss >> 20
        if asked.fast_paths:
            require_independent_streams(engine, graph.probes, setup, best.rows)
        del engine
        for streams, threads in [] if candidate.rejected else self._layouts[1:]:
            other = setup.model_copy(update={"streams": streams, "threads": threads})
            with suppress(OutOfMemoryError, RuntimeFailedError):  # more streams may not fit
                timing = self._time(open_engine(graph, other, self._cache, asked.source), other, best.rows)
                worth = _WORTH_FEWER_STREAMS if self._on_cpu else 1 / _NEAR_TIE
                best = timing if timing.rows_per_second > best.rows_per_second * worth else best
        self._settle(setup, best)
        candidate.rows_per_second, candidate.timings = best.rows_per_second, self._timings
        return candidate

    def _first_setup(self) -> Setup:
        asked, target = self._asked, self._asked.target
        static = target.needs_static_shapes or (asked.buckets and not self._provider.runs_original)
        buckets = FIXED_BATCHES if FastPath.FIXED in asked.fast_paths else asked.buckets or BucketsConfig()
        streams, threads = self._layouts[0]
        setup = Setup(
            target=target,
            streams=streams,
            threads=threads,
            limits=Limits(1, 1),
            buckets=buckets_for(self._graph.spec, buckets) if static or FastPath.FIXED in asked.fast_paths else [],
            fast_paths=asked.fast_paths,
            replayed=small_buckets(self._graph) if FastPath.REPLAY in asked.fast_paths else [],
            tf32=asked.tf32 and self._provider.has_tf32(target),
        )
        setup.limits = Limits(min(self._most_rows(setup), 2), 1)
        if self._graph.spec.raw_inputs and not self._provider.runs_original:
            from ortserve.tuning.growth import measure_growth  # the onnx package would slow every warm start

            setup.growth = measure_growth(self._graph)
        return setup

    def _settle(self, setup: Setup, best: Timing) -> None:
        row_s, batch_s = (each.streams * each.rows / each.rows_per_second for each in (self._timings[0], best))
        setup.streams, setup.threads = best.streams, best.threads
        if not self._on_cpu or self._provider.runs_original:
            return
        if best.streams > 1 and not setup.buckets and row_s > _WORTH_ALL_CORES_S:
            setup.idle_threads = usable_cores()
        if batch_s < _TINY_S and row_s < _TINY_S / 10:
            from ortserve.graph.rows import has_fixed_cost  # the onnx package would slow every warm start

            setup.tiny = has_fixed_cost(self._graph.file)

    def _most_rows(self, setup: Setup) -> int:
        """Short of the first batch size at which the model's code would take another path."""
        usual = _MOST_ROWS if self._on_cpu else _MOST_ACCELERATOR_ROWS
        wanted = min(self._asked.max_size or usual, setup.buckets[-1][0] if setup.buckets else sys.maxsize)
        spec = self._graph.spec
        if spec.fixed_batch:
            return min(wanted, spec.fixed_batch)
        for size in range(2, wanted + 1):
            shapes = {name: (size, *array.shape) for name, array in self._row.items()}
            if not all(holds(guard, shapes) for guard in spec.guards):
                return size - 1
        return wanted

    def _best_batch_size(self, engine: Engine, setup: Setup, most_rows: int) -> Timing:
        best = self._time(engine, setup, 1)
        rows, misses = 1, 0
        # Timings this short are noisy, so one size that gains nothing does not end the search.
        while rows < most_rows and misses < 2:
            larger = min(rows * self._growth, most_rows, int(best.rows_per_second * _LONGEST_BATCH_S / setup.streams))
            if larger <= rows * 1.25 and larger < most_rows:
                break
            rows = larger
            try:
                timing = self._time(engine, setup, rows)
            except OutOfMemoryError:
                break
            if timing.rows_per_second > best.rows_per_second:
                best, misses = timing, 0
            else:
                misses += 1
        ties = [each for each in self._timings if each.rows_per_second >= best.rows_per_second * _NEAR_TIE]
        if not self._on_cpu:
            return ties[0]  # the smallest: a larger one only adds delay
        if not self._stopwatch.padding:
            return best
        return min(ties, key=lambda each: abs(math.log(each.rows / _USUAL_TEXTS)))

    def _time(self, engine: Engine, setup: Setup, rows: int) -> Timing:
        watch = self._stopwatch
        rate = (watch.quickest_rate if self._on_cpu else watch.sustained_rate)(engine, setup.streams, rows)
        self._timings.append(
            Timing(streams=setup.streams, threads=setup.threads, rows=rows, rows_per_second=round(rate, 2))
        )
        return self._timings[-1]

"""Finds the fastest setup for one target, by timing batch sizes and ways to divide the cores."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ortserve.batching.buckets import buckets_for
from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.config.model import BucketsConfig
from ortserve.errors import OutOfMemoryError, RuntimeFailedError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath
from ortserve.tuning.checking import Checker
from ortserve.tuning.fast_paths import FIXED_BATCHES, small_buckets
from ortserve.tuning.plan import Setup, Timing
from ortserve.tuning.sizing import NEAR_TIE, best_for_texts, grown
from ortserve.tuning.timing import Stopwatch
from ortserve.tuning.trial_request import TrialRequest
from ortserve.tuning.verification import Verification

# Streams suffer less than one thread pool from sharing cores with the web server, which a trial does not see.
_WORTH_FEWER_STREAMS = 1.15
_WORTH_ALL_CORES_S = 0.001  # a quicker row is done before other threads have woken
_LONGEST_TIMED = 256  # tokens. Every stream runs the texts at once, and attention is quadratic in time and memory
_TINY_S = 0.002  # for a full batch
_MOST_ROWS = 256
_MOST_ACCELERATOR_ROWS = 1024
_PADDING = {False: 0.15, True: 0.3}  # the largest share of padding in a batch, by whether tokens are packed
_ACCELERATOR_PADDING = 0.5  # there, one more batch costs more than a longer one


class Search:
    def __init__(self, asked: TrialRequest, checker: Checker, window_s: float) -> None:
        self._asked = asked
        self._checker = checker
        self._graph = checker.graph
        self._provider = provider_of(asked.target)
        self.on_cpu = asked.target.device_kind == "CPU"
        self._layouts = self._provider.layouts(asked.target, asked.thorough)
        self._row = self._graph.probes[0].inputs
        self.stopwatch = Stopwatch(self._row, window_s)
        self.timings: list[Timing] = []

    def first_setup(self) -> Setup:
        asked = self._asked
        target = self._asked.target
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
        if self._graph.spec.raw_inputs:
            from ortserve.tuning.growth import measure_growth  # the onnx package would slow every warm start

            # Measuring tries rows that the model does not take, and one bad index ends a process's use of CUDA.
            on_cpu = setup.model_copy(update={"target": replace(target, backend="CPU", precision="fp32")})
            open_original = (lambda: self._checker.open(on_cpu).runner) if self._provider.runs_original else None
            setup.growth = measure_growth(self._graph, open_original)
        return setup

    def settle(self, setup: Setup, best: Timing) -> None:
        row_s = self.timings[0].batch_s
        batch_s = best.batch_s
        setup.streams = best.streams
        setup.threads = best.threads
        if not self.on_cpu or self._provider.runs_original:
            return
        if best.streams > 1 and not setup.buckets and row_s > _WORTH_ALL_CORES_S:
            setup.idle_threads = usable_cores()
        if batch_s < _TINY_S and row_s < _TINY_S / 10 and not self._graph.spec.decoder:
            from ortserve.graph.rows import has_fixed_cost  # the onnx package would slow every warm start

            setup.tiny = has_fixed_cost(self._graph.file)

    def _most_rows(self, setup: Setup) -> int:
        """The largest batch size to try. It stays below any size at which the model's code takes another path."""
        usual = _MOST_ROWS if self.on_cpu else _MOST_ACCELERATOR_ROWS
        wanted = min(self._asked.max_size or usual, setup.buckets[-1][0] if setup.buckets else sys.maxsize)
        spec = self._graph.spec
        if spec.fixed_batch:
            return min(wanted, spec.fixed_batch)
        for size in range(2, wanted + 1):
            if not spec.holds_for_batch(self._row, size):
                return size - 1
        return wanted

    def best_batch_size(self, engine: Engine, setup: Setup, verification: Verification) -> Timing:
        """Times batch sizes, returns the best timing, and sets `setup.limits` to match."""
        asked = self._asked
        watch = self.stopwatch
        most_rows = self._most_rows(setup)
        if verification.padding and not setup.buckets:
            watch.padding = _PADDING[self._provider.packs_tokens(asked.target)] if self.on_cpu else _ACCELERATOR_PADDING
            spec = self._graph.spec
            watch.most_rows = most_rows
            watch.texts = [text for text in self._graph.usual_texts if spec.length_of(text) <= _LONGEST_TIMED]
        time = partial(self.time, engine, setup)
        search = time, time(1), most_rows if verification.batching else 1, asked.thorough
        if self.on_cpu and watch.padding:
            best = best_for_texts(*search)
        else:
            best = max(timings := grown(*search), key=lambda each: each.rows_per_second)
            if not self.on_cpu:  # the smallest that is about as fast: a larger one only adds delay
                best = next(each for each in timings if each.rows_per_second >= best.rows_per_second * NEAR_TIE)
        # The budget is in tokens, so short texts make larger batches. A size from the config is not second-guessed.
        length = self._graph.spec.length_of(self._row)
        budget = (most_rows if asked.max_size and length == 1 else best.rows) * length
        setup.limits = Limits(most_rows, budget, max(watch.padding, _PADDING[False]))
        return best

    def best_layout(self, setup: Setup, best: Timing) -> Timing:
        worth = _WORTH_FEWER_STREAMS if self.on_cpu else 1 / NEAR_TIE
        for streams, threads in self._layouts[1:]:
            if self.on_cpu and self.stopwatch.was_busy:  # CPU time does not show how long threads wait for each other
                break
            if streams == 1 and self.on_cpu and self.stopwatch.texts and not self._asked.thorough:
                continue  # a transformer's many small operators make one pool's threads wait for each other
            other = setup.model_copy(update={"streams": streams, "threads": threads})
            with suppress(OutOfMemoryError, RuntimeFailedError):  # more streams may not fit
                timing = self.time(self._checker.open(other), other, best.rows)
                is_comparable = not (self.on_cpu and self.stopwatch.was_busy)
                best = timing if is_comparable and timing.rows_per_second > best.rows_per_second * worth else best
        return best

    def time(self, engine: Engine, setup: Setup, rows: int) -> Timing:
        watch = self.stopwatch
        streams = setup.streams
        row_s = self.timings[0].batch_s if self.timings else 0
        rate = (
            watch.quickest_rate(engine, streams, rows, row_s)
            if self.on_cpu
            else watch.sustained_rate(engine, streams, rows)
        )
        self.timings.append(Timing(streams=streams, threads=setup.threads, rows=rows, rows_per_second=round(rate, 2)))
        return self.timings[-1]

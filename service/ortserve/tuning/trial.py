"""Checks and times one target.

Each runs in its own process: that gives a true figure for memory, and a crash costs one candidate.
"""

import sys
from contextlib import suppress
from functools import partial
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
from ortserve.errors import OrtserveError, OutOfMemoryError, RuntimeFailedError
from ortserve.graph.guards import holds
from ortserve.runtime.agreement import JUDGED
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.memory import release_unused_memory
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.accuracy import Accuracy
from ortserve.tuning.checking import Checker
from ortserve.tuning.fast_paths import FIXED_BATCHES, as_fed, small_buckets, suited_paths
from ortserve.tuning.plan import Candidate, SecondPass, Setup, Timing
from ortserve.tuning.second_pass import Judge
from ortserve.tuning.sizing import NEAR_TIE, best_for_texts, grown
from ortserve.tuning.timing import Stopwatch
from ortserve.tuning.verification import Verification, require_independent_streams

WINDOW_S = {False: 0.3, True: 0.7}  # for timing one setting, by whether the trial is thorough
_MOST_SECOND_PASSES = 0.5  # of rows. With more, FP32 alone is about as fast
# Streams suffer less than one thread pool from sharing cores with the web server, which a trial does not see.
_WORTH_FEWER_STREAMS = 1.15
_WORTH_ALL_CORES_S = 0.001  # a quicker row is done before other threads have woken
_LONGEST_TIMED = 256  # tokens. Every stream runs the texts at once, and attention is quadratic in time and memory
_TINY_S = 0.002  # for a full batch
_MOST_ROWS, _MOST_ACCELERATOR_ROWS = 256, 1024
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
    """Returns its candidate, and then the same with a second pass, if that is wanted."""
    asked = TrialRequest.model_validate(request)
    if asked.limit_s:
        end_after(asked.limit_s)
    candidates = [_Trial(asked).inherited(asked.like)] if asked.like else _Trial(asked).run()
    return [candidate.model_dump() for candidate in candidates]


class _Trial:
    def __init__(self, asked: TrialRequest) -> None:
        self._asked, self._graph = asked, as_fed(Bundle(asked.folder).graphs[asked.graph], asked.fast_paths)
        self._checker = Checker(self._graph, Cache(asked.cache_dir), asked.source, asked.accuracy)
        self._provider, self._on_cpu = provider_of(asked.target), asked.target.device_kind == "CPU"
        self._layouts = self._provider.layouts(asked.target, asked.thorough)
        self._row = self._graph.probes[0].inputs
        self._stopwatch = Stopwatch(self._row, WINDOW_S[asked.thorough])
        self._timings: list[Timing] = []

    def run(self) -> list[Candidate]:
        asked, graph, checker = self._asked, self._graph, self._checker
        setup, engine, verification, judge, _ = checker.with_best_quantization(checker.checked(self._first_setup()))
        candidate = Candidate(
            target=asked.target, fast_paths=asked.fast_paths, setup=setup, max_error=verification.max_error
        )
        if judge:
            self._grade(candidate, judge.accuracy)
        if not asked.fast_paths:
            candidate.suited_paths = suited_paths(graph, setup, verification.padding)
        candidate.batching, candidate.padding = verification.batching, verification.padding
        best = self._best_batch_size(engine, setup, verification)
        candidate.lone_ms = None if self._on_cpu else round(self._stopwatch.lone_ms(engine), 4)
        candidate.memory_mb = _memory_mb()
        if asked.fast_paths:
            require_independent_streams(engine, graph.probes, setup, best.rows)
        del engine
        second = self._wanted_second_pass(judge)
        if not candidate.rejected or (second and second.expected_share <= _MOST_SECOND_PASSES):
            best = self._best_layout(setup, best)
        self._settle(setup, best)
        candidate.rows_per_second, candidate.timings = best.rows_per_second, list(self._timings)
        candidates = [candidate]
        if judge and second:
            twice = setup.model_copy(update={"second_pass": second, "tiny": False})
            candidates.append(self._with_second_pass(candidate, twice, judge, best.rows))
        for each in candidates:
            each.busy = self._stopwatch.was_busy
        return candidates

    def inherited(self, candidate: Candidate) -> Candidate:
        """Keeps its timings. It is rejected if these weights call for another choice."""
        assert candidate.setup
        setup, _, verification, judge, _ = self._checker.checked(candidate.setup)
        candidate.max_error = verification.max_error
        if judge and setup.second_pass:
            setup.second_pass = judge.second_pass()
            self._grade(candidate, judge.accuracy_with(self._checker.open(setup.in_fp32())))
            candidate.rejected |= setup.second_pass.expected_share > _MOST_SECOND_PASSES
        elif judge:
            self._grade(candidate, judge.accuracy)
            second = self._wanted_second_pass(judge)
            candidate.rejected |= bool(second and second.expected_share <= _MOST_SECOND_PASSES)
        return candidate

    def _grade(self, candidate: Candidate, accuracy: Accuracy) -> None:
        shortfall = accuracy.shortfall(self._asked.accuracy)
        candidate.accuracy, candidate.rejected = accuracy, bool(shortfall)
        candidate.verdict = shortfall or candidate.verdict

    def _wanted_second_pass(self, judge: Judge | None) -> SecondPass | None:
        is_wanted = judge and self._asked.target.precision in JUDGED and judge.wants_second_pass
        return judge.second_pass() if judge and is_wanted else None

    def _with_second_pass(self, plain: Candidate, setup: Setup, judge: Judge, rows: int) -> Candidate:
        assert setup.second_pass
        candidate = plain.model_copy(update={"setup": setup, "accuracy": None, "rejected": True, "rows_per_second": 0})
        if (share := setup.second_pass.expected_share) > _MOST_SECOND_PASSES:
            candidate.verdict = f"to stay inside the accuracy budget, {share:.0%} of rows would run again in fp32"
            return candidate
        before_mb = _memory_mb()
        try:
            exact = self._checker.checked(setup.in_fp32()).engine
            accuracy = judge.accuracy_with(exact.for_stream())
            exact_rate = self._time(exact, setup, max(round(rows * share), 1)).rows_per_second
        except OrtserveError as error:
            candidate.verdict = str(error)
            return candidate
        self._grade(candidate, accuracy)
        candidate.memory_mb += _memory_mb() - before_mb
        candidate.rows_per_second = round(1 / (1 / plain.rows_per_second + share / exact_rate), 2)
        if not (candidate.rejected or plain.rejected):
            plain.outdone, plain.verdict = True, "inside the accuracy budget, but too narrowly for new inputs"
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

    def _best_batch_size(self, engine: Engine, setup: Setup, verification: Verification) -> Timing:
        """Sets the limits of `setup`."""
        asked, watch, most_rows = self._asked, self._stopwatch, self._most_rows(setup)
        if verification.padding and not setup.buckets:
            watch.padding = (
                _PADDING[self._provider.packs_tokens(asked.target)] if self._on_cpu else _ACCELERATOR_PADDING
            )
            spec, watch.most_rows = self._graph.spec, most_rows
            watch.texts = [text for text in self._graph.usual_texts if spec.length_of(text) <= _LONGEST_TIMED]
        time = partial(self._time, engine, setup)
        search = time, time(1), most_rows if verification.batching else 1, asked.thorough
        if self._on_cpu and watch.padding:
            best = best_for_texts(*search)
        else:
            best = max(timings := grown(*search), key=lambda each: each.rows_per_second)
            if not self._on_cpu:  # the smallest that is about as fast: a larger one only adds delay
                best = next(each for each in timings if each.rows_per_second >= best.rows_per_second * NEAR_TIE)
        # The budget is in tokens, so short texts make larger batches. A size from the config is not second-guessed.
        length = self._graph.spec.length_of(self._row)
        budget = (most_rows if asked.max_size and length == 1 else best.rows) * length
        setup.limits = Limits(most_rows, budget, max(watch.padding, _PADDING[False]))
        return best

    def _best_layout(self, setup: Setup, best: Timing) -> Timing:
        worth = _WORTH_FEWER_STREAMS if self._on_cpu else 1 / NEAR_TIE
        for streams, threads in self._layouts[1:]:
            if self._on_cpu and self._stopwatch.was_busy:  # CPU time does not show how long threads wait for each other
                break
            if streams == 1 and self._on_cpu and self._stopwatch.texts and not self._asked.thorough:
                continue  # a transformer's many small operators make one pool's threads wait for each other
            other = setup.model_copy(update={"streams": streams, "threads": threads})
            with suppress(OutOfMemoryError, RuntimeFailedError):  # more streams may not fit
                timing = self._time(self._checker.open(other), other, best.rows)
                is_comparable = not (self._on_cpu and self._stopwatch.was_busy)
                best = timing if is_comparable and timing.rows_per_second > best.rows_per_second * worth else best
        return best

    def _time(self, engine: Engine, setup: Setup, rows: int) -> Timing:
        watch, streams = self._stopwatch, setup.streams
        row_s = self._timings[0].streams / self._timings[0].rows_per_second if self._timings else 0
        rate = (
            watch.quickest_rate(engine, streams, rows, row_s)
            if self._on_cpu
            else watch.sustained_rate(engine, streams, rows)
        )
        self._timings.append(Timing(streams=streams, threads=setup.threads, rows=rows, rows_per_second=round(rate, 2)))
        return self._timings[-1]


def _memory_mb() -> int:
    release_unused_memory()
    return int(psutil.Process().memory_info().rss >> 20)

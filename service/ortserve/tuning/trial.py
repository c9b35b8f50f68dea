"""Turns one target into candidates: checked, judged and timed.

Each runs in its own process: that gives a true figure for memory, and a crash costs one candidate.
"""

from typing import Any

import psutil

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.child import Progress, end_after
from ortserve.errors import OrtserveError
from ortserve.runtime.agreement import JUDGED
from ortserve.runtime.memory import release_unused_memory
from ortserve.tuning.accuracy import Accuracy
from ortserve.tuning.checking import Checker
from ortserve.tuning.fast_paths import as_fed, suited_paths
from ortserve.tuning.plan import Candidate, SecondPass, Setup
from ortserve.tuning.search import Search
from ortserve.tuning.second_pass import AccuracyCheck
from ortserve.tuning.trial_request import TrialRequest
from ortserve.tuning.verification import require_independent_streams

WINDOW_S = {False: 0.3, True: 0.7}  # for timing one setting, by whether the trial is thorough


def trial(request: dict[str, Any], progress: Progress) -> Any:
    """Returns the target's candidate, followed by one with a second pass if that is wanted."""
    asked = TrialRequest.model_validate(request)
    if asked.limit_s:
        end_after(asked.limit_s)
    candidates = [_Trial(asked).inherited(asked.like)] if asked.like else _Trial(asked).run()
    return [candidate.model_dump() for candidate in candidates]


class _Trial:
    def __init__(self, asked: TrialRequest) -> None:
        self._asked = asked
        self._graph = as_fed(Bundle(asked.folder).graphs[asked.graph], asked.fast_paths)
        self._checker = Checker(self._graph, Cache(asked.cache_dir), asked.source, asked.accuracy)
        self._search = Search(asked, self._checker, WINDOW_S[asked.thorough])

    def run(self) -> list[Candidate]:
        asked = self._asked
        graph = self._graph
        checker = self._checker
        search = self._search
        checked = checker.with_best_quantization(checker.with_best_attention(search.first_setup()))
        setup, engine, verification, graded, _ = checked
        del checked
        candidate = Candidate(
            target=asked.target, fast_paths=asked.fast_paths, setup=setup, max_error=verification.max_error
        )
        candidate.attention = checker.attention(setup)
        if graded:
            self._grade(candidate, graded.accuracy)
        if not asked.fast_paths:
            candidate.suited_paths = suited_paths(graph, setup, verification.padding)
        candidate.batching = verification.batching
        candidate.padding = verification.padding
        best = search.best_batch_size(engine, setup, verification)
        candidate.lone_ms = None if search.on_cpu else round(search.stopwatch.lone_ms(engine), 4)
        candidate.memory_mb = _memory_mb()
        if asked.fast_paths:
            require_independent_streams(engine, graph.probes, setup, best.rows)
        del engine
        second = self._wanted_second_pass(graded)
        if not candidate.rejected or (second and second.is_worthwhile):
            best = search.best_layout(setup, best)
        search.settle(setup, best)
        candidate.rows_per_second = best.rows_per_second
        candidate.timings = list(search.timings)
        candidates = [candidate]
        if graded and second:
            twice = setup.model_copy(update={"second_pass": second, "tiny": False})
            candidates.append(self._with_second_pass(candidate, twice, graded, best.rows))
        for each in candidates:
            each.busy = search.stopwatch.was_busy
        return candidates

    def inherited(self, candidate: Candidate) -> Candidate:
        """Checks another bundle's winner, and keeps its timings. Rejects it if these weights need another setup."""
        assert candidate.setup
        setup, _, verification, graded, _ = self._checker.checked(candidate.setup)
        candidate.max_error = verification.max_error
        if graded and setup.second_pass:
            setup.second_pass = graded.second_pass()
            self._grade(candidate, graded.accuracy_with(self._checker.open(setup.in_fp32())))
            candidate.rejected |= not setup.second_pass.is_worthwhile
        elif graded:
            self._grade(candidate, graded.accuracy)
            second = self._wanted_second_pass(graded)
            candidate.rejected |= bool(second and second.is_worthwhile)
        return candidate

    def _grade(self, candidate: Candidate, accuracy: Accuracy) -> None:
        shortfall = accuracy.shortfall(self._asked.accuracy)
        candidate.accuracy = accuracy
        candidate.rejected = bool(shortfall)
        candidate.verdict = shortfall or candidate.verdict

    def _wanted_second_pass(self, graded: AccuracyCheck | None) -> SecondPass | None:
        is_wanted = graded and self._asked.target.precision in JUDGED and graded.wants_second_pass
        return graded.second_pass() if graded and is_wanted else None

    def _with_second_pass(self, plain: Candidate, setup: Setup, graded: AccuracyCheck, rows: int) -> Candidate:
        assert setup.second_pass
        candidate = plain.model_copy(update={"setup": setup, "accuracy": None, "rejected": True, "rows_per_second": 0})
        share = setup.second_pass.expected_share
        if not setup.second_pass.is_worthwhile:
            candidate.verdict = f"to stay inside the accuracy budget, {share:.0%} of rows would run again in fp32"
            return candidate
        before_mb = _memory_mb()
        try:
            exact = self._checker.checked(setup.in_fp32()).engine
            accuracy = graded.accuracy_with(exact.for_stream())
            exact_rate = self._search.time(exact, setup, max(round(rows * share), 1)).rows_per_second
        except OrtserveError as error:
            candidate.verdict = str(error)
            return candidate
        self._grade(candidate, accuracy)
        candidate.memory_mb += _memory_mb() - before_mb
        candidate.rows_per_second = round(1 / (1 / plain.rows_per_second + share / exact_rate), 2)
        if not (candidate.rejected or plain.rejected):
            plain.outdone = True
            plain.verdict = "inside the accuracy budget, but so narrowly that new inputs might miss it"
        return candidate


def _memory_mb() -> int:
    release_unused_memory()
    return int(psutil.Process().memory_info().rss >> 20)

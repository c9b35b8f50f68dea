"""Picks among targets by timing them, and remembers the result for this graph and machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import StoredGraph
from ortserve.bundle.identity import digest
from ortserve.child import WARNING, Children, Progress
from ortserve.config.model import ModelConfig
from ortserve.config.source import Source
from ortserve.errors import ConversionError, OrtserveError, StoppedError
from ortserve.runtime.agreement import JUDGED
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import provider_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.tuning.accuracy import missing_samples
from ortserve.tuning.fast_paths import improves
from ortserve.tuning.plan import Candidate, Plan
from ortserve.tuning.trial_request import TrialRequest
from ortserve.tuning.variants import machine_identity

PLANS = "plans"
_PLAN_FORMAT = 2  # raised when an older plan lacks something, such as a bound on memory, so that it is made again
_MOST_FAILURES = 3  # a candidate that has failed at this many starts is not tried again
_NEAR_TIE = 0.9  # trials this short are no more exact than that
_PATIENCE = 5  # the trial of a fast path may take this many times as long as the plain one
_LEAST_PATIENCE_S = 60
_LONG_TEXT = 2048  # tokens. Beyond that, one layer's scores take hundreds of MB
_SQUARE_MEMORY = "not tried: its memory would grow with the square of a text's length"


@dataclass
class Tuner:
    graph: StoredGraph
    targets: Sequence[Target]
    any_precision: bool
    config: ModelConfig
    cache: Cache
    source: Source | None  # only the torch provider needs it
    _interrupted: bool = False

    def remembered(self) -> Plan | None:
        return self.cache.read(PLANS, self.key, Plan)

    @staticmethod
    def has_failures_to_retry(plan: Plan) -> bool:
        return any(0 < candidate.failures < _MOST_FAILURES for candidate in plan.candidates)

    @property
    def architecture_key(self) -> str:
        """A key that stays the same when a model is only trained further, since its best plan does too."""
        manifest = self.graph.manifest
        sizes = [manifest.files.get(name) for name in (self.graph.file.name, f"{self.graph.file.name}.data")]
        return digest(
            self.graph.spec.inputs,
            self.graph.spec.guards,
            sizes if any(sizes) else manifest.graphs_version,
            self._constraints(),
        )

    def tune(
        self, children: Children, progress: Progress, thorough: bool, remember: bool, earlier: Plan | None = None
    ) -> Plan:
        """With an `earlier` plan, only the candidates that failed then, or were timed on a busy machine, are tried."""
        is_asked_for = thorough
        thorough = thorough or self.any_precision
        candidates = []
        for target in self.targets:
            before = [each for each in earlier.candidates if each.target == target] if earlier else []
            if before and not (before[0].failures or any(each.busy for each in before)):
                candidates += before
                continue
            if self._would_waste_memory(target, candidates):
                candidates.append(Candidate(target=target, rejected=True, verdict=_SQUARE_MEMORY))
                continue
            started = time.monotonic()
            plain = (tried := self._trial(target, children, progress, thorough))[0]
            if plain.failures and before and not before[0].failures:  # a doubtful timing is better than none
                candidates += before
                continue
            candidates += tried
            plain.failures += before[0].failures if before and plain.failures else 0
            if not plain.rejected:
                limit_s = _PATIENCE * (time.monotonic() - started) + _LEAST_PATIENCE_S
                trial = partial(self._trial, target, children, progress, thorough, limit_s=limit_s)
                candidates += _with_fast_paths(plain, trial)
        if not any(candidate.setup for candidate in candidates):  # perhaps a full disk cut a file short
            self.cache.drop_derived(self.graph.manifest.graphs_version)
        plan = choose(candidates)
        if is_asked_for and plan.is_provisional:
            remember &= not ((old := self.remembered()) and not old.is_provisional)
            kept = "" if remember else ", and the earlier result is kept"
            progress(f"{WARNING}the machine is busy with other work, so these timings are unreliable{kept}")
        if remember and not self._interrupted:
            self.cache.write(PLANS, self.key, plan)
        return plan

    def _would_waste_memory(self, target: Target, tried: Sequence[Candidate]) -> bool:
        """Trials time short texts, so they would not show what a long one costs with plain attention."""
        reads_long_texts = (self.graph.spec.max_length or 0) > _LONG_TEXT
        is_plain = target.device_kind == "CPU" and not provider_of(target).attention_kernels(target)
        has_better = any(each.attention and each.attention.are_all_linear and not each.rejected for each in tried)
        return reads_long_texts and is_plain and has_better

    def inherit(self, plan: Plan, children: Children, progress: Progress) -> Plan | None:
        """Checks the winner of `plan` on this bundle, and keeps its timings. None if it fails."""
        setup = plan.setup
        limit_s = _PATIENCE * _LEAST_PATIENCE_S if plan.setup.fast_paths else None
        (winner,) = self._trial(setup.target, children, progress, False, setup.fast_paths, plan.winner, limit_s)
        if winner.rejected or not winner.setup:
            return None
        candidates = [winner if each is plan.winner else each for each in plan.candidates]
        inherited = Plan(setup=winner.setup, candidates=candidates)
        self.cache.write(PLANS, self.key, inherited)
        return inherited

    def _constraints(self) -> object:
        config = self.config
        return self.targets, config.batching.max_size, config.buckets, config.tf32, config.accuracy

    @property
    def key(self) -> str:
        """The key of this graph's plan in the cache."""
        machine = list(map(machine_identity, self.targets))
        return digest(
            self.graph.manifest.graphs_version,
            self.graph.name,
            self._constraints(),
            machine,
            usable_cores(),
            _PLAN_FORMAT,
        )

    def _trial(
        self,
        target: Target,
        children: Children,
        progress: Progress,
        thorough: bool,
        paths: Sequence[FastPath] = (),
        like: Candidate | None = None,
        limit_s: float | None = None,
    ) -> list[Candidate]:
        failed = Candidate(target=target, fast_paths=list(paths), rejected=True)
        # FP16 that was asked for by name may rest on the probes alone.
        judged = target.precision in JUDGED or (target.precision == "fp16" and self.any_precision)
        if judged and (problem := missing_samples(self.graph, target.precision)):
            return [failed.model_copy(update={"verdict": problem})]
        progress(f"{'trying' if like else 'timing'} {failed}")
        request = TrialRequest(
            folder=self.graph.folder,
            graph=self.graph.name,
            target=target,
            thorough=thorough,
            max_size=self.config.batching.max_size,
            buckets=self.config.buckets,
            tf32=self.config.tf32,
            accuracy=self.config.accuracy,
            cache_dir=self.cache.root,
            source=self.source,
            like=like,
            fast_paths=list(paths),
            limit_s=limit_s,
        )
        try:
            arguments = {"request": request.model_dump(mode="json")}
            return list(
                map(Candidate.model_validate, children.call("ortserve.tuning.trial:trial", arguments, progress))
            )
        except OrtserveError as error:
            self._interrupted |= isinstance(error, StoppedError)
            is_verdict = type(error) is ConversionError  # one of our checks failed, and would fail again
            return [failed.model_copy(update={"verdict": str(error), "failures": 0 if is_verdict or paths else 1})]


def _with_fast_paths(plain: Candidate, trial: Callable[[list[FastPath]], list[Candidate]]) -> list[Candidate]:
    """Tries each fast path on top of the best candidate so far. Marks the losers, maybe `plain` too, as outdone."""
    best = plain
    tried = []
    for path in plain.suited_paths:
        tried.append(candidate := trial([*best.fast_paths, path])[0])
        if not candidate.rejected:
            best, loser = (candidate, best) if improves(candidate, best) else (best, candidate)
            loser.outdone = True
            loser.verdict = "slower" if best is candidate else f"no faster for its {path}"
    return tried


def choose(candidates: list[Candidate]) -> Plan:
    """The fastest wins. Of those nearly as fast, FP32 comes first, and then the one that needs the least memory."""
    working = [candidate for candidate in candidates if not (candidate.rejected or candidate.outdone)]
    if not working:
        raise ConversionError("; ".join(f"{candidate}: {candidate.verdict}" for candidate in candidates))
    fastest = max(working, key=lambda candidate: candidate.rows_per_second)
    close = [each for each in working if each.rows_per_second >= fastest.rows_per_second * _NEAR_TIE]
    winner = min(close, key=lambda candidate: (candidate.target.precision != "fp32", candidate.memory_mb))
    for candidate in working:
        drawback = "needs more memory" if candidate.target.precision == winner.target.precision else "is less exact"
        candidate.verdict = f"about as fast, but {drawback}" if candidate in close else "slower"
    winner.verdict = "chosen: the fastest" if winner is fastest else "chosen: about as fast, and smaller or more exact"
    assert winner.setup is not None
    return Plan(setup=winner.setup, candidates=candidates)

"""From a bundle to checked engines: finds each graph's plan, and opens it on each of the model's devices."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ortserve.batching.engine import Engine
from ortserve.batching.second_pass import SecondOpinion
from ortserve.errors import ConversionError, InvalidInputError, message_of
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.serving.graph_queue import CheckedEngine
from ortserve.serving.load_job import LoadJob
from ortserve.tuning.fast_paths import as_fed
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Candidate, Plan, Setup
from ortserve.tuning.second_pass import doubt_rule
from ortserve.tuning.tuner import Tuner
from ortserve.tuning.verification import Verification, verify

log = logging.getLogger(__name__)

_FAILURES = (ConversionError, InvalidInputError)  # of opening a graph, and of its first runs


@dataclass
class Planner:
    job: LoadJob
    take_turn: Callable[[], None]  # called before any timing
    more_backends: list[str]  # that share the queue with the one which is tuned
    dropped: dict[str, str] = field(default_factory=dict)  # by backend, why

    def engine(self, tuner: Tuner) -> CheckedEngine:
        checked = self._on_first_device(tuner)
        for backend in self.more_backends:
            try:
                checked = checked if backend in self.dropped else self._with_replica(checked, tuner, backend)
            except _FAILURES as error:
                self.dropped[backend] = str(error)
        return checked

    def _on_first_device(self, tuner: Tuner) -> CheckedEngine:
        job = self.job
        old = job.replaces.engines.get(tuner.graph.name) if job.replaces else None
        is_alike = old and old.architecture_key == tuner.architecture_key
        if old and is_alike and job.reopens:
            return self._checked(tuner, old.plan.without_fast_paths("its device failed while it was in use"))
        remembered = None if job.retune else tuner.remembered()
        if remembered and (job.while_serving or tuner.is_settled(remembered, self.take_turn)):
            try:
                return self._checked(tuner, remembered)
            except ConversionError as error:
                log.warning("the cached copy no longer works, so it is being made again: %s", error)
                tuner.cache.drop_derived(tuner.graph.manifest.version)
                remembered = None
        self.take_turn()
        plan = tuner.inherit(old.plan, job.children, job.progress) if old and is_alike else None
        plan = plan or tuner.tune(job.children, job.progress, job.retune, not job.while_serving, earlier=remembered)
        return self._checked(tuner, plan)

    def _checked(self, tuner: Tuner, plan: Plan) -> CheckedEngine:
        opened = self._opened_or_excused(tuner, plan.setup, plan.winner, is_tuned=True)
        if isinstance(opened, str):
            return self._checked(tuner, plan.without_fast_paths(opened))
        engine, verification = opened
        test_row = as_fed(tuner.graph, plan.setup.fast_paths).probes[0].inputs
        checked = CheckedEngine(engine, plan, verification, test_row, tuner.architecture_key)
        if not plan.setup.second_pass:
            return checked
        exact, its = self._opened(tuner, plan.setup.in_fp32(), is_tuned=True)
        if its.allows < verification.allows:
            verification = verification.model_copy(update=its.model_dump(include={"batching", "padding", "note"}))
        second = SecondOpinion(exact, doubt_rule(tuner.graph.manifest, plan.setup.second_pass.threshold))
        return replace(checked, verification=verification, second=second)

    def _with_replica(self, checked: CheckedEngine, tuner: Tuner, backend: str) -> CheckedEngine:
        """The devices take the same batches, so the checks of each must allow what the queue does."""
        setup = checked.plan.setup
        target: Target = replace(setup.target, backend=backend)
        opened = self._opened_or_excused(tuner, setup.model_copy(update={"target": target}), checked.plan.winner, False)
        if isinstance(opened, str):
            same_rows = [path for path in setup.fast_paths if path is FastPath.BYTES]
            changes = {"target": target, "fast_paths": same_rows, "limits": setup.limits}
            plain = checked.plan.without_fast_paths(opened).setup.model_copy(update=changes)
            opened = self._opened(tuner, plain, is_tuned=False)
        engine, its = opened
        strictest = min(checked.verification, its, key=lambda each: each.allows)
        return replace(checked, verification=strictest, replicas=(*checked.replicas, engine))

    def _opened_or_excused(
        self, tuner: Tuner, setup: Setup, tried: Candidate, is_tuned: bool
    ) -> tuple[Engine, Verification] | str:
        """For a setup with fast paths, any failure is only a reason to take the plain one."""
        if not setup.fast_paths:
            return self._opened(tuner, setup, is_tuned)
        try:
            engine, verification = self._opened(tuner, setup, is_tuned)
            if verification.allows >= (tried.batching, tried.padding):
                return engine, verification
            reason = str(verification.note)
            del engine
        except Exception as error:
            self.job.require_wanted()
            reason = message_of(error)
        gc.collect()  # the plain session may need the memory that those held
        return reason

    def _opened(self, tuner: Tuner, setup: Setup, is_tuned: bool) -> tuple[Engine, Verification]:
        self.job.progress(f"checking its answers with {setup.target}")
        graph = as_fed(tuner.graph, setup.fast_paths)
        engine = open_engine(graph, setup, tuner.cache, tuner.source)
        verification = verify(engine, graph.probes, setup, skip_long=is_tuned)
        verification.compared_with = graph.manifest.compared_with
        return engine, verification

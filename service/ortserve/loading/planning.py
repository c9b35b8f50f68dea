"""From a bundle to checked engines: finds each graph's plan, and opens it on each of the model's devices."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ortserve.batching.engine import Engine
from ortserve.batching.second_pass import SecondOpinion
from ortserve.errors import ConversionError, InvalidInputError, message_of
from ortserve.executor.checked import CheckedEngine, CheckedPlan
from ortserve.loading.load import Load, Purpose
from ortserve.runtime import contention
from ortserve.runtime.providers.base import FastPath, Target
from ortserve.runtime.session import Execution
from ortserve.tuning.fast_paths import as_fed
from ortserve.tuning.opening import open_engine
from ortserve.tuning.plan import Candidate, Plan, Setup
from ortserve.tuning.second_pass import doubt_rule
from ortserve.tuning.tuner import Tuner
from ortserve.tuning.verification import Verification, verify

log = logging.getLogger(__name__)

_FAILURES = (ConversionError, InvalidInputError)  # of opening a graph, and of its first runs
_IDLE_WITHIN_S = 3


@dataclass
class Planner:
    load: Load
    before_timing: Callable[[], None]
    more_backends: list[str]  # that share the queue with the one which is tuned
    dropped: dict[str, str] = field(default_factory=dict)  # by backend, why

    def engine(self, tuner: Tuner) -> CheckedEngine:
        opened = self._on_first_device(tuner)
        for backend in self.more_backends:
            try:
                opened = opened if backend in self.dropped else self._with_replica(opened, tuner, backend)
            except _FAILURES as error:
                self.dropped[backend] = str(error)
        return opened

    def plan(self, tuner: Tuner, by_architecture: dict[str, Plan]) -> Plan:
        """Without opening anything. Of many variants of one model, only the first is timed."""
        load = self.load
        if not (plan := tuner.remembered()):
            self.before_timing()
            like = by_architecture.get(tuner.architecture_key)
            plan = like and tuner.inherit(like, load.children, load.progress)
            plan = plan or tuner.tune(load.children, load.progress, thorough=False, remember=True)
        by_architecture.setdefault(tuner.architecture_key, plan)
        return plan

    def _on_first_device(self, tuner: Tuner) -> CheckedEngine:
        load = self.load
        old = load.replaces.executor.plans.get(tuner.graph.name) if load.replaces else None
        like = old.plan if old and old.architecture_key == tuner.architecture_key else None
        if like and load.purpose is Purpose.REOPEN:
            return self._checked(tuner, like.without_fast_paths("its device failed while it was in use"))
        if load.purpose is Purpose.RETIME:  # whoever takes this plan into use has it remembered
            self.before_timing()
            return self._checked(tuner, tuner.tune(load.children, load.progress, False, remember=False, earlier=like))
        is_thorough = load.purpose is Purpose.TUNE
        remembered = None if is_thorough else tuner.remembered()
        if remembered and not self._deserves_another_try(remembered):
            try:
                return self._checked(tuner, remembered)
            except ConversionError as error:
                log.warning("the cached copy no longer works, so it is being made again: %s", error)
                tuner.cache.drop_derived(tuner.graph.manifest.graphs_version)
                remembered = None
        self.before_timing()
        plan = like and tuner.inherit(like, load.children, load.progress)
        plan = plan or tuner.tune(load.children, load.progress, is_thorough, remember=True, earlier=remembered)
        return self._checked(tuner, plan)

    def _deserves_another_try(self, plan: Plan) -> bool:
        if self.load.is_while_serving:
            return False
        # On a machine that is always busy, timing again would slow every start and give nothing better.
        is_last_chance = self.load.purpose is Purpose.ALONE and plan.is_provisional
        return Tuner.has_failures_to_retry(plan) or (is_last_chance and contention.becomes_idle(_IDLE_WITHIN_S))

    def _checked(self, tuner: Tuner, plan: Plan) -> CheckedEngine:
        opened = self._opened_or_excused(tuner, plan.setup, plan.winner, is_tuned=True)
        if isinstance(opened, str):
            return self._checked(tuner, plan.without_fast_paths(opened))
        engine, verification = opened
        second = None
        if plan.setup.second_pass:
            exact, its = self._opened(tuner, plan.setup.in_fp32(), is_tuned=True)
            if its.allows < verification.allows:
                verification = verification.model_copy(update=its.model_dump(include={"batching", "padding", "note"}))
            second = SecondOpinion(exact, doubt_rule(tuner.graph.manifest, plan.setup.second_pass.threshold))
        test_row = as_fed(tuner.graph, plan.setup.fast_paths).probes[0].inputs
        checked = CheckedPlan(plan, verification, test_row, _execution_of(engine), tuner.key, tuner.architecture_key)
        return CheckedEngine(checked, engine, second=second)

    def _with_replica(self, others: CheckedEngine, tuner: Tuner, backend: str) -> CheckedEngine:
        """The devices take the same batches, so the checks of each must allow what the queue does."""
        checked = others.checked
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
        checked = replace(checked, verification=strictest, executions={**checked.executions, **_execution_of(engine)})
        return replace(others, checked=checked, replicas=(*others.replicas, engine))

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
            self.load.require_wanted()
            reason = message_of(error)
        gc.collect()  # the plain session may need the memory that those held
        return reason

    def _opened(self, tuner: Tuner, setup: Setup, is_tuned: bool) -> tuple[Engine, Verification]:
        self.load.progress(f"checking its answers with {setup.target}")
        graph = as_fed(tuner.graph, setup.fast_paths)
        with self.load.meter.measuring(setup.target):
            engine = open_engine(graph, setup, tuner.cache, tuner.source)
            verification = verify(engine, graph.probes, setup, skip_long=is_tuned)
        verification.compared_with = graph.manifest.compared_with
        return engine, verification


def _execution_of(engine: Engine) -> dict[str, Execution]:
    return {engine.runner.target.backend: engine.runner.execution}

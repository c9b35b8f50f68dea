"""A graph that is loaded on its devices, and has passed its checks there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ortserve.batching.engine import Engine
from ortserve.batching.queue import Limits
from ortserve.batching.second_pass import SecondOpinion, TwoPassEngine
from ortserve.runtime.session import Execution, Tensors
from ortserve.tuning.plan import Plan
from ortserve.tuning.verification import Verification


@dataclass(frozen=True)
class CheckedPlan:
    """How a checked graph runs. This is plain data, so that it can be sent to worker processes."""

    plan: Plan
    verification: Verification
    test_row: Tensors  # a typical row that is known to work
    executions: Mapping[str, Execution]  # by backend; the one that was tuned is first
    cache_key: str = ""  # of the plan
    architecture_key: str = ""  # see `Tuner.architecture_key`

    @property
    def limits(self) -> Limits:
        return self.plan.setup.limits if self.verification.batching else Limits(1, 1)


@dataclass(frozen=True)
class CheckedEngine:
    checked: CheckedPlan
    engine: Engine
    replicas: tuple[Engine, ...] = ()  # on the model's other devices
    second: SecondOpinion | None = None  # only on a CPU, which has no replicas

    def engines(self, observe_second_pass: Callable[[int, int], None]) -> list[Engine]:
        """Returns one engine for each device."""
        first = TwoPassEngine(self.engine, self.second, observe_second_pass) if self.second else self.engine
        return [first, *self.replicas]

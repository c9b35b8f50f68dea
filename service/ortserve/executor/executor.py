"""One bundle on its devices."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ortserve.executor.checked import CheckedPlan
from ortserve.executor.devices import DeviceWatch
from ortserve.executor.queue import Queue
from ortserve.executor.running_ratio import RunningRatio
from ortserve.runtime.providers.base import FastPath
from ortserve.runtime.session import Execution

_OF_A_CHAIN = Execution("python", "CPU", "", {}, 0)


@dataclass(frozen=True, eq=False)
class Executor:
    """The queues of a bundle's graphs. In a worker they forward to the main process, and a chain has none."""

    queues: Mapping[str, Queue]  # by graph
    plans: Mapping[str, CheckedPlan]
    devices: DeviceWatch
    second_pass_share: RunningRatio  # of recent rows

    @property
    def main(self) -> CheckedPlan:
        """The plan of the bundle's first graph. Any other graphs run on the same target."""
        return next(iter(self.plans.values()))

    @property
    def main_queue(self) -> Queue:
        return next(iter(self.queues.values()))

    @property
    def execution(self) -> Execution:
        """What runs the model. The result's `backend` lists every device that is in use."""
        if not self.plans:
            return _OF_A_CHAIN
        executions = self.main.executions
        working = [executions[each] for each in executions if each not in self.devices.dropped]
        working = working or list(executions.values())
        return replace(working[0], backend=",".join(each.backend for each in working))

    @property
    def takes_bytes(self) -> bool:
        """Whether its graph normalises an image itself."""
        return any(FastPath.BYTES in each.plan.setup.fast_paths for each in self.plans.values())

    @property
    def is_provisional(self) -> bool:
        """Whether it was timed while the machine was busy."""
        return any(each.plan.is_provisional for each in self.plans.values())

    @property
    def queued_rows(self) -> int:
        return sum(queue.depth for queue in self.queues.values())

    @property
    def idle_seconds(self) -> float:
        if any(queue.work for queue in self.queues.values()):
            return 0
        return time.monotonic() - max((queue.last_used for queue in self.queues.values()), default=0)

    def fault(self, stuck_s: float) -> str | None:
        faults = (queue.fault(stuck_s) for queue in self.queues.values())
        return self.devices.failure or next(filter(None, faults), None)

    def close(self, timeout_s: float | None) -> bool:
        """Returns whether its threads ended in time."""
        ended = [queue.close(timeout_s) for queue in self.queues.values()]
        return all(ended)

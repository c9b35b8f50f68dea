"""Holds a supervisor for each model, and publishes their states as one snapshot."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.loading.loader import Loader
from ortserve.models.demand import Turns
from ortserve.models.memory import ModelMemory
from ortserve.models.routes import ModelState, Routes
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.models.supervisor import CLOSE_S, Supervisor, Surroundings, Workers
from ortserve.pipeline.threads import in_own_thread
from ortserve.runtime.memory import resident_memory
from ortserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Registry:
    """Any thread may read `routes`. The rest is for the event loop."""

    def __init__(
        self,
        entries: Sequence[ModelEntry],
        loader: Loader,
        metrics: Metrics,
        settings: Settings,
        workers: Workers | None = None,
        measure: Callable[[], int] = resident_memory,
        off_loop: Callable[..., "asyncio.Future[Any]"] = in_own_thread,
    ) -> None:
        """For `measure`, see `ModelMemory`."""
        states = {}
        for entry in entries:
            is_on_demand = entry.config.loads_on_demand(settings.load)
            states[entry.name] = ModelState(entry, is_starting=not is_on_demand, is_on_demand=is_on_demand)
        spare = SpareCapacity(lambda: [each.executor for each in self.routes.all_versions()])
        self.routes = Routes(states, may_be_empty=settings.allow_control)
        self.requested: dict[str, bool] = {}  # whether the latest request about a model was to load it
        self._supervisors: dict[str, Supervisor] = {}
        self.memory = ModelMemory(settings, self._supervisors, measure)
        self._around = Surroundings(
            loader,
            metrics,
            spare,
            lambda: self.routes,
            self._note_state,
            off_loop,
            self.memory,
            Turns(),
            settings.load,
            workers,
        )
        self._supervisors.update({name: Supervisor(state, self._around) for name, state in states.items()})
        self._removals: set[asyncio.Task[None]] = set()
        self._has_stuck_threads = False
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._publish()
        for model in sorted(self.routes.default_first(), key=lambda model: model.is_on_demand):
            self._supervisors[model.entry.name].apply(None)

    def apply(self, name: str, read: Callable[[], ModelEntry]) -> None:
        """Adds or replaces a model."""
        if name not in self._supervisors:
            self._supervisors[name] = Supervisor(ModelState(ModelEntry.unread(name)), self._around)
        supervisor = self._supervisors[name]
        log.info("%s: %s", name, "reloading" if supervisor.state.main else "loading")
        supervisor.apply(read)

    def remove(self, name: str) -> None:
        """Its requests in progress are still answered."""
        if supervisor := self._supervisors.pop(name, None):
            self._publish(models={other: each for other, each in self.routes.models.items() if other != name})
            supervisor.unload()
            removal = asyncio.create_task(self._forget(name, supervisor))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    def hold(self, model: str) -> None:
        self.memory.hold(model)

    def release(self, model: str) -> None:
        self.memory.release(model)

    def want(self, model: str) -> None:
        if supervisor := self._supervisors.get(model):
            self._around.metrics.cold_requests.labels(model).inc()
            supervisor.want()

    def start_draining(self) -> None:
        self._publish(is_draining=True)

    def note_worker_fault(self, fault: str | None) -> None:
        if fault != self.routes.worker_fault:
            self._publish(worker_fault=fault)

    async def until(self, holds: Callable[[Routes], object]) -> None:
        while not holds(self.routes):
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> bool:
        """Returns whether every thread that runs a model or a user's code has ended."""
        self.start_draining()
        for name in list(self._supervisors):
            self.remove(name)
        have_loads_ended = await self._around.off_loop(self._around.loader.close)
        if self._removals:
            await asyncio.wait(self._removals, timeout=3 * CLOSE_S)
        return have_loads_ended and not (self._removals or self._has_stuck_threads)

    async def _forget(self, name: str, supervisor: Supervisor) -> None:
        await supervisor.until_closed()
        self._has_stuck_threads |= supervisor.has_stuck_threads
        if name not in self._supervisors:
            self._around.metrics.forget(name)
        if not self.routes.is_draining:
            log.info("%s: removed", name)

    def _note_state(self, state: ModelState) -> None:
        self._publish(models={**self.routes.models, state.entry.name: state})

    def _publish(self, **changes: Any) -> None:
        self.routes = replace(self.routes, **changes)
        self._changed.set()
        self.memory.note_change()
        if self._around.workers:
            self._around.workers.publish(self.routes)

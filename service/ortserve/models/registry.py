"""Holds a supervisor for each model, and publishes their states as one snapshot."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import NoRoomError, NotReadyError
from ortserve.loading.loader import Loader
from ortserve.models.background import BackgroundTasks
from ortserve.models.conversion_queue import ConversionQueue
from ortserve.models.memory import ModelMemory
from ortserve.models.open_versions import CLOSE_S
from ortserve.models.routes import ModelState, Routes
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.models.supervisor import Supervisor
from ortserve.models.surroundings import Surroundings, Workers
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
            ConversionQueue(),
            settings.load,
            workers,
        )
        self._supervisors.update({name: Supervisor(state, self._around) for name, state in states.items()})
        self._removals = BackgroundTasks()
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
            self._removals.start(self._forget(name, supervisor))

    def hold(self, model: str) -> None:
        self.memory.hold(model)

    def release(self, model: str) -> None:
        self.memory.release(model)

    @asynccontextmanager
    async def loaded(self, models: Sequence[str], needed_by: str) -> AsyncIterator[None]:
        """See `Demand`."""
        with ExitStack() as holds:
            async with self.memory.loading_together(models) if len(models) > 1 else nullcontext():
                self._require_room_for(models, needed_by)
                for name in models:
                    self.hold(name)
                    holds.callback(self.release, name)
                    await self._load_on_demand(name)
                    self._require_room_for(models, needed_by)  # again, now that this one's size has been measured
            yield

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
        if self._removals.running:
            await asyncio.wait(self._removals.running, timeout=3 * CLOSE_S)
        return have_loads_ended and not (self._removals.running or self._has_stuck_threads)

    async def _load_on_demand(self, name: str) -> None:
        if not (name in self.routes.models and self.routes.models[name].is_loadable):
            return
        earlier_setback = self.routes.models[name].setback

        def has_outcome(routes: Routes) -> object:
            now = routes.models.get(name)
            return not now or now.traffic or not now.is_on_demand or now.setback not in (None, earlier_setback)

        self._around.metrics.cold_requests.labels(name).inc()
        self._supervisors[name].want()
        await self.until(has_outcome)

    def _require_room_for(self, members: Sequence[str], chain: str) -> None:
        if len(members) == 1:  # its own load checks that
            return
        sizes = Counter[str]()
        for model in filter(None, map(self.routes.models.get, members)):
            sizes.update(model.main.sizes if model.main else model.summary.least_sizes if model.summary else {})
        try:
            self.memory.require_possible(chain, sizes)
        except NoRoomError as error:
            raise NotReadyError(f"the chain {chain!r} cannot have all its models loaded: {error}") from None

    async def _forget(self, name: str, supervisor: Supervisor) -> None:
        if not await supervisor.until_closed():
            self._has_stuck_threads = True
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

"""Holds a supervisor for each model, and publishes their states as one snapshot."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ortserve.config.discovery import ModelEntry
from ortserve.loading.loader import Loader
from ortserve.models.routes import ModelState, Routes
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.models.supervisor import CLOSE_S, Supervisor, Surroundings, Workers
from ortserve.pipeline.threads import in_own_thread
from ortserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Registry:
    """Any thread may read `routes`. The rest is for the event loop."""

    def __init__(
        self,
        entries: Sequence[ModelEntry],
        loader: Loader,
        metrics: Metrics,
        workers: Workers | None = None,
        may_be_empty: bool = False,
        off_loop: Callable[..., "asyncio.Future[Any]"] = in_own_thread,
    ) -> None:
        states = {entry.name: ModelState(entry, is_starting=True) for entry in entries}
        spare = SpareCapacity(lambda: [each.executor for each in self.routes.all_versions()])
        self.routes = Routes(states, may_be_empty=may_be_empty)
        self.requested: dict[str, bool] = {}  # whether the latest request about a model was to load it
        self._around = Surroundings(loader, metrics, spare, lambda: self.routes, self._note_state, off_loop, workers)
        self._supervisors = {name: Supervisor(state, self._around) for name, state in states.items()}
        self._removals: set[asyncio.Task[None]] = set()
        self._has_stuck_threads = False
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._publish()
        for model in self.routes.default_first():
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
        if self._around.workers:
            self._around.workers.publish(self.routes)

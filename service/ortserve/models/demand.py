"""How a request has on-demand models loaded, and keeps them loaded."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from ortserve.errors import DeadlineError
from ortserve.models.routes import Routes
from ortserve.pipeline.deadline import within


class Demand(Protocol):
    """The registry, or a worker's link to it. Use it from the event loop."""

    def hold(self, model: str) -> None:
        """The model is not unloaded until `release`."""

    def release(self, model: str) -> None: ...

    def loaded(self, models: Sequence[str], needed_by: str) -> AbstractAsyncContextManager[None]:
        """Its block starts once each model is loaded or has failed to load, and holds them all.

        `needed_by` is the model that was asked for. Raises `NotReadyError` if that chain's models cannot fit together.
        """


class Holds:
    """The on-demand models that one request keeps loaded, and the time that it has spent waiting for them."""

    def __init__(self, demand: Demand, routes: Callable[[], Routes]) -> None:
        self.waited_ms = 0.0
        self._demand = demand
        self._routes = routes
        self._held: set[str] = set()

    def unloaded_among(self, models: Sequence[str]) -> list[str]:
        states = self._routes().models
        return [name for name in models if name in states and states[name].is_loadable]

    async def add(self, models: Sequence[str], needed_by: str, limit_ms: float) -> None:
        """It also returns if a load fails, which choosing a version then reports."""
        if not (unloaded := self.unloaded_among(models)):
            self._hold(models)
            return
        left_ms = self.time_left(limit_ms)
        started = time.monotonic()
        try:
            await within(left_ms, self._load(models, needed_by))
        except DeadlineError:
            name = (self.unloaded_among(models) or unloaded)[0]
            now = self._routes().models.get(name)
            cause = "is still loading, or waits for memory" if now and now.prepared else "is still being converted"
            raise DeadlineError(f"no answer within timeout_ms ({limit_ms:g}): the model {name!r} {cause}") from None
        self.waited_ms += (time.monotonic() - started) * 1000

    def time_left(self, limit_ms: float) -> float:
        if limit_ms <= self.waited_ms:
            raise DeadlineError(f"no answer within timeout_ms ({limit_ms:g}): loading its model took longer")
        return limit_ms - self.waited_ms

    def release(self) -> None:
        while self._held:
            self._demand.release(self._held.pop())

    async def _load(self, models: Sequence[str], needed_by: str) -> None:
        async with self._demand.loaded(models, needed_by):
            self._hold(models)

    def _hold(self, models: Sequence[str]) -> None:
        for name in set(models) - self._held:
            self._held.add(name)
            self._demand.hold(name)

"""What all the supervisors of a server share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ortserve.config.model import WhenLoaded
from ortserve.loading.loader import Loader
from ortserve.loading.version import Version
from ortserve.models.conversion_queue import ConversionQueue
from ortserve.models.memory import ModelMemory
from ortserve.models.routes import ModelState, Routes
from ortserve.models.spare_capacity import SpareCapacity
from ortserve.telemetry.metrics import Metrics


class Workers(Protocol):
    """Other processes that answer for the same models; see ortserve.workers."""

    async def open(self, version: Version) -> None:
        """Returns once they can all answer for it. Follow it with `close`, even if it raises."""

    async def close(self, version: Version) -> None:
        """Returns once none of them uses it."""

    def publish(self, routes: Routes) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    loader: Loader
    metrics: Metrics
    spare: SpareCapacity
    routes: Callable[[], Routes]
    publish: Callable[[ModelState], None]
    off_loop: Callable[..., "asyncio.Future[Any]"]  # calls a function with these arguments in a thread
    memory: ModelMemory
    conversions: ConversionQueue
    when_loaded: WhenLoaded | None  # for a model whose config does not say
    workers: Workers | None = None

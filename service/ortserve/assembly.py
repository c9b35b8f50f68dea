"""Puts a server's parts together, for `ortserve serve` and for `ortserve.Server`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from ortserve.callers import ByKey, Callers, KeysFile
from ortserve.child import Children
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import quoted
from ortserve.loading.loader import Loader
from ortserve.models.control import Control
from ortserve.models.gauges import Gauges
from ortserve.models.registry import Registry
from ortserve.models.routes import Routes
from ortserve.models.watcher import Watcher
from ortserve.pipeline.memory import MemoryBudget
from ortserve.runtime.memory import resident_memory
from ortserve.runtime.ort import onnxruntime
from ortserve.service import Service
from ortserve.storage.downloads import Downloads
from ortserve.telemetry.metrics import Metrics
from ortserve.telemetry.metrics_port import serving_metrics
from ortserve.telemetry.tracing import open_tracer
from ortserve.telemetry.warning_log import WarningLog
from ortserve.workers.count import worker_count
from ortserve.workers.publisher import Publisher
from ortserve.workers.shared_totals import SharedTotals

log = logging.getLogger(__name__)


class Assembly:
    """All of a server but its transports. Making one reads the configs, and may download them. It runs once."""

    def __init__(
        self, selection: Selection, settings: Settings, children: Callable[[], Children] | None = None
    ) -> None:
        self._warnings = WarningLog()
        self.has_stuck_threads = False
        with self._warnings.collecting():
            downloads = Downloads(settings)
            may_change = settings.watch or settings.allow_control
            local = downloads.fetch_selection(selection, may_lack=may_change)
            self._watcher = Watcher(selection, downloads) if settings.watch else None
            entries = local.entries(may_be_empty=may_change)
            tracer = open_tracer()
        onnxruntime()  # with no wheel, or two, say so once and not for each model
        workers = worker_count(settings, [each for entry in entries for each in entry.versions().values()], downloads)
        self.publisher = Publisher(settings, SharedTotals.create(workers)) if workers > 1 else None
        memory = MemoryBudget(settings.max_queue_bytes, self.publisher.totals.memory() if self.publisher else None)
        metrics = Metrics()
        loader = Loader(settings, metrics, children, downloads)
        self.registry = Registry(
            entries,
            loader,
            metrics,
            settings,
            self.publisher,
            lambda: resident_memory() - sum(memory.by_model.copy().values()),
        )
        self._callers = Callers(settings)
        with self._warnings.collecting():
            self._keys = keys = KeysFile(settings.keys_file, self._apply_keys) if settings.keys_file else None
        gauges = Gauges(
            self._routes,
            memory,
            self.registry.memory,
            metrics,
            lambda: len(downloads.failing) * settings.watch,
            lambda: bool(keys and keys.is_broken),
        )
        metrics.collectors.register(gauges)
        control = Control(selection, self.registry, downloads) if settings.allow_control else None
        self.service = Service(
            settings,
            self._routes,
            self.registry,
            self._callers,
            memory,
            metrics,
            tracer,
            control,
            self._warnings,
            self.registry.memory,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The models load in the background."""
        settings = self.service.settings
        async with AsyncExitStack() as started:
            started.enter_context(self._warnings.collecting())
            if settings.metrics_port is not None:
                await started.enter_async_context(
                    serving_metrics(self.service.metrics, settings.host, settings.metrics_port)
                )
            self.registry.start()
            watching = [
                asyncio.create_task(self.registry.memory.watch()),
                *([asyncio.create_task(self._watcher.watch(self.registry, settings))] if self._watcher else []),
                *([asyncio.create_task(self._keys.watch())] if self._keys else []),
            ]
            try:
                yield
            finally:
                for task in watching:
                    task.cancel()
                self.has_stuck_threads = not await self.registry.close()
                if self.service.tracer:
                    await asyncio.to_thread(self.service.tracer.close)

    async def until_started(self) -> None:
        """Until each model of the start serves or has failed, or one has failed that the server needs."""
        await self.registry.until(lambda routes: routes.has_started or routes.fatal_error)

    def _apply_keys(self, callers: ByKey) -> None:
        self._callers.from_file = callers
        routes = self.registry.routes
        for caller in callers.values():
            for name in sorted((caller.models or set()) - routes.seen_by(caller.models).models.keys()):
                if not (model := routes.models.get(name)):
                    log.warning("%s may use the model %s, which is not served now", caller.name, quoted(name))
                else:
                    members = ", ".join(model.entry.config.members)
                    log.warning("%s cannot use the chain %s unless it may use all of %s", caller.name, name, members)
        if self.publisher:
            self.publisher.callers = callers

    def _routes(self) -> Routes:
        return self.registry.routes

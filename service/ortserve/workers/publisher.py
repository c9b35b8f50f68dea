"""Keeps every worker's versions and routes in step with the server's."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from ortserve.callers import ByKey
from ortserve.config.server import Settings
from ortserve.errors import SourceError
from ortserve.loading.version import Version
from ortserve.models.routes import ModelState, Routes
from ortserve.pipeline.threads import in_own_thread
from ortserve.workers.messages import PublishedRoutes, VersionSpec, cost_of
from ortserve.workers.remote_shadow import RemoteShadow
from ortserve.workers.shared_totals import MOST_VERSIONS, SharedTotals
from ortserve.workers.worker_link import WorkerLink

log = logging.getLogger(__name__)

_MOST_DEATHS = 3  # of each worker, while they open one version
_GRAPH_FILES = (".onnx", ".data", ".npz")


class Publisher:
    """Use it from the event loop."""

    def __init__(self, settings: Settings, totals: SharedTotals) -> None:
        self.totals = totals
        self.links: dict[int, WorkerLink] = {}  # by column
        self._settings = settings
        self.callers: ByKey = {}
        self._routes = Routes()
        self._states: Mapping[str, ModelState] = {}  # as of the latest sync
        self._published: PublishedRoutes = {}
        self._specs: dict[Version, VersionSpec] = {}  # of those that the workers are to have open
        self._free_slots = list(range(MOST_VERSIONS))[::-1]
        self._deaths = 0
        self._is_sync_due = False
        self._changed = asyncio.Event()

    async def open(self, version: Version) -> None:
        if version.manifest.hooks and self._settings.workers == "auto":
            log.warning("%s: each worker has its own copy of hooks.py; `--workers 1` keeps one", version.id.model)
        code = version.task.own_code
        own_folder = code.folder if code and code.folder != version.built.bundle.folder else None
        files = await in_own_thread(_task_files, version, version.manifest.own_files if own_folder else ())
        if not self._free_slots:
            raise SourceError(f"a server with workers holds at most {MOST_VERSIONS} models")
        executor = version.executor
        queues = {graph: (each.sizes, each.streams, cost_of(each)) for graph, each in executor.queues.items()}
        self._specs[version] = VersionSpec(
            self._free_slots.pop(),
            version.entry,
            version.built,
            files,
            own_folder,
            version.task.sends_bytes,
            executor.plans,
            queues,
        )
        self.sync()
        most_deaths = self._deaths + _MOST_DEATHS * self.totals.workers
        limit_s = self._settings.load_seconds
        try:
            async with asyncio.timeout(limit_s):
                await self._until(lambda: self._is_open_in_all(version, most_deaths))
        except TimeoutError:
            raise SourceError(f"a worker took longer than load_seconds ({limit_s:g}) to load it") from None

    async def close(self, version: Version) -> None:
        if spec := self._specs.pop(version, None):
            self.sync()
            await self._until(lambda: not any(version.serial in link.held for link in self.links.values()))
            self._free_slots.append(spec.slot)

    def publish(self, routes: Routes) -> None:
        self._routes = routes
        if not self._is_sync_due:
            self._is_sync_due = True
            asyncio.get_running_loop().call_soon(self.sync)

    def sync(self) -> None:
        self._is_sync_due = False
        self._changed.set()
        published = self._up_to_date()
        versions = self._routes.all_versions()
        for link in self.links.values():
            link.tell_callers(self.callers)
            for version, spec in self._specs.items():
                link.open(version, spec)
            # Only a worker that has just started can lack one.
            has_all = all(link.opened.get(each.serial, "") is None for each in versions)
            if has_all:
                link.tell(published)
            if has_all or link.routes is None:
                link.close_all_but(self._specs)

    def forget(self, column: int) -> None:
        """For a worker that has ended."""
        self.links.pop(column).close()
        self.totals.clear(column)
        self._deaths += 1
        self._changed.set()

    def problem_of(self, link: WorkerLink) -> str | None:
        """Why a worker cannot answer for a model that is being served."""
        return next(filter(None, (link.opened.get(each.serial) for each in self._routes.all_versions())), None)

    def _up_to_date(self) -> PublishedRoutes:
        """Whatever has not changed stays the same object, so that only the rest is sent."""
        models, before = self._routes.models, self._published
        fresh = {name: _published(x) for name, x in models.items() if x.shadows or x is not self._states.get(name)}
        changed = {name: each for name, each in fresh.items() if each != before.get(name)}
        self._states = models
        if changed or len(models) != len(before):
            self._published = {name: changed.get(name) or before[name] for name in models}
        return self._published

    def _is_open_in_all(self, version: Version, most_deaths: int) -> bool:
        outcomes = [link.opened.get(version.serial, "") for link in self.links.values()]
        if problem := next(filter(None, outcomes), None):
            raise SourceError(f"a worker cannot load it: {problem}")
        if self._deaths >= most_deaths:
            raise SourceError("the workers keep ending while they load it")
        return bool(outcomes) and "" not in outcomes

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()


def _published(model: ModelState) -> tuple[ModelState, dict[str, int], list[RemoteShadow]]:
    plain = replace(model, stage=None, versions={}, shadows=(), comparisons={}, rollout=None)
    serials = {name: version.serial for name, version in model.versions.items()}
    return plain, serials, [RemoteShadow(x.number, x.share, x.follows, x.has_room) for x in model.shadows]


def _task_files(version: Version, left_out: Collection[str]) -> dict[str, bytes]:
    names = [name for name in version.manifest.files if not name.endswith(_GRAPH_FILES) and name not in left_out]
    return {name: (version.built.bundle.folder / name).read_bytes() for name in names}

"""Loads one model's versions, and closes each exactly once: when it is replaced, or if it never gets to serve."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ortserve.loading.load import Load, Purpose
from ortserve.loading.version import Version
from ortserve.models.background import BackgroundTasks
from ortserve.models.memory import Claim
from ortserve.models.surroundings import Surroundings
from ortserve.runtime.memory import release_unused_memory

log = logging.getLogger(__name__)

CLOSE_S = 5  # by then no request is left, so only a stuck thread takes longer


class OpenVersions:
    """It owns each version's memory claim and its copies in workers. Use it from the event loop."""

    def __init__(self, model: str, around: Surroundings, tasks: BackgroundTasks) -> None:
        self.has_stuck_threads = False
        self._model = model
        self._around = around
        self._tasks = tasks
        self._claims: dict[Version, Claim] = {}
        self._unrouted: dict[Version, asyncio.Task[Any] | None] = {}  # with the task that loaded each

    async def load(self, load: Load, claim: Claim) -> Version:
        """Follow it with `keep`, or with `close_unrouted` for the calling task, even if it raises."""
        around = self._around
        loading = around.off_loop(around.loader.load, load)
        try:
            await asyncio.wait([loading])  # cancelling this wait leaves the load running
        except asyncio.CancelledError:
            load.cancel()
            claim.stage = "leaving"
            self._tasks.start(self._close_when_loaded(loading, claim))
            raise
        if loading.exception():
            around.memory.free(claim)
        version: Version = loading.result()
        self._unrouted[version] = asyncio.current_task()
        self._claims[version] = claim
        around.memory.note_devices(version.meter.capacities)
        if load.purpose not in (Purpose.REOPEN, Purpose.RETIME):
            around.memory.require_possible(self._model, version.sizes, claim.is_pinned)
        around.memory.note_loaded(claim, version.sizes)
        if around.workers:
            await around.workers.open(version)
        return version

    def keep(self, versions: Iterable[Version]) -> None:
        """The routes lead to them now, so they stay open until `retire`."""
        for version in versions:
            self._unrouted.pop(version, None)

    def set_pinned(self, versions: Iterable[Version], is_pinned: bool) -> None:
        for version in versions:
            self._claims[version].is_pinned = is_pinned

    def retire(self, version: Version) -> None:
        """Closes a version that served, once its requests have ended."""
        self._claims[version].stage = "leaving"
        self._tasks.start(self._close(version, was_served=True))

    def close_unrouted(self, task: "asyncio.Task[Any] | None") -> None:
        for version in [each for each, loaded_by in self._unrouted.items() if loaded_by is task]:
            del self._unrouted[version]
            self._tasks.start(self._close(version))

    async def free_memory(self) -> None:
        if not self._around.routes().is_draining:
            await self._around.off_loop(release_unused_memory)

    async def _close_when_loaded(self, loading: "asyncio.Future[Version]", claim: Claim) -> None:
        with suppress(Exception):
            self._claims[await loading] = claim
            await self._close(loading.result())
        self._around.memory.free(claim)

    async def _close(self, version: Version, was_served: bool = False) -> None:
        around = self._around
        identity = version.id
        claim = self._claims.pop(version)
        claim.stage = "leaving"
        if around.workers:
            await around.workers.close(version)
        await version.pipeline.leases.until_unused()
        if not await around.off_loop(version.pipeline.close, CLOSE_S):
            self.has_stuck_threads = True
            log.warning("%s: version %s still has a thread at work, and is freed when that ends", *identity)
        del version
        if was_served and self._serves_without(identity.version):
            log.info("%s: version %s is unloaded", *identity)
        await self.free_memory()
        around.memory.free(claim)

    def _serves_without(self, version: str) -> bool:
        model = self._around.routes().models.get(self._model)
        return bool(model and model.versions and version not in model.by_pin)

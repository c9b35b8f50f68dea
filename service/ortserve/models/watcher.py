"""`--watch`: keeps a registry in step with its folders.

It polls. File events do not cross network mounts, and a ConfigMap changes by swapping a link that no model names.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ortserve.bundle.identity import FileStamps, named_files, stamp_files, visible_files
from ortserve.config.discovery import Location, Selection
from ortserve.config.server import Settings
from ortserve.config.triton import TRITON_CONFIG
from ortserve.errors import OrtserveError
from ortserve.models.registry import Registry
from ortserve.models.routes import ModelState, Phase, Routes
from ortserve.pipeline.threads import in_own_thread
from ortserve.storage.downloads import Downloads

log = logging.getLogger(__name__)

_PATIENCE_S = 10  # with files that keep changing, before the log says so
_SETTLED_NS = 2 * 10**9


class _Snapshot(NamedTuple):
    location: Location
    files: FileStamps  # the config, and what it names
    changed_others: FileStamps  # of those that the served version's conversion read
    rest: FileStamps  # of its folder. These may only matter to a load that failed, such as for a missing helper.py

    def same_model_as(self, other: "_Snapshot | None") -> bool:
        return other is not None and self[:3] == other[:3]


class _Look(NamedTuple):
    location: Location
    files: FileStamps
    rest: FileStamps
    marks: dict[str, tuple[int, ...] | None]  # while these hold, so does the rest. Empty if that is not sure


class Watcher:
    def __init__(self, selection: Selection, downloads: Downloads) -> None:
        """Make it before the configs are first read, so that no edit falls between the two."""
        # A bare name would be read as a hub id while its folder is away.
        targets = [os.path.abspath(target) if os.path.exists(target) else target for target in selection.targets]
        self._asked = replace(selection, targets=targets)
        self._downloads = downloads
        self._selection = downloads.local_selection(self._asked)
        downloads.refresh(self._asked)  # else a first load's own download would look like an edit
        self._looks: dict[str, _Look] = {}
        self._applied: dict[str, _Snapshot | None] = dict(self._scan(Routes(), {}))
        self._before: dict[str, _Snapshot] | None = None
        self._changing_since: dict[str, float] = {}
        self._had_default = False
        self._had_models = set(self._applied)

    async def watch(self, registry: Registry, settings: Settings) -> None:
        """Until it is cancelled. Stores are polled apart, so that a slow one holds up no edit of a local file."""

        async def poll_stores() -> None:
            await in_own_thread(self._downloads.refresh, self._asked.including(dict(registry.requested)), True)

        await asyncio.gather(
            _repeat(settings.watch_seconds, partial(self.look, registry)), _repeat(settings.store_seconds, poll_stores)
        )

    async def look(self, registry: Registry) -> None:
        """Starts the reloads that are due. A change counts once it is fully written: it looks the same twice."""
        now = await in_own_thread(self._scan, registry.routes, dict(registry.requested))
        before = self._before
        self._before = now
        routes = registry.routes
        if self._had_default and not routes.default_name:  # another may have been refused that role
            self._applied |= {name: None for name, model in routes.models.items() if model.error}
        self._had_default = bool(routes.default_name)
        if routes.models.keys() - self._had_models:  # a chain may have lacked one of them
            failed = [name for name, model in routes.models.items() if (model.error or "").startswith("uses: ")]
            self._applied |= dict.fromkeys(failed)
        self._had_models = set(routes.models)
        if before is None:
            return
        for name in [*self._applied | now]:
            seen = now.get(name)
            earlier = before.get(name)
            if seen and seen.same_model_as(earlier):
                self._changing_since.pop(name, None)
                self._reload_if_changed(registry, name, seen, is_quiet=seen == earlier)
            elif seen and earlier:
                self._note_changing(name, (seen.files ^ earlier.files) | (seen.changed_others ^ earlier.changed_others))
            elif not (seen or earlier):
                del self._applied[name]
                registry.remove(name)

    def _reload_if_changed(self, registry: Registry, name: str, seen: _Snapshot, is_quiet: bool) -> None:
        applied = self._applied.get(name)
        model = registry.routes.models.get(name)
        if applied and not seen.changed_others:  # a reload has caught up with them
            applied = self._applied[name] = applied._replace(changed_others=frozenset())
        has_failed = model and model.error and model.phase is Phase.SETTLED
        may_be_fixed = applied and has_failed and is_quiet and seen.rest != applied.rest
        if may_be_fixed or not seen.same_model_as(applied):
            self._applied[name] = seen
            if registry.requested.get(name, True):
                registry.apply(name, partial(self._selection.read, name, seen.location))

    def _note_changing(self, name: str, stamps: FileStamps) -> None:
        if time.monotonic() - self._changing_since.setdefault(name, time.monotonic()) > _PATIENCE_S:
            files = ", ".join(sorted({stamp[0].name for stamp in stamps})[:3])
            log.warning("%s is not reloaded while its files keep changing: %s", name, files)
            self._changing_since[name] = float("inf")

    def _scan(self, routes: Routes, requested: Mapping[str, bool]) -> dict[str, _Snapshot]:
        snapshots = {}
        looks = {}
        for name, location in self._selection.including(requested).locations().items():
            loaded = _other_files(routes.models[name]) if name in routes.models else frozenset()
            changed = stamp_files(stamp[0] for stamp in loaded) ^ loaded
            look = looks[name] = self._look_at(name, location)
            snapshots[name] = _Snapshot(location, look.files, changed, look.rest)
        self._looks = looks
        return snapshots

    def _look_at(self, name: str, location: Location) -> _Look:
        """Reading a config is a hundred times the work of seeing that nothing it led to has changed."""
        known = self._looks.get(name)
        if known and known.location == location and known.marks and known.marks == _marks(known.marks):
            return known
        started_ns = time.time_ns()
        named, rest, is_readable = self._files(name, location)
        folders = {Path(location), *(file.parent for file in named | rest)}
        folders |= {Path(parent) for parent, _, _ in os.walk(location)}
        marks = _marks(map(str, named | rest | folders))
        # What has changed lately may have done so during this look, or may again within its clock's step.
        is_settled = all(mark and mark[-1] < started_ns - _SETTLED_NS for mark in marks.values())
        return _Look(location, stamp_files(named), stamp_files(rest), marks if is_readable and is_settled else {})

    def _files(self, name: str, location: Location) -> tuple[set[Path], set[Path], bool]:
        path = Path(location)
        in_folder = set(visible_files(path)) if path.is_dir() else {path}
        configs = {file for file in in_folder if file.suffix.lower() in (".yaml", ".yml") or file.name == TRITON_CONFIG}
        named = {file for file in configs if path in (file, file.parent)}
        unread = {""}
        with suppress(OrtserveError, OSError):
            versions = self._selection.read(name, location).versions()
            unread = set(versions)
            for key, version in versions.items():
                with suppress(OrtserveError, OSError):
                    named.update(named_files(self._downloads.local_entry(version).source()))
                    unread.remove(key)
        return named, {file for file in in_folder - named if file.suffix.lower() not in (".log", ".out")}, not unread


def _other_files(model: ModelState) -> FileStamps:
    loaded = (each.built.other_files for each in model.versions.values())
    return frozenset().union(*loaded, *(each.other_files for each in model.prepared.values()))


def _marks(paths: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
    """A folder's changes when a file comes or goes."""
    marks: dict[str, tuple[int, ...] | None] = {}
    for path in paths:
        try:
            status = os.stat(path)
            marks[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            marks[path] = None
    return marks


async def _repeat(seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    complaint = ""
    while True:
        await asyncio.sleep(seconds)
        try:
            await step()
            complaint = ""
        except Exception as error:  # whatever it is, the next edit may fix it
            if str(error) != complaint:
                log.error("cannot look for changes, so every model stays as it is: %s", error)
            complaint = str(error)

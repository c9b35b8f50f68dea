"""`--watch`: keeps a repository in step with its folders.

It polls. File events do not cross network mounts, and a ConfigMap changes by swapping a link that no model names.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ortserve.bundle.identity import FileStamps, named_files, stamp_files, visible_files
from ortserve.config.discovery import Location, Selection
from ortserve.config.triton import TRITON_CONFIG
from ortserve.errors import OrtserveError
from ortserve.serving.lifecycle import Lifecycle
from ortserve.storage.downloads import Downloads

log = logging.getLogger(__name__)

_PATIENCE_S = 10  # with files that keep changing, before the log says so


class _Snapshot(NamedTuple):
    location: Location
    files: FileStamps  # the config, and what it names
    changed_others: FileStamps  # of those that the served version's conversion read
    rest: FileStamps  # of its folder. These may only matter to a load that failed, such as for a missing helper.py

    def same_model_as(self, other: "_Snapshot | None") -> bool:
        return other is not None and self[:3] == other[:3]


class Watcher:
    def __init__(self, selection: Selection, downloads: Downloads) -> None:
        """Make it before the configs are first read, so that no edit falls between the two."""
        # A bare name would be read as a hub id while its folder is away.
        targets = [os.path.abspath(target) if os.path.exists(target) else target for target in selection.targets]
        self._asked, self._downloads = replace(selection, targets=targets), downloads
        self._selection = downloads.local_selection(self._asked)
        downloads.refresh(self._asked)  # else a first load's own download would look like an edit
        self._applied: dict[str, _Snapshot | None] = dict(self._scan(None))
        self._before: dict[str, _Snapshot] | None = None
        self._changing_since: dict[str, float] = {}
        self._had_default = False
        self._stopping = threading.Event()

    def start(self, lifecycle: Lifecycle) -> None:
        """Stores have a thread of their own, so that one which is slow holds up no edit of a local file."""
        settings = lifecycle.repository.settings
        for seconds, step in (
            (settings.watch_seconds, partial(self.look, lifecycle)),
            (
                settings.store_seconds,
                lambda: self._downloads.refresh(self._asked.including(lifecycle.requested), is_poll=True),
            ),
        ):
            threading.Thread(target=self._repeat, args=(seconds, step), daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def look(self, lifecycle: Lifecycle) -> None:
        """Starts the reloads that are due. A change counts once it is fully written: it looks the same twice."""
        before, now = self._before, self._scan(lifecycle)
        self._before = now
        if self._had_default and not lifecycle.repository.default_name:  # another may have been refused that role
            self._applied |= {name: None for name, model in lifecycle.repository.models.items() if model.error}
        self._had_default = bool(lifecycle.repository.default_name)
        for name in [*self._applied | now] if before is not None else []:
            seen, earlier = now.get(name), (before or {}).get(name)
            if seen and seen.same_model_as(earlier):
                self._changing_since.pop(name, None)
                self._reload_if_changed(lifecycle, name, seen, is_quiet=seen == earlier)
            elif seen and earlier:
                self._note_changing(name, (seen.files ^ earlier.files) | (seen.changed_others ^ earlier.changed_others))
            elif not (seen or earlier):
                del self._applied[name]
                lifecycle.remove(name)

    def _repeat(self, seconds: float, step: Callable[[], object]) -> None:
        complaint = ""
        while not self._stopping.wait(seconds):
            try:
                step()
                complaint = ""
            except Exception as error:  # whatever it is, the next edit may fix it
                if str(error) != complaint:
                    log.error("cannot look for changes, so every model stays as it is: %s", error)
                complaint = str(error)

    def _reload_if_changed(self, lifecycle: Lifecycle, name: str, seen: _Snapshot, is_quiet: bool) -> None:
        applied, model = self._applied.get(name), lifecycle.repository.models.get(name)
        if applied and not seen.changed_others:  # a reload has caught up with them
            applied = self._applied[name] = applied._replace(changed_others=frozenset())
        may_be_fixed = applied and model and model.error and not model.job and is_quiet and seen.rest != applied.rest
        if may_be_fixed or not seen.same_model_as(applied):
            self._applied[name] = seen
            if lifecycle.requested.get(name, True):
                lifecycle.start_reload(name, partial(self._selection.read, name, seen.location))

    def _note_changing(self, name: str, stamps: FileStamps) -> None:
        if time.monotonic() - self._changing_since.setdefault(name, time.monotonic()) > _PATIENCE_S:
            files = ", ".join(sorted({stamp[0].name for stamp in stamps})[:3])
            log.warning("%s is not reloaded while its files keep changing: %s", name, files)
            self._changing_since[name] = float("inf")

    def _scan(self, lifecycle: Lifecycle | None) -> dict[str, _Snapshot]:
        snapshots = {}
        for name, location in self._selection.including(lifecycle.requested if lifecycle else ()).locations().items():
            served = model.routing.deployments if lifecycle and (model := lifecycle.repository.models.get(name)) else {}
            loaded = frozenset(stamp for each in served.values() for stamp in each.built.other_files)
            changed = stamp_files(stamp[0] for stamp in loaded) ^ loaded
            named, rest = self._files(name, location)
            snapshots[name] = _Snapshot(location, stamp_files(named), changed, stamp_files(rest))
        return snapshots

    def _files(self, name: str, location: Location) -> tuple[set[Path], set[Path]]:
        path = Path(location)
        in_folder = set(visible_files(path)) if path.is_dir() else {path}
        configs = {file for file in in_folder if file.suffix.lower() in (".yaml", ".yml") or file.name == TRITON_CONFIG}
        named = {file for file in configs if path in (file, file.parent)}
        with suppress(OrtserveError, OSError):
            for version in self._selection.read(name, location).versions().values():
                with suppress(OrtserveError, OSError):
                    named.update(named_files(self._downloads.local_entry(version).source()))
        return named, {file for file in in_folder - named if file.suffix.lower() not in (".log", ".out")}

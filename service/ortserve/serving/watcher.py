"""`--watch`: keeps a repository in step with its folders.

It polls. File events do not cross network mounts, and a ConfigMap changes by swapping a link that no model names.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ortserve.bundle.identity import FileStamps, stamp_files, visible_files
from ortserve.config.discovery import Location, Selection
from ortserve.errors import OrtserveError
from ortserve.serving.repository import Repository

log = logging.getLogger(__name__)


class _Snapshot(NamedTuple):
    location: Location
    files: FileStamps
    changed_others: FileStamps = frozenset()  # of `Deployment.other_files`


class Watcher:
    def __init__(self, selection: Selection) -> None:
        """Make it before the configs are first read, so that no edit falls between the two."""
        # A bare name would be read as a hub id while its folder is away.
        targets = [os.path.abspath(target) if os.path.exists(target) else target for target in selection.targets]
        self._selection = replace(selection, targets=targets)
        self._applied: dict[str, _Snapshot | None] = dict(self._scan(None))
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, repository: Repository) -> None:
        self._thread = threading.Thread(target=self._watch, args=(repository,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _watch(self, repository: Repository) -> None:
        before, complaint = None, ""
        while not self._stopping.wait(repository.settings.watch_seconds):
            try:
                now = self._scan(repository)
                # A change counts once it has looked the same twice, and so is no longer being written.
                if before is not None and repository.settled:
                    for name in [*self._applied | now]:
                        if now.get(name) == before.get(name) and not self._stopping.is_set():
                            self._apply(repository, name, now.get(name))
                before, complaint = now, ""
            except Exception as error:  # whatever it is, the next edit may fix it
                if str(error) != complaint:
                    log.error("cannot look for changes, so every model stays as it is: %s", error)
                complaint = str(error)

    def _apply(self, repository: Repository, name: str, seen: _Snapshot | None) -> None:
        if seen and seen == self._applied.get(name):
            return
        had_default = repository.default_name
        if seen:
            succeeded = repository.reload(name, partial(self._selection.read, name, seen.location))
            self._applied[name] = _Snapshot(seen.location, seen.files) if succeeded else seen
        else:
            self._applied.pop(name, None)
            if name in repository.models:
                repository.remove(name)
        if had_default and not repository.default_name:  # another may have been refused that role
            self._applied |= {other: None for other, model in repository.models.items() if model.error}

    def _scan(self, repository: Repository | None) -> dict[str, _Snapshot]:
        snapshots = {}
        for name, location in self._selection.locations().items():
            deployment = model.deployment if repository and (model := repository.models.get(name)) else None
            loaded = deployment.other_files if deployment else frozenset()
            changed = stamp_files(stamp[0] for stamp in loaded) ^ loaded
            snapshots[name] = _Snapshot(location, stamp_files(_files(self._selection, name, location)), changed)
        return snapshots


def _files(selection: Selection, name: str, location: Location) -> Iterator[Path]:
    """The model's folder, and whatever its config names elsewhere."""
    paths = {location} if isinstance(location, Path) else set()
    with suppress(OrtserveError):
        source = selection.read(name, location).source()
        paths.update(
            filter(None, (source.weights, source.samples, source.hooks, None if source.kind == "hub" else source.path))
        )
    for path in paths:
        yield from visible_files(path) if path.is_dir() else [path]

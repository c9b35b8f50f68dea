"""`--watch`: keeps a repository in step with its folders.

It polls. File events do not cross network mounts, and a ConfigMap changes by swapping a link that no model names.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ortserve.bundle.identity import visible_files
from ortserve.config.discovery import Place, find_models, read_entry
from ortserve.errors import OrtserveError
from ortserve.serving.repository import Repository

log = logging.getLogger(__name__)

Fingerprint = frozenset[tuple[Path, int, int, int]]


class Watcher:
    def __init__(self, targets: Sequence[str], only: Sequence[str]) -> None:
        """Make it before the configs are first read, so that no edit falls between the two."""
        self._targets, self._only = targets, only
        self._applied = {name: fingerprint for name, (_, fingerprint) in self._scan().items()}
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
                now = self._scan()
            except (OrtserveError, OSError) as error:
                if str(error) != complaint:
                    log.error("cannot look for changes, so every model stays as it is: %s", error)
                complaint = str(error)
                continue
            # A change counts once it has looked the same twice, and so is no longer being written.
            if before is not None and repository.settled:
                names = [name for name in self._applied | now if now.get(name) == before.get(name)]
                self._apply(repository, {name: now.get(name) for name in names})
            before, complaint = now, ""

    def _apply(self, repository: Repository, models: dict[str, tuple[Place, Fingerprint] | None]) -> None:
        # The default model first, since another may be about to take that role from it.
        defaults = [name for name, slot in repository.slots.items() if slot.entry.config.default]
        for name in sorted(models, key=lambda name: name not in defaults):
            found = models[name]
            if self._stopping.is_set():
                return
            if found is None:
                del self._applied[name]
                if name in repository.slots:
                    repository.remove(name)
            elif found[1] != self._applied.get(name):
                self._applied[name] = found[1]
                repository.reload(name, partial(read_entry, name, found[0]))

    def _scan(self) -> dict[str, tuple[Place, Fingerprint]]:
        places = find_models(self._targets)
        return {
            name: (place, _fingerprint(name, place))
            for name, place in places.items()
            if not self._only or name in self._only
        }


def _fingerprint(name: str, place: Place) -> Fingerprint:
    facts = set()
    for file in _files(name, place):
        with suppress(OSError):
            status = file.stat()
            facts.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(facts)


def _files(name: str, place: Place) -> Iterator[Path]:
    """The model's folder, and whatever its config names elsewhere."""
    paths = {place} if isinstance(place, Path) else set()
    with suppress(OrtserveError):
        source = read_entry(name, place).source()
        paths.update(filter(None, (source.weights, source.samples)))
        if source.kind != "hub":
            paths.update((source.path, source.path.with_name(f"{source.path.name}.data")))
    for path in paths:
        yield from visible_files(path) if path.is_dir() else [path]

"""Turns the URLs on a command line or in a model.yaml into paths in the cache, so that all else reads only files."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ortserve.bundle.cache import Cache
from ortserve.config.discovery import ModelEntry, Selection
from ortserve.config.server import Settings
from ortserve.errors import BundleError, OrtserveError, SourceError, StoreError
from ortserve.storage.copy import Copy
from ortserve.storage.store import Store, is_store_url

log = logging.getLogger(__name__)

_KEYS = ("source", "weights", "samples", "labels")
_FUNCTION = re.compile(r"(?<=\.py):\w+$", re.IGNORECASE)  # as in model.py:build


class Downloads:
    """Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._copies = settings, dict[tuple[str, bool], Copy]()
        self.failures: dict[str, str] = {}  # by URL, why its latest update failed. Replaced, never edited

    def selection(self, selection: Selection, fetch: bool = True) -> Selection:
        """Without `fetch`, this and `entry` contact nobody, and their paths may not exist yet."""
        only = () if self._settings.allow_control else selection.only  # a request may ask for any other
        targets = [str(self._path(x, fetch, True, only)) if is_store_url(x) else x for x in selection.targets]
        return replace(selection, targets=targets)

    def entry(self, entry: ModelEntry, fetch: bool = True) -> ModelEntry:
        """Of one version."""
        paths = {}
        for key in _KEYS:
            if is_store_url(written := getattr(entry.config, key)):
                url = _FUNCTION.sub("", written)
                paths[key] = f"{self._path(url, fetch)}{written.removeprefix(url)}"
        return replace(entry, config=entry.config.model_copy(update=paths)) if paths else entry

    def refresh(self, selection: Selection) -> None:
        """Updates every copy that these models use. What is wrong with a model is left for its load to report."""
        local = self.selection(selection)
        for name, location in local.locations().items():
            with suppress(OrtserveError, OSError):
                for version in local.read(name, location).versions().values():
                    self.entry(version)

    def _path(self, url: str, fetch: bool, is_target: bool = False, only: Collection[str] = ()) -> Path:
        if (url, is_target) not in self._copies:
            cache = Cache(self._settings.cache_dir)
            self._copies[url, is_target] = Copy(Store(url), cache, self._settings.store_seconds, is_target)
        copy = self._copies[url, is_target]
        if not fetch:
            return copy.path
        try:
            has_files = copy.update(only)
        except (StoreError, BundleError) as error:
            is_new, self.failures = url not in self.failures, self.failures | {url: str(error)}
            if not copy.path.exists():
                raise
            if is_new:
                log.warning("using the cached copy, because ortserve %s", error)
            return copy.path
        self.failures = {other: why for other, why in self.failures.items() if other != url}
        if is_target and (self._settings.watch or self._settings.allow_control):  # models may arrive later
            with suppress(FileExistsError):
                copy.path.mkdir(parents=True)
        elif not has_files:
            raise SourceError(f"there is nothing at {url}")
        elif not copy.path.exists():
            raise SourceError(f"{url} has no fully uploaded model{' of that name' if only else ''}")
        return copy.path

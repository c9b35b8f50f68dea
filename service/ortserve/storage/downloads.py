"""Turns the URLs on a command line or in a model.yaml into paths in the cache, so that all else reads only files."""

import logging
import math
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ortserve.bundle.cache import Cache
from ortserve.config.discovery import ModelEntry, Selection
from ortserve.config.server import Settings
from ortserve.config.source import FILE_KINDS
from ortserve.errors import BundleError, ConfigError, OrtserveError, SourceError, StoreError
from ortserve.storage.copy import Copy, is_selected
from ortserve.storage.store import Store, is_store_url

log = logging.getLogger(__name__)

_KEYS = ("source", "weights", "samples", "labels")
_FUNCTION = re.compile(r"(?<=\.py):\w+$", re.IGNORECASE)  # as in model.py:build
_LONGEST_QUIET_S = 10
_RETRY_S = 60  # for this long after a bucket has failed, loads use the cached copy and skip another timeout


class Downloads:
    """Thread-safe. A path that it gives exists only once its URL has been fetched."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies = dict[tuple[str, bool], Copy]()
        self._failed_at: dict[str, float] = {}  # by bucket
        self.failing: frozenset[Copy] = frozenset()  # the copies whose latest update could not reach the store

    def local_selection(self, selection: Selection) -> Selection:
        targets = [str(self._copy(x, is_target=True).path) if is_store_url(x) else x for x in selection.targets]
        return replace(selection, targets=targets)

    def local_entry(self, version: ModelEntry) -> ModelEntry:
        paths = {key: f"{copy.path}{function}" for key, copy, function in self._copies_of(version)}
        return replace(version, config=version.config.model_copy(update=paths))

    def fetch_selection(self, selection: Selection, may_lack: bool = False) -> Selection:
        """With `may_lack`, a missing model is no error. That is for a server that can add models later."""
        for copy in self._targets(selection):
            held = self._update(copy, selection.only)
            if may_lack:
                with suppress(FileExistsError):
                    copy.path.mkdir(parents=True)
            else:
                self._require_copy(copy, held)
        return self.local_selection(selection)

    def fetch_entry(self, version: ModelEntry) -> None:
        for _, copy, _ in self._copies_of(version):
            self._require_copy(copy, self._update(copy))

    def refresh(self, selection: Selection, is_poll: bool = False) -> list[str]:
        """Updates every copy that these models use, and returns why any upload was not taken.

        A poll covers all that is served, and also asks the buckets that have just failed. What is wrong with a
        config is left for its load to report.
        """
        if is_poll:
            self._failed_at = {}
        used = self._targets(selection)
        local = self.local_selection(selection)
        held = {path: why for copy in used for path, why in self._update(copy, selection.only).items()}
        problems = [why for path, why in held.items() if is_selected(path, selection.only)]
        for name, location in local.locations().items() if all(copy.path.exists() for copy in used) else ():
            with suppress(OrtserveError, OSError):
                for version in local.read(name, location).versions().values():
                    for copy in {copy for _, copy, _ in self._copies_of(version)} - {*used}:
                        used.append(copy)
                        problems += self._update(copy).values()
        if is_poll:
            self.failing &= {*used}
        return problems

    def listed_models(self, selection: Selection) -> list[str]:
        """The names of the models in the selection's object stores, including those that were not downloaded."""
        return [
            path.name if path not in files else path.stem
            for copy in self._targets(selection)
            for path, files in copy.listed.items()
            if path != copy.path and (path not in files or path.suffix.lower() in FILE_KINDS)
        ]

    def _targets(self, selection: Selection) -> list[Copy]:
        return [self._copy(target, is_target=True) for target in selection.targets if is_store_url(target)]

    def _copies_of(self, version: ModelEntry) -> Iterator[tuple[str, Copy, str]]:
        """Each key that is a URL, its copy, and any `:function` after it."""
        for key in _KEYS:
            if is_store_url(written := getattr(version.config, key)):
                url = _FUNCTION.sub("", written)
                yield key, self._copy(url, is_target=False), written.removeprefix(url)

    def _copy(self, url: str, is_target: bool) -> Copy:
        store = Store(url)
        settings = self._settings
        if is_target and store.name.lower().endswith((".yaml", ".yml")):
            raise ConfigError(f"{store.url} would come without the files beside it; name its folder")
        copy = Copy(store, Cache(settings.cache_dir), min(settings.store_seconds, _LONGEST_QUIET_S), is_target)
        return self._copies.setdefault((store.url, is_target), copy)

    def _update(self, copy: Copy, only: Collection[str] = ()) -> dict[Path, str]:
        """As `Copy.update`, but a store that is down is an error only if there is no copy."""
        try:
            if copy.path.exists() and time.monotonic() - self._failed_at.get(copy.store.bucket, -math.inf) < _RETRY_S:
                raise StoreError(f"cannot reach {copy.store.bucket}")
            try:
                held = copy.update(only)
            except StoreError:
                self._failed_at[copy.store.bucket] = time.monotonic()
                raise
        except (StoreError, BundleError) as error:
            is_new = copy not in self.failing
            self.failing = self.failing | {copy}
            if not copy.path.exists():
                raise
            if is_new:
                log.warning("using the cached copy of %s: %s", copy.store.url, error)
            return {}
        self.failing -= {copy}
        return held

    def _require_copy(self, copy: Copy, held: dict[Path, str]) -> None:
        if missing := [why for path, why in held.items() if not path.exists()]:
            raise SourceError(missing[0])
        if not (copy.path.exists() and (copy.listed or copy in self.failing)):
            raise SourceError(f"there is {'no model of that name' if copy.listed else 'nothing'} at {copy.store.url}")

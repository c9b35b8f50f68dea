"""What a model with `rollout` last served, kept in the cache so that no restart lets an edit past the guard."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ortserve.bundle.cache import ACCEPTED, MODEL_FOLDER_FILE, Cache, link_or_copy
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import digest, named_files
from ortserve.config.discovery import ModelEntry
from ortserve.config.model import ModelConfig
from ortserve.config.source import Source
from ortserve.errors import BundleError
from ortserve.loading.bundles import Built
from ortserve.loading.version import Version
from ortserve.models.rollout import Verdict

log = logging.getLogger(__name__)

_RECORD_FILE = "record.json"
_BUNDLE = "bundle"
_SOURCE_FILES = "source"  # only of a version that runs on PyTorch, whose bundle has no graph


class AcceptedVersion(BaseModel):
    bundle: str
    config: dict[str, Any]
    is_converted: bool

    @classmethod
    def of(cls, served: Version) -> "AcceptedVersion":
        config = served.entry.config.model_dump(mode="json", exclude_defaults=True)
        return cls(bundle=served.manifest.version, config=config, is_converted=served.built.source.convert)


class Record(BaseModel):
    format: Literal[1] = 1
    config: dict[str, Any]
    versions: dict[str, AcceptedVersion]
    traffic: dict[str, float]
    verdict: Verdict | None = None  # the latest


class Accepted:
    """One model's entry in the cache: its record, and a folder for each bundle that the record names."""

    def __init__(self, cache: Cache, entry: ModelEntry) -> None:
        self._cache = cache
        self._entry = entry
        self._folder = cache.root / ACCEPTED / digest(entry.name, entry.folder)

    def read(self) -> Record | None:
        with suppress(OSError, ValueError):
            return Record.model_validate_json((self._folder / _RECORD_FILE).read_bytes())
        return None

    def model(self, record: Record) -> ModelEntry:
        """Its role among the server's models stays the one that its config now has."""
        role = self._entry.config.model_dump(include={"default", "optional"})
        return replace(self._entry, config=ModelConfig.model_validate(record.config | role))

    def version(self, record: Record, name: str) -> tuple[ModelEntry, Built]:
        """Raises `BundleError` if its copy is missing."""
        version = record.versions[name]
        kept = self._folder / version.bundle
        folder = self._entry.folder if version.is_converted else kept / _SOURCE_FILES
        entry = replace(self._entry, config=ModelConfig.model_validate(version.config), folder=folder, version=name)
        source = Source(kind="bundle", location=str(kept / _BUNDLE), convert=version.is_converted)
        return entry, Built(Bundle(source.path), source)

    def keep(self, config: ModelConfig, versions: Mapping[str, Version], traffic: Mapping[str, float]) -> None:
        def updated(old: Record | None, scratch: Path) -> Record:
            for served in versions.values():
                self._keep_files(served, scratch)
            return Record(
                config=config.model_dump(mode="json", exclude_unset=True),
                versions={name: AcceptedVersion.of(each) for name, each in versions.items()},
                traffic=dict(traffic),
                verdict=old.verdict if old else None,
            )

        self._update(updated)

    def refuse(self, verdict: Verdict) -> None:
        self._update(lambda old, scratch: old and old.model_copy(update={"verdict": verdict}))

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _update(self, updated: Callable[[Record | None, Path], Record | None]) -> None:
        try:
            with self._cache.workspace(self._folder.name) as scratch:
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / MODEL_FOLDER_FILE).write_bytes(os.fsencode(self._entry.folder))
                if not (record := updated(self.read(), scratch)):
                    return
                with (scratch / _RECORD_FILE).open("w", encoding="utf-8") as file:
                    file.write(record.model_dump_json())
                    file.flush()
                    os.fsync(file.fileno())
                (scratch / _RECORD_FILE).replace(self._folder / _RECORD_FILE)
                wanted = {each.bundle for each in record.versions.values()}
                for folder in [each for each in self._folder.iterdir() if each.is_dir() and each.name not in wanted]:
                    shutil.rmtree(folder)
        except BundleError as error:
            log.warning("%s: the next start will not know which version was accepted: %s", self._entry.name, error)

    def _keep_files(self, served: Version, scratch: Path) -> None:
        """If they have been overwritten since they were loaded, the record must do without them."""
        built = served.built
        version = served.manifest.version
        if (self._folder / version).exists():
            return
        with suppress(BundleError, shutil.Error, FileNotFoundError):
            # The cache never edits its own bundles, so those need no second copy. Any other may be overwritten.
            is_cached = built.origin is not None
            shutil.copytree(
                built.bundle.folder,
                scratch / version / _BUNDLE,
                copy_function=link_or_copy if is_cached else shutil.copy,
            )
            copy = Bundle(scratch / version / _BUNDLE)
            if not built.source.convert:
                _copy_source_files(served, scratch / version / _SOURCE_FILES)
            if copy.manifest.version == version and (is_cached or not copy.damage()):
                (scratch / version).rename(self._folder / version)


def _copy_source_files(served: Version, destination: Path) -> None:
    """Those inside the model's folder. Loading them checks that they still make the same bundle."""
    built = served.built
    home = served.entry.folder
    destination.mkdir()
    for file in {*named_files(built.source), *(stamp[0] for stamp in built.other_files)}:
        if (path := Path(os.path.abspath(file))).is_relative_to(home):
            (copy := destination / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)

"""The cache folder: `bundles/<version>/`, `origins/<recipe>.json`, and `plans/<key>.json` from the tuner."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel

from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import Origin, bundle_version
from ortserve.config.source import Source
from ortserve.errors import BundleError

log = logging.getLogger(__name__)

Record = TypeVar("Record", bound=BaseModel)


class Cache:
    """Several processes may share one. Entries appear by rename, so a reader sees each whole or not at all."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, source: Source, recipe: str, origin: Origin | None = None) -> Bundle | None:
        """The bundle for `origin`, by default the one that `recipe` had when it was last built."""
        origin = origin or self.read("origins", recipe, Origin)
        if origin is None:
            return None
        folder = self.root / "bundles" / bundle_version(source, recipe, origin)
        try:
            return Bundle(folder) if folder.exists() else None
        except BundleError as error:
            log.warning("%s", error)
            return None

    @contextmanager
    def workspace(self, recipe: str) -> Iterator[Path]:
        """An empty folder to build in, under the recipe's lock. Clears what a killed build left there."""
        folder = self.root / "building" / recipe
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            raise BundleError(
                f"cannot write to the cache ({error}); set ORTSERVE_CACHE_DIR to a writable folder with free space"
            ) from error

    def publish(self, built: Path) -> Bundle:
        """Moves a finished bundle out of its workspace."""
        folder = self.root / "bundles" / Bundle(built).manifest.version
        for file in built.iterdir():
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        folder.parent.mkdir(exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        built.rename(folder)
        return Bundle(folder)

    def read(self, kind: str, key: str, record: type[Record]) -> Record | None:
        try:
            return record.model_validate_json((self.root / kind / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, kind: str, key: str, record: BaseModel) -> None:
        """Records only save time, so a cache that cannot take one costs a warning."""
        folder = self.root / kind
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                file = Path(scratch, f"{key}.json")
                file.write_text(record.model_dump_json(), "utf-8")
                file.replace(folder / file.name)
        except OSError as error:
            log.warning("cannot write to the cache, so the next start repeats this work: %s", error)

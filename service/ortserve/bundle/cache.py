"""The cache folder.

bundles/<version>/        converted models
origins/<recipe>.json     which bundle a source made last
networks/<key>.json       which bundle it made last with any hooks
unconvertible/<key>.json  why a model that may run on PyTorch could not be converted
variants/<version>-<key>/ a bundle's graph, adapted to a target
plans/<key>.json          the tuner's results
downloads/<key>/          copies of what is in object stores
accepted/<key>/           what a model with `rollout` last served, and the verdict on a refused edit
compiled/                 OpenVINO's own
loading/<start>-<id>.lock held by each load in progress
"""

import json
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel

from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import Origin, bundle_version
from ortserve.config.source import Source
from ortserve.errors import BundleError

log = logging.getLogger(__name__)

LOADS = "loading"
DOWNLOADS = "downloads"
ACCEPTED = "accepted"
MODEL_FOLDER_FILE = "model-folder.txt"  # in an entry of `ACCEPTED`, the path of the model that it is about
_SIZES_FILE = "sizes.json"

Record = TypeVar("Record", bound=BaseModel)


class Cache:
    """Several processes may share one. Entries appear by rename, so a reader sees each whole or not at all."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, source: Source, recipe: str, origin: Origin) -> Bundle | None:
        return self.bundle(bundle_version(source, recipe, origin))

    def bundle(self, version: str) -> Bundle | None:
        folder = self.root / "bundles" / version
        try:
            return Bundle(mark_used(folder)) if folder.exists() else None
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

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """While this is held, pruning spares every entry that has been used since it was taken."""
        file = self.root / LOADS / f"{int(time.time())}-{uuid.uuid4().hex}.lock"
        with ExitStack() as held:
            with suppress(OSError):  # a cache that cannot be written cannot be pruned either
                file.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(file))
                held.callback(_remove, file)
            yield

    def publish(self, built: Path) -> Bundle:
        """Moves a finished bundle out of its workspace."""
        folder = self.root / "bundles" / (version := Bundle(built).manifest.version)
        self.drop_derived(version)
        _move_whole(built, folder)
        return Bundle(folder)

    def derived(self, name: str, write: Callable[[Path], None]) -> Path:
        """A folder of files made from a bundle; `write` fills it if it is missing or damaged."""
        folder = self.root / "variants" / name
        if not _is_whole(folder):
            with self.workspace(name) as workspace:
                if not _is_whole(folder):
                    (built := workspace / "variant").mkdir()
                    write(built)
                    (built / _SIZES_FILE).write_text(json.dumps(_sizes(built)))
                    _move_whole(built, folder)
        return mark_used(folder)

    def drop(self, version: str) -> None:
        try:
            shutil.rmtree(self.root / "bundles" / version)
        except OSError as error:
            raise BundleError(f"cannot remove a damaged bundle from the cache: {error}") from error
        self.drop_derived(version)

    def drop_derived(self, version: str) -> None:
        for folder in (self.root / "variants").glob(f"{version}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def compiled_models(self) -> Path | None:
        folder = self.root / "compiled"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None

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


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    """For a file of a cached bundle, which is never edited."""
    try:
        os.link(source, destination)
    except OSError:  # such as on a network share
        shutil.copy(source, destination)


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def mark_used(folder: Path) -> Path:
    """Pruning goes by this time."""
    with suppress(OSError):
        os.utime(folder)
    return folder


def _move_whole(built: Path, folder: Path) -> None:
    for file in filter(Path.is_file, built.rglob("*")):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    folder.parent.mkdir(exist_ok=True)
    try:
        folder.rename(built.with_name("replaced"))  # which goes with the workspace, and leaves readers a shorter gap
    except OSError:  # there is none, or it is in a layer of a container's image, from where it cannot be moved
        shutil.rmtree(folder, ignore_errors=True)
    built.rename(folder)


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _SIZES_FILE}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _SIZES_FILE).read_bytes()) == _sizes(folder))
    except (OSError, ValueError):
        return False

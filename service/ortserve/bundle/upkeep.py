"""Lists and prunes the cache."""

import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ortserve.bundle.cache import ACCEPTED, DOWNLOADS, LOADS, MODEL_FOLDER_FILE
from ortserve.bundle.folder import Bundle
from ortserve.errors import BundleError

_KINDS = {
    "bundles": "bundle",
    "variants": "variant",
    "compiled": "compiled",
    DOWNLOADS: "download",
    ACCEPTED: "accepted",
    "building": "unfinished",
}
_CLOCK_SLACK_S = 2


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    source: str
    size_bytes: int
    unused_days: float


def list_entries(root: Path) -> Iterator[CacheEntry]:
    for folder, kind in _KINDS.items():
        for path in sorted((root / folder).glob("*")):
            with suppress(FileNotFoundError):  # another process has just removed it
                if path.suffix != ".lock":
                    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
                    yield CacheEntry(
                        kind, path, _source(root, path), size, (time.time() - path.stat().st_mtime) / 86400
                    )


def prune(root: Path, days: float) -> Iterator[CacheEntry]:
    """Yields what it removes. A running server keeps the files that it has open, and a running load keeps its own."""
    for entry in list(list_entries(root)):
        try:
            if entry.kind == "unfinished":
                with FileLock(entry.path.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(entry.path)
            elif entry.unused_days < days or _is_needed(entry, root):
                continue
            elif entry.path.is_dir():
                shutil.rmtree(entry.path)
            else:
                entry.path.unlink()
        except (Timeout, FileNotFoundError):
            continue
        except OSError as error:
            raise BundleError(f"cannot prune the cache: {error}") from error
        yield entry


def _is_needed(entry: CacheEntry, root: Path) -> bool:
    is_guarding = entry.kind == "accepted" and Path(entry.source).is_dir()  # else a refused edit would be served
    return is_guarding or entry.path.stat().st_mtime >= _oldest_running_load(root) - _CLOCK_SLACK_S


def _oldest_running_load(root: Path) -> float:
    """When it started."""
    starts = [math.inf]
    for file in (root / LOADS).glob("*.lock"):
        with suppress(FileNotFoundError):
            started = int(file.stem.partition("-")[0])
            try:
                with FileLock(file, timeout=0):
                    if time.time() - started > _CLOCK_SLACK_S:  # else its load may be about to take it
                        file.unlink()
                        continue
            except Timeout:
                pass
            starts.append(started)
    return min(starts)


def _source(root: Path, path: Path) -> str:
    if path.parent.name == ACCEPTED:
        return os.fsdecode((path / MODEL_FOLDER_FILE).read_bytes())
    if path.parent.name == DOWNLOADS:
        return ", ".join(sorted(each.name for each in path.glob("[!.]*")))
    try:
        return Bundle(root / "bundles" / path.name.partition("-")[0]).manifest.source
    except BundleError:
        return "damaged" if path.parent.name == "bundles" else ""

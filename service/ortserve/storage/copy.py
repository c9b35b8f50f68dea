"""The cache's copy of what one URL holds. Each model in it changes in one step, and only to a whole upload.

downloads/<url's digest>/<name>                 the copy
downloads/<url's digest>/.objects/<id>          a file that is downloaded, but not yet part of the copy
downloads/<url's digest>/.objects/<id>-<time>   empty; says that the copy's file with this time is that stored file

A file that did not change is linked into the next copy. So it is not downloaded again, and does not look edited.
"""

import logging
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ortserve.bundle.cache import DOWNLOADS, Cache
from ortserve.bundle.folder import PROBES_FILE
from ortserve.bundle.identity import digest, is_visible, visible_files
from ortserve.config.discovery import describes_a_model
from ortserve.config.triton import TRITON_CONFIG, VERSION_FOLDER
from ortserve.storage.completeness import CHECKSUMS_FILE, missing_part
from ortserve.storage.store import Store, StoredFile

log = logging.getLogger(__name__)

_WITH_EXTERNAL_WEIGHTS = ("", ".data", "_data")
_RECENT_S = 600  # leaves room for a clock that is wrong

Files = dict[Path, StoredFile]  # by their place in the copy
Parts = dict[Path, Files]  # by the folder or file that is replaced as one


class Copy:
    def __init__(self, store: Store, cache: Cache, quiet_s: float, may_hold_several: bool) -> None:
        """A model is taken only once its files have stayed the same for `quiet_s`."""
        self._store, self._cache, self._quiet_s, self._may_hold_several = store, cache, quiet_s, may_hold_several
        self._root = cache.root / DOWNLOADS / digest(store.url)
        self.path = self._root / store.name
        self._incomplete: dict[Path, Files] = {}  # not to be checked again until they change

    def update(self, only: Collection[str] = ()) -> bool:
        """`only` names models, in a folder of several. Returns whether the store holds anything."""
        with suppress(OSError):
            os.utime(self._root)  # pruning goes by this time
        listed_at, parts = time.monotonic(), self._list()
        stale = [part for part in parts if _is_wanted(part, self.path, only) and self._is_stale(part, parts[part])]
        gone = [part for part in self._children(parts) if _is_wanted(part, self.path, only) and part not in parts]
        if not (stale or gone):
            return bool(parts)
        with self._cache.workspace(f"download-{self._root.name}") as scratch:
            stale = [part for part in stale if self._download(parts[part], scratch)]
            newest = max((file.modified.timestamp() for part in stale for file in parts[part].values()), default=0)
            if self.path.exists() or time.time() - newest < _RECENT_S:
                time.sleep(max(listed_at + self._quiet_s - time.monotonic(), 0))
            now = self._list()
            for part in stale:
                if now.get(part) != parts[part]:
                    log.warning("%s is still being uploaded", self._url_of(part))
                elif self._is_stale(part, parts[part]):  # another process may have done it
                    self._publish(part, parts[part], scratch)
            for part in set(gone) & set(self._children(now)) - now.keys():
                part.rename(scratch / digest("gone", part))
            self._drop_objects_except({self._object(x).name for files in now.values() for x in files.values()})
        return bool(now)

    def _list(self) -> Parts:
        stored = {name: file for name, file in self._store.files().items() if is_visible(PurePosixPath(name))}
        if not stored:
            single = self._store.files_named(_WITH_EXTERNAL_WEIGHTS)
            return {self._root / name: {self._root / name: file} for name, file in reversed(single.items())}
        is_one, parts = not self._may_hold_several or any(map(_belongs_to_a_model, stored)), Parts()
        for name, file in stored.items():
            parts.setdefault(self.path if is_one else self.path / name.partition("/")[0], {})[self.path / name] = file
        return parts

    def _children(self, parts: Parts) -> list[Path]:
        """Of the copy, if that is a folder of models."""
        holds_several = self._may_hold_several and self.path not in parts and self.path.is_dir()
        return list(self.path.iterdir()) if holds_several else []

    def _is_stale(self, part: Path, files: Files) -> bool:
        if self._incomplete.get(part) == files:
            return False
        present = set(visible_files(part)) if part.is_dir() else {part}
        return present != files.keys() or not all(map(self._holds, files, files.values()))

    def _holds(self, path: Path, file: StoredFile) -> bool:
        return path.is_file() and self._receipt(path, file).exists()

    def _download(self, files: Files, scratch: Path) -> bool:
        for path, file in files.items():
            if not (self._holds(path, file) or (kept := self._object(file)).exists()):
                log.info("downloading %s (%.1f MB)", file.key, file.size / 2**20)
                if not self._store.download(file, scratch / "part"):
                    return False
                kept.parent.mkdir(parents=True, exist_ok=True)
                (scratch / "part").rename(kept)
        return True

    def _publish(self, part: Path, files: Files, scratch: Path) -> None:
        new = scratch / digest("new", part)
        for path, file in files.items():
            (link := new / path.relative_to(part)).parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(path if self._holds(path, file) else self._object(file))
            self._receipt(link, file).touch()
        if new.is_dir() and (problem := missing_part(new)):
            self._incomplete[part] = files
            sequel = "the earlier copy stays in use" if part.exists() else "it is not served"
            log.warning("%s is not fully uploaded, so %s: %s", self._url_of(part), sequel, problem)
            return
        part.parent.mkdir(parents=True, exist_ok=True)
        if part.is_dir() or (part.exists() and new.is_dir()):
            part.rename(scratch / digest("old", part))
        new.replace(part)
        for file in files.values():  # ONNX refuses weights that have a second link
            self._object(file).unlink(missing_ok=True)

    def _drop_objects_except(self, wanted: set[str]) -> None:
        for file in self._root.glob(".objects/*"):
            if file.name.partition("-")[0] not in wanted:
                file.unlink()

    def _receipt(self, path: Path, file: StoredFile) -> Path:
        return Path(f"{self._object(file)}-{path.stat().st_mtime_ns}")

    def _object(self, file: StoredFile) -> Path:
        """An ETag follows the content, so uploading the same file again changes nothing."""
        return self._root / ".objects" / digest(file.key, file.size, file.etag or file.modified)

    def _url_of(self, part: Path) -> str:
        return f"{self._store.url}/{part.name}" if part.parent == self.path else self._store.url


def _is_wanted(part: Path, copy: Path, only: Collection[str]) -> bool:
    return not only or part.parent != copy or any(f"{part.name}.".startswith(f"{name}.") for name in only)


def _belongs_to_a_model(name: str) -> bool:
    """Whether a file shows that the top folder is one model, even while others of its files are missing."""
    folder, _, rest = name.partition("/")
    is_tritons = name == TRITON_CONFIG or (bool(VERSION_FOLDER.fullmatch(folder)) and rest == "model.onnx")
    return is_tritons or describes_a_model(name) or name in (PROBES_FILE, CHECKSUMS_FILE)

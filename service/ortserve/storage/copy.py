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
from ortserve.config.discovery import describes_a_model, is_triton_layout
from ortserve.config.source import FILE_KINDS
from ortserve.config.triton import TRITON_CONFIG
from ortserve.errors import StoreError
from ortserve.storage.completeness import CHECKSUMS_FILE, WEIGHTS_ENDINGS, awaited_weights, missing_part
from ortserve.storage.store import Store, StoredFile

log = logging.getLogger(__name__)

_RECENT_S = 600  # an upload may still be in progress for this long after its newest file

Files = dict[Path, StoredFile]  # by their place in the copy
Models = dict[Path, Files]  # by the model's folder; or by its file, which may have its weights beside it


class Copy:
    def __init__(self, store: Store, cache: Cache, quiet_s: float, may_hold_several: bool) -> None:
        """A model is taken only once its files have stayed the same for `quiet_s`."""
        self.store = store
        self._cache = cache
        self._quiet_s = quiet_s
        self._may_hold_several = may_hold_several
        self._root = cache.root / DOWNLOADS / digest(store.url)
        self.path = self._root / store.name
        self.listed: Models = {}  # what the latest update found in the store
        self._mismatched: dict[Path, tuple[Files, str]] = {}  # not to be hashed again until they change
        self._reported: dict[Path, str] = {}

    def update(self, only: Collection[str] = ()) -> dict[Path, str]:
        """`only` names models, in a folder of several. Returns, by model, why any was not brought up to date."""
        with suppress(OSError):
            os.utime(self._root)  # pruning goes by this time
        listed_at = time.monotonic()
        models = self._list()
        wanted = {path: files for path, files in models.items() if self._is_wanted(path, only)}
        held = {path: why for path, (files, why) in self._mismatched.items() if wanted.get(path) == files}
        stale = {path: files for path, files in wanted.items() if path not in held and self._is_stale(path, files)}
        held |= {path: why for path, files in stale.items() if (why := awaited_weights(files, self._holds))}
        stale = {path: files for path, files in stale.items() if path not in held}
        if (gone := self._gone(models, only)) or stale:
            with self._cache.workspace(f"download-{self._root.name}") as scratch:
                held |= {path: why for path, files in stale.items() if (why := self._download(files, scratch))}
                newest = max((x.modified.timestamp() for files in stale.values() for x in files.values()), default=0)
                if self.path.exists() or time.time() - newest < _RECENT_S:
                    time.sleep(max(listed_at + self._quiet_s - time.monotonic(), 0))
                now = self._list()
                for path in stale.keys() - held.keys():
                    if why := self._publish(path, stale[path], now, scratch):
                        held[path] = why
                for path in gone & self._gone(now, only):
                    path.rename(scratch / digest("gone", path))
                self._drop_objects_except(now)
        return {path: self._report(path, why) for path, why in held.items()}

    def _list(self) -> Models:
        stored = {name: file for name, file in self.store.files().items() if is_visible(PurePosixPath(name))}
        models = Models()
        if not stored and (single := self.store.files_named(("", *WEIGHTS_ENDINGS))):
            models[self.path] = {self._root / name: file for name, file in single.items()}
        is_one = not self._may_hold_several or _is_one_model(stored)
        for name, file in stored.items():
            models.setdefault(self.path if is_one else self._model_of(name), {})[self.path / name] = file
        self.listed = models
        return models

    def _model_of(self, name: str) -> Path:
        top = name.partition("/")[0]
        return self.path / next((top.removesuffix(x) for x in WEIGHTS_ENDINGS if top.endswith(f".onnx{x}")), top)

    def _is_wanted(self, model: Path, only: Collection[str]) -> bool:
        return model == self.path or is_selected(model, only)

    def _gone(self, models: Models, only: Collection[str]) -> set[Path]:
        """What the copy of a folder of models has, and the store no longer does."""
        if not self._may_hold_several or self.path in models or not self.path.is_dir():
            return set()
        kept = {*models, *(path for files in models.values() for path in files)}
        return {x for x in self.path.iterdir() if x not in kept and self._is_wanted(self._model_of(x.name), only)}

    def _is_stale(self, model: Path, files: Files) -> bool:
        has_more = model.is_dir() and not files.keys() >= set(visible_files(model))
        return has_more or not all(map(self._holds, files, files.values()))

    def _holds(self, path: Path, file: StoredFile) -> bool:
        return path.is_file() and self._receipt(path, file).exists()

    def _download(self, files: Files, scratch: Path) -> str | None:
        """Returns the reason for a failure and does not raise it, so that the other models are still updated."""
        for path, file in files.items():
            if not (self._holds(path, file) or (kept := self._object(file)).exists()):
                log.info("downloading %s (%.1f MB)", file.key, file.size / 2**20)
                try:
                    if not self.store.download(file, scratch / "part"):
                        return "it is still being uploaded"
                except StoreError as error:
                    return str(error)
                kept.parent.mkdir(parents=True, exist_ok=True)
                (scratch / "part").rename(kept)
        return None

    def _publish(self, model: Path, files: Files, now: Models, scratch: Path) -> str | None:
        """Moves a model's downloaded files into the copy. Returns the reason if it could not."""
        if now.get(model) != files:
            return "it is still being uploaded"
        if not self._is_stale(model, files):  # another process has done it
            return None
        new = scratch / digest("new", model)
        for path, file in files.items():
            (link := new / path.relative_to(model.parent)).parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(path if self._holds(path, file) else self._object(file))
            self._receipt(link, file).touch()
        if problem := missing_part(new):
            self._mismatched[model] = files, f"it is not fully uploaded: {problem}"
            return self._mismatched[model][1]
        model.parent.mkdir(parents=True, exist_ok=True)
        for each in list(new.iterdir()):
            if (place := model.parent / each.name).is_dir() or (place.exists() and each.is_dir()):
                place.rename(scratch / digest("old", place))
            each.replace(place)
        for file in files.values():  # ONNX refuses weights that have a second link
            self._object(file).unlink(missing_ok=True)
        self._reported.pop(model, None)
        return None

    def _report(self, model: Path, why: str) -> str:
        url = self.store.url if model == self.path else f"{self.store.url}/{model.name}"
        message = f"{url} {'stays at its earlier copy' if model.exists() else 'is not served'}, because {why}"
        if self._reported.get(model) != message:
            log.warning("%s", message)
        self._reported[model] = message
        return message

    def _drop_objects_except(self, models: Models) -> None:
        wanted = {self._object(file).name for files in models.values() for file in files.values()}
        for file in self._root.glob(".objects/*"):
            if file.name.partition("-")[0] not in wanted:
                file.unlink()

    def _receipt(self, path: Path, file: StoredFile) -> Path:
        return Path(f"{self._object(file)}-{path.stat().st_mtime_ns}")

    def _object(self, file: StoredFile) -> Path:
        """An ETag follows the content, so uploading the same file again changes nothing."""
        return self._root / ".objects" / digest(file.key, file.size, file.etag or file.modified)


def is_selected(model: Path, only: Collection[str]) -> bool:
    """Whether `only` is empty, or names the model of this folder or file."""
    return not only or model.name in only or (model.suffix.lower() in FILE_KINDS and model.stem in only)


def _is_one_model(names: Collection[str]) -> bool:
    """Whether these files are one model and not a folder of models, even while some of them are missing."""
    return is_triton_layout(names) or any(
        describes_a_model(x) or x in (PROBES_FILE, CHECKSUMS_FILE, TRITON_CONFIG) for x in names
    )

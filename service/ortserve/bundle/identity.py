"""Names a bundle by what it was built from, without loading the model or asking the hub."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from ortserve.config.source import MANIFEST_FILE, Source

# Raise this when a change to the converter makes earlier graphs worth rebuilding.
_CONVERTER_REVISION = 3
# A new setting belongs here, so that it changes no other model's id: callers pin ids, and checkpoints hold them.
_COUNTED_IF_SET = ("pooling", "whole", "allow_chance", "ignore_language_model", "generation", "weights_key", "outputs")
_MODEL_FILE_SUFFIXES = {
    ".json",
    ".metadata",
    ".safetensors",
    ".bin",
    ".txt",
    ".model",
    ".py",
    ".jinja",
    ".codes",
    ".tiktoken",
    ".spm",
    ".onnx",
    ".onnx_data",
    ".data",
}

FileStamps = frozenset[tuple[Path, int, int, int]]


class Origin(BaseModel):
    """What only a download or a build can tell about a source; the cache remembers it."""

    commit: str | None = None  # of a hub source
    files: list[str] = []  # other files that loading read, relative to the source's folder
    # Of the loaded model, if its code may take something from where we cannot see it. Only loading it again then
    # shows whether it has changed.
    state: str | None = None
    answers: str | None = None  # of its test inputs, if only they tell it from an earlier bundle
    outside_files: list[str] = []  # the absolute paths of `Interface.outside_files`

    def with_outside_files(self, paths: Iterable[str]) -> "Origin":
        return self.model_copy(update={"outside_files": sorted(paths)})


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


def network_key(source: Source) -> str:
    """The same as `recipe_key`, but without the hooks and their files."""
    # Any other file in a Hugging Face folder may be the model's too.
    ignored = () if source.trust_remote_code else {source.hooks}
    return recipe_key(source.model_copy(update={"hooks": None, "files": {}}), ignored)


def recipe_key(source: Source, ignored: Collection[Path | None] = ()) -> str:
    """Covers the source's settings and the content of every file that they name, but not where those are."""
    unset = {key for key in _COUNTED_IF_SET if not getattr(source, key)}
    settings = source.model_dump(
        exclude={"location", "weights", "samples", "hooks", "files", "labels_file", "has_weights", *unset}
    )
    if source.kind == "hub":
        content: Any = source.location
    elif source.kind == "folder":
        content = _hashes(source.path, (file for file in _model_files(source.path) if file not in ignored))
    else:
        content = file_hash(source.path)
    extras = [
        path and (_hashes(path, visible_files(path)) if path.is_dir() else file_hash(path))
        for path in (source.weights, source.samples, source.hooks)
    ]
    if source.files:
        extras.append(sorted((name, file_hash(file)) for name, file in own_files(source).items()))
    return digest(_CONVERTER_REVISION, settings, content, extras)


def named_files(source: Source) -> Iterator[Path]:
    """Those that `recipe_key` covers; or a bundle's own."""
    if source.kind in ("folder", "bundle"):
        yield from _model_files(source.path) if source.kind == "folder" else _bundle_files(source.path)
        yield from source.path.glob("*.npz")
    elif source.kind != "hub":
        yield source.path
    for path in filter(None, (source.weights, source.samples, source.hooks, source.labels_file)):
        yield from visible_files(path) if path.is_dir() else [path]
    yield from own_files(source).values()


def own_files(source: Source) -> dict[str, Path]:
    """Each file of `files`, by its path in the bundle."""
    return {
        PurePath(place, file.relative_to(path)).as_posix(): file
        for place, path in source.files.items()
        for file in (visible_files(path) if path.is_dir() else [path])
    }


def _model_files(folder: Path) -> Iterator[Path]:
    return (file for file in visible_files(folder) if file.suffix in _MODEL_FILE_SUFFIXES)


def _bundle_files(folder: Path) -> Iterator[Path]:
    yield from _model_files(folder)
    with suppress(OSError, ValueError, AttributeError):
        yield from (folder / name for name in json.loads((folder / MANIFEST_FILE).read_bytes()).get("own_files", ()))


def bundle_version(source: Source, recipe: str, origin: Origin) -> str:
    folder = source.path.parent
    hashes = _hashes(folder, (folder / name for name in origin.files))
    outside = [file_hash(Path(path)) for path in origin.outside_files]
    return digest(recipe, origin.commit, hashes, *filter(None, (origin.state, origin.answers, outside)))


def is_visible(relative: PurePath) -> bool:
    """Whether `visible_files` would list it."""
    return not (relative.name.startswith(".") or any(part.startswith((".", "__")) for part in relative.parent.parts))


def visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _hashes(folder: Path, files: Iterable[Path]) -> list[tuple[str, str | None]]:
    return sorted((os.path.relpath(file, folder), file_hash(file)) for file in files)


def file_hash(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def stamp_files(files: Iterable[Path]) -> FileStamps:
    """Cheap to take, and different after any edit. Follows links, and leaves out files that are missing."""
    stamps = set()
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamps.add((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(stamps)

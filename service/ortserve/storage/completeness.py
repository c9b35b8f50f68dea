"""Whether a model's upload is finished, as far as its files tell."""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from ortserve.bundle.folder import PROBES_FILE, Bundle
from ortserve.bundle.identity import file_hash, is_visible
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, quoted
from ortserve.storage.store import StoredFile

CHECKSUMS_FILE = "SHA256SUMS"
WEIGHTS_ENDINGS = (".data", "_data")  # after the name of an .onnx file
RECENT_S = 600  # an upload may still be in progress so long after its last file
_CHECKSUM_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(.+)")


def awaited_weights(files: Mapping[Path, StoredFile], is_in_copy: Callable[[Path, StoredFile], bool]) -> str | None:
    """For a model that is being overwritten, and has no checksums. Its small files arrive long before its weights."""
    if any(path.name in (MANIFEST_FILE, CHECKSUMS_FILE) for path in files):
        return None
    for path, file in files.items():
        if not path.exists() or is_in_copy(path, file) or time.time() - file.modified.timestamp() > RECENT_S:
            continue
        for other, weights in files.items():
            if _are_weights_of(other, path) and is_in_copy(other, weights) and weights.modified <= file.modified:
                return (
                    f"{path.name} has changed and {other.name} has not. If it is not going to, add a {CHECKSUMS_FILE} "
                    f"file, or wait {RECENT_S // 60} minutes"
                )
    return None


def _are_weights_of(weights: Path, file: Path) -> bool:
    if file.name == "config.json":
        return weights.parent == file.parent and weights.suffix == ".safetensors"
    return file.suffix == ".onnx" and str(weights).removeprefix(str(file)) in WEIGHTS_ENDINGS


def missing_part(folder: Path) -> str | None:
    """Of a downloaded model, by its checksums."""
    bundles = {file.parent for name in (MANIFEST_FILE, f"*{PROBES_FILE}") for file in folder.rglob(name)}
    problems = [*map(_damage, bundles), *map(_mismatch, folder.rglob(CHECKSUMS_FILE))]
    return next(filter(None, problems), None)


def _damage(folder: Path) -> str | None:
    try:
        damage = Bundle(folder).damage()
    except BundleError as error:
        damage = error
    return f"its files are not those that {MANIFEST_FILE} lists" if damage else None


def _mismatch(checksums: Path) -> str | None:
    """The file is as `sha256sum` writes it."""
    for line in filter(str.strip, checksums.read_text("utf-8-sig", "replace").splitlines()):
        if not (match := _CHECKSUM_LINE.fullmatch(line.strip())):
            return f"{CHECKSUMS_FILE} has the line {quoted(line)}, which is not a checksum and a name"
        if (name := PurePosixPath(match[2])).is_absolute() or ".." in name.parts:
            return f"{CHECKSUMS_FILE} names {quoted(match[2])}, which is outside its folder"
        file = checksums.parent / name
        if is_visible(name) and file != checksums and not (file.is_file() and file_hash(file) == match[1].lower()):
            return f"{quoted(match[2])} is missing, or is not the file that {CHECKSUMS_FILE} lists"
    return None

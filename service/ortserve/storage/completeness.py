"""Whether a model's upload is finished, as far as its files tell."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path, PurePosixPath

from ortserve.bundle.folder import PROBES_FILE, Bundle
from ortserve.bundle.identity import file_hash, is_visible
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, quoted
from ortserve.storage.store import StoredFile

CHECKSUMS_FILE = "SHA256SUMS"
WEIGHTS_ENDINGS = (".data", "_data")  # after the name of an .onnx file
_SAME_UPLOAD_GAP_S = 3600  # the longest pause between two files of one upload
_TORCH_WEIGHTS = (re.compile(r"model(-\d+-of-\d+)?\.safetensors"), re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin"))
# What a Hugging Face model saves beside its weights, and which fits only those.
_SAVED_WITH_WEIGHTS = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|(tokenizer|vocab|added_tokens|special_tokens_map|modules)\.json"
    r"|(vocab|merges)\.txt|.*\.(model|spm)"
)
_CHECKSUM_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(.+)")


def awaited_weights(files: Mapping[Path, StoredFile], is_in_copy: Callable[[Path, StoredFile], bool]) -> str | None:
    """Why a model without checksums must wait for its weights, or None.

    New files must never be served with the weights of an earlier upload.
    """
    if any(path.name in (MANIFEST_FILE, CHECKSUMS_FILE) for path in files):
        return None
    for weights, companions in _saved_together(files):
        times = {path: files[path].modified.timestamp() for path in (*weights, *companions)}
        changed = [path for path in times if not is_in_copy(path, files[path])]
        if not changed:
            continue
        pauses = pairwise(sorted(times.values()))
        latest_upload = max((after for before, after in pauses if after - before > _SAME_UPLOAD_GAP_S), default=0)
        # A local file's mtime is when it was downloaded. Weights older than that belong to its earlier content.
        replaced = max((path.stat().st_mtime for path in changed if path.exists()), default=0)
        for path in weights:
            if times[path] < latest_upload or (path not in changed and times[path] < replaced):
                newest = max(changed, key=times.__getitem__)
                return (
                    f"{newest.name} is from a later upload than {path.name}. If they do belong together, upload "
                    f"{path.name} again, or add a {CHECKSUMS_FILE} file; if the model no longer has it, delete it"
                )
    return None


def _saved_together(paths: Collection[Path]) -> Iterator[tuple[list[Path], list[Path]]]:
    """Each set of weights files, with the other files that describe them."""
    for path in paths:
        if path.suffix == ".onnx":
            yield _onnx_weights(path, paths), [path]
        elif path.name == "config.json":
            beside = [other for other in paths if other.parent == path.parent]
            graphs = [x for x in (path.parent / "model.onnx", path.parent / "onnx/model.onnx") if x in paths][:1]
            kinds = [[other for other in beside if kind.fullmatch(other.name)] for kind in _TORCH_WEIGHTS]
            weights = next(filter(None, kinds), graphs)  # the first kind that is there is the one that is loaded
            yield weights, [other for other in beside if _SAVED_WITH_WEIGHTS.fullmatch(other.name)]


def _onnx_weights(graph: Path, paths: Collection[Path]) -> list[Path]:
    return [weights for ending in WEIGHTS_ENDINGS if (weights := Path(f"{graph}{ending}")) in paths]


def missing_part(folder: Path) -> str | None:
    """What is missing or wrong in a downloaded model, by its manifests and checksums. None if it is whole."""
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
    """The first problem with the files that `checksums` lists, in the format of `sha256sum`. None if all match."""
    for line in filter(str.strip, checksums.read_text("utf-8-sig", "replace").splitlines()):
        if not (match := _CHECKSUM_LINE.fullmatch(line.strip())):
            return f"{CHECKSUMS_FILE} has the line {quoted(line)}, which is not a checksum and a name"
        if (name := PurePosixPath(match[2])).is_absolute() or ".." in name.parts:
            return f"{CHECKSUMS_FILE} names {quoted(match[2])}, which is outside its folder"
        file = checksums.parent / name
        if is_visible(name) and file != checksums and not (file.is_file() and file_hash(file) == match[1].lower()):
            return f"{quoted(match[2])} is missing, or is not the file that {CHECKSUMS_FILE} lists"
    return None

"""A bundle on disk: its graphs, the task's files, test inputs, and the manifest that lists them."""

import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ortserve.bundle.identity import file_hash
from ortserve.bundle.manifest import FORMAT, MAIN_GRAPH, Manifest
from ortserve.bundle.migrations import upgraded
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, first_line
from ortserve.runtime.session import Tensors

PROBES_FILE = "probes.npz"
EVALUATION_FILE = "evaluation.npz"
USUAL_TEXTS_FILE = "usual_texts.npz"
USUAL_TEXTS = 32


@dataclass(frozen=True)
class Probe:
    """A test input: one row, and the original model's outputs for it alone."""

    inputs: Tensors
    outputs: Tensors


class Bundle:
    def __init__(self, folder: Path) -> None:
        """Raises `BundleError` unless `folder` holds a whole bundle that this version can read."""
        self.folder = folder
        try:
            written = upgraded(json.loads((folder / MANIFEST_FILE).read_bytes()))
            if written["format"] != FORMAT:
                raise BundleError(f"{folder} is a bundle of format {written['format']}; upgrade ortserve to read it")
            self.manifest = Manifest.model_validate(written)
            for name, size in self.manifest.files.items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} should have {size} bytes")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, error) from error
        self.graphs = {name: StoredGraph(folder, self.manifest, name) for name in self.manifest.graphs}

    def damage(self) -> BundleError | None:
        changed = [name for name, known in self.manifest.sha256.items() if file_hash(self.folder / name) != known]
        return _damaged(self.folder, ValueError(f"{changed[0]} has changed")) if changed else None


class StoredGraph:
    """One graph of a bundle. Each is tuned, checked and batched on its own."""

    def __init__(self, folder: Path, manifest: Manifest, name: str, fed: Callable[[Tensors], Tensors] = dict) -> None:
        """`fed` changes each test input, for a graph that was rewritten to take it in another form."""
        self._fed = fed
        self.folder = folder
        self.manifest = manifest
        self.name = name
        self.spec = manifest.graphs[name]
        self.file = graph_file(folder, name)

    @cached_property
    def probes(self) -> list[Probe]:
        return self._read(PROBES_FILE)

    @cached_property
    def evaluation(self) -> list[Probe]:
        """Many more, in random order, to judge a lower precision on. Empty for images and tensors without `samples`."""
        return self._read(EVALUATION_FILE) if self._has(EVALUATION_FILE) else []

    @cached_property
    def usual_texts(self) -> list[Tensors]:
        """A few real rows of a text graph, to time it on. Older bundles have them only among their `evaluation`."""
        if not self.spec.max_length:
            return []
        rows = self._read(USUAL_TEXTS_FILE) if self._has(USUAL_TEXTS_FILE) else self.evaluation[:USUAL_TEXTS]
        return [row.inputs for row in rows]

    def _has(self, file: str) -> bool:
        return (self.folder / _file_of(self.name, file)).exists()

    def _read(self, file: str) -> list[Probe]:
        probes: dict[str, Probe] = {}
        try:
            with (
                (self.folder / _file_of(self.name, file)).open("rb") as stream,
                np.load(stream, allow_pickle=False) as arrays,
            ):
                for key, array in arrays.items():
                    number, side, name = key.split("/", 2)
                    probe = probes.setdefault(number, Probe({}, {}))
                    (probe.inputs if side == "inputs" else probe.outputs)[name] = (
                        array.astype(object) if array.dtype.kind == "U" else array
                    )
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise _damaged(self.folder, error) from error
        return [Probe(self._fed(probe.inputs), probe.outputs) for probe in probes.values()]


def graph_file(folder: Path, graph: str) -> Path:
    return folder / f"{graph}.onnx"


def decoder_file(encoder_file: Path) -> Path:
    return encoder_file.with_suffix(".decoder.onnx")


def write_rows(folder: Path, graph: str, file: str, rows: Sequence[Probe]) -> None:
    arrays: dict[str, Any] = {}
    for number, probe in enumerate(rows):
        arrays |= {f"{number}/inputs/{name}": array for name, array in probe.inputs.items()}
        arrays |= {f"{number}/outputs/{name}": array for name, array in probe.outputs.items()}
    if arrays:
        # Strings are objects to ONNX Runtime, and NumPy would pickle those.
        plain: dict[str, Any] = {key: x.astype(str) if x.dtype == object else x for key, x in arrays.items()}
        np.savez(folder / _file_of(graph, file), **plain)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Lists the files that the folder holds, so it comes last."""
    found = sorted(filter(Path.is_file, folder.rglob("*")))
    files = {file.relative_to(folder).as_posix(): file.stat().st_size for file in found}
    listed = {"files": files, "sha256": {name: file_hash(folder / name) for name in files}}
    (folder / MANIFEST_FILE).write_text(manifest.model_copy(update=listed).model_dump_json(), "utf-8")


def _file_of(graph: str, file: str) -> str:
    return file if graph == MAIN_GRAPH else f"{graph}.{file}"


def _damaged(folder: Path, error: Exception) -> BundleError:
    return BundleError(f"the bundle in {folder} is damaged ({first_line(error)}); build it again")

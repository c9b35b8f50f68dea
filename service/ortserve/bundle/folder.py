"""A bundle on disk: the graph, the task's files, probes, and the manifest that lists them."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ortserve.bundle.identity import file_hash
from ortserve.bundle.manifest import FORMAT, Manifest
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, first_line
from ortserve.runtime.session import Tensors

GRAPH_FILE = "model.onnx"
_PROBES_FILE = "probes.npz"
_EVALUATION_FILE = "evaluation.npz"


@dataclass(frozen=True)
class Probe:
    """One row, and the original model's outputs for it alone."""

    inputs: Tensors
    outputs: Tensors


class Bundle:
    def __init__(self, folder: Path) -> None:
        """Raises `BundleError` unless `folder` holds a whole bundle that this version can read."""
        self.folder = folder
        try:
            written = json.loads((folder / MANIFEST_FILE).read_bytes())
            if written["format"] != FORMAT:
                raise BundleError(f"{folder} is a bundle of format {written['format']}; upgrade ortserve to read it")
            self.manifest = Manifest.model_validate(written)
            for name, size in self.manifest.files.items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} should have {size} bytes")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from error

    @property
    def graph(self) -> Path:
        return self.folder / GRAPH_FILE

    @property
    def graph_identity(self) -> str:
        return str(file_hash(self.graph))

    @cached_property
    def probes(self) -> list[Probe]:
        return self._read(_PROBES_FILE)

    @cached_property
    def evaluation(self) -> list[Probe]:
        """Many more, in random order, to judge a lower precision on. Empty for images and tensors without `samples`."""
        return self._read(_EVALUATION_FILE) if _EVALUATION_FILE in self.manifest.files else []

    def damage(self) -> BundleError | None:
        changed = [name for name, known in self.manifest.sha256.items() if file_hash(self.folder / name) != known]
        return self._damaged(ValueError(f"{changed[0]} has changed")) if changed else None

    def _read(self, file: str) -> list[Probe]:
        probes: dict[str, Probe] = {}
        try:
            with np.load(self.folder / file, allow_pickle=False) as arrays:
                for key, array in arrays.items():
                    number, side, name = key.split("/", 2)
                    probe = probes.setdefault(number, Probe({}, {}))
                    (probe.inputs if side == "inputs" else probe.outputs)[name] = array
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise self._damaged(error) from error
        return list(probes.values())

    def _damaged(self, error: Exception) -> BundleError:
        return BundleError(f"the bundle in {self.folder} is damaged ({first_line(error)}); build it again")


def finish_bundle(folder: Path, manifest: Manifest, probes: Sequence[Probe], evaluation: Sequence[Probe]) -> None:
    """Adds the probes and the manifest to a folder that already holds the graph and the task's files."""
    for name, rows in ((_PROBES_FILE, probes), (_EVALUATION_FILE, evaluation)):
        arrays: dict[str, Any] = {}
        for number, probe in enumerate(rows):
            arrays |= {f"{number}/inputs/{name}": array for name, array in probe.inputs.items()}
            arrays |= {f"{number}/outputs/{name}": array for name, array in probe.outputs.items()}
        if arrays:
            np.savez(folder / name, **arrays)
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    listed = {"files": files, "sha256": {name: file_hash(folder / name) for name in files}}
    (folder / MANIFEST_FILE).write_text(manifest.model_copy(update=listed).model_dump_json(), "utf-8")

"""Downloads a hub model, unless its settings show that it will be refused. Runs in a child process."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortserve.builder.hub import Snapshot, download_files, download_settings
from ortserve.builder.originals.base import WeightsNeeded
from ortserve.builder.sources import load_source
from ortserve.child import Progress
from ortserve.config.source import Source


def download(source: dict[str, Any], commit: str | None, progress: Progress) -> dict[str, str]:
    """Returns the local `folder` and its `commit`. Without a `commit`, it takes the source's revision."""
    asked = Source.model_validate(source)
    snapshot = download_settings(asked.location, commit or asked.revision, asked.trust_remote_code, progress)
    if not all((snapshot.folder / name).exists() for name in snapshot.weights):
        _check_settings(asked, snapshot, progress)
        progress(f"downloading the weights of {asked.location}")
        download_files(asked.location, snapshot.folder.name, snapshot.weights)
    return {"folder": str(snapshot.folder), "commit": snapshot.folder.name}


def _check_settings(source: Source, snapshot: Snapshot, progress: Progress) -> None:
    """Runs the model's loader up to where it needs the weights. Empty files stand in for the weight files."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        for name in (*snapshot.settings, *snapshot.weights):
            (model / name).parent.mkdir(parents=True, exist_ok=True)
            (model / name).write_bytes(b"" if name in snapshot.weights else (snapshot.folder / name).read_bytes())
        with suppress(WeightsNeeded):
            without_weights = {"kind": "folder", "location": str(model), "has_weights": False}
            load_source(source.model_copy(update=without_weights), Path(scratch), progress)

"""Writes a built model to an object store."""

from pathlib import Path

from ortserve.bundle.identity import visible_files
from ortserve.config.source import MANIFEST_FILE
from ortserve.storage.store import Store


def upload_model(folder: Path, store: Store) -> None:
    """Manifests go first and the largest file last, so a server sees wrong checksums until the upload is whole."""
    files = sorted(
        visible_files(folder),
        key=lambda file: (file.name != MANIFEST_FILE, file.suffix != ".yaml", file.stat().st_size),
    )
    names = {file: file.relative_to(folder).as_posix() for file in files}
    earlier = store.files()
    for file, name in names.items():
        store.upload(name, file)
    for name in earlier.keys() - names.values():
        store.delete(earlier[name])

"""`ortserve build --out`: a model's bundles, with a model.yaml that serves them as its own config would."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import visible_files
from ortserve.config.discovery import ModelEntry
from ortserve.config.model import FORMAT, ModelConfig
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError
from ortserve.storage.store import Store
from ortserve.storage.upload import upload_model

_CONFIG_FILE = "model.yaml"
_MODEL_KEYS = {"default", "optional", "load", "rollout", "allow_mixed_vectors"}
_SERVING_KEYS = {
    "provider",
    "backend",
    "precision",
    "fallbacks",
    "batching",
    "accuracy",
    "buckets",
    "tf32",
    "example",
    "uses",
}


def export_model(entry: ModelEntry, bundles: Mapping[str, Bundle], out: Path | Store) -> str:
    """`bundles` are by version. Returns where the model now is."""
    if isinstance(out, Store):
        store = Store(f"{out.url}/{entry.name}")
        if present := store.files():
            _require_built(store.url, present)
        with tempfile.TemporaryDirectory() as scratch:
            upload_model(_assemble(entry, bundles, Path(scratch)), store)
        return store.url
    folder = out / entry.name
    if folder.exists():
        _require_built(str(folder), [file.relative_to(folder).as_posix() for file in visible_files(folder)])
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
            new = _assemble(entry, bundles, Path(scratch, "new"))
            if folder.exists():
                folder.rename(Path(scratch, "old"))
            new.rename(folder)
    except OSError as error:
        raise BundleError(f"cannot write {folder}: {error}") from error
    return str(folder)


def _require_built(place: str, files: Collection[str]) -> None:
    """Raises unless `files` are an earlier build's output: a bundle, or a config and a bundle for each version."""
    parts = {name.partition("/")[0] for name in files} - {_CONFIG_FILE}
    only_manifests = all(name.endswith(MANIFEST_FILE) for name in files)  # as an interrupted upload leaves it
    # In a folder of built models, each bundle has a config of its own.
    are_versions = [f"{part}/{MANIFEST_FILE}" in files and f"{part}/{_CONFIG_FILE}" not in files for part in parts]
    if not (MANIFEST_FILE in files or (parts and all(are_versions) and (_CONFIG_FILE in files or only_manifests))):
        raise BundleError(f"{place} exists and is not a bundle, so it is left alone; choose another --out")


def _assemble(entry: ModelEntry, bundles: Mapping[str, Bundle], folder: Path) -> Path:
    versions = {}
    for name, version in entry.versions().items():
        shutil.copytree(bundles[name].folder, folder / name, dirs_exist_ok=True)
        shares = entry.config.all_versions[name].model_dump(include={"traffic", "shadow"}, exclude_defaults=True)
        versions[name] = {"source": f"./{name}" if name else "."} | shares | _serving_keys(version.config)
    config = {"format": FORMAT} | ({"versions": versions} if entry.config.versions else versions[""])
    config |= entry.config.model_dump(mode="json", include=_MODEL_KEYS, exclude_defaults=True)
    (folder / _CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
    return folder


def _serving_keys(config: ModelConfig) -> dict[str, Any]:
    kept = config.model_dump(mode="json", include=_SERVING_KEYS, exclude_defaults=True)
    if limits := {name: each.max_shape for name, each in (config.inputs or {}).items() if each.max_shape}:
        kept["inputs"] = {name: {"max_shape": list(shape)} for name, shape in limits.items()}
    return kept

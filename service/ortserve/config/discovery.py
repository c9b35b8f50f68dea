"""Turns the paths and hub ids on the command line into named models."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortserve.config.model import ModelConfig, read_model_config
from ortserve.config.source import FILE_KINDS, MANIFEST_FILE, Source, resolve_source
from ortserve.errors import ConfigError, quoted

log = logging.getLogger(__name__)

_CONFIG_NAMES = ("model.yaml", "model.yml")
_SELF_DESCRIBING = (MANIFEST_FILE, "config.json", "modules.json")


@dataclass(frozen=True)
class ModelEntry:
    name: str
    config: ModelConfig
    folder: Path  # what the config's paths are relative to

    def source(self, convert: bool = True) -> Source:
        source = resolve_source(self.config, self.folder)
        if not convert and source.kind in ("onnx", "bundle"):
            raise ConfigError(f"provider torch needs a PyTorch model, and {source.location} holds only a graph")
        return source.model_copy(update={"convert": convert})


def discover(targets: Sequence[str], only: Sequence[str] = ()) -> list[ModelEntry]:
    """The models that `targets` hold, or those of them named in `only`; the others' configs are not read."""
    found: dict[str, Path | str] = {}
    for target in targets:
        for name, origin in _named_origins(target):
            if name in found:
                raise ConfigError(f"two models are named {quoted(name)}: {found[name]} and {origin}; rename one")
            found[name] = origin
    for name in only:
        if name not in found:
            raise ConfigError(f"--model: there is no model {quoted(name)}; found: {', '.join(found)}")
    entries = [_entry(name, origin) for name, origin in found.items() if not only or name in only]
    defaults = [entry.name for entry in entries if entry.config.default]
    if len(defaults) > 1:
        raise ConfigError(f"only one model can have `default: true`, but these do: {', '.join(defaults)}")
    return entries


def _named_origins(target: str) -> Iterator[tuple[str, Path | str]]:
    path = Path(os.path.abspath(Path(target).expanduser()))
    if path.is_file() and path.suffix.lower() in (".yaml", ".yml"):
        yield (path.parent.name if path.name.lower() in _CONFIG_NAMES else path.stem), path
    elif path.is_dir():
        if _is_model_folder(path):
            yield path.name, path
        else:
            yield from _repository(path)
    elif path.exists():
        yield path.stem, str(path)
    elif target.startswith((".", "/", "~")) or target.endswith("/"):
        raise ConfigError(f"{target} does not exist. Name a folder of models, a model file or a hub id")
    else:
        yield target.rsplit("/", 1)[-1], target


def _repository(folder: Path) -> Iterator[tuple[str, Path | str]]:
    empty = True
    for child in sorted(folder.iterdir()):
        if child.name.startswith((".", "__")):
            continue
        if child.is_dir() and _is_model_folder(child):
            empty = False
            yield child.name, child
        elif child.is_dir():
            log.warning("skipping %s: it has no model.yaml", child)
        elif child.suffix.lower() in FILE_KINDS:
            empty = False
            yield child.stem, str(child)
    if empty:
        raise ConfigError(f"{folder} holds no model: expected a model.yaml in it, or in each of its subfolders")


def _config_file(folder: Path) -> Path | None:
    files = [child for child in sorted(folder.iterdir()) if child.name.lower() in _CONFIG_NAMES]
    if len(files) > 1:
        raise ConfigError(f"{folder} has both {files[0].name} and {files[1].name}; keep one")
    return files[0] if files else None


def _is_model_folder(folder: Path) -> bool:
    return _config_file(folder) is not None or any((folder / name).exists() for name in _SELF_DESCRIBING)


def _entry(name: str, origin: Path | str) -> ModelEntry:
    if isinstance(origin, Path) and (file := _config_file(origin) if origin.is_dir() else origin):
        return ModelEntry(name, read_model_config(file), file.parent)
    return ModelEntry(name, ModelConfig(source=str(origin)), Path.cwd())

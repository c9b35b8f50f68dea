"""Turns the paths and hub ids on the command line into named models."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ortserve.config.model import ModelConfig, read_model_config
from ortserve.config.source import FILE_KINDS, HOOKS_FILE, MANIFEST_FILE, Source, resolve_source
from ortserve.errors import ConfigError, quoted

log = logging.getLogger(__name__)

_CONFIG_NAMES = ("model.yaml", "model.yml")
_SELF_DESCRIBING = (MANIFEST_FILE, "config.json", "modules.json")

Place = Path | str  # a model's folder or config file; or a source that has no config


@dataclass(frozen=True)
class ModelEntry:
    name: str
    config: ModelConfig
    folder: Path  # what the config's paths are relative to
    has_config_file: bool = False

    @classmethod
    def unread(cls, name: str) -> "ModelEntry":
        """Stands in while a model has no config that can be read."""
        return cls(name, ModelConfig(source=name), Path())

    def source(self, convert: bool = True) -> Source:
        source = resolve_source(self.config, self.folder)
        if not convert and source.kind in ("onnx", "bundle"):
            raise ConfigError(f"provider torch needs a PyTorch model, and {source.location} holds only a graph")
        hooks = self.folder / HOOKS_FILE
        # Only beside a model.yaml: in a folder that came from the hub, it would be a stranger's code.
        has_hooks = self.has_config_file and hooks.exists()
        if has_hooks and source.kind == "bundle" and not source.path.samefile(self.folder):
            raise ConfigError(f"{hooks} cannot be added to a built bundle; build the bundle with it")
        return source.model_copy(update={"convert": convert, "hooks": hooks if has_hooks else None})


def find_models(targets: Sequence[str]) -> dict[str, Place]:
    found: dict[str, Place] = {}
    for target in targets:
        for name, place in _named_places(target):
            if name in found:
                raise ConfigError(f"two models are named {quoted(name)}: {found[name]} and {place}; rename one")
            found[name] = place
    return found


def discover(targets: Sequence[str], only: Sequence[str] = (), may_be_empty: bool = False) -> list[ModelEntry]:
    """The models that `targets` hold, or those of them named in `only`; the others' configs are not read."""
    found = find_models(targets)
    for folder in map(_absolute, targets):
        if folder.is_dir() and not _is_model_folder(folder):
            for child in _visible_children(folder):
                if child.is_dir() and not _is_model_folder(child):
                    log.warning("skipping %s: it has no readable model.yaml", child)
            if not (may_be_empty or any(_repository(folder))):
                raise ConfigError(f"{folder} holds no model: expected a model.yaml in it, or in each of its subfolders")
    for name in only:
        if name not in found:
            raise ConfigError(f"--model: there is no model {quoted(name)}; found: {', '.join(found)}")
    entries = [read_entry(name, place) for name, place in found.items() if not only or name in only]
    defaults = [entry.name for entry in entries if entry.config.default]
    if len(defaults) > 1:
        raise ConfigError(f"only one model can have `default: true`, but these do: {', '.join(defaults)}")
    return entries


def _absolute(target: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(target)))


def _named_places(target: str) -> Iterator[tuple[str, Place]]:
    path = _absolute(target)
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


def _repository(folder: Path) -> Iterator[tuple[str, Place]]:
    for child in _visible_children(folder):
        if child.is_dir() and _is_model_folder(child):
            yield child.name, child
        elif child.is_file() and child.suffix.lower() in FILE_KINDS:
            yield child.stem, str(child)


def _visible_children(folder: Path) -> list[Path]:
    try:
        return [child for child in sorted(folder.iterdir()) if not child.name.startswith((".", "__"))]
    except OSError as error:
        raise ConfigError(f"cannot read the folder of models: {error}") from error


def _config_file(folder: Path) -> Path | None:
    files = [child for child in sorted(folder.iterdir()) if child.name.lower() in _CONFIG_NAMES]
    if len(files) > 1:
        raise ConfigError(f"{folder} has both {files[0].name} and {files[1].name}; keep one")
    return files[0] if files else None


def _is_model_folder(folder: Path) -> bool:
    with suppress(PermissionError):  # such as a volume's lost+found
        return any(child.name.lower() in _CONFIG_NAMES or child.name in _SELF_DESCRIBING for child in folder.iterdir())
    return False


def read_entry(name: str, place: Place) -> ModelEntry:
    if isinstance(place, Path) and (file := _config_file(place) if place.is_dir() else place):
        return ModelEntry(name, read_model_config(file), file.parent, has_config_file=True)
    return ModelEntry(name, ModelConfig(source=str(place)), Path.cwd())

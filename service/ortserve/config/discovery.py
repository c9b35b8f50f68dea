"""Turns the paths and hub ids on the command line into named models."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ortserve.config.device import DeviceChoice
from ortserve.config.fields import explain
from ortserve.config.model import ModelConfig, read_model_config
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import FILE_KINDS, HOOKS_FILE, MANIFEST_FILE, Source, resolve_source
from ortserve.config.triton import MODEL_FILES, TRITON_CONFIG, VERSION_FOLDER, with_triton_keys
from ortserve.config.yolo import is_yolo_file
from ortserve.errors import ConfigError, quoted

log = logging.getLogger(__name__)

_CONFIG_NAMES = ("model.yaml", "model.yml")
_SELF_DESCRIBING = (MANIFEST_FILE, "config.json", "modules.json", "adapter_config.json")

Location = Path | str  # a model's folder or config file; or a source that has no config


@dataclass(frozen=True)
class ModelEntry:
    name: str
    config: ModelConfig
    folder: Path  # what the config's paths are relative to
    has_config_file: bool = False
    version: str = ""  # its name under `versions`, in an entry that stands for one of them

    @classmethod
    def unread(cls, name: str) -> "ModelEntry":
        """A placeholder entry for a model whose config has not been read, or cannot be."""
        return cls(name, ModelConfig(source=name), Path())

    def versions(self) -> dict[str, "ModelEntry"]:
        """An entry for each version to load. A model without `versions` has one, whose name is empty."""
        config = self.config
        return {name: replace(self, config=config.of_version(name), version=name) for name in config.all_versions}

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".rstrip()

    def with_keys(self, keys: Mapping[str, Any]) -> "ModelEntry":
        """With some of model.yaml's keys replaced, as by a flag."""
        try:
            device = DeviceChoice.model_validate({key: keys[key] for key in keys.keys() & DeviceChoice.model_fields})
            written = self.config.model_dump(exclude_unset=True)
            config = written | dict(keys) | self.config.overridden_by(device).model_dump()
            return replace(self, config=ModelConfig.model_validate(config))
        except ValidationError as error:
            raise ConfigError(explain(error)) from error

    def source(self, convert: bool = True) -> Source:
        source = resolve_source(self.config, self.folder)
        if not convert and source.kind in ("onnx", "bundle") and not self.config.uses:
            raise ConfigError(f"provider torch needs a PyTorch model, and {source.location} holds only a graph")
        # hooks.py counts only beside a model.yaml: in a folder that came from the hub, it would be a stranger's code.
        hooks = _one_file(self.folder, (HOOKS_FILE,)) if self.has_config_file else None
        if hooks and source.kind == "bundle" and not source.path.samefile(self.folder):
            raise ConfigError(f"{hooks} cannot be added to a built bundle; build the bundle with it")
        if source.kind == "chain":
            if hooks and not hooks.samefile(source.path):
                raise ConfigError(f"{hooks} has no effect on a chain; move its code into {source.path.name}")
            return source
        if source.files and not hooks:
            raise ConfigError(f"`files` are for a {HOOKS_FILE} beside model.yaml, and there is none")
        source = source.model_copy(update={"convert": convert, "hooks": hooks})
        if source.kind == "onnx" and not (source.task or _is_set_up_for_tensors(source)) and is_yolo_file(source.path):
            return source.model_copy(update={"task": DETECTS_OBJECTS})
        return source


@dataclass(frozen=True)
class Selection:
    """The models that a command line asks for."""

    targets: Sequence[str]  # paths and hub ids
    only: Sequence[str] = ()  # the names of the models to use; other models' configs are not read
    name: str | None = None  # this and `task` need there to be just one model
    task: str | None = None

    def including(self, names: Iterable[str]) -> "Selection":
        return replace(self, only=(*self.only, *names)) if self.only and not (self.name or self.task) else self

    def locations(self) -> dict[str, Location]:
        found = _find_models(self.targets)
        chosen = {name: location for name, location in found.items() if not self.only or name in self.only}
        if len(chosen) > 1 and (self.name or self.task):
            flag = "--name" if self.name else "--task"
            raise ConfigError(f"{flag} is for one model, but there are {', '.join(chosen)}; pick one with --model")
        return {self.name or name: location for name, location in chosen.items()}

    def read(self, name: str, location: Location) -> ModelEntry:
        if isinstance(location, Path) and (file := _config_file(location) if location.is_dir() else location):
            config = read_model_config(file, lambda keys: _with_own_source(file.parent, keys))
            entry = ModelEntry(name, config, file.parent, has_config_file=True)
        elif (
            isinstance(location, Path)
            and (not _has_description(location) or (location / TRITON_CONFIG).exists())
            and _is_tritons(location)
        ):
            try:
                entry = ModelEntry(name, ModelConfig.model_validate(with_triton_keys(location, {})), location)
            except ValidationError as error:
                raise ConfigError(f"{location / TRITON_CONFIG}: {explain(error)}") from error
        else:
            entry = ModelEntry(name, ModelConfig(source=str(location)), Path.cwd())
        return entry.with_keys({"task": self.task}) if self.task else entry

    def entries(self, may_be_empty: bool = False) -> list[ModelEntry]:
        found = _find_models(self.targets)
        for folder in map(_absolute, self.targets):
            if folder.is_dir() and not _is_model_folder(folder):
                _check_repository(folder, may_be_empty)
        for name in self.only:
            if name not in found:
                raise ConfigError(f"--model: there is no model {quoted(name)}; found: {', '.join(found)}")
        entries = [self.read(name, location) for name, location in self.locations().items()]
        defaults = [entry.name for entry in entries if entry.config.default]
        if len(defaults) > 1:
            raise ConfigError(f"only one model can have `default: true`, but these do: {', '.join(defaults)}")
        return entries


def _is_set_up_for_tensors(source: Source) -> bool:
    is_tritons = VERSION_FOLDER.fullmatch(source.path.parent.name)
    return bool(source.hooks or source.whole or is_tritons or (source.samples and source.samples.is_file()))


def _with_own_source(folder: Path, keys: dict[str, Any]) -> dict[str, Any]:
    """Completes a model.yaml that names no source, if its folder could be served without that file."""
    if _is_tritons(folder):
        return with_triton_keys(folder, keys)
    return keys | {"source": "."} if any((folder / name).is_file() for name in _SELF_DESCRIBING) else keys


def _find_models(targets: Sequence[str]) -> dict[str, Location]:
    found: dict[str, Location] = {}
    for target in targets:
        for name, location in _named_locations(target):
            if name in found:
                raise ConfigError(f"two models are named {quoted(name)}: {found[name]} and {location}; rename one")
            found[name] = location
    return found


def _check_repository(folder: Path, may_be_empty: bool) -> None:
    for child in _visible_children(folder):
        if child.is_dir() and not _is_model_folder(child):
            log.warning("skipping %s: it has no readable model.yaml, nor a config.pbtxt with 1/model.onnx", child)
    if not (may_be_empty or any(_repository(folder))):
        raise ConfigError(f"{folder} holds no model: expected a model.yaml in it, or in each of its subfolders")


def _absolute(target: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(target)))


def _named_locations(target: str) -> Iterator[tuple[str, Location]]:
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


def _repository(folder: Path) -> Iterator[tuple[str, Location]]:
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
    return _one_file(folder, _CONFIG_NAMES)


def _one_file(folder: Path, names: Sequence[str]) -> Path | None:
    """The folder's file that has one of `names` in any letter case, or None. Raises if there are several."""
    files = [child for child in sorted(folder.iterdir()) if child.name.lower() in names]
    if len(files) > 1:
        raise ConfigError(f"{folder} has both {files[0].name} and {files[1].name}; keep one")
    return files[0] if files else None


def describes_a_model(file_name: str) -> bool:
    return file_name.lower() in _CONFIG_NAMES or file_name in _SELF_DESCRIBING


def is_triton_layout(files: Collection[str]) -> bool:
    """Whether a folder with these relative paths is one model for Triton's ONNX or PyTorch backend."""
    paths = [name.split("/") for name in files]
    versions = [path for path in paths if len(path) > 1 and VERSION_FOLDER.fullmatch(path[0])]
    if TRITON_CONFIG in files:
        return any(path[-1].endswith((".onnx", ".pt")) for path in versions)
    # A folder of models may have one whose name is a number.
    has_models = any(
        describes_a_model(path[-1]) or not path[0].isdigit() if len(path) > 1 else Path(path[0]).suffix in FILE_KINDS
        for path in paths
    )
    return not has_models and any(path[1] in MODEL_FILES for path in versions)


def _is_tritons(folder: Path) -> bool:
    if not any(VERSION_FOLDER.fullmatch(child.name) for child in folder.iterdir()):
        return False
    found = (file for pattern in ("[!.]*", "[!.]*/*", "[0-9]*/*/*.onnx") for file in folder.glob(pattern))
    return is_triton_layout([file.relative_to(folder).as_posix() for file in found])


def _has_description(folder: Path) -> bool:
    return any(describes_a_model(child.name) for child in folder.iterdir())


def _is_model_folder(folder: Path) -> bool:
    with suppress(PermissionError):  # such as a volume's lost+found
        return _has_description(folder) or _is_tritons(folder)
    return False

"""Where a model comes from, and the part of its config that shapes the converted graph."""

import os
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ortserve.config.device import DeviceChoice
from ortserve.config.fields import CHAIN_TASK, RAW_TASK
from ortserve.config.model import InputConfig, LoadConfig, ModelConfig, Pooling, TaskName
from ortserve.config.own_images import DETECTS_OBJECTS, ImageConfig, own_task, read_labels
from ortserve.errors import ConfigError, quoted

MANIFEST_FILE = "bundle.json"
HOOKS_FILE = "hooks.py"
USUAL_INPUTS = "inputs: {x: {dtype: float32, shape: [64]}}"
SourceKind = Literal["hub", "folder", "python", "pt2", "torchscript", "onnx", "bundle", "chain"]
FILE_KINDS: dict[str, SourceKind] = {".onnx": "onnx", ".pt2": "pt2"}

_OWN_KINDS = ("python", "pt2", "torchscript", "onnx")
_KINDS_WITH_INPUTS = ("python", "torchscript")  # their files need not describe the model's inputs
_CHAIN_KEYS = {"source", "task", "uses", "files", "example", "format", *DeviceChoice.model_fields}
_HUGGING_FACE_KEYS = ("prompts", "default_prompt", "max_length", "pooling", "ignore_language_model", "generation")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PYTHON = re.compile(r"(?P<file>.+\.py)(:(?P<function>\w+))?", re.IGNORECASE)


class Source(BaseModel):
    """All that a build needs. Paths are absolute."""

    model_config = ConfigDict(frozen=True)

    kind: SourceKind
    location: str  # a hub id, or a path
    function: str | None = None
    revision: str = "main"
    trust_remote_code: bool = False
    task: TaskName | None = None
    weights: Path | None = None
    weights_key: str | None = None
    samples: Path | None = None
    hooks: Path | None = None
    files: dict[str, Path] = {}  # files and folders for its hooks or its chain, by their path in the bundle
    inputs: dict[str, InputConfig] | None = None
    outputs: tuple[str, ...] = ()  # the outputs' names, in order. An empty name drops that output
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    max_length: int | None = None
    labels: tuple[str, ...] | None = None
    labels_file: Path | None = None  # the file that `labels` were read from
    image: ImageConfig | None = None
    convert: bool = True  # if not, the bundle has probes but no graph, and PyTorch runs the model
    pooling: Pooling | None = None
    whole: bool = False  # the first axis of its tensors is the model's own, and not the batch
    allow_chance: bool = False
    ignore_language_model: bool = False
    generation: dict[str, Any] = {}  # in place of the model's saved settings
    has_weights: bool = True  # false while only the settings of a hub model have been downloaded

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def may_need_torch(self) -> bool:
        """Whether it is of a kind that often does not convert, and that `provider: auto` then runs on PyTorch."""
        return self.kind == "torchscript" or (self.kind == "python" and self.task == DETECTS_OBJECTS)


def resolve_source(config: ModelConfig, folder: Path) -> Source:
    """Reads `config`'s paths as relative to `folder`."""

    def existing(key: str, written: str) -> Path:
        path = (folder / os.path.expanduser(written)).absolute()
        if not path.exists():
            raise ConfigError(f"{key}: {path} does not exist")
        return path

    kind, written, function = _classify(config.source, folder)
    if config.files and kind == "bundle":
        raise ConfigError("`files` cannot be added to a built bundle; build the bundle with them")
    files = _by_place([existing("files", each) for each in config.files], folder)
    if (config.uses or config.task == CHAIN_TASK) and kind != "bundle":
        _require_chain(config, kind)
        return Source(kind="chain", location=str(existing("source", written)), function=function, files=files)
    if kind in _OWN_KINDS:
        config = config.model_copy(update={"task": own_task(config.task, config.image, bool(config.labels))})
    if (config.image or (kind in _OWN_KINDS and config.task == DETECTS_OBJECTS)) and not config.batching.enabled:
        raise ConfigError(only_for_tensors(str(config.task)))
    inputs = _declared_inputs(config, kind)
    if kind not in _OWN_KINDS and (config.image or (config.labels and kind == "bundle")):
        key = "image" if config.image else "labels"
        raise ConfigError(f"`{key}` has no effect here, because the source already contains it; remove the key")
    labels_file = existing("labels", config.labels) if isinstance(config.labels, str) else None
    if kind not in ("hub", "folder"):
        for key in filter(partial(getattr, config), _HUGGING_FACE_KEYS):
            fix = "set it where the bundle is built" if kind == "bundle" else "it is for Hugging Face models"
            raise ConfigError(f"`{key}` has no effect on this source; {fix}")
    return Source(
        kind=kind,
        location=written if kind == "hub" else str(existing("source", written)),
        function=function or ("build" if kind == "python" else None),
        revision=config.revision,
        trust_remote_code=config.trust_remote_code,
        task=config.task,
        weights=existing("weights", config.weights) if config.weights else None,
        weights_key=config.weights_key,
        files=files,
        outputs=config.outputs,
        samples=existing("samples", config.samples) if config.samples else None,
        inputs=inputs,
        prompts=config.prompts,
        default_prompt=config.default_prompt,
        max_length=config.max_length,
        labels=read_labels(labels_file) if labels_file else config.labels,
        labels_file=labels_file,
        image=config.image,
        pooling=config.pooling,
        whole=not config.batching.enabled,
        allow_chance=config.accuracy.allow_chance,
        ignore_language_model=config.ignore_language_model,
        generation=config.generation.model_dump(exclude_none=True) if config.generation else {},
    )


def _declared_inputs(config: ModelConfig, kind: SourceKind) -> dict[str, InputConfig] | None:
    written = config.inputs or {}
    if config.weights_key and not config.weights:
        raise ConfigError("`weights_key` picks a state dict in the file that `weights` names; add that key")
    if config.outputs and kind != "torchscript":
        raise ConfigError("`outputs` is for a TorchScript file; other models name their outputs themselves")
    has_only_limits = all(each.max_shape for each in written.values())
    if (kind != "python" and config.weights) or not (kind in _KINDS_WITH_INPUTS or has_only_limits):
        raise ConfigError(
            "`weights` and `inputs` belong to a `model.py:build` source, and `inputs` also to a TorchScript file; "
            "other sources take only `max_shape`"
        )
    has_shapes = [each.shape is not None for each in written.values()]
    if config.task == DETECTS_OBJECTS and any(has_shapes):
        raise ConfigError(f"`inputs` has no effect on the task {DETECTS_OBJECTS}; remove it")
    if kind not in _KINDS_WITH_INPUTS or config.task == DETECTS_OBJECTS:
        return None
    if config.image and not written:
        return {"pixel_values": InputConfig(shape=config.image.shape)}
    if kind == "torchscript" and has_only_limits and not any(has_shapes):
        return None
    if not (written and all(has_shapes)):
        raise ConfigError(f"a Python source needs a model.yaml with `inputs`, such as `{USUAL_INPUTS}`")
    return {name: each.model_copy(update={"max_shape": None}) for name, each in written.items()}


def _by_place(paths: list[Path], folder: Path) -> dict[str, Path]:
    """By path in the bundle. A file in the model's folder keeps its relative path, and any other goes to the top."""
    home = Path(os.path.abspath(folder))
    places: dict[str, Path] = {}
    for path in map(Path, map(os.path.abspath, paths)):
        if home.is_relative_to(path):
            raise ConfigError(f"files: {path} holds the model itself; list the files that your code needs")
        place = path.relative_to(home).as_posix() if path.is_relative_to(home) else path.name
        if places.setdefault(place, path) != path:
            raise ConfigError(f"files: {places[place]} and {path} would have the same name in the bundle")
    return places


def _require_chain(config: ModelConfig, kind: SourceKind) -> None:
    if kind != "python" or not config.uses or config.task not in (None, CHAIN_TASK):
        raise ConfigError("a chain needs both `source: chain.py:predict` and `uses: [<the models that it calls>]`")
    written = config.model_dump(include=LoadConfig.model_fields.keys() - _CHAIN_KEYS, exclude_defaults=True)
    if key := next(iter(written), None):
        raise ConfigError(f"`{key}` has no effect on a chain; set it on the models that it uses")


def only_for_tensors(task: str) -> str:
    return (
        f"`batching.enabled: false` is for the task {RAW_TASK}, and this model's is {task}; to run its inputs one at a "
        "time, set `batching.max_size: 1`"
    )


def is_torchscript(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _classify(written: str, folder: Path) -> tuple[SourceKind, str, str | None]:
    path = folder / os.path.expanduser(written)
    if path.is_dir():
        return ("bundle" if (path / MANIFEST_FILE).exists() else "folder"), written, None
    if python := _PYTHON.fullmatch(written):
        return "python", python["file"], python["function"]
    if path.suffix.lower() != ".onnx" and is_torchscript(path):
        return "torchscript", written, None
    if kind := FILE_KINDS.get(path.suffix.lower()):
        return kind, written, None
    if path.exists():
        raise ConfigError(
            f"source: {path} is not a .onnx, .pt2, .py or TorchScript file. For a file of weights, write a model.yaml "
            "with `source: model.py:build` and `weights: <file>`"
        )
    if _HUB_ID.fullmatch(written):
        return "hub", written, None
    raise ConfigError(f"source: {quoted(written, 200)} is neither an existing path nor a hub id")

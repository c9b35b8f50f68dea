"""Where a model comes from, and the part of its config that shapes the converted graph."""

import os
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ortserve.config.fields import RAW_TASK
from ortserve.config.model import InputConfig, ModelConfig, Pooling, TaskName
from ortserve.config.own_images import ImageConfig, own_task, read_labels
from ortserve.errors import ConfigError, quoted

MANIFEST_FILE = "bundle.json"
HOOKS_FILE = "hooks.py"
TORCHSCRIPT_ADVICE = (
    "is a TorchScript program. Return `torch.jit.load(<file>)` from the function of a `model.py:build` source, and "
    "set `provider: torch`"
)
SourceKind = Literal["hub", "folder", "python", "pt2", "onnx", "bundle"]
FILE_KINDS: dict[str, SourceKind] = {".onnx": "onnx", ".pt2": "pt2"}

_OWN_KINDS = ("python", "pt2", "onnx")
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
    samples: Path | None = None
    hooks: Path | None = None
    inputs: dict[str, InputConfig] | None = None
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    max_length: int | None = None
    labels: tuple[str, ...] | None = None
    labels_file: Path | None = None  # that they were read from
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


def resolve_source(config: ModelConfig, folder: Path) -> Source:
    """Reads `config`'s paths as relative to `folder`."""

    def existing(key: str, written: str) -> Path:
        path = (folder / os.path.expanduser(written)).absolute()
        if not path.exists():
            raise ConfigError(f"{key}: {path} does not exist")
        return path

    kind, written, function = _classify(config.source, folder)
    if kind in _OWN_KINDS:
        config = config.model_copy(update={"task": own_task(config.task, config.image, bool(config.labels))})
    if config.image and not config.batching.enabled:
        raise ConfigError(only_for_tensors(str(config.task)))
    if kind == "python" and config.image and not config.inputs:
        config = config.model_copy(update={"inputs": {"pixel_values": InputConfig(shape=config.image.shape)}})
    if kind == "python" and not (config.inputs and all(each.shape is not None for each in config.inputs.values())):
        raise ConfigError(
            "a Python source needs a model.yaml with `inputs`, such as `inputs: {x: {dtype: float32, shape: [64]}}`"
        )
    if kind != "python" and (config.weights or not all(each.max_shape for each in (config.inputs or {}).values())):
        raise ConfigError(
            "`weights` and `inputs` belong to a `model.py:build` source; other sources take only `max_shape`"
        )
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
        function=function,
        revision=config.revision,
        trust_remote_code=config.trust_remote_code,
        task=config.task,
        weights=existing("weights", config.weights) if config.weights else None,
        samples=existing("samples", config.samples) if config.samples else None,
        inputs={name: each.model_copy(update={"max_shape": None}) for name, each in config.inputs.items()}
        if kind == "python" and config.inputs
        else None,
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
        return "python", python["file"], python["function"] or "build"
    if kind := FILE_KINDS.get(path.suffix.lower()):
        return kind, written, None
    if is_torchscript(path):
        raise ConfigError(f"source: {path} {TORCHSCRIPT_ADVICE}")
    if path.exists():
        raise ConfigError(
            f"source: {path} is not a .onnx, .pt2 or .py file. For a file of weights, write a model.yaml "
            "with `source: model.py:build` and `weights: <file>`"
        )
    if _HUB_ID.fullmatch(written):
        return "hub", written, None
    raise ConfigError(f"source: {quoted(written, 200)} is neither an existing path nor a hub id")

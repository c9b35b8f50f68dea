"""`model.py:build`."""

import importlib.util
import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ortserve.builder.files_read import files_read
from ortserve.builder.sources.original import LoadedModel, tensor_model
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.bundle.manifest import InputSpec
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line

_model_folders: list[Path] = []


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    with files_read(source.path.parent) as files:
        build = _import_builder(source)
        model = _built(build, source)
    warnings = []
    if source.weights:
        _load_weights(model, source.weights)
    elif not all(map(torch.equal, model.parameters(), _built(build, source).parameters())):
        warnings.append(f"{source.function}() returns random weights, and model.yaml names no `weights`")
    specs = tuple(
        InputSpec(name=name, dtype=spec.dtype, shape=spec.shape or ()) for name, spec in (source.inputs or {}).items()
    )
    call = partial(_call, by_name=_takes_names(model, [spec.name for spec in specs]))
    return tensor_model(TorchOriginal(model.eval(), call), specs, files=files).with_warnings(*warnings)


def _call(model: nn.Module, inputs: dict[str, torch.Tensor], by_name: bool) -> Any:
    return model(**inputs) if by_name else model(*inputs.values())


def _takes_names(model: nn.Module, names: list[str]) -> bool:
    """Inputs go by name; if `forward` has none of the names, in the order written."""
    parameters = inspect.signature(model.forward).parameters
    unknown = [name for name in names if name not in parameters]
    kinds = {parameter.kind for parameter in parameters.values()}
    if not unknown or kinds == {inspect.Parameter.VAR_KEYWORD}:
        return True
    if unknown == names:
        return False
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return True
    raise SourceError(f"inputs: forward has no parameter {unknown[0]!r}; it has {', '.join(parameters)}")


def _import_builder(source: Source) -> Any:
    spec = importlib.util.spec_from_file_location("ortserve_user_model", source.path)
    if spec is None:
        raise SourceError(f"{source.path} is not a Python file")
    # Under `provider: torch` several models load in one process, and each may have a `utils.py` of its own.
    for sibling in source.path.parent.iterdir():
        loaded_from = getattr(sys.modules.get(sibling.stem), "__file__", None)
        if loaded_from and any(map(Path(loaded_from).is_relative_to, _model_folders)):
            for name in [name for name in sys.modules if name.partition(".")[0] == sibling.stem]:
                del sys.modules[name]
    _model_folders.append(source.path.parent)
    sys.path.insert(0, str(source.path.parent))
    sys.dont_write_bytecode = True
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader: its bytecode cache misses an edit of equal size made within a second.
        exec(compile(source.path.read_bytes(), source.path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise SourceError(f"importing {source.path} failed: {first_line(error)}") from error
    build = getattr(module, source.function or "", None)
    if not callable(build):
        raise SourceError(f"{source.path} has no function {source.function}()")
    return build


def _built(build: Any, source: Source) -> nn.Module:
    try:
        model = build()
    except Exception as error:
        raise SourceError(f"{source.path}:{source.function}() failed: {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise SourceError(f"{source.function}() must return a torch.nn.Module, not {type(model).__name__}")
    return model


def _load_weights(model: nn.Module, file: Path) -> None:
    try:
        if file.suffix.lower() == ".safetensors":
            safetensors.torch.load_model(model, file)
            return
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise SourceError(
                f"{file} is not a weights-only state dict, and other pickles are never loaded; "
                "save it with torch.save(model.state_dict(), path) or as safetensors"
            ) from error
        model.load_state_dict(state)
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(f"{file} does not fit the model: {' '.join(str(error).split())[:600]}") from error

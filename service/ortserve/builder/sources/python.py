"""`model.py:build`."""

import importlib.util
import inspect
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

from torch import nn

from ortserve.builder.files_read import files_read
from ortserve.builder.graphs import are_alike
from ortserve.builder.model_state import ModelState, state_of
from ortserve.builder.originals.base import LoadedModel, SourceGraph
from ortserve.builder.sources.declared import declared_model
from ortserve.builder.sources.own_detector import own_detector
from ortserve.builder.sources.weights import load_weights
from ortserve.bundle.identity import digest
from ortserve.bundle.manifest import MAIN_GRAPH
from ortserve.child import Progress
from ortserve.config.own_images import DETECTS_OBJECTS
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.runtime.session import Tensors

_MODULE_NAME = "ortserve_user_model"
_model_folders: list[Path] = []
_REPEATS = 16  # dropout on a few values often gives the same answer twice


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    with files_read(source.path.parent) as files:
        module = _imported(source)
        model = _built(module, source)
    note = source.weights and load_weights(model, source.weights, source.weights_key)
    as_loaded = own_detector if source.task == DETECTS_OBJECTS else partial(declared_model, inputs=source.inputs or {})
    loaded = as_loaded(model, source)
    state = state_of(model, _modules_of(files))  # before a run fills any cache

    def load_again(batch: Tensors) -> str:
        _forget_modules(files)
        try:
            fresh = _imported(source)
        except SourceError:  # the module may register something, which works only once in a process
            fresh = sys.modules[_MODULE_NAME] = module
        twin = _built(fresh, source)
        if source.weights:
            load_weights(twin, source.weights, source.weights_key)
        twins_state = state_of(twin, _modules_of(files))
        first, second = [as_loaded(each, source).graphs[MAIN_GRAPH] for each in (model, twin)]
        _require_same_tensors(state, twins_state, source)
        _require_same_answers(first, second, batch, source)
        # What differs without changing the answers, such as the time of loading, is no part of the model.
        return digest(sorted(state.tensors.items()), sorted(state.others.items() & twins_state.others.items()))

    return replace(loaded, files=files, notes=(note,) if note else (), load_again=load_again)


def _require_same_tensors(first: ModelState, second: ModelState, source: Source) -> None:
    if differing := [path for path, hashed in first.tensors.items() if second.tensors.get(path, hashed) != hashed]:
        name = differing[0].removeprefix("model.").removeprefix(f"{_MODULE_NAME}.")
        fix = (
            f"It is not in {source.weights.name}; make it a buffer and save the weights again, or seed it"
            if source.weights
            else "Name your trained checkpoint as `weights` in model.yaml, or load it in that function"
        )
        raise SourceError(f"{source.function}() returns random weights: {name} differs between two calls. {fix}")


def _require_same_answers(first: SourceGraph, second: SourceGraph, batch: Tensors, source: Source) -> None:
    """Refuses two loads that answer differently.

    A model that differs even from itself is left to the checks of its graph, which name the cause.
    """
    answer = first.original.run(batch)
    if are_alike(second.original.run(batch), answer):
        return
    if all(are_alike(first.original.run(batch), answer) for _ in range(_REPEATS)):
        raise SourceError(
            f"{source.function}() returns a model with random settings: two calls gave models that answer "
            "differently. Seed whatever it draws at random"
        )


def _modules_of(files: list[Path]) -> list[ModuleType]:
    names = set(map(str, files))
    return [each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("__file__") in names]


def _forget_modules(files: list[Path]) -> None:
    for module in _modules_of(files):
        sys.modules.pop(module.__name__, None)


def _imported(source: Source) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, source.path)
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
    return module


def _built(module: ModuleType, source: Source) -> nn.Module:
    build = getattr(module, source.function or "", None)
    if not callable(build):
        raise SourceError(f"{source.path} has no function {source.function}()")
    if inspect.iscoroutinefunction(build):
        raise SourceError(f"{source.function} is async; if it is a chain, list the models that it calls under `uses`")
    try:
        model = build()
    except Exception as error:
        raise SourceError(f"{source.path}:{source.function}() failed: {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise SourceError(f"{source.function}() must return a torch.nn.Module, not {type(model).__name__}")
    return model.eval()

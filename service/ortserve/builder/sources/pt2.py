"""A program saved by `torch.export.save`."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import GraphModule, Node

from ortserve.builder.originals.base import LoadedModel, tensor_model
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.bundle.manifest import InputSpec
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.torch_internals import example_size, named_arguments

_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    program = _read(source.path)
    if operator := next(filter(_is_in_training_mode, _nodes(program)), None):
        raise SourceError(
            f"{source.path} was exported in training mode: its {operator.name} would give other answers than your "
            "model does. Call model.eval() before torch.export.export, and save it again"
        )
    arguments: list[Any] = [
        spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT
    ]
    values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    examples = {each.name: values[each.name] for each in arguments if isinstance(each, TensorArgument)}
    if not examples:
        raise SourceError(f"{source.path} takes no tensor")
    structure = program.call_spec.in_spec

    def call(model: Any, inputs: dict[str, torch.Tensor]) -> Any:
        args, kwargs = structure.unflatten(
            [inputs[each.name] if isinstance(each, TensorArgument) else each.value for each in arguments]
        )
        return model(*args, **kwargs)

    specs = tuple(
        InputSpec(
            name=name,
            dtype=str(example.dtype).removeprefix("torch."),
            shape=tuple(size if isinstance(size, int) else -1 for size in example.shape),
        )
        for name, example in examples.items()
    )
    first = 0 if source.whole else 1
    shapes = {name: tuple(map(example_size, example.shape[first:])) for name, example in examples.items()}
    return tensor_model(source, TorchOriginal(program.module(), call), specs, known_shapes=shapes)


def _read(file: Path) -> ExportedProgram:
    try:
        _refuse_pickled_objects(file)
        with file.open("rb") as stream, _weights_only():
            return torch.export.load(stream)
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(f"torch.export.load cannot read {file}: {first_line(error)}") from error


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    """Every node, including those inside `torch.cond`, `torch.no_grad` and the like."""
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _is_in_training_mode(node: Node) -> bool:
    """Whether the node drops values at random, or normalises by the batch although it has running statistics."""
    arguments = named_arguments(node)
    if arguments.get("dropout_p"):  # attention has no other switch
        return True
    if not any(arguments.get(name) for name in ("train", "training", "use_input_stats")):
        return False
    if "momentum" in arguments:
        return arguments.get("running_mean") is not None
    return bool(arguments.get("p", arguments.get("dropout", True))) and arguments.get("num_layers") != 1


@contextmanager
def _weights_only() -> Iterator[None]:
    """Forces weights-only loading. Otherwise torch retries with a full unpickler if a file has more than tensors."""
    before = os.environ.get(_WEIGHTS_ONLY)
    os.environ[_WEIGHTS_ONLY] = "1"
    try:
        yield
    finally:
        del os.environ[_WEIGHTS_ONLY]
        if before is not None:
            os.environ[_WEIGHTS_ONLY] = before


def _refuse_pickled_objects(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        if any("_obj_" in name.rpartition("/")[2].lower() for name in archive.namelist()):
            raise SourceError(f"{file} holds pickled objects, which are never loaded; serve it as `model.py:build`")

"""A program saved by `torch.export.save`."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument

from ortserve.builder.sources.original import LoadedModel, tensor_model
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.bundle.manifest import InputSpec
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.torch_internals import example_size

_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    try:
        _refuse_pickled_objects(source.path)
        with source.path.open("rb") as file, _weights_only():
            program = torch.export.load(file)
    except Exception as error:
        raise SourceError(f"{source.path} is not a program from torch.export.save: {first_line(error)}") from error
    arguments: list[Any] = [
        spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT
    ]
    values = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    examples = {each.name: values[each.name] for each in arguments if isinstance(each, TensorArgument)}
    if not examples or not all(example.ndim for example in examples.values()):
        raise SourceError(f"every input of {source.path} needs a batch axis first")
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
            shape=tuple(size if isinstance(size, int) else -1 for size in example.shape[1:]),
        )
        for name, example in examples.items()
    )
    batch = next(iter(examples.values())).shape[0]
    return tensor_model(
        TorchOriginal(program.module(), call),
        specs,
        fixed_batch=batch if isinstance(batch, int) else None,
        known_shapes={name: tuple(map(example_size, example.shape[1:])) for name, example in examples.items()},
    )


@contextmanager
def _weights_only() -> Iterator[None]:
    """Without this variable, torch retries with a full unpickler when a file holds more than tensors."""
    before, os.environ[_WEIGHTS_ONLY] = os.environ.get(_WEIGHTS_ONLY), "1"
    try:
        yield
    finally:
        del os.environ[_WEIGHTS_ONLY]
        if before is not None:
            os.environ[_WEIGHTS_ONLY] = before


def _refuse_pickled_objects(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        if any("_obj_" in name.rpartition("/")[2].lower() for name in archive.namelist()):
            raise ValueError("it holds pickled objects, which are never loaded")

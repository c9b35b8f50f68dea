"""A program saved by `torch.export.save`."""

import os
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export.graph_signature import InputKind, TensorArgument

from ortserve.bundle.manifest import InputSpec, Interface
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.convert.sources.original import LoadedModel
from ortserve.convert.sources.torch_original import TorchOriginal
from ortserve.errors import SourceError, first_line


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    try:
        _refuse_pickled_objects(source.path)
        # torch retries with a full unpickler when a file holds more than tensors, unless this is set.
        with source.path.open("rb") as file, mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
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
    return LoadedModel(
        TorchOriginal(program.module(), call),
        Interface(task="tensor", inputs=specs),
        fixed_batch=batch if isinstance(batch, int) else None,
        known_shapes={name: tuple(map(_example_size, example.shape[1:])) for name, example in examples.items()},
    )


def _refuse_pickled_objects(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        if any("_obj_" in name.rpartition("/")[2].lower() for name in archive.namelist()):
            raise ValueError("it holds pickled objects, which are never loaded")


def _example_size(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint or 2)

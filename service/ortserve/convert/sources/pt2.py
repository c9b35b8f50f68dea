"""A program saved by `torch.export.save`."""

from pathlib import Path
from typing import Any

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
        with source.path.open("rb") as file:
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


def _example_size(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint or 2)

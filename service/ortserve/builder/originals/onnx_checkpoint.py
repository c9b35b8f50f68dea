"""A Hugging Face folder that has an ONNX file in place of PyTorch weights."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers

from ortserve.builder.hub import ONNX_FILES, is_pytorch_weights
from ortserve.builder.originals.base import Original
from ortserve.builder.originals.onnx_file import OnnxFile, OnnxOriginal
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.graph.editing import Editor


def onnx_file_of(folder: Path) -> Path | None:
    """The folder's ONNX file. None if it also has PyTorch weights, which take precedence as the original."""
    if any(map(is_pytorch_weights, os.listdir(folder))):
        return None
    return next(filter(Path.exists, (folder / name for name in ONNX_FILES)), None)


class OnnxModule(transformers.PreTrainedModel):  # type: ignore[misc]
    """Stands in for the PyTorch model, so that transformers' pipelines can run the file as the reference."""

    def __init__(self, config: Any, file: Path, source: Source) -> None:
        if not source.convert:
            raise SourceError(f"provider torch needs PyTorch weights, and this folder has only {file.name}")
        super().__init__(config)
        self.file = file
        self.marker = torch.nn.Parameter(torch.zeros(1))  # pipelines ask for a device and a dtype
        graph = self.read_graph()
        self.input_names = [str(value.name) for value in graph.graph.inputs if not value.is_initializer()]
        self.output_names = [str(value.name) for value in graph.graph.outputs]
        self._original = OnnxOriginal(graph)

    def read_graph(self) -> ir.Model:
        return OnnxFile(self.file).model

    def forward(self, **inputs: Any) -> Any:
        outputs = self._original.run({name: inputs[name].numpy() for name in self.input_names})
        return transformers.utils.ModelOutput({name: torch.tensor(array) for name, array in outputs.items()})


def original_of(model: Any, *outputs: str) -> Original:
    """A transformers model, or the file that stands in for one, with just these of its outputs."""
    if not isinstance(model, OnnxModule):
        return TorchOriginal(model, lambda module, inputs: _picked(module(**inputs, return_dict=True), outputs))
    if missing := [name for name in outputs if name not in model.output_names]:
        raise SourceError(f"{model.file.name} has no output {missing[0]!r}, only {', '.join(model.output_names)}")
    graph = model.read_graph()
    graph.graph.outputs[:] = [value for value in graph.graph.outputs if value.name in outputs]
    Editor(graph).finish()
    return OnnxOriginal(graph)


def require_pytorch_weights(source: Source, task: str) -> None:
    if file := onnx_file_of(source.path):
        raise SourceError(
            f"the task {task} needs PyTorch weights, and this folder has only {file.name}; serve the original model, "
            "or set `task: tensor` for this file's raw tensors"
        )


def _picked(result: Any, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
    return {name: result[name] for name in names}

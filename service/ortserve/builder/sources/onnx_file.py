"""An .onnx file. Having no PyTorch original, it is checked against ONNX Runtime's unoptimised CPU run."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from ortserve.builder.sources.original import LoadedModel, Original, WrittenGraph, tensor_model
from ortserve.bundle.manifest import InputSpec
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.graph.alarms import guard_integer_division
from ortserve.graph.files import save_graph
from ortserve.graph.scatter import serialise_scatters
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors


class _OnnxOriginal(Original):
    name = "ONNX Runtime on the CPU, unoptimised"

    def __init__(self, file: Path, model: ir.Model) -> None:
        self._model = model
        if guard_integer_division(model) | serialise_scatters(model):  # else zeros kill the build, or it races
            file = Path(tempfile.mkdtemp(), file.name)
            save_graph(model, file)
        self._session = Session(file, CPU, Resources(usable_cores()), optimize=False)

    def run(self, batch: Tensors) -> Tensors:
        return self._session.run(batch)

    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        save_graph(self._model, path)
        return WrittenGraph({name: name for name in self._session.output_names}, [])


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    try:
        model = ir.load(source.path, format="protobuf")
    except Exception as error:
        raise SourceError(f"{source.path} is not an ONNX model: {first_line(error)}") from error
    original = _OnnxOriginal(source.path, model)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in (*inputs, *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "biuf":
            raise SourceError(f"{value.name!r} in {source.path} is not a tensor of numbers or booleans")
    specs, batch_sizes = [], set()
    for value in inputs:
        if not value.shape or not value.dtype:
            raise SourceError(f"input {value.name!r} of {source.path} needs a declared shape with a batch axis first")
        batch, *row = (size if isinstance(size, int) and size > 0 else -1 for size in value.shape)
        batch_sizes.add(batch)
        specs.append(InputSpec(name=str(value.name), dtype=value.dtype.numpy().name, shape=tuple(row)))
    fixed = batch_sizes - {-1}
    if not specs or len(fixed) > 1:
        raise SourceError(f"the inputs of {source.path} must share a first axis, for the batch")
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    files = sorted({Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)})
    return tensor_model(original, specs, fixed_batch=max(fixed, default=None), files=files)

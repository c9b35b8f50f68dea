"""An .onnx file. Having no PyTorch original, it is checked against ONNX Runtime's unoptimised CPU run."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortserve.builder.originals.base import LoadedModel, Original, WrittenGraph, tensor_model
from ortserve.builder.originals.scikit_learn import known_categories, unzip_class_scores
from ortserve.bundle.manifest import InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError, first_line
from ortserve.graph.alarms import guard_integer_division
from ortserve.graph.files import save_graph
from ortserve.graph.rows import add_batch_axis
from ortserve.graph.scatter import serialise_scatters
from ortserve.graph.top_k import fill_empty_top_k
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Session, Tensors


class OnnxOriginal(Original):
    name = "ONNX Runtime on the CPU, unoptimised"

    def __init__(self, model: ir.Model) -> None:
        guard_integer_division(model)  # dividing by a probe's zeros would kill the build process
        serialise_scatters(model)  # ONNX Runtime's ScatterND has a data race
        fill_empty_top_k(model)
        self._file = Path(tempfile.mkdtemp(), "model.onnx")
        save_graph(model, self._file)
        self._session = Session(self._file, CPU, Resources(usable_cores()), optimize=False)

    def run(self, batch: Tensors) -> Tensors:
        return self._session.run(batch)

    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        save_graph(ir.load(self._file), path)
        return WrittenGraph({name: name for name in self._session.output_names}, [])

    def with_batch_axis(self) -> "OnnxOriginal":
        add_batch_axis(model := ir.load(self._file))
        return OnnxOriginal(model)


class OnnxFile:
    def __init__(self, file: Path) -> None:
        try:
            proto = onnx.load(file, format="protobuf", load_external_data=False)
            if not proto.HasField("graph"):
                raise ValueError("it holds no graph")
        except Exception as error:
            raise SourceError(f"{file} is not an ONNX model: {first_line(error)}") from error
        self.path = file
        self.classes = unzip_class_scores(proto.graph)
        for value in (*proto.graph.input, *proto.graph.output):
            if kind := {value.type.WhichOneof("value")} - {"tensor_type", None}:
                what = kind.pop().removesuffix("_type")
                raise SourceError(f"{value.name!r} in {file} is a {what}; export the model with tensors in and out")
        self.model = ir.from_proto(proto)
        _inline_functions(self.model)
        self.data_files = _follow_links(self.model, file)


def _inline_functions(model: ir.Model) -> None:
    """Guards and other rewrites do not look inside functions. ONNX Runtime would inline the functions anyway."""
    for function in model.functions.values():
        # Safe: ONNX lets a function's opset differ from the model's only if its operators are the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    if model.functions:
        InlinePass()(model)


def _follow_links(model: ir.Model, file: Path) -> list[Path]:
    """Points external tensors at their real files, and returns the data files' paths.

    ONNX refuses external data behind a symlink, but that is how the hub's cache and Kubernetes' volumes hold files.
    """
    files = set()

    def linked(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        if Path(tensor.location).is_absolute() or ".." in Path(tensor.location).parts:
            raise SourceError(f"{file} has weights outside its folder, in {tensor.location}; save them beside it")
        if not (path := file.parent / tensor.location).is_file():
            raise SourceError(f"{file} has its weights in {path}, which is missing")
        files.add(path)
        real = path.resolve()
        return ir.ExternalTensor(
            real.name,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name or "",
            base_dir=real.parent,
        )

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = linked(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, ir.tensor(linked(attribute.value).numpy()))
    return sorted(files)


def load_tensor_model(file: OnnxFile, source: Source) -> LoadedModel:
    path = file.path
    inputs = [value for value in file.model.graph.inputs if not value.is_initializer()]
    for value in (*inputs, *file.model.graph.outputs):
        if not value.dtype or value.dtype.numpy().kind not in "biufO":
            raise SourceError(f"{value.name!r} in {path} is not a tensor of numbers, booleans or strings")
    specs = []
    for value in inputs:
        if value.shape is None or not value.dtype:
            raise SourceError(f"input {value.name!r} of {path} declares no shape; export the model with one")
        shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in value.shape)
        specs.append(InputSpec(name=str(value.name), dtype=value.dtype.numpy().name, shape=shape))
    if not specs:
        raise SourceError(f"{path} has no input")
    words = known_categories(file.model.graph)
    loaded = tensor_model(source, OnnxOriginal(file.model), specs, known_words=words)
    return replace(loaded, files=file.data_files, settings={"classes": file.classes})

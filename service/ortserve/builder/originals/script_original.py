"""A TorchScript model as an `Original`. torch.export cannot read one, so PyTorch's older exporter converts it."""

import tempfile
import warnings
from collections.abc import Sequence
from copy import copy
from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn

from ortserve.builder.originals.base import WrittenGraph
from ortserve.builder.originals.onnx_file import OnnxFile, OnnxOriginal
from ortserve.builder.originals.torch_original import Call, TorchOriginal
from ortserve.convert.conversion import converting
from ortserve.convert.quiet import quiet
from ortserve.errors import ConversionError, first_line
from ortserve.graph.editing import Editor
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors

_OPSET = 18


class ScriptOriginal(TorchOriginal):
    def __init__(self, model: nn.Module, call: Call, arguments: Sequence[str], outputs: Sequence[str]) -> None:
        """`arguments` names the inputs in the order of the model's `forward`. For `outputs`, see `Source`."""
        super().__init__(model, call)
        self._script = model
        self._arguments = list(arguments)
        self._positions = [position for position, name in enumerate(outputs) if name]
        self._is_whole = False

    def write_graph(self, path: Path, batches: Sequence[Tensors]) -> WrittenGraph:
        names = {name: f"output-{number}" for number, name in enumerate(self.run(batches[0]))}
        try:
            converted = OnnxOriginal(self._exported(batches[0], list(names.values())))
            converted = converted.with_batch_axis() if self._is_whole else converted
        except Exception as error:
            raise ConversionError(f"the TorchScript export failed: {first_line(error)}") from error
        for batch in batches:
            try:
                outputs = converted.run(batch)
            except Exception as error:
                raise ConversionError(f"the graph fails where the original does not: {first_line(error)}") from error
            if max(relative_error(outputs[names[name]], x) for name, x in self.run(batch).items()) > TOLERANCE["fp32"]:
                raise ConversionError("the converted graph does not give the TorchScript model's answers")
        converted.write_graph(path, batches)
        return WrittenGraph(names, [])

    def with_batch_axis(self) -> "ScriptOriginal":
        whole = copy(self)
        whole.module = super().with_batch_axis().module
        whole._is_whole = True
        return whole

    def _exported(self, batch: Tensors, outputs: list[str]) -> ir.Model:
        """Every size may vary, so that the model's own branches stay in the graph."""
        file = Path(tempfile.mkdtemp(), "model.onnx")
        inputs = {name: torch.tensor(batch[name][0] if self._is_whole else batch[name]) for name in self._arguments}
        with converting(), quiet(False), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self._script,
                tuple(inputs.values()),
                str(file),
                input_names=list(inputs),
                dynamic_axes={name: {axis: f"{name}-{axis}" for axis in range(x.ndim)} for name, x in inputs.items()},
                opset_version=_OPSET,
                dynamo=False,
            )
        model = OnnxFile(file).model
        editor = Editor(model)
        returned = list(model.graph.outputs)
        model.graph.outputs.clear()
        for name, position in zip(outputs, self._positions or range(len(outputs)), strict=True):
            model.graph.outputs.append(output := editor.add("Identity", returned[position]))
            output.name = name
            output.type = returned[position].type
        editor.finish()
        return model

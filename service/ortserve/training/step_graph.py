"""Adds the optimiser to a graph of gradients, and writes the folder that a `Trainer` reads."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortserve.errors import ConversionError
from ortserve.graph.editing import Editor
from ortserve.graph.files import save_graph
from ortserve.graph.guards import Guard
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import CPU, provider_of
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session, Tensors
from ortserve.training.trainer import COUNT, FORMAT, MANIFEST_FILE, MODEL_FILE, NEXT, RATE, STEP_FILE

GRADIENT = "gradient/"
OPTIMIZERS = ("adamw", "sgd")

_BETAS = (0.9, 0.999)
_EPS = 1e-8
_LARGEST_FILE_BYTES = 2**31 - 1
_FLOAT = ir.DataType.FLOAT.value


@dataclass
class Gradients:
    """Both graphs take the state and the batch as inputs."""

    step: ir.Model  # gives LOSS, GRADIENT + name for each weight to train, and NEXT + name for each buffer that changes
    inference: ir.Model
    state: Tensors
    example: Tensors
    guards: list[Guard] = field(default_factory=list)
    masks: dict[str, Any] = field(default_factory=dict)  # inputs that the trainer draws


def open_session(model: ir.Model) -> Session:
    """Also makes `model` safe on the CPU provider, which is where a trainer runs it."""
    provider_of(CPU).make_safe(model, CPU)
    with tempfile.TemporaryDirectory() as folder:
        save_graph(model, file := Path(folder, "graph.onnx"), inline=True)
        return Session(file, Target("cpu"), Resources(usable_cores()))


def add_input(graph: ir.Graph, name: str, dtype: Any, shape: Any) -> ir.Value:
    kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    graph.inputs.append(ir.Value(name=name, type=kind, shape=ir.Shape(shape)))
    return graph.inputs[-1]


def add_output(editor: Editor, name: str, value: ir.Value, shape: Any) -> None:
    output = editor.add("Identity", value)
    output.name = name
    output.type = ir.TensorType(ir.DataType.FLOAT)
    output.shape = ir.Shape(shape)
    editor.graph.outputs.append(output)


def write_folder(gradients: Gradients, folder: Path, optimizer: str, weight_decay: float) -> None:
    trainable, moments = _add_update(gradients, optimizer, weight_decay)
    content, offsets = _with_weights(gradients.inference, gradients.state)
    manifest = {
        "format": FORMAT,
        "batch": {name: {"dtype": array.dtype.name, "rank": array.ndim} for name, array in gradients.example.items()},
        "guards": gradients.guards,
        "masks": gradients.masks,
        "trainable": trainable,
        "state": {
            name: {"dtype": array.dtype.name, "shape": array.shape}
            | ({"offset": offsets[name]} if name in offsets else {})
            for name, array in (gradients.state | moments).items()
        },
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as beside:
        (partial := Path(beside, "folder")).mkdir()
        save_graph(gradients.step, partial / STEP_FILE, inline=True)
        (partial / MODEL_FILE).write_bytes(content)
        (partial / MANIFEST_FILE).write_text(json.dumps(manifest))
        partial.replace(folder)


def _add_update(gradients: Gradients, optimizer: str, weight_decay: float) -> tuple[list[str], Tensors]:
    """Turns each gradient into its weight's next value. Returns the weights' names, and the moments that it added."""
    editor = Editor(gradients.step)
    graph = editor.graph
    add = editor.add
    number = np.float32
    rate, count = (add_input(graph, name, np.float64, []) for name in (RATE, COUNT))
    kept = add("Cast", add("Sub", np.float64(1), add("Mul", rate, np.float64(weight_decay))), to=_FLOAT)
    # In float32 these corrections lose most of their digits in the first steps.
    first, second = (add("Sub", np.float64(1), add("Pow", np.float64(beta), count)) for beta in _BETAS)
    size = add("Cast", add("Div", rate, first) if optimizer == "adamw" else rate, to=_FLOAT)
    root = add("Cast", add("Sqrt", second), to=_FLOAT)
    inputs = {value.name: value for value in graph.inputs}
    trainable = []
    moments = {}

    def averaged(name: str, news: ir.Value, beta: float, like: Any) -> ir.Value:
        moments[name] = like
        before = add_input(graph, name, like.dtype, like.shape)
        after = add("Add", add("Mul", before, number(beta)), add("Mul", news, number(1 - beta)))
        add_output(editor, NEXT + name, after, like.shape)
        return after

    for direction in [output for output in graph.outputs if str(output.name).startswith(GRADIENT)]:
        graph.outputs.remove(direction)
        trainable.append(name := str(direction.name).removeprefix(GRADIENT))
        weight = gradients.state[name]
        if optimizer == "adamw":
            mean = averaged(f"exp_avg/{name}", direction, _BETAS[0], weight)
            square = averaged(f"exp_avg_sq/{name}", add("Mul", direction, direction), _BETAS[1], weight)
            direction = add("Div", mean, add("Add", add("Div", add("Sqrt", square), root), number(_EPS)))
        add_output(
            editor, NEXT + name, add("Sub", add("Mul", inputs[name], kept), add("Mul", direction, size)), weight.shape
        )
    editor.finish()
    return trainable, moments


def _with_weights(inference: ir.Model, state: Tensors) -> tuple[bytes, dict[str, int]]:
    """The model's file, and where each of `state` lies in it, so that a trainer can update it without `onnx`.

    Protocol buffers that follow one another are read as one, and a tensor's bytes come last in its own.
    """
    if sum(array.nbytes for array in state.values()) > _LARGEST_FILE_BYTES:
        raise ConversionError("the weights are over 2 GB, which one .onnx file cannot hold")
    for value in [value for value in inference.graph.inputs if value.name in state]:
        inference.graph.inputs.remove(value)
    content = bytearray(ir.to_proto(inference).SerializeToString())
    offsets = {}
    for name, array in state.items():
        graph = onnx.GraphProto(initializer=[onnx.numpy_helper.from_array(array, name)])
        content += onnx.ModelProto(graph=graph).SerializeToString()
        offsets[name] = len(content) - array.nbytes
    return bytes(content), offsets

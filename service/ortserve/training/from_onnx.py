"""An .onnx file's gradients, by onnx-ad, checked against finite differences."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortserve.errors import ConversionError, first_line
from ortserve.graph.editing import Editor, fix_shapes
from ortserve.runtime.session import Tensors
from ortserve.training.step_graph import GRADIENT, Gradients, add_input, add_output, open_session
from ortserve.training.trainer import LOSS, TARGET, as_array

_OLDEST_OPSET = 13
_WRONG_GRADIENT = {"Det", "QuantizeLinear", "DynamicQuantizeLinear"}  # onnx-ad gives 0, and says nothing
_NOT_WEIGHTS = {
    "BatchNormalization": (3, 4),
    "Resize": (1, 2),
    "Clip": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "OneHot": (1, 2),
}
_IGNORED_LABEL = -100  # as in PyTorch
# Long steps cross kinks such as ReLU's, and short ones drown in rounding: a right gradient agrees at one of them.
_FINITE_DIFFERENCE_STEPS = (1e-1, 1e-2, 1e-3)
_FLOAT = ir.DataType.FLOAT.value


def differentiate_file(
    file: Path, inputs: Any, target: Any, loss: str, unfrozen: Callable[[Sequence[str]], list[str]]
) -> Gradients:
    model = _load(file)
    batch = _example(model.graph, inputs) | {TARGET: target}
    state = {}
    for name in unfrozen([name for name, value in model.graph.initializers.items() if _is_weight(value)]):
        value: Any = model.graph.initializers.pop(name)
        state[name] = np.array(value.const_value.numpy())
        value.const_value = None
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    inference = _copy(model)
    guards = []
    _add_loss(model, loss, target)
    try:
        step = _reverse(model, state)
    except ConversionError:  # convolutions and recurrent layers need known sizes
        fix_shapes(model, {name: array.shape for name, array in batch.items()})
        step = _reverse(model, state)
        guards = [
            ["Equality", ["dim", name, axis], size] for name in batch for axis, size in enumerate(batch[name].shape)
        ]
    _check(model, step, state, batch)
    return Gradients(step, inference, state, batch, guards)


def _load(file: Path) -> ir.Model:
    try:
        proto = onnx.load(file, format="protobuf")
        if next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")) < _OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except OSError:
        raise
    except Exception as error:
        raise ConversionError(f"{file} is not an ONNX model that can be trained: {first_line(error)}") from error
    model = ir.from_proto(proto)
    model.ir_version = max(model.ir_version, 7)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    nodes = [*model.graph.all_nodes(), *(node for each in model.functions.values() for node in each.all_nodes())]
    if refused := sorted({node.op_type for node in nodes} & _WRONG_GRADIENT):
        raise ConversionError(f"{file} uses {' and '.join(refused)}, whose gradient onnx-ad takes to be 0")
    return model


def _copy(model: ir.Model) -> ir.Model:
    return ir.from_proto(ir.to_proto(model))


def _example(graph: ir.Graph, inputs: Any) -> Tensors:
    values: dict[Any, Any] = {value.name: value for value in graph.inputs}
    given = inputs if isinstance(inputs, dict) else {next(iter(values)): inputs}
    if given.keys() != values.keys():
        raise ValueError(f"inputs must be a dict of the arrays {list(values)}")
    return {
        name: as_array(name, given[name], value.dtype.numpy().name, len(value.shape or given[name].shape))
        for name, value in values.items()
    }


def _is_weight(value: Any) -> bool:
    settings = [index in _NOT_WEIGHTS.get(node.op_type, ()) for node, index in value.uses()]
    tensor = value.const_value
    return tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 0 and bool(settings) and not any(settings)


def _add_loss(model: ir.Model, loss: str, example: Any) -> None:
    """Of the first output. From basic operators, since onnx-ad needs fixed sizes for ONNX's own losses."""
    editor = Editor(model)
    output = model.graph.outputs[0]
    add = editor.add
    target = add_input(model.graph, TARGET, example.dtype, [None] * example.ndim)
    shape = add("Shape", output)

    def shaped(sizes: ir.Value, dropped_axes: int) -> ir.Value:
        if output.shape is not None and len(output.shape) - dropped_axes == example.ndim:
            sizes = add("Where", add("Equal", add("Shape", target), sizes), sizes, -2)  # a transposed target fails
        return add("Reshape", target, sizes)

    if loss == "cross_entropy":
        count = add("Gather", shape, -1)
        labels = shaped(add("Slice", shape, [0], [-1]), 1)
        classes = add("Range", 0, count, 1)
        ignored = add("Equal", labels, _IGNORED_LABEL)
        # Looking each label up makes one that is out of range an error.
        labels = add("Gather", classes, add("Where", ignored, 0, add("Where", add("Less", labels, 0), count, labels)))
        chosen = add("Equal", add("Unsqueeze", add("Where", ignored, -1, labels), [-1]), classes)
        chosen = add("Cast", chosen, to=_FLOAT)
        source: Any = output.producer()
        while source and source.op_type in ("Identity", "Cast"):
            source = source.inputs[0].producer()
        if source and source.op_type == "Softmax":  # a file made for inference often ends in probabilities
            output = source.inputs[0] or output
        total = add("ReduceSum", add("Mul", add("LogSoftmax", output, axis=-1), chosen), keepdims=0)
        value = add("Neg", add("Div", total, add("ReduceSum", chosen, keepdims=0)))
    else:
        wanted = shaped(shape, 0)
        error = add("Sub", output, wanted)
        if loss == "bce_with_logits":
            terms = add("Sub", add("Softplus", output), add("Mul", output, wanted))
        else:
            terms = add("Mul", error, error) if loss == "mse" else add("Abs", error)
        value = add("Div", add("ReduceSum", terms, keepdims=0), add("Cast", add("Size", wanted), to=_FLOAT))
    model.graph.outputs.clear()
    add_output(editor, LOSS, value, [])
    editor.graph.sort()


def _reverse(model: ir.Model, state: Tensors) -> ir.Model:
    try:
        import onnx_ad
    except ImportError:
        raise ConversionError("preparing an .onnx file needs ortserve's extra [onnx-training]") from None
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # they may name sizes that have since been fixed
    try:
        step: ir.Model = ir.from_proto(onnx_ad.reverse(proto, inputs=list(state), outputs=[LOSS], layout="onnx"))
    except Exception as error:
        raise ConversionError(f"onnx-ad cannot differentiate this model: {first_line(error)}") from error
    editor = Editor(step)
    seed = step.graph.inputs.pop()
    gradients = list(step.graph.outputs[1:])
    editor.replace(seed, editor.constant(np.ones(1, np.float32)))
    del step.graph.outputs[1:]
    by_name = dict(zip([value.name for value in proto.graph.input if value.name in state], gradients, strict=True))
    for name, weight in state.items():  # each has a last axis of size 1
        add_output(editor, GRADIENT + name, editor.add("Reshape", by_name[name], weight.shape), weight.shape)
    editor.finish()
    return step


def _check(forward: ir.Model, step: ir.Model, state: Tensors, batch: Tensors) -> None:
    """Along each gradient, which shows one that is too large; and in a random direction, for what it has missed."""
    session = open_session(forward)
    random = np.random.default_rng(0)
    results = open_session(step).run(state | batch)
    rounding = 4 * np.finfo(np.float32).eps * abs(float(results[LOSS]))

    def agrees(name: str, direction: Any, length: float) -> bool:
        ends = [(state[name] + sign * length * direction).astype(np.float32) for sign in (1, -1)]
        ahead, behind = (float(session.run(state | batch | {name: end})[LOSS]) for end in ends)
        predicted = float(np.sum(results[GRADIENT + name] * (ends[0] - ends[1]), dtype=np.float64))
        # Only the longest step may blame rounding, or a short one would excuse any small gradient.
        return math.isclose(
            ahead - behind, predicted, rel_tol=0.05, abs_tol=rounding * (length / _FINITE_DIFFERENCE_STEPS[0]) ** 0.5
        )

    for name, weight in state.items():
        gradient = results[GRADIENT + name]
        noise = random.standard_normal(weight.shape)
        along = gradient / (np.linalg.norm(gradient) or 1)
        for direction in (along, along / 2 + noise / np.linalg.norm(noise) / 4):
            if not any(agrees(name, direction, length) for length in _FINITE_DIFFERENCE_STEPS):
                readers = {
                    node.op_type for value in forward.graph.inputs if value.name == name for node in value.consumers()
                }
                raise ConversionError(
                    f"the gradient of {name!r}, which {' and '.join(sorted(readers))} reads, does not match finite "
                    "differences on this batch; if it need not be trained, name it in `frozen`"
                )

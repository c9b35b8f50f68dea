"""Rewrites the operators that a provider gets wrong for NaN, infinity or other values at the edge of their range."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor, data_dependent_values, infer_types, is_float, like, producer_of, reduced
from ortserve.graph.non_finite import Suspects, exponent_of

ALWAYS_MENDED = ("LpNormalization", "ReduceLogSumExp")
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
_CLAMPING = ("Relu", "Clip", "HardSigmoid")
_REGISTER_FLOATS = 16
_EMPTY_EXTREMES = {"ReduceMax": -np.inf, "ReduceMin": np.inf}


def mend_for_cpu(model: ir.Model) -> None:
    """Preserves NaN, which ONNX Runtime's ReduceMax and ReduceMin may skip, and its Erf turns into 1."""
    editor = Editor(model)
    nodes = [node for node in editor.nodes(*_EMPTY_EXTREMES, "Erf") if not _is_cast_from_integers(node.inputs[0])]
    if not nodes:
        return
    infer_types(model)
    dependent = data_dependent_values(model.graph)
    suspects = Suspects(model.graph, dependent)
    for node in reversed(nodes):
        numbers = node.inputs[0]
        if numbers not in dependent or not is_float(numbers):
            continue
        if node.op_type != "Erf":
            editor.replace(node.outputs[0], _extreme_or_nan(editor, node))
        elif suspects.may_be_nan(numbers):  # after a layer it is part of a GELU, which keeps NaN and must stay whole
            is_nan = editor.add("IsNaN", numbers)
            editor.replace(node.outputs[0], editor.add("Where", is_nan, numbers, editor.add("Erf", numbers)))
    editor.finish()


def mend_for_openvino(editor: Editor, suspects: Suspects, nodes: list[ir.Node]) -> None:
    for node in reversed(nodes):  # so that each still has the inputs of which `suspects` knows
        if node.domain or not (node.inputs and is_float(node.inputs[0])):
            continue
        if node.op_type in _MIRRORED:  # OpenVINO's Greater is true for NaN, but its Less is correct
            editor.replace(node.outputs[0], editor.add(_MIRRORED[node.op_type], *reversed(node.inputs)))
        elif node.op_type in _EMPTY_EXTREMES and suspects.may_be_infinite(node.inputs[0]):
            editor.replace(node.outputs[0], _extreme(editor, node))
        elif node.op_type == "ReduceLogSumExp":
            editor.replace(node.outputs[0], _log_sum_exp(editor, node))
        elif _squares_short_vectors(node):
            editor.replace(node.outputs[0], editor.add("Mul", node.inputs[0], node.inputs[0]))
        elif node.op_type == "LpNormalization":
            editor.replace(node.outputs[0], _normalised(editor, node))


def mend_for_gpu(editor: Editor, suspects: Suspects, nodes: list[ir.Node], floats_are_half: bool) -> None:
    """In FP16 any layer may overflow, and an alarm on each would be slow.

    So activations are rewritten to pass NaN and infinity on to the outputs.
    """
    for node in reversed(nodes):
        if node.domain or not (node.inputs and (numbers := node.inputs[0])):
            continue
        if node.op_type == "Pow" and numbers.dtype == ir.DataType.INT32:  # WebGPU would compute it in floats
            power = editor.add("Pow", editor.add("Cast", numbers, to=ir.DataType.INT64.value), node.inputs[1])
            editor.replace(node.outputs[0], editor.add("Cast", power, to=ir.DataType.INT32.value))
        elif not is_float(numbers):
            continue
        elif node.op_type == "ReduceLogSumExp":
            editor.replace(node.outputs[0], _log_sum_exp(editor, node))
        elif node.op_type == "Softmax" and (floats_are_half or suspects.may_be_infinite(numbers)):
            editor.replace(node.outputs[0], _or_nan_unless_finite(editor, node, _largest_in_softmax(editor, node)))
        elif node.op_type == "Relu" and floats_are_half and editor.model.opset_imports[""] >= 8:  # Max broadcasts
            editor.replace(node.outputs[0], editor.add("Max", numbers, like(editor, 0, numbers)))
        elif node.op_type in _CLAMPING and floats_are_half and not suspects.may_be_infinite(numbers):
            editor.replace(node.outputs[0], _or_nan_unless_finite(editor, node, numbers))


def _largest_in_softmax(editor: Editor, node: ir.Node) -> ir.Value:
    """The maximum of each group that the softmax normalises. Before opset 13, a group spans all later axes too."""
    if editor.model.opset_imports[""] >= 13:
        return reduced(editor, "ReduceMax", node.inputs[0], node.attributes.get_int("axis", -1))
    rows = editor.add("Flatten", node.inputs[0], axis=node.attributes.get_int("axis", 1))
    # The sigmoid is finite wherever the row is a number, and only gives the sum its shape.
    spread = editor.add("Add", reduced(editor, "ReduceMax", rows, 1), editor.add("Sigmoid", rows))
    return editor.add("Reshape", spread, editor.add("Shape", node.inputs[0]))


def _or_nan_unless_finite(editor: Editor, node: ir.Node, witness: ir.Value) -> ir.Value:
    attributes: dict[str, Any] = dict(node.attributes)
    result = editor.add(node.op_type, *node.inputs, **attributes)
    return editor.add("Add", result, editor.add("Sub", witness, witness))


def _is_cast_from_integers(value: ir.Value | None) -> bool:
    """Whether `value` is cast from a type without NaN, as an attention mask is."""
    source = cast.inputs[0] if (cast := producer_of(value, "Cast")) else None
    return source is not None and source.dtype is not None and not is_float(source)


def _extreme_or_nan(editor: Editor, node: ir.Node) -> ir.Value:
    """ReduceMax or ReduceMin that gives NaN if any input is NaN, which a ReduceMean detects in one pass.

    The mean is also NaN for infinities of both signs, but there the plain result is right and is kept.
    """
    result, mean = (_reduce(editor, op_type, node.inputs[0], node) for op_type in (node.op_type, "ReduceMean"))
    is_infinite = editor.add("Equal", result, like(editor, -_EMPTY_EXTREMES[node.op_type], node.inputs[0]))
    missed_nan = editor.add("And", editor.add("IsNaN", mean), editor.add("Not", is_infinite))
    return editor.add("Where", missed_nan, mean, result)


def _extreme(editor: Editor, node: ir.Node) -> ir.Value:
    """ReduceMax or ReduceMin for OpenVINO, whose maximum of only minus infinities is the lowest finite number."""
    infinity = like(editor, _EMPTY_EXTREMES[node.op_type], node.inputs[0])
    is_infinite = editor.add("Cast", editor.add("Equal", node.inputs[0], infinity), to=ir.DataType.FLOAT.value)
    all_are = editor.add("Cast", _reduce(editor, "ReduceMin", is_infinite, node), to=ir.DataType.BOOL.value)
    return editor.add("Where", all_are, infinity, _reduce(editor, node.op_type, node.inputs[0], node))


def _log_sum_exp(editor: Editor, node: ir.Node) -> ir.Value:
    """Subtracts the largest value first. The provider's kernel does not, and overflows for inputs from 89 up."""
    largest = _reduce(editor, "ReduceMax", node.inputs[0], node, keepdims=1)
    is_finite = editor.add("Less", editor.add("Abs", largest), like(editor, np.inf, node.inputs[0]))
    shift = editor.add("Where", is_finite, largest, like(editor, 0, node.inputs[0]))
    rest = _reduce(editor, "ReduceLogSumExp", editor.add("Sub", node.inputs[0], shift), node)
    return editor.add("Add", rest, _reduce(editor, "ReduceMax", shift, node))


def _normalised(editor: Editor, node: ir.Node) -> ir.Value:
    """LpNormalization that leaves a vector of zeros as it is. OpenVINO's would give NaN."""
    kind = f"ReduceL{node.attributes.get_int('p', 2)}"
    length = reduced(editor, kind, node.inputs[0], node.attributes.get_int("axis", -1))
    zero = like(editor, 0, node.inputs[0])
    return editor.add("Where", editor.add("Equal", length, zero), zero, editor.add("Div", node.inputs[0], length))


def _squares_short_vectors(node: ir.Node) -> bool:
    """OpenVINO fuses such a Pow into an RMS norm, whose kernel crashes on a vector shorter than a register."""
    shape = node.inputs[0].shape if node.op_type == "Pow" and node.inputs[0] else None
    return bool(shape and isinstance(width := shape[-1], int) and width < _REGISTER_FLOATS and exponent_of(node) == 2)


def _reduce(editor: Editor, op_type: str, value: ir.Value | None, like: ir.Node, **changes: int) -> ir.Value:
    """Over the same axes as `like`."""
    attributes: dict[str, Any] = {name: each.value for name, each in like.attributes.items()} | changes
    return editor.add(op_type, value, *like.inputs[1:], **attributes)

"""Follows NaN and infinity through a graph, for providers whose ReLU and other operators make them numbers.

Watching each such operator would undo the fusions that make a model fast. So a suspect value is followed from where it
can arise only as far as the next layer, and is watched there. A ResNet gets one watch, on its input, and a BERT none.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from ortserve.graph.alarm_outputs import NOT_FINITE
from ortserve.graph.alarms import add_alarm, count_false, unwatched_body
from ortserve.graph.editing import Editor, constant_of, is_float, producer_of, values_read_by

_LARGEST = np.float32(1e19)  # its square still fits in float32

_LAYERS = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "If", "Loop", "Scan"),
    *("LayerNormalization", "GroupNormalization", "InstanceNormalization", "BatchNormalization"),
}
_MOVING = {
    *("Identity", "Dropout", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Pad", "Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Trilu", "Where"),
}
# Any operator that is not known to treat NaN as ONNX Runtime's CPU provider does is taken to hide it.
_FAITHFUL = {
    *_MOVING,
    *(_LAYERS - {"LSTM", "GRU", "RNN", "If", "Loop", "Scan"}),
    *("Shape", "Size", "IsNaN", "IsInf", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Log", "Floor", "Ceil", "Round", "Sign"),
    *("Sin", "Cos", "Atan", "Tanh", "Erf", "Gelu", "Sigmoid", "CumSum", "AveragePool", "GlobalAveragePool"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
}
_SOFTMAXES = ("Softmax", "LogSoftmax")
# These overflow, or are undefined, for some ordinary numbers.
_PARTIAL = {"Exp", "Sinh", "Cosh", "Asin", "Acos", "Acosh", "Atanh", "ReduceProd", "ReduceLogSum"}
_NEVER_NEGATIVE = {"Abs", "Relu", "Exp", "Sigmoid", "Softmax", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_KEEPING_SIGN = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Sqrt", "ReduceSum", "ReduceMean"}
_POSITIVE = 1
_NOT_NEGATIVE = 0
_ANY_SIGN = -1


class Suspects:
    """The values of a graph that may be NaN or infinite, or large enough to overflow in a layer."""

    def __init__(self, graph: ir.Graph, dependent: set[ir.Value]) -> None:
        self._dependent = dependent
        self._signs: dict[ir.Value, int] = {}
        self._masked: set[ir.Value] = set()  # by an infinite constant, and so never NaN
        self._arbitrary = {value for value in graph.inputs if value in dependent and is_float(value)}
        self.sources: set[ir.Node] = set()  # the nodes that can make such a value from ordinary numbers
        for node in graph.all_nodes():
            self._visit(node)

    def may_be_nan(self, value: ir.Value | None) -> bool:
        return value in self._arbitrary

    def may_be_infinite(self, value: ir.Value | None) -> bool:
        return value in self._arbitrary or value in self._masked

    def _visit(self, node: ir.Node) -> None:
        floats = [value for value in node.outputs if value.dtype is None or value.dtype.is_floating_point()]
        if not floats:
            return
        if node.op_type in _LAYERS:
            if _applies_attention(node) and self.may_be_nan(node.inputs[0]):
                self._arbitrary.update(floats)
            return
        self._signs[floats[0]] = self._sign_of_result(node)
        self._masked.update(value for value in node.inputs if value and _holds_infinity(constant_of(value)))
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            self._masked.update(floats if _holds_infinity(node.attributes["value"].as_tensor().numpy()) else ())
        is_masked = not self._masked.isdisjoint(node.inputs)
        if self._is_partial(node) or (is_masked and node.op_type not in {*_MOVING, "Add", "ReduceMax", "ReduceMin"}):
            self.sources.add(node)
        if node in self.sources or not self._arbitrary.isdisjoint(node.inputs):
            self._arbitrary.update(floats)
        elif is_masked:
            self._masked.update(floats)

    def _is_partial(self, node: ir.Node) -> bool:
        if node.outputs[0] not in self._dependent:
            return False
        match node.op_type:
            case "Div" | "Mod":
                if (divisor := constant_of(node.inputs[1])) is not None:
                    return not divisor.all()
                return node.inputs[1] in self._dependent and self._sign(node.inputs[1]) < _POSITIVE
            case "Reciprocal" | "Log":
                return self._sign(node.inputs[0]) < _POSITIVE
            case "Sqrt":
                return self._sign(node.inputs[0]) < _NOT_NEGATIVE
            case "Pow":
                power = exponent_of(node)
                return not (power in (1, 2, 3, 4) or (abs(power) <= 4 and self._sign(node.inputs[0]) == _POSITIVE))
        return node.op_type in _PARTIAL

    def _sign(self, value: ir.Value | None) -> int:
        if (array := constant_of(value)) is not None:
            return _POSITIVE if (array > 0).all() else _NOT_NEGATIVE if (array >= 0).all() else _ANY_SIGN
        return self._signs.get(value, _ANY_SIGN) if value else _ANY_SIGN

    def _sign_of_result(self, node: ir.Node) -> int:
        """Enough to see that a normalisation with an epsilon never divides by zero."""
        if node.op_type in _NEVER_NEGATIVE or (node.op_type == "Pow" and exponent_of(node) == 2):
            return _NOT_NEGATIVE
        if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
            return _NOT_NEGATIVE
        if node.op_type in _KEEPING_SIGN:
            return self._sign(node.inputs[0])
        if node.op_type == "Max" or (node.op_type == "Clip" and len(node.inputs) == 2):
            return max(map(self._sign, node.inputs))
        if node.op_type == "Add" and _ANY_SIGN not in (signs := list(map(self._sign, node.inputs))):
            return max(signs)
        return _ANY_SIGN


def watch_non_finite(editor: Editor, dependent: set[ir.Value]) -> tuple[Suspects, list[ir.Node]]:
    """Adds an alarm wherever an operator could turn NaN or infinity into an ordinary number.

    Elsewhere such values reach the outputs, as on other providers. Returns the suspects, and the model's own nodes that
    depend on its inputs, in order.
    """
    suspects = Suspects(editor.graph, dependent)
    for node in editor.graph.all_nodes():
        if node.graph is not editor.graph and node.outputs[0] in dependent and node in suspects.sources:
            raise unwatched_body(node)
    nodes = [node for node in editor.graph if node.outputs[0] in dependent]
    exposed: set[ir.Value] = set()  # values whose NaN a later operator may hide
    watches: list[tuple[ir.Value, Callable[[Editor, ir.Value], ir.Value]]] = []
    for node in reversed(nodes):
        hides = node.op_type not in _FAITHFUL and node.domain != "ai.onnx.ml"  # those never run on OpenVINO
        if not hides and exposed.isdisjoint(node.outputs):
            continue
        exposed.update(values_read_by(node))
        if node.op_type in _LAYERS:
            watches += [(value, _is_moderate) for value in _layer_inputs(node) if suspects.may_be_infinite(value)]
        elif node.op_type in _SOFTMAXES:
            watches += [(value, _is_below_infinity) for value in _terms(node.inputs[0]) if suspects.may_be_nan(value)]
        elif hides:
            watches += [(value, _is_number) for value in values_read_by(node) if suspects.may_be_nan(value)]
    faults = [
        count_false(editor, is_safe(editor, editor.add("Cast", value, to=ir.DataType.FLOAT.value)))
        for value, is_safe in dict.fromkeys(watches)
        if is_float(value)
    ]
    add_alarm(editor, NOT_FINITE, faults)
    return suspects, nodes


def _is_moderate(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.add("Less", editor.add("Abs", value), _LARGEST)


def _is_below_infinity(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.add("Less", value, np.float32(np.inf))


def _is_number(editor: Editor, value: ir.Value) -> ir.Value:
    if editor.model.opset_imports[""] < 11:  # Equal takes no floats yet
        return editor.add("Or", editor.add("Less", value, np.float32(1)), editor.add("Greater", value, np.float32(0)))
    return editor.add("Equal", value, value)


def _layer_inputs(node: ir.Node) -> list[ir.Value]:
    return list(values_read_by(node))[1 if _applies_attention(node) else 0 :]


def _applies_attention(node: ir.Node) -> bool:
    """Whether the node multiplies softmax weights with values.

    Those weights are NaN for a query that is wholly masked, and the model may discard that result afterwards.
    """
    weights = node.inputs[0] if node.op_type == "MatMul" else None
    while step := producer_of(weights, "Identity", "Dropout", "Cast", "Where"):
        weights = step.inputs[2 if step.op_type == "Where" else 0]
    return producer_of(weights, "Softmax") is not None


def _terms(scores: ir.Value | None) -> Iterator[ir.Value]:
    """The addends of `scores`. Watching a mask before it is added leaves the attention pattern in one piece."""
    addition = producer_of(scores, "Add")
    return (value for value in (addition.inputs if addition else [scores]) if value)


def exponent_of(power: ir.Node) -> float:
    """The exponent of a Pow node, or NaN unless it is one constant number."""
    array = constant_of(power.inputs[1])
    return float(array.item()) if array is not None and array.size == 1 else math.nan


def _holds_infinity(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype.kind == "f" and not np.isfinite(array).all()

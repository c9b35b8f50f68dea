"""Makes a graph say when OpenVINO would get it wrong.

Without raising, OpenVINO computes float64 in float32, computes some integer operators in float32 too (exact only up to
2**24), saturates small integers where PyTorch wraps them, and turns NaN into numbers. What is certain to go wrong is
refused here, and the rest is mended or gets an alarm.
"""

import numpy as np
import onnx_ir as ir

from ortserve.errors import ConversionError
from ortserve.graph.alarm_outputs import EXACT_INTEGERS, LARGE_INTEGER, LARGE_QUOTIENT, USE_CPU
from ortserve.graph.alarms import add_alarm, outside, unwatched_body
from ortserve.graph.edge_cases import ALWAYS_MENDED, mend_for_openvino
from ortserve.graph.editing import Editor, constant_of, data_dependent_values, infer_types, is_float
from ortserve.graph.non_finite import watch_non_finite

_ARITHMETIC = ("Add", "Sub", "Mul", "Neg", "Pow", "MatMul")
_ACCUMULATING = ("CumSum", "ReduceSum", "ReduceProd")  # the second input is an axis
_FLOAT = ir.DataType.FLOAT.value
_LARGEST_QUOTIENT = np.float32(2**13)  # up to here, a remainder is right to a thousandth of the divisor
_SIGNS = {1: "detect_positive", -1: "detect_negative"}


def guard_for_openvino(model: ir.Model, floats_are_half: bool) -> None:
    infer_types(model)
    editor = Editor(model)
    dependent = data_dependent_values(model.graph)
    for node in model.graph.all_nodes():
        if node.outputs[0] in dependent:
            _refuse_what_is_narrowed(node)
            if node.graph is not model.graph and _needs_care(node):
                raise unwatched_body(node)
    suspects, nodes = watch_non_finite(editor, dependent)
    add_alarm(editor, LARGE_INTEGER, [fault for node in nodes if (fault := _overflow(editor, node, floats_are_half))])
    remainders = [node for node in nodes if node.op_type == "Mod" and is_float(node.outputs[0])]
    add_alarm(editor, LARGE_QUOTIENT, [_inexact_remainders(editor, node) for node in remainders])
    mend_for_openvino(editor, suspects, nodes)
    _replace_what_it_lacks(editor)
    editor.finish()


def _replace_what_it_lacks(editor: Editor) -> None:
    # The graph would be split at each of these two operators.
    for node in editor.nodes("IsInf"):
        signs = [sign for sign, name in _SIGNS.items() if node.attributes.get_int(name, 1)]
        if signs:
            number = editor.add("Cast", node.inputs[0], to=_FLOAT)
            number = editor.add("Abs", number) if len(signs) == 2 else number
            editor.replace(node.outputs[0], editor.add("Equal", number, np.float32(signs[0] * np.inf)))
    for node in editor.nodes("IsNaN"):
        editor.replace(node.outputs[0], editor.add("Not", editor.add("Equal", node.inputs[0], node.inputs[0])))
    for node in editor.nodes("GridSample"):  # OpenVINO knows only the modes' names from before opset 20
        if (mode := node.attributes.get_string("mode", "linear")) in ("linear", "cubic"):
            node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")
    for output in list(editor.graph.outputs):
        if (array := constant_of(output)) is not None:  # OpenVINO cannot find an output that no node makes
            editor.replace(output, editor.constant(array))


def _needs_care(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    overflows = dtype is not None and dtype.is_integer() and _may_overflow(node, dtype)
    return overflows or node.op_type in ("Mod", *ALWAYS_MENDED)


def _inexact_remainders(editor: Editor, node: ir.Node) -> ir.Value:
    """Counts the quotients that are too large. OpenVINO's error in a remainder grows with the quotient.

    It computes a remainder by subtracting a rounded multiple of the divisor.
    """
    dividend, divisor = (editor.add("Abs", editor.add("Cast", value, to=_FLOAT)) for value in node.inputs)
    return outside(editor, editor.add("Div", dividend, divisor), np.float32(0), _LARGEST_QUOTIENT)


def _refuse_what_is_narrowed(node: ir.Node) -> None:
    if any(value is not None and value.dtype == ir.DataType.DOUBLE for value in node.inputs) and (
        node.op_type not in ("Identity", "Reshape", "Squeeze")
        or any(each and each.is_graph_input() for each in node.inputs)
    ):
        raise ConversionError(f"the model computes in float64, which OpenVINO narrows to float32; {USE_CPU}")
    if node.op_type == "BitShift":
        raise ConversionError(f"the model shifts bits, and OpenVINO keeps too few of them; {USE_CPU}")
    # A slice's end is often the largest int64, which OpenVINO handles correctly.
    for value in node.inputs[: 1 if node.op_type == "Slice" else None]:
        array = constant_of(value) if value and value.dtype and value.dtype.is_integer() else None
        if array is not None and np.abs(array.astype(np.float64)).max(initial=0) > EXACT_INTEGERS:
            raise ConversionError(f"an {array.dtype} constant is above 2**24, where OpenVINO is not exact; {USE_CPU}")


def remove_unused_inputs(model: ir.Model) -> None:
    """The provider passes inputs by position among those that are read, so an unused one shifts all that follow it."""
    for value in list(model.graph.inputs):
        if not (value.uses() or value.is_graph_output()):
            model.graph.inputs.remove(value)


def _overflow(editor: Editor, node: ir.Node, floats_are_half: bool) -> ir.Value | None:
    """Positive if the node's integer result is too large for its type, or for OpenVINO."""
    dtype = node.outputs[0].dtype
    if dtype is None or not dtype.is_integer() or not _may_overflow(node, dtype):
        return None
    limits = np.iinfo(dtype.numpy())
    low = max(limits.min, -EXACT_INTEGERS)
    high = min(limits.max, EXACT_INTEGERS)
    if floats_are_half and dtype.itemsize > 2:
        # Ordinary token ids are infinite in FP16, so the result itself is watched.
        return outside(editor, editor.add("Cast", node.outputs[0], to=ir.DataType.INT64.value), low, high)
    return outside(editor, _in_floats(editor, node), np.float32(low), np.float32(high))


def _may_overflow(node: ir.Node, dtype: ir.DataType) -> bool:
    if node.op_type == "Cast":
        source = node.inputs[0].dtype if node.inputs[0] else None
        return source is not None and not np.can_cast(source.numpy(), dtype.numpy())
    return not node.domain and node.op_type in _ARITHMETIC + _ACCUMULATING


def _in_floats(editor: Editor, node: ir.Node) -> ir.Value:
    """Recomputes the node's integer result in floats, which neither wrap nor saturate."""
    if node.op_type == "Cast":
        values = editor.add("Cast", node.inputs[0], to=_FLOAT)
        return editor.add("Mul", editor.add("Sign", values), editor.add("Floor", editor.add("Abs", values)))
    numbers = 1 if node.op_type in _ACCUMULATING else len(node.inputs)
    inputs = [*(editor.add("Cast", value, to=_FLOAT) for value in node.inputs[:numbers]), *node.inputs[numbers:]]
    return editor.add(node.op_type, *inputs, **{name: each.value for name, each in node.attributes.items()})

"""Builds guards (see ortserve.graph.guards) into a graph, for a file that is run without anything to check them."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor
from ortserve.graph.guards import GUARD_NODE, Guard, describe

_BINARY = {
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
    "PowByNatural": "Pow",
    "CleanDiv": "Div",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    **{name: name for name in ("And", "Or", "Add", "Mul", "Pow", "Max", "Min")},
}
_UNARY = {"Not": "Not", "ToFloat": "Identity", "FloorToInt": "Floor", "TruncToInt": "Floor", "CeilToInt": "Ceil"}


def fail_unless(model: ir.Model, guards: Sequence[Guard]) -> None:
    """Makes a run fail at shapes that break a guard, in a node that is named after that guard."""
    editor = Editor(model)
    for guard in {describe(guard): guard for guard in guards}.values():  # no two nodes may share a name
        place = editor.add("Cast", editor.add("Not", _computed(editor, guard)), to=ir.DataType.INT64.value)
        one = editor.add("Gather", [1], place)  # index 1, for a broken guard, is out of range
        check = one.producer()
        assert check
        check.name = GUARD_NODE + describe(guard)
        output = model.graph.outputs[0]
        same = editor.add("Expand", None, editor.add("Mul", one, np.ones(len(output.shape or ()), np.int64)))
        editor.replace(output, same)
        expansion = same.producer()
        assert expansion
        expansion.replace_input_with(0, output)
    editor.finish()


def _computed(editor: Editor, guard: Guard) -> ir.Value:
    """Numbers are float64, which holds any size exactly."""
    if not isinstance(guard, list):
        return editor.constant(guard if isinstance(guard, bool) else np.float64(guard))
    name, *operands = guard
    if name == "dim":
        tensor = next(value for value in editor.graph.inputs if value.name == operands[0])
        size = editor.add("Gather", editor.add("Shape", tensor), operands[1])
        return editor.add("Cast", size, to=ir.DataType.DOUBLE.value)
    values = [_computed(editor, operand) for operand in operands]
    if name in _UNARY:
        return editor.add(_UNARY[name], *values)
    if name in _BINARY:
        return reduce(lambda first, second: editor.add(_BINARY[name], first, second), values)
    if name == "Unequality":
        return editor.add("Not", editor.add("Equal", *values))
    quotient = editor.add("Floor", editor.add("Div", *values))
    return quotient if name == "FloorDiv" else editor.add("Sub", values[0], editor.add("Mul", quotient, values[1]))

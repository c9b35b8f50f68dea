"""Extra outputs that tell when a run went wrong without raising. The session checks them: ortserve.runtime.alarms."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from ortserve.graph.alarm_outputs import BAD_DIVISOR, BAD_INDEX
from ortserve.graph.editing import Editor, data_dependent_values, infer_types

INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_FLOAT = ir.DataType.FLOAT.value


def guard_integer_division(model: ir.Model) -> bool:
    """Dividing by 0, or the lowest integer by -1, would kill the process with SIGFPE. Returns whether it had to act."""
    editor = Editor(model)
    dependent = data_dependent_values(model.graph)
    nodes = [node for node in editor.nodes("Div", "Mod") if node.inputs[1] in dependent]
    if not nodes or any(output.name == BAD_DIVISOR for output in model.graph.outputs):
        return False
    infer_types(model)
    faults = []
    for node in nodes:
        dividend, divisor = node.inputs
        if not (divisor and divisor.dtype and divisor.dtype.is_integer()):
            continue
        number = divisor.dtype.numpy().type
        fault = editor.add("Equal", divisor, number(0))
        if divisor.dtype.is_signed():
            # Through floats, which OpenVINO can hold, and in which the lowest integer is exact.
            lowest = editor.add("Equal", editor.add("Cast", dividend, to=_FLOAT), np.float32(np.iinfo(number).min))
            fault = editor.add("Or", fault, editor.add("And", lowest, editor.add("Equal", divisor, number(-1))))
        # In the faulty places 0 becomes 2 and -1 becomes 1. ORT has no Where for every kind of integer.
        flags = editor.add("Cast", fault, to=_FLOAT)
        step = editor.add("Cast", editor.add("Add", flags, flags), to=divisor.dtype.value)
        node.replace_input_with(1, editor.add("Add", divisor, step))
        faults.append(_total(editor, flags))
    add_alarm(editor, BAD_DIVISOR, faults)
    editor.finish()
    return bool(faults)


def watch_indices(model: ir.Model) -> None:
    """For providers that read zeros at an index out of range."""
    editor = Editor(model)
    dependent = data_dependent_values(model.graph)
    faults = []
    for node in editor.nodes(*INDEXING):
        table, indices = node.inputs[:2]
        if indices not in dependent:
            continue
        shape = editor.add("Shape", table)
        if node.op_type.endswith("ND"):  # the last axis of the indices runs over the table's axes
            first = [node.attributes.get_int("batch_dims", 0)]
            count = editor.add("Gather", editor.add("Shape", indices), [-1])
            size = editor.add("Slice", shape, first, editor.add("Add", count, first))
        else:
            size = editor.add("Gather", shape, node.attributes.get_int("axis", 0))
        lowest, highest = editor.add("Sub", 0, size), editor.add("Sub", size, 1)
        faults.append(outside(editor, editor.add("Cast", indices, to=ir.DataType.INT64.value), lowest, highest))
    add_alarm(editor, BAD_INDEX, faults)
    editor.finish()


def add_alarm(editor: Editor, name: str, faults: Sequence[ir.Value]) -> None:
    if faults:
        alarm = reduce(lambda first, second: editor.add("Max", first, second), faults)
        alarm.name, alarm.type, alarm.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape([1])
        editor.graph.outputs.append(alarm)


def outside(editor: Editor, values: ir.Value, low: object, high: object) -> ir.Value:
    """How many of `values` lie outside the range. They are compared in their own type, and may be empty.

    Integers must stay integers here: a device that computes in FP16 cannot tell 30,530 from 30,521, nor hold 70,000.
    """
    beyond = editor.add("Or", editor.add("Less", values, low), editor.add("Greater", values, high))
    return _total(editor, editor.add("Cast", beyond, to=_FLOAT))


def count_false(editor: Editor, conditions: ir.Value) -> ir.Value:
    return _total(editor, editor.add("Cast", editor.add("Not", conditions), to=_FLOAT))


def _total(editor: Editor, values: ir.Value) -> ir.Value:
    return editor.add("ReduceSum", editor.add("Reshape", values, [-1]))

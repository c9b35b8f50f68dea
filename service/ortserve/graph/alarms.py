"""Extra outputs that tell when a run went wrong without raising. The session checks them: ortserve.runtime.alarms."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from ortserve.errors import ConversionError
from ortserve.graph.alarm_outputs import BAD_DIVISOR, BAD_INDEX, USE_CPU
from ortserve.graph.editing import Editor, constant_of, data_dependent_values, infer_types, nodes_at_any_depth

IN_RANGE = "ortserve.in_range"  # a key in `meta`: a rewrite made these indices, so they need no range check
_FLOAT = ir.DataType.FLOAT.value


def guard_integer_division(model: ir.Model) -> bool:
    """Adds an alarm for dividing by 0, or the lowest integer by -1, which would kill the process with SIGFPE.

    Returns whether the graph was changed.
    """
    dependent = data_dependent_values(model.graph)
    nodes = [node for node in nodes_at_any_depth(model, "Div", "Mod") if _may_trap(node, dependent)]
    if not nodes or any(output.name == BAD_DIVISOR for output in model.graph.outputs):
        return False
    infer_types(model)
    faults = []
    has_acted = False
    for node in nodes:
        editor = Editor(model, node.graph)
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
        if node.graph is model.graph:
            faults.append(_total(editor, flags))
        else:  # a body has no way to raise an alarm, so it reads past the end of a table, which fails the run
            place = editor.add("Cast", editor.add("Squeeze", _total(editor, flags)), to=ir.DataType.INT64.value)
            step = editor.add("Add", step, editor.add("Gather", np.zeros(1, number), place))
        node.replace_input_with(1, editor.add("Add", divisor, step))
        has_acted = True
    editor = Editor(model)
    add_alarm(editor, BAD_DIVISOR, faults)
    editor.finish()
    return has_acted


def _may_trap(division: ir.Node, dependent: set[ir.Value]) -> bool:
    dividend, divisor = division.inputs
    if divisor in dependent:
        return True
    constant = constant_of(divisor) if dividend in dependent else None
    return constant is not None and constant.dtype.kind == "i" and bool((constant == -1).any())


def watch_indices(model: ir.Model) -> None:
    """Adds an alarm for indices out of range, for providers that silently read zeros there."""
    editor = Editor(model)
    dependent = data_dependent_values(model.graph)
    faults = []
    for node in nodes_at_any_depth(model, "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"):
        table, indices = node.inputs[:2]
        if indices not in dependent or (indices and indices.meta.get(IN_RANGE)):
            continue
        if node.graph is not model.graph:
            raise unwatched_body(node)
        shape = editor.add("Shape", table)
        if node.op_type.endswith("ND"):  # the last axis of the indices runs over the table's axes
            first = [node.attributes.get_int("batch_dims", 0)]
            count = editor.add("Gather", editor.add("Shape", indices), [-1])
            size = editor.add("Slice", shape, first, editor.add("Add", count, first))
        else:
            size = editor.add("Gather", shape, node.attributes.get_int("axis", 0))
        lowest = editor.add("Sub", 0, size)
        highest = editor.add("Sub", size, 1)
        faults.append(outside(editor, editor.add("Cast", indices, to=ir.DataType.INT64.value), lowest, highest))
    add_alarm(editor, BAD_INDEX, faults)
    editor.finish()


def unwatched_body(node: ir.Node) -> ConversionError:
    """The error for a node that needs an alarm but is inside a branch or loop, where no alarm can be raised."""
    return ConversionError(
        f"a branch or loop of the model holds a {node.op_type}, whose faults this provider would not report; {USE_CPU}"
    )


def add_alarm(editor: Editor, name: str, faults: Sequence[ir.Value]) -> None:
    if faults:
        alarm = reduce(lambda first, second: editor.add("Max", first, second), faults)
        alarm.name = name
        alarm.type = ir.TensorType(ir.DataType.FLOAT)
        alarm.shape = ir.Shape([1])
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

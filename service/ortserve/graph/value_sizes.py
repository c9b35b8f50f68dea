"""Rewrites a graph to give the number of elements in each value that it computes, also in branches and loops."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes
from numpy.typing import NDArray

from ortserve.graph.editing import Editor, bodies_of, infer_types

Switches = dict[str, NDArray[Any]]  # values for the inputs that the rewrite adds
_Counts = dict[ir.Value, ir.Value]  # for a value, the float that holds its number of elements

_MOST_STEPS = "ortserve.most_steps"
_ANY_STEPS = 2**40
_DETOUR_STEPS = 2**12  # a loop may never end once one of its branches is forced
_RESHAPING = {"Identity", "Constant", "Squeeze", "Unsqueeze", "Reshape", "Shape"}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_MICROSOFT_ATTENTION = {"Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"}


class ValueSizes:
    def __init__(self, model: ir.Model) -> None:
        """Changes `model`, whose outputs then hold the counts of `values`. That is 0 in a branch that did not run."""
        passes.InlinePass()(model)
        infer_types(model)
        self._model = model
        self.nodes = list(_in_running_order(model.graph))
        self.results = list(model.graph.outputs)
        self.usual: Switches = {}  # with these inputs, no branch is forced
        self.detours: list[tuple[Switches, ir.Value]] = []  # inputs that force a branch, and a value computed in it
        self._most_steps = self._new_input(_MOST_STEPS, np.array(_ANY_STEPS, np.float32))
        counts = self._counted(model.graph, {_MOST_STEPS: np.array(_DETOUR_STEPS, np.float32)})
        self.values = list(counts)
        model.graph.outputs[:] = list(counts.values())
        model.graph.sort()

    def _counted(self, graph: ir.Graph, way: Switches) -> _Counts:
        """Adds nodes that count each value's elements. `way` holds the inputs that force a run into `graph`."""
        editor = Editor(self._model, graph)
        counts: _Counts = {}
        for node in list(graph):
            if node.domain == "" and node.op_type in _GATES and not node.outputs[0].name:
                node.outputs[0].name = f"ortserve.steps.{id(node)}"  # it computes every step, also if none is read
            values = [value for value in node.outputs if _is_tensor(value)]
            if (node.domain, node.op_type) == ("", "If"):
                counts |= self._through_branches(node, editor, way)
            elif node.domain == "" and node.op_type in ("Loop", "Scan"):
                counts |= self._through_body(node, editor, way)
            counts |= {value: editor.add("Cast", _elements(value, editor), to=ir.DataType.FLOAT) for value in values}
        return counts

    def _through_branches(self, node: ir.Node, editor: Editor, way: Switches) -> _Counts:
        may = self._new_input(f"ortserve.may.{len(self.usual)}", np.array(True))
        must = self._new_input(f"ortserve.must.{len(self.usual)}", np.array(False))
        node.replace_input_with(0, editor.add("Or", editor.add("And", node.inputs[0], may), must))
        branches: dict[ir.Graph, _Counts] = {}
        for name, switch, state in (("then_branch", must, True), ("else_branch", may, False)):
            branch = node.attributes[name].as_graph()
            work = [each.outputs[0] for each in branch if each.op_type not in _RESHAPING]
            detour = way | {str(switch.name): np.array(state)}
            self.detours += [(detour, value) for value in work if _is_tensor(value)][:1]
            branches[branch] = self._counted(branch, detour)
        values = [value for counts in branches.values() for value in counts]
        for branch, counts in branches.items():
            inner = Editor(self._model, branch)
            for value in values:
                branch.outputs.append(_as_output(counts.get(value) or inner.add("Identity", np.float32(0))))
        return dict(zip(values, _more_outputs(node, len(values)), strict=True))

    def _through_body(self, node: ir.Node, editor: Editor, way: Switches) -> _Counts:
        """Each value counts with its largest size in any step."""
        body = node.attributes["body"].as_graph()
        counts = self._counted(body, way)
        body.outputs.extend(map(_as_output, counts.values()))
        if node.op_type == "Loop":
            steps = self._most_steps
            if node.inputs[0] is not None:
                steps = editor.add("Min", steps, editor.add("Cast", node.inputs[0], to=ir.DataType.FLOAT))
            node.replace_input_with(0, editor.add("Cast", steps, to=ir.DataType.INT64))
        for name in {"scan_output_axes", "scan_output_directions"} & node.attributes.keys():
            node.attributes[name] = ir.AttrInt64s(name, [*node.attributes[name].as_ints(), *[0] * len(counts)])
        return {
            value: editor.add("ReduceMax", editor.add("Concat", by_step, np.zeros(1, np.float32), axis=0), keepdims=0)
            for value, by_step in zip(counts, _more_outputs(node, len(counts)), strict=True)
        }

    def _new_input(self, name: str, usual: NDArray[Any]) -> ir.Value:
        self.usual[name] = usual
        self._model.graph.inputs.append(value := ir.val(name, ir.DataType.from_numpy(usual.dtype), ()))
        return value


def _in_running_order(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in bodies_of(node):
            yield from _in_running_order(body)
        yield node


def _is_tensor(value: ir.Value) -> bool:
    return bool(value.name) and not isinstance(value.type, ir.SequenceType | ir.OptionalType)


def _as_output(count: ir.Value) -> ir.Value:
    count.dtype = ir.DataType.FLOAT
    count.shape = ir.Shape(())
    return count


def _more_outputs(node: ir.Node, number: int) -> list[ir.Value]:
    before = len(node.outputs)
    node.resize_outputs(before + number)
    added = list(node.outputs[before:])
    for index, value in enumerate(added):
        value.name = f"ortserve.count.{id(node)}.{index}"
    return added


def _elements(value: ir.Value, editor: Editor) -> ir.Value:
    """A fused attention hides its scores, and a recurrent layer its gates, so they count as part of the output."""
    size = editor.add("Size", value)
    node = value.producer()
    if not node or value is not node.outputs[0]:
        return size

    def length(tensor: ir.Value | None, axis: int) -> ir.Value:
        return editor.add("Gather", editor.add("Shape", tensor), axis)

    if node.domain == "" and node.op_type in _GATES:
        return editor.add("Mul", size, 1 + _GATES[node.op_type])
    if (node.domain, node.op_type) == ("", "Attention"):
        heads = node.attributes.get_int("q_num_heads") or length(node.inputs[0], 1)
        scores = editor.add("Mul", length(node.inputs[0], -2), length(node.inputs[1], -2))
    elif node.domain == "com.microsoft" and node.op_type in _MICROSOFT_ATTENTION:
        heads = node.attributes["num_heads"].as_int()
        scores = editor.add("Mul", length(value, 1), length(value, 1))
    else:
        return size
    return editor.add("Add", size, editor.add("Mul", scores, heads))

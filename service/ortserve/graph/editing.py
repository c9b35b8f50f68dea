"""Small tools that every rewrite uses."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes
from numpy.typing import NDArray

OLDEST_OPSET = 13  # the rewrites add operators in the form that they have had since this opset
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Where", "Cast", "Identity"),
    *("Gelu", "Relu", "Tanh", "Sigmoid", "Erf"),
}


class Editor:
    """Adds nodes in any order; `finish` sorts them and drops whatever is no longer read."""

    def __init__(self, model: ir.Model, graph: ir.Graph | None = None) -> None:
        """`graph` defaults to the model's main graph. Pass a branch or a loop's body to edit that instead."""
        self.model = model
        self.graph = model.graph if graph is None else graph

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        return iter([node for node in self.graph if node.op_type in op_types and node.domain == ""])

    def add(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """Inputs that are arrays become constants. Returns the node's one output."""
        return self.add_with_outputs(1, op_type, *inputs, domain=domain, **attributes)[0]

    def add_with_outputs(
        self, count: int, op_type: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        values = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=count, name=_fresh_name(op_type))
        for output in node.outputs:
            output.name = _fresh_name(op_type)
        self.graph.append(node)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        return node.outputs

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of `value` along `axis`, as a tensor of shape [1]."""
        return self.add("Gather", self.add("Shape", value), [axis])

    def choice(
        self, condition: ir.Value, if_true: Callable[["Editor"], ir.Value], if_false: Callable[["Editor"], ir.Value]
    ) -> ir.Value:
        """Adds an If node. Each function fills one branch, and returns that branch's FP32 result."""
        branches = {}
        for name, fill in (("then_branch", if_true), ("else_branch", if_false)):
            branches[name] = ir.Graph([], [], nodes=[], name=_fresh_name(name))
            result = fill(Editor(self.model, branches[name]))
            result.dtype = ir.DataType.FLOAT
            branches[name].outputs.append(result)
        return self.add("If", condition, **branches)  # type: ignore[arg-type]

    def collected(self, count: ir.Value, step: Callable[["Editor", ir.Value], ir.Value]) -> ir.Value:
        """A Loop that gives the sequence of what `step` makes for each number below `count`, in FP32."""
        floats = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        number = ir.val(_fresh_name("number"), ir.DataType.INT64, ())
        goes_on = ir.val(_fresh_name("goes_on"), ir.DataType.BOOL, ())
        earlier = ir.Value(name=_fresh_name("earlier"), type=floats)
        body = Editor(self.model, ir.Graph([number, goes_on, earlier], [], nodes=[], name=_fresh_name("body")))
        outputs = body.add("Identity", goes_on), body.add("SequenceInsert", earlier, step(body, number))
        outputs[0].type = goes_on.type
        outputs[1].type = floats
        body.graph.outputs.extend(outputs)
        return self.add("Loop", count, True, self.add("SequenceEmpty"), body=body.graph)

    def constant(self, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=_fresh_name("constant"))
        value = ir.Value(
            name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(np.shape(array)), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Everything that read `old`, the graph's outputs too, reads `new`."""
        if old.is_graph_output():
            new = self.add("Identity", new)
            name = old.name
            old.name = _fresh_name("replaced")
            new.name = name
            new.type = old.type
            new.shape = old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def finish(self) -> None:
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)


def _fresh_name(kind: str) -> str:
    return f"ortserve.{kind}.{uuid.uuid4().hex[:12]}"  # a bundle's graph may hold names from another process


def like(editor: Editor, number: float, value: ir.Value | None) -> ir.Value:
    """A constant in the type of `value`."""
    assert value
    assert value.dtype
    return editor.constant(np.array(number, value.dtype.numpy()))


def reduced(editor: Editor, op_type: str, value: ir.Value | None, axis: int) -> ir.Value:
    """Reduces `axis` to size 1. Not for ReduceSum, whose axes became an input in an earlier opset than the others'."""
    if editor.model.opset_imports[""] >= 18:
        return editor.add(op_type, value, [axis])
    return editor.add(op_type, value, axes=[axis])


def can_be_rewritten(model: ir.Model) -> bool:
    return model.opset_imports.get("", 0) >= OLDEST_OPSET


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def number_of(value: ir.Value | None) -> float | None:
    """The value of a constant that has exactly one element, else None."""
    array = constant_of(value)
    return array.item() if array is not None and array.size == 1 else None


class Cut(NamedTuple):
    source: ir.Value
    axis: int  # counted from the end
    start: int
    end: int

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end == np.iinfo(np.int64).max


def slice_of(value: ir.Value | None) -> Cut | None:
    """Describes `value` if it is a constant slice along one axis of another value, else None."""
    node = producer_of(value, "Slice")
    if not (node and len(node.inputs) > 3 and (source := node.inputs[0]) and source.shape):
        return None
    start, end, axis, *step = map(number_of, node.inputs[1:])
    if start is None or end is None or axis is None or step not in ([], [1]):
        return None
    return Cut(source, int(axis) % len(source.shape) - len(source.shape), int(start), int(end))


def infer_types(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    for value in model.graph.inputs:
        if value.name and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])


def data_dependent_values(graph: ir.Graph, among: Sequence[ir.Value] | None = None) -> set[ir.Value]:
    """The values that depend on what the inputs hold, and not only on their shapes. Also those in nodes' bodies.

    `among` are the inputs that count, if not all do.
    """
    dependent = {value for value in (graph.inputs if among is None else among) if not value.is_initializer()}
    for node in graph.all_nodes():
        bodies = bodies_of(node)
        counts_to_a_size = node.op_type == "Loop" and node.inputs[0] is not None and node.inputs[0] not in dependent
        dependent.update(value for body in bodies for value in body.inputs[1 if counts_to_a_size else 0 :])
        if node.op_type not in ("Shape", "Size") and (bodies or not dependent.isdisjoint(node.inputs)):
            dependent.update(node.outputs)
    return dependent


def nodes_at_any_depth(model: ir.Model, *op_types: str) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type in op_types and not node.domain]


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or Scan."""
    return [each.as_graph() for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH]


def values_read_by(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and the values of the enclosing graph that its bodies read."""
    yield from filter(None, node.inputs)
    for body in bodies_of(node):
        for inner in body.all_nodes():
            yield from (value for value in inner.inputs if value and value.graph is node.graph)


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def same_size(first: int | ir.SymbolicDim, second: int | ir.SymbolicDim) -> bool:
    """Two unknown sizes are not the same."""
    return first == second and (isinstance(first, int) or first.value is not None)


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and node.op_type in op_types and not node.domain else None


def only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and not readers[0].domain else None

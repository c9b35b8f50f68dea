"""ONNX Runtime's TopK shares its rows among threads, and kills the process with SIGFPE if there are none."""

import onnx_ir as ir

from ortserve.graph.editing import Editor, bodies_of, data_dependent_values, nodes_at_any_depth, producer_of

_SELECTING = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
# The first of the inputs whose values give the size of the result.
_SIZED_FROM = {"Range": 0, "ConstantOfShape": 0} | dict.fromkeys(("Slice", "Split", "Expand", "Tile", "Pad", "TopK"), 1)
_FIRST_OPSET = 11  # before it, Pad takes only constant amounts
_FILLED = "ortserve.filled"


def fill_empty_top_k(model: ir.Model) -> None:
    """Gives a row of zeros to each TopK that a request's values could leave without rows, and cuts it off again."""
    nodes = nodes_at_any_depth(model, "TopK")
    if not nodes or model.opset_imports[""] < _FIRST_OPSET:
        return
    may_be_empty = _sized_by_values(model.graph)
    nodes = [node for node in nodes if node.inputs[0] in may_be_empty and not _is_filled(node)]
    for node in nodes:
        editor = Editor(model, node.graph)
        add = editor.add
        axis = node.attributes.get_int("axis", -1)
        shape = add("Shape", node.inputs[0])
        zeros = add("Sub", shape, shape)
        is_empty = add("Cast", add("Equal", shape, zeros), to=ir.DataType.INT64.value)
        filled = add("Pad", node.inputs[0], add("Concat", zeros, add("ScatterElements", is_empty, [axis], [0]), axis=0))
        filled.name = f"{_FILLED}.{filled.name}"
        top = ir.node("TopK", [filled, *node.inputs[1:]], dict(node.attributes), num_outputs=2)
        editor.graph.append(top)
        for number, (old, new) in enumerate(zip(node.outputs, top.outputs, strict=False)):
            new.name = f"{filled.name}.{number}"
            editor.replace(old, add("Slice", new, zeros, shape))
    if nodes:
        Editor(model).finish()


def _is_filled(node: ir.Node) -> bool:
    return bool((pad := producer_of(node.inputs[0], "Pad")) and str(pad.outputs[0].name).startswith(_FILLED))


def _sized_by_values(graph: ir.Graph) -> set[ir.Value]:
    """The values whose sizes may depend on what the inputs hold."""
    dependent = data_dependent_values(graph)
    found = set[ir.Value]()
    for node in graph.all_nodes():
        bodies = bodies_of(node)
        sizes = node.inputs if node.op_type in _SELECTING else node.inputs[_SIZED_FROM.get(node.op_type, 99) :]
        if bodies or not (found.isdisjoint(node.inputs) and dependent.isdisjoint(sizes)):
            found.update(node.outputs, *(body.inputs for body in bodies))
    return found

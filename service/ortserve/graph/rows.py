"""A graph's batch axis: adds one, and tells from the graph's shapes how it treats the rows."""

from pathlib import Path

import onnx_ir as ir

from ortserve.graph.alarm_outputs import MESSAGES
from ortserve.graph.editing import Editor, data_dependent_values, infer_types


def add_batch_axis(model: ir.Model) -> None:
    """Puts an axis of size 1 in front of every input and output."""
    editor = Editor(model)
    graph = model.graph

    def on_first_axis(op_type: str, value: ir.Value) -> ir.Value:
        takes_axes_as_input = graph.opset_imports.setdefault("", 13) >= 13
        return editor.add(op_type, value, [0]) if takes_axes_as_input else editor.add(op_type, value, axes=[0])

    for index, value in enumerate(list(graph.outputs)):
        is_an_input = value.is_graph_input() and not value.is_initializer()  # which gets its axis below
        if value.name not in MESSAGES and not is_an_input:  # an alarm is about the whole batch
            batch = on_first_axis("Unsqueeze", value)
            batch.type = value.type
            batch.name, value.name = value.name, batch.name
            graph.outputs[index] = batch
    for value in [each for each in graph.inputs if not each.is_initializer()]:
        readers = list(value.uses())
        row = on_first_axis("Squeeze", value)
        for node, index in readers:
            node.replace_input_with(index, row)
        value.shape = ir.Shape([1, *(value.shape or ())])
    editor.finish()


def summarises_the_batch(model: ir.Model) -> bool:
    """Whether some value, such as `x.max()`, is computed from the rows and has no batch axis.

    Probes cannot rule out that it mixes rows: it may only matter beyond a threshold that they do not reach.
    """
    infer_types(model)
    shapes = [list(value.shape) for value in model.graph.inputs if value.shape and not value.is_initializer()]
    if any(isinstance(shape[0], int) for shape in shapes):
        return False
    within_a_row = {str(size) for shape in shapes for size in shape[1:] if not isinstance(size, int) and size.value}
    within_a_row -= {str(shape[0]) for shape in shapes}
    return any(
        value.shape is not None and all(isinstance(size, int) or str(size) in within_a_row for size in value.shape)
        for value in data_dependent_values(model.graph)
        if value.uses() and not str(value.name).startswith("ortserve.")  # an alarm is about the whole batch
    )


def has_fixed_cost(file: Path) -> bool:
    """Whether every row takes the same time: no loop, and no size but the batch's that an input could change."""
    model = ir.load(file)
    infer_types(model)
    values = [value for value in data_dependent_values(model.graph) if value.uses() or value.is_graph_output()]
    batch = {str(value.shape[0]) for value in model.graph.inputs if value.shape}
    return not list(model.graph.subgraphs()) and all(
        value.shape is not None and all(isinstance(size, int) or str(size) in batch for size in value.shape)
        for value in values
    )

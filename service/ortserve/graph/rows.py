"""What a graph's shapes tell of how it treats the rows of a batch."""

from pathlib import Path

import onnx_ir as ir

from ortserve.graph.editing import data_dependent_values, infer_types


def summarises_the_batch(model: ir.Model) -> bool:
    """Whether some value, such as `x.max()`, is made from the rows and has no room for each of them.

    Probes cannot rule that out: it may only matter beyond a threshold that they do not reach.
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

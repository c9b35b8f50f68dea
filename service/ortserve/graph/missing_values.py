"""Finds the inputs in which a graph takes NaN for a missing value."""

import math

import onnx_ir as ir

# These hand a NaN on as it is. Past any other operator it may already have become a plausible number.
_KEEP_NAN = {
    *("Identity", "Concat", "Gather", "Slice", "Split", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Add", "Sub", "Mul", "Div", "ArrayFeatureExtractor", "FeatureVectorizer", "Scaler"),
}


def inputs_with_missing_values(graph: ir.Graph) -> set[str]:
    floats = [value for value in graph.inputs if value.dtype and value.dtype.is_floating_point()]
    return {str(value.name) for value in floats if _reaches_a_reader_of_nan(value, graph)}


def _reaches_a_reader_of_nan(value: ir.Value, graph: ir.Graph) -> bool:
    reached = {value}
    for node in graph:
        if reached.isdisjoint(node.inputs):
            continue
        if _reads_nan(node):
            return True
        if node.op_type in _KEEP_NAN or (node.op_type == "Cast" and _casts_to_floats(node)):
            reached.update(node.outputs)
    return False


def _reads_nan(node: ir.Node) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(node.attributes.get_float("replaced_value_float") or 0)
    return node.op_type == "IsNaN" or node.op_type.startswith("TreeEnsemble")


def _casts_to_floats(node: ir.Node) -> bool:
    return ir.DataType(node.attributes.get_int("to") or 0).is_floating_point()

"""Finds the inputs in which a graph takes NaN for a missing value."""

import math

import onnx_ir as ir

# These hand a NaN on as it is. Past any other operator it may already have become a plausible number.
_KEEP_NAN = {
    *("Identity", "Concat", "Gather", "Slice", "Split", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Add", "Sub", "Mul", "Div", "ArrayFeatureExtractor", "FeatureVectorizer", "Scaler"),
}


def inputs_with_missing_values(model: ir.Model) -> set[str]:
    floats = [value for value in model.graph.inputs if value.dtype and value.dtype.is_floating_point()]
    return {str(value.name) for value in floats if _reaches_a_reader_of_nan(value, model)}


def _reaches_a_reader_of_nan(value: ir.Value, model: ir.Model) -> bool:
    reached = {value}
    for node in model.graph:
        if reached.isdisjoint(node.inputs):
            continue
        if _reads_nan(node, model.producer_name):
            return True
        if node.op_type in _KEEP_NAN or (node.op_type == "Cast" and _casts_to_floats(node)):
            reached.update(node.outputs)
    return False


def _reads_nan(node: ir.Node, producer: str | None) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(node.attributes.get_float("replaced_value_float") or 0)
    if node.op_type.startswith("TreeEnsemble"):
        # skl2onnx drops the branch that a decision tree or a forest has learnt for a missing value.
        return producer != "skl2onnx" or any(node.attributes.get_ints("nodes_missing_value_tracks_true") or ())
    return node.op_type == "IsNaN"


def _casts_to_floats(node: ir.Node) -> bool:
    return ir.DataType(node.attributes.get_int("to") or 0).is_floating_point()

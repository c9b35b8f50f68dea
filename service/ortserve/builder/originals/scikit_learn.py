"""What is particular to the graphs that skl2onnx and its relatives export."""

import onnx
import onnx_ir as ir

_CATEGORY_LISTS = ("cats_strings", "keys_strings")  # of one-hot and label encoders


def unzip_class_scores(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """A classifier ends in a ZipMap, which makes a dictionary for each row. This leaves the scores as a tensor instead.

    Returns the classes of each such output, with which the task makes the dictionaries.
    """
    outputs = {value.name: value for value in graph.output}
    classes = {}
    for node in graph.node:
        if node.op_type == "ZipMap" and (name := node.output[0]) in outputs:
            (labels,) = map(onnx.helper.get_attribute_value, node.attribute)
            classes[name] = [each.decode() if isinstance(each, bytes) else str(each) for each in labels]
            outputs[name].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(labels)]))
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    return classes


def known_categories(graph: ir.Graph) -> dict[str, list[str]]:
    """For each input of strings, the categories of the encoder that reads it, which may refuse any others."""
    strings = [value for value in graph.inputs if value.dtype == ir.DataType.STRING]
    reached = {value: _encoders_after(value, graph) for value in strings}
    categories = {}
    for value, encoders in reached.items():
        # Columns that are joined, and then picked apart again, meet their encoders in the same order.
        joined = [other for other in strings if reached[other] == encoders]
        if encoders:
            attributes = encoders[joined.index(value) % len(encoders)].attributes
            categories[str(value.name)] = next(
                list(attributes[key].as_strings()) for key in _CATEGORY_LISTS if key in attributes
            )
    return categories


def _encoders_after(value: ir.Value, graph: ir.Graph) -> list[ir.Node]:
    flowing = {value}
    encoders = []
    for node in graph:
        if not flowing.isdisjoint(node.inputs):
            if any(key in node.attributes for key in _CATEGORY_LISTS):
                encoders.append(node)
            else:
                flowing.update(node.outputs)
    return encoders

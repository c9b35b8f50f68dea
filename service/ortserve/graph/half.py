"""FP32 to mixed FP16, for providers that have no precision setting.

Matrix products and convolutions run in FP16, and so do the harmless operators between them. Everything else stays in
FP32: softmax, normalisation, reductions, powers, division, and whatever reads an FP32 value, which keeps attention
masks out of FP16's narrow range. The graph's inputs and outputs keep their types.

`throughout` also keeps embeddings, fused attention, softmax and layer norm in FP16, so that a transformer's layers have
no casts between them. CUDA's kernels for those add up in FP32 inside.
"""

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor, constant_of, infer_types

_HEAVY = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_HARMLESS = {
    *("Add", "Mul", "Max", "Relu", "LeakyRelu", "Gelu", "Tanh", "Sigmoid", "MaxPool", "BatchNormalization"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Concat", "Identity"),
}
_ADDING_UP_IN_FLOAT = {"LayerNormalization", "Softmax"}
_LEAST_EPSILON = 1e-9  # one over its root fits in FP16. A pad token's embedding is often all zeros
_RANGE = np.finfo(np.float16)


def to_half(model: ir.Model, throughout: bool = False) -> None:
    infer_types(model)
    editor = Editor(model)
    halves: dict[ir.Value, ir.Value] = {}  # an FP32 value, and its FP16 form
    computed_in_half: set[ir.Value] = set()

    def half_of(value: ir.Value) -> ir.Value:
        if value not in halves:
            array = constant_of(value)
            halves[value] = (
                editor.add("Cast", value, to=ir.DataType.FLOAT16.value)
                if array is None
                else editor.constant(array.astype(np.float16))
            )
        return halves[value]

    harmless = _HARMLESS | _ADDING_UP_IN_FLOAT if throughout else _HARMLESS
    for node in list(model.graph):
        floats = [value for value in node.inputs if value is not None and value.dtype == ir.DataType.FLOAT]
        variables = [value for value in floats if constant_of(value) is None]
        follows = node.op_type in harmless and variables and computed_in_half.issuperset(variables)
        typed = all(value is None or value.dtype is not None for value in (*node.inputs, *node.outputs))
        wanted = (not node.domain and (node.op_type in _HEAVY or follows)) or (throughout and _starts_half(node))
        # A layer's bias may be next to zero, and then loses nothing by vanishing.
        fits = all(_fits(value, may_vanish=throughout and node.op_type == "Add") for value in floats)
        if not (floats and typed and wanted and fits):
            continue
        if node.op_type == "LayerNormalization":
            epsilon = max(node.attributes.get_float("epsilon", 1e-5), _LEAST_EPSILON)
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
        for index, value in enumerate(node.inputs):
            if value is not None and value in floats:
                node.replace_input_with(index, half_of(value))
        for output in node.outputs:
            if output.dtype == ir.DataType.FLOAT:
                # Consumers read a cast back to FP32. Those that run in FP16 bypass it, and an unused cast is dropped.
                widened = editor.add("Cast", None, to=ir.DataType.FLOAT.value)
                widened.type = ir.TensorType(ir.DataType.FLOAT)
                editor.replace(output, widened)
                cast = widened.producer()
                assert cast
                cast.replace_input_with(0, output)
                output.type = ir.TensorType(ir.DataType.FLOAT16)
                halves[widened] = output
                computed_in_half.add(widened)
    editor.finish()


def _starts_half(node: ir.Node) -> bool:
    table = constant_of(node.inputs[0]) if node.op_type == "Gather" else None
    return node.op_type in ("MultiHeadAttention", "PackedMultiHeadAttention") or (table is not None and table.ndim == 2)


def _fits(value: ir.Value, may_vanish: bool) -> bool:
    """False for a constant that would overflow FP16, or whose values would all underflow, as an epsilon's do."""
    array = constant_of(value)
    largest = 0 if array is None else np.abs(array).max(initial=0)
    is_vector = array is not None and array.size > 1
    return bool(largest <= _RANGE.max and (largest == 0 or largest >= _RANGE.tiny or (may_vanish and is_vector)))

"""INT8 matrix products whose answers do not depend on the batch.

Stock dynamic quantization takes one scale for a whole batch, so a neighbour changes the answer. Here each token has
its own scale, and each column of weights its own.
"""

import numpy as np
import onnx_ir as ir

from ortserve.errors import ConversionError
from ortserve.graph.editing import Editor, constant_of, reduced

_SMALLEST_SCALE = np.float32(1e-30)  # for a row of zeros


def is_convolutional(model: ir.Model) -> bool:
    """Whether most of its weights are in convolutions."""
    editor = Editor(model)

    def weights(*op_types: str) -> int:
        return sum(array.size for node in editor.nodes(*op_types) if (array := constant_of(node.inputs[1])) is not None)

    return weights("Conv") > weights("MatMul", "Gemm")


def quantize_per_token(model: ir.Model, largest_weight: int) -> None:
    """Needs inferred shapes."""
    editor = Editor(model)
    # Beside MatMuls, a Gemm is a task's small head, which costs little and decides much.
    nodes = [node for node in editor.nodes("MatMul") if _has_weights(node)]
    nodes = nodes or [node for node in editor.nodes("Gemm") if _has_weights(node)]
    if not nodes:
        raise ConversionError("the model has no weight matrix or convolution that int8 applies to")
    quantized: dict[ir.Value | None, tuple[ir.Value, ir.Value]] = {}
    for node in nodes:
        tokens = node.inputs[0]
        weights = constant_of(node.inputs[1])
        assert weights is not None
        weights = weights.T if node.attributes.get_int("transB", 0) else weights
        if tokens not in quantized:
            quantized[tokens] = _quantized_tokens(editor, tokens, len(weights))
        integers, token_scales = quantized[tokens]
        scales = np.maximum(np.abs(weights).max(axis=0) / largest_weight, _SMALLEST_SCALE)
        columns = np.ascontiguousarray(np.rint(weights / scales), dtype=np.int8)
        result = editor.add(
            "MatMulIntegerToFloat", integers, columns, token_scales, scales, np.uint8(128), domain="com.microsoft"
        )
        if len(node.inputs) > 2 and node.inputs[2]:
            result = editor.add("Add", result, node.inputs[2])
        result.type = node.outputs[0].type
        result.shape = node.outputs[0].shape
        editor.replace(node.outputs[0], result)
    editor.finish()


def _has_weights(node: ir.Node) -> bool:
    weights = constant_of(node.inputs[1])
    plain = not node.attributes.get_int("transA", 0) and all(
        node.attributes.get_float(name, 1) == 1 for name in ("alpha", "beta")
    )
    return plain and weights is not None and weights.ndim == 2 and weights.dtype == np.float32


def _quantized_tokens(editor: Editor, tokens: ir.Value | None, width: int) -> tuple[ir.Value, ir.Value]:
    """Returns the quantized tokens and their scales.

    The tokens are flattened to the rows of a matrix, so that QuantizeLinear itself divides each by its scale.
    """
    largest = reduced(editor, "ReduceMax", editor.add("Abs", tokens), -1)
    scales = editor.add("Max", editor.add("Mul", largest, np.float32(1 / 127)), _SMALLEST_SCALE)
    flat_scales = editor.add("Reshape", scales, [-1])
    zero_points = editor.add("Expand", np.uint8(128), editor.add("Shape", flat_scales))
    rows = editor.add("QuantizeLinear", editor.add("Reshape", tokens, [-1, width]), flat_scales, zero_points, axis=0)
    return editor.add("Reshape", rows, editor.add("Shape", tokens)), scales

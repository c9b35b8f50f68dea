"""What a graph does to its scores last."""

import onnx_ir as ir

_STOPS = ("MatMul", "Gemm", "Conv", "Shape")  # the layers with weights, and what reads no values


def ends_in_sigmoid(model: ir.Model) -> bool:
    """Whether a sigmoid lies between its last layer of weights and its first output."""
    nodes = [model.graph.outputs[0].producer()]
    for node in nodes:  # which grows meanwhile
        if node and node.op_type not in _STOPS:
            nodes += [each for each in node.predecessors() if each not in nodes]
    return any(node and node.op_type in ("Sigmoid", "HardSigmoid") for node in nodes)

"""`quantize.py IN OUT`: ONNX Runtime's stock dynamic quantization, in the two steps that its manual gives."""

import sys
import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.shape_inference import quant_pre_process

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        whole, prepared = Path(folder, "whole.onnx"), Path(folder, "prepared.onnx")
        model = onnx.load(sys.argv[1])
        del model.graph.value_info[:]  # the quantizer transposes some weights, and then trips over their old shapes
        onnx.save(model, whole)  # the first step loses track of weights that are in a file of their own
        quant_pre_process(whole, prepared, skip_symbolic_shape=True)
        quantize_dynamic(prepared, sys.argv[2])

"""`quantize.py IN OUT`: ONNX Runtime's stock dynamic quantization, in the two steps that its manual gives."""

import sys
import tempfile
from pathlib import Path

from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.shape_inference import quant_pre_process

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "prepared.onnx"
        quant_pre_process(sys.argv[1], prepared, skip_symbolic_shape=True)
        quantize_dynamic(prepared, sys.argv[2])

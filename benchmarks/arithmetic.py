"""How fast this machine multiplies FP32 matrices: the ceiling for any server that does all of a model's arithmetic."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Session

_ROWS, _WIDTH, _REPEATS = 512, 1024, 40


def matrix_multiply_limit() -> float:
    """Operations a second, with a stream on each core: the best of several tries."""
    graph = f"g (float[{_ROWS}, {_WIDTH}] x) => (float[{_ROWS}, {_WIDTH}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    weights = np.random.default_rng(0).random((_WIDTH, _WIDTH), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, file := Path(folder, "product.onnx"))
        session = Session(file, Target("cpu"), Resources(threads=1))
    runs, durations = [{"x": weights[:_ROWS]}] * _REPEATS * usable_cores(), []
    with ThreadPoolExecutor(usable_cores()) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(lambda inputs: len(session.run(inputs)), runs))
            durations.append(time.perf_counter() - started)
    return 2 * _ROWS * _WIDTH**2 * len(runs) / min(durations)

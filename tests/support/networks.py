"""Small ONNX networks with seeded weights and inputs."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from tests.support import tiny

RANDOM = np.random.default_rng(0)
DENSE = "g (float[N, 32] x) => (float[N, 4] y) { y = MatMul(x, w) }", RANDOM.standard_normal((32, 4), np.float32)
CONVOLUTION = (
    "g (float[N, 2, 4, 4] x) => (float[N, 4] y) { c = Conv(x, w)  r = Relu(c)  y = Flatten(r) }",
    RANDOM.random((4, 2, 4, 4), np.float32),
)
ROWS = RANDOM.random((240, 32)).round(3)
MANY_ROWS, NEW_ROWS = RANDOM.standard_normal((2, 1000, 32)).round(3)
SCALES = np.float32([1000, 1, 1, 1])  # of the first layer's channels: one step of INT8 wipes out the small ones
UNEVEN = (
    """g (float[N, 2, 4, 4] x) => (float[N, 4] y) {
        a = Conv(x, w)  b = Relu(a)  c = Div(b, v)  d = Conv(c, u)  y = Flatten(d)
    }""",
    RANDOM.standard_normal((4, 2, 1, 1), np.float32) * SCALES[:, None, None, None],
    SCALES[:, None, None],
    RANDOM.standard_normal((4, 4, 4, 4), np.float32),
)


def write(folder, network, config, rows=ROWS, provider="cpu"):
    graph, *weights = network
    file = tiny.save_onnx(folder / "m.onnx", graph)
    model = onnx.load(file)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, "wvu"))
    onnx.save(model, file)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows.tolist())))
    tiny.write_model(folder, f"source: m.onnx\nsamples: rows.jsonl\noptional: true\nprovider: {provider}\n{config}")


def run(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    ir.external_data.load_to_model(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


def write_heavy(folder, megabytes, value):
    """A model of that size. For a row of 750 numbers, it gives their sum times `value` times 1,000 for each 3 MB."""
    nodes = "z = MatMul(x, w)  axes = Constant<value_ints = [1]>()  y = ReduceSum(z, axes)"
    graph = f"g (float[N, 750] x) => (float[N, 1] y) {{ {nodes} }}"
    write(folder, (graph, np.full((750, megabytes * 1000 // 3), value, np.float32)), "", np.ones((2, 750)))

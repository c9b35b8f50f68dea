"""Graphs with the inputs, outputs and metadata of exported YOLO detectors."""

import numpy as np
import onnx

from tests.support import tiny

SIDE = 64
# A centre and a size in the letterboxed picture, and the scores of a cat and a dog.
CANDIDATES = np.float32(
    [
        [20, 30, 16, 12, 0.9, 0.1],
        [21, 30, 16, 12, 0.8, 0.1],  # the same cat again
        [21, 30, 16, 12, 0.1, 0.7],  # a dog in its place
        [60, 40, 20, 30, 0.6, 0.2],  # it reaches beyond the photo
        [40, 32, 8, 8, 0.3, 0.2],
        *[[1, 1, 2, 2, 0, 0]] * 3,
    ]
)


def save_yolo(file, kind="v8"):
    """The scores are those of `CANDIDATES` times the brightest red in the picture."""
    boxes, scores = CANDIDATES[:, :4], CANDIDATES[:, 4:]
    metadata = {"names": "{0: 'cat', 1: 'dog'}", "stride": "32"}
    if kind == "v5":
        rows, scaled = np.c_[boxes, np.full(len(boxes), 0.95), scores / 0.95], [4]
    elif kind == "ranked":
        corners = np.c_[boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
        rows, scaled = np.delete(np.c_[corners, scores.max(1), scores.argmax(1)], 1, 0), [4]
    else:
        rows, scaled = CANDIDATES, [4, 5]
    fixed, varying = rows.copy(), np.zeros_like(rows)
    fixed[:, scaled], varying[:, scaled] = 0, rows[:, scaled]
    weights = [each.T if kind == "v8" else each for each in (fixed, varying)]
    shape = ", ".join(map(str, weights[0].shape))
    nodes = """zero = Constant<value_int = 0>()  red = Gather<axis = 1>(images, zero)
        top = ReduceMax<keepdims = 1>(red)  part = Mul(top, v)  output0 = Add(part, w)"""
    tiny.save_onnx(file, f"g (float[1, 3, {SIDE}, {SIDE}] images) => (float[1, {shape}] output0) {{ {nodes} }}")
    model = onnx.load(file)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, np.float32(weights), "wv"))
    if kind != "v5":
        metadata |= {"task": "detect", "imgsz": f"[{SIDE}, {SIDE}]", "args": str({"nms": kind == "ranked"})}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, file)
    return file

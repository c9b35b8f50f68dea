"""Moves an image's normalisation into the graph, so that a quarter of the bytes cross to the device."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortserve.graph.editing import Editor


def take_bytes(model: ir.Model, name: str, scale: float, mean: Sequence[float], std: Sequence[float]) -> None:
    """The input `name`, with its channels first, becomes uint8. The graph computes `(pixel * scale - mean) / std`."""
    editor = Editor(model)
    pixels = next(value for value in model.graph.inputs if value.name == name)
    means, stds = np.array([mean, std])[..., None, None]
    floats = editor.add("Cast", None, to=ir.DataType.FLOAT.value)
    scaled = editor.add("Mul", floats, (scale / stds).astype(np.float32))
    normalised = editor.add("Sub", scaled, (means / stds).astype(np.float32))
    normalised.type = pixels.type
    normalised.shape = pixels.shape
    editor.replace(pixels, normalised)
    cast = floats.producer()
    assert cast
    cast.replace_input_with(0, pixels)
    pixels.type = ir.TensorType(ir.DataType.UINT8)
    editor.finish()

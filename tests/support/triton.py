"""Inputs for tritonclient."""

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


def column(*values):
    return np.array([[value.encode() if isinstance(value, str) else value] for value in values], object)


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]

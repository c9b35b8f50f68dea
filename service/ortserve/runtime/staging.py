"""Runs a session through page-locked buffers. It works on any provider, but only a GPU gains from it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.runtime.types import SharedSession, Tensors


class StagedRunner:
    """One stream's runner, which copies inputs into page-locked buffers that a GPU can read while it computes.

    The buffers are not bound with IOBinding, which copies on one CUDA stream and may then run on another without
    waiting.
    """

    def __init__(self, session: SharedSession, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        self._session = session
        self._allocate = allocate
        self.target = session.target
        self.execution = session.execution
        self._buffers: dict[str, NDArray[np.uint8]] = {}

    def for_stream(self) -> "StagedRunner":
        return StagedRunner(self._session, self._allocate)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        with suppress(MemoryError):  # without page-locked memory, the inputs are passed as they are
            inputs = {name: self._staged(name, inputs[name]) for name in self._session.input_names}
        return self._session.run(inputs)

    def _staged(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if name not in self._buffers or len(self._buffers[name]) < array.nbytes:
            self._buffers[name] = self._allocate(1 << array.nbytes.bit_length())
        staged = self._buffers[name][: array.nbytes].view(array.dtype).reshape(array.shape)
        staged[...] = array
        return staged

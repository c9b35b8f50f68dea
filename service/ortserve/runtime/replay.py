"""Runs a session as a CUDA graph. It works on any provider, but only a GPU gains from it."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.runtime.capture_gate import GPU_GATE
from ortserve.runtime.freeing import free_attributes_after
from ortserve.runtime.ort import onnxruntime
from ortserve.runtime.providers import provider_of
from ortserve.runtime.session import Session, Tensors

_RUNS_UNTIL_CAPTURED = 3


class ReplayRunner:
    """For a session of one fixed shape. CUDA records its kernels once, and then launches them all in one call.

    A recording holds the addresses of its buffers, and belongs to the thread that made it. So the buffers are written
    over in place, and every stream's runs go through one thread.
    """

    def __init__(self, session: Session, example: Mapping[str, NDArray[Any]]) -> None:
        provider = provider_of(session.target)
        free_attributes_after(self, provider.gate or GPU_GATE)
        self._session = session
        self._device = (provider.memory_type, session.target.device_number)
        self.target = session.target
        self.execution = session.execution
        self._thread = ThreadPoolExecutor(1, "replay")
        self._thread.submit(self._capture, example).result()

    def for_stream(self) -> "ReplayRunner":
        return self

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        return self._session.checked(self._thread.submit(self._run, inputs).result())

    def _capture(self, example: Mapping[str, NDArray[Any]]) -> None:
        session = self._session

        def buffer_like(array: NDArray[Any]) -> Any:
            return onnxruntime().OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, *self._device)

        with session.running():
            self._binding = session.new_binding()
            self._inputs = {name: buffer_like(example[name]) for name in session.input_names}
            self._outputs = list(map(buffer_like, session.run_uncaptured(example)))
            for name, buffer in self._inputs.items():
                self._binding.bind_ortvalue_input(name, buffer)
            for name, buffer in zip(session.fetched_names, self._outputs, strict=True):
                self._binding.bind_ortvalue_output(name, buffer)
        with GPU_GATE.capturing():
            for _ in range(_RUNS_UNTIL_CAPTURED):
                self._run(example)

    def _run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        with self._session.running():
            for name, buffer in self._inputs.items():
                buffer.update_inplace(np.ascontiguousarray(inputs[name]))
            return [array.copy() for array in self._session.run_binding(self._binding)]

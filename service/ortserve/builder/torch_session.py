"""`provider: torch`: the original module behind the same interface as an ONNX Runtime session."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ortserve.builder.originals.generating import GeneratingOriginal
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.sources import load_source
from ortserve.builder.torch_allocations import allocations_of
from ortserve.config.source import Source
from ortserve.errors import ConversionError
from ortserve.runtime.allocations import Allocation
from ortserve.runtime.capture_gate import GPU_GATE
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Execution, Tensors, run_failure


def torch_sessions(source: Source, graph: str, target: Target, resources: Resources) -> list["TorchSession"]:
    """A session for the graph, followed by one for its decoder if it has one."""
    with tempfile.TemporaryDirectory() as scratch:
        original = load_source(source, Path(scratch), lambda stage: None).graphs[graph].original
    if isinstance(original, TorchOriginal):
        return [TorchSession(original, target, resources)]
    assert isinstance(original, GeneratingOriginal)
    if target.precision != "fp32":
        raise ConversionError("`provider: torch` runs an encoder-decoder only in FP32")
    return [TorchSession(part, target, resources) for part in original.parts]


class TorchSession:
    def __init__(self, original: TorchOriginal, target: Target, resources: Resources) -> None:
        torch.set_num_threads(resources.threads)
        torch.backends.cudnn.allow_tf32 = resources.tf32
        torch.backends.mha.set_fastpath_enabled(False)  # as when the probes were made
        self._device = torch.device(target.backend.replace("GPU.", "cuda:").lower())
        self._gate = GPU_GATE if self._device.type != "cpu" else nullcontext()
        self._is_half = target.precision == "fp16"
        with self._gate:
            self._module = (original.module.half() if self._is_half else original.module).to(self._device)
        self.target = target
        self.execution = Execution(target.provider, target.backend, target.precision, {}, 0)

    def for_stream(self) -> "TorchSession":
        return self

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        with self._running():
            outputs = self._forward(inputs)
            return {name: self._widened(tensor).numpy(force=True).copy() for name, tensor in outputs.items()}

    def allocations(self, batch: Tensors) -> list[Allocation]:
        with self._running():
            return allocations_of(partial(self._forward, batch))

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self._gate, torch.no_grad():
                yield
        except Exception as error:  # the user's own code, whose message may quote anything
            raise run_failure(error, type(error).__name__) from error

    def _forward(self, inputs: Mapping[str, NDArray[Any]]) -> Any:
        return self._module(**{name: self._on_device(array) for name, array in inputs.items()})

    def _on_device(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.as_tensor(array, device=self._device)
        return tensor.half() if self._is_half and tensor.is_floating_point() else tensor

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if self._is_half and tensor.dtype == torch.float16 else tensor

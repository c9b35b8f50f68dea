"""`provider: torch`: the original module behind the same interface as an ONNX Runtime session."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ortserve.builder.sources import load_source
from ortserve.builder.sources.torch_original import TorchOriginal
from ortserve.config.source import Source
from ortserve.runtime.providers.base import Resources, Target
from ortserve.runtime.session import Execution, Tensors, run_failure


class TorchSession:
    def __init__(self, source: Source, graph: str, target: Target, resources: Resources) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            original = load_source(source, Path(scratch), lambda stage: None).graphs[graph].original
        assert isinstance(original, TorchOriginal)
        torch.set_num_threads(resources.threads)
        torch.backends.cudnn.allow_tf32 = resources.tf32
        torch.backends.mha.set_fastpath_enabled(False)  # as when the probes were made
        self._device = torch.device(target.backend.replace("GPU.", "cuda:").lower())
        self._module = original.module.to(self._device)
        self.target = target
        self.execution = Execution(target.provider, target.backend, target.precision, {}, 0)

    def for_stream(self) -> "TorchSession":
        return self

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        try:
            with torch.no_grad():
                outputs = self._module(**{name: torch.as_tensor(x, device=self._device) for name, x in inputs.items()})
            return {name: tensor.numpy(force=True).copy() for name, tensor in outputs.items()}
        except Exception as error:  # the user's own code, whose message may quote anything
            raise run_failure(error, type(error).__name__) from error

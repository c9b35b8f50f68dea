"""`ORTInferenceModule`: a PyTorch module that runs on ONNX Runtime."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from ortserve.bundle.cache import Cache
from ortserve.config.server import CacheSettings
from ortserve.convert.checked_graph import CheckedGraph, Placement
from ortserve.convert.conversion import converting, is_converting
from ortserve.convert.graph_set import GraphSet
from ortserve.convert.options import CUDAProviderOptions, DebugOptions, ProviderOptions
from ortserve.convert.reference import Reference
from ortserve.convert.structure import flatten
from ortserve.convert.transparent import Transparent
from ortserve.errors import ConversionError, DeviceError, InvalidInputError
from ortserve.runtime.cpu import usable_cores
from ortserve.runtime.providers import library_default, require
from ortserve.runtime.providers.base import Resources
from ortserve.runtime.session import Execution


class _Runner:
    """The wrapper's own state, kept apart from the module's attributes. A copy or pickle starts without graphs."""

    def __init__(
        self, module: nn.Module, debug: DebugOptions, options: ProviderOptions | None, fallback: str | None
    ) -> None:
        self.module = module
        self.debug = debug
        self.options = options
        self.fallback = fallback
        self.execution: Execution | None = None
        self.graphs: GraphSet | None = None
        self.tolerance: float | None = None
        self._lock = threading.RLock()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.module, self.debug, self.options, self.fallback)

    def graph_set(self) -> GraphSet:
        with self._lock:
            if self.graphs is None:
                tf32 = isinstance(self.options, CUDAProviderOptions) and self.options.use_tf32
                target = require(self.options._target() if self.options else library_default())
                # Compiling for an accelerator takes long enough to be worth a copy of the weights on disk.
                compiled = None if target.device_kind == "CPU" else Cache(CacheSettings().cache_dir).compiled_models()
                resources = Resources(threads=usable_cores(), cache_dir=compiled, tf32=tf32)
                placement = Placement(target, resources, self.debug, self.tolerance)
                self.graphs = GraphSet(self.module, placement, not self.fallback)
            return self.graphs

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._call_graph(args, kwargs)
        except ConversionError as error:
            if not self.fallback or isinstance(error, DeviceError):
                raise
            with self._lock:
                first = not self._warned
                self._warned = True
            if first:
                warnings.warn(f"{type(self.module).__name__} runs in PyTorch, because {error}", stacklevel=5)
        return self._call_torch(args, kwargs)

    def _call_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, layout = flatten((args, kwargs))
        graph = (self.graphs or self.graph_set()).graph_for(layout, tensors)
        try:
            outcome = graph.run(tensors)
        except InvalidInputError as error:
            with converting():  # if PyTorch refuses this input too, its error is the answer
                Reference(self.module).run(layout, tensors)
            raise ConversionError(f"PyTorch runs this call, but {graph.session.target} does not: {error}") from error
        if outcome.changed_inputs:
            _write_back(tensors, outcome.changed_inputs)
        self.execution = graph.session.execution
        return outcome.result

    def _call_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the user's module and not a copy, since a stateful `forward` has to advance its state."""
        with self._lock, torch.no_grad():
            weight = next(self.module.parameters(), torch.empty(0))
            precision = str(weight.dtype).replace("torch.float", "fp").replace("torch.bfloat", "bf")
            self.execution = Execution("torch", "GPU" if weight.is_cuda else "CPU", precision, {}, 0)
            modes = [(module, module.training) for module in self.module.modules()]
            if not any(training for _, training in modes):
                return self.module(*args, **kwargs)
            self.module.eval()
            try:
                return self.module(*args, **kwargs)
            finally:
                self.module.train(modes[0][1])
                for module, training in modes:
                    module.training = training


def _write_back(tensors: Sequence[torch.Tensor], changed: dict[int, torch.Tensor]) -> None:
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    if any(tensors[index].numel() and storages.count(storages[index]) > 1 for index in changed):
        raise ConversionError("forward changes an input in place that shares memory with another; pass a clone")
    with torch.no_grad():
        for index, value in changed.items():
            tensors[index].copy_(value)


class ORTInferenceModule(Transparent):
    """Runs `module` on ONNX Runtime, always as in eval mode.

    The first call exports a graph and compares it with PyTorch. Every call returns what `module` would, or raises
    `ConversionError` naming the cause; with `fallback="torch"` such calls run in PyTorch instead, after one warning.
    """

    _ort_runner: _Runner

    def __init__(
        self,
        module: nn.Module,
        debug_options: DebugOptions | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        fallback: Literal["torch"] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not isinstance(debug_options, DebugOptions | None):
            raise TypeError("the second argument is debug_options; pass provider options as provider_options=...")
        if not isinstance(provider_options, ProviderOptions | None):
            raise TypeError(
                "provider_options must be OpenVINOProviderOptions, CUDAProviderOptions or WebGPUProviderOptions"
            )
        if fallback not in (None, "torch"):
            raise ValueError(f"fallback must be None or 'torch', not {fallback!r}")
        if isinstance(module, Transparent):
            module = module._ort_runner.module
        super().__init__(_Runner(module, debug_options or DebugOptions(), provider_options, fallback))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_converting.get():  # this is part of a copy of a larger model, which is being wrapped in its turn
            return self._ort_runner.module(*args, **kwargs)
        return self._ort_runner.call(args, kwargs)

    @property
    def execution(self) -> Execution | None:
        """What ran the latest call: `.provider`, `.backend`, `.precision` and `.nodes`. None before the first."""
        execution = self._ort_runner.execution
        return execution and replace(execution, precision=execution.precision.upper())

    def refresh(self) -> None:
        """Drops every graph. Needed after edits that PyTorch does not count: through `.data` or a NumPy view."""
        self._ort_runner.graphs = None

    def _graph_for(self, *args: Any, **kwargs: Any) -> CheckedGraph:
        tensors, layout = flatten((args, kwargs))
        return self._ort_runner.graph_set().graph_for(layout, tensors)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.refresh()  # tensors made under inference_mode have no version counter
        super()._load_from_state_dict(*args, **kwargs)

"""A graph loaded on one target, and its runs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortserve.errors import ConversionError, DeviceError, OutOfMemoryError, RunError, RuntimeFailedError
from ortserve.graph.alarm_outputs import MESSAGES
from ortserve.graph.guards import GUARD_NODE
from ortserve.runtime import alarms
from ortserve.runtime.freeing import free_attributes_after, wait_until_freed
from ortserve.runtime.ort import dlpack_object, onnxruntime, open_session
from ortserve.runtime.providers import CPU, PROVIDERS, device_of, provider_of, require
from ortserve.runtime.trimming import Trimmer
from ortserve.runtime.types import Execution, Resources, Runner, Target, Tensors

__all__ = ["Buffer", "Execution", "Runner", "Session", "Tensors", "run_failure"]

_FATAL_ONLY = 4  # ORT's errors reach us as exceptions; its own log would repeat them
# These fusions absorb the cast before a hand-written layer norm, which leaves it with operands of two types.
_UNFIT_FOR_FP16 = ("LayerNormFusionL1", "LayerNormFusionL2")
_OUT_OF_MEMORY = re.compile(
    r"out.?of.?(\w+.)?memory|MemoryError|bad.alloc|alloc.failed|failed to allocate|available memory", re.I
)


class Buffer(NamedTuple):
    """Contiguous memory that the caller owns."""

    device_type: str
    device_id: int
    dtype: str
    shape: Sequence[int]
    address: int


class Session:
    """A graph loaded on exactly the target asked for. `run` may be called from several threads at once."""

    def __init__(
        self, graph: Path, target: Target, resources: Resources, *, optimize: bool = True, log_level: int = _FATAL_ONLY
    ) -> None:
        ort = onnxruntime()
        self.target = target = require(target)
        provider = provider_of(target)
        self.resources = resources
        self._gate = provider.gate or nullcontext()
        if provider.gate:
            wait_until_freed()  # this session may need the memory
            free_attributes_after(self, provider.gate)
        self._trimmer = Trimmer(self._run_and_shrink) if provider.has_arena else None
        options = ort.SessionOptions()
        options.log_severity_level = log_level
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # Idle workers would otherwise spin on, using up CPU quota that the web server needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = resources.keeps_memory
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers = provider.configure(options, target, resources)
        unwanted = _UNFIT_FOR_FP16 if target.precision == "fp16" else ()
        try:
            with self._gate:
                self._session = open_session(graph, options, providers, unwanted)
        except Exception as error:  # ORT's exceptions share no narrower base
            problem = f"ONNX Runtime cannot load the graph for {target}: {_reason(error)}"
            raise RuntimeFailedError(problem + provider.advice) from error
        if provider.ort_name not in self._session.get_providers():
            raise DeviceError(f"ONNX Runtime could not start {target}; `ortserve devices` lists what works here")
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.fetched_names = [value.name for value in self._session.get_outputs()]
        self._alarms = [name for name in self.fetched_names if name in MESSAGES]
        self.output_names = [name for name in self.fetched_names if name not in self._alarms]
        self._passed_through = [name for name in self.output_names if name in self.input_names]
        self._narrows_numbers = provider.narrows_numbers
        self.execution = self._inspect()
        if self.execution.backend != target.backend:
            raise ConversionError(f"{target.place} supports none of this model's operators")

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        """Ignores inputs that the graph does not read. Raises `InvalidInputError` if the graph fails on the rest."""
        feeds = {name: inputs[name] for name in self.input_names}
        if self._narrows_numbers:
            alarms.check_inputs(feeds)
        arrays = None
        try:
            with self.running():
                arrays = self._session.run(self.fetched_names, feeds)
        finally:
            if self._trimmer:  # failed runs count too: one that ran out of memory has grown the arena the most
                self._trimmer.note(feeds, has_worked=arrays is not None)
        return self.checked(arrays)

    def _run_and_shrink(self, feeds: Tensors) -> None:
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self.target.device_number}")
        with self.running():
            self._session.run(self.fetched_names, feeds, options)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap any use of the device in this. It holds the provider's gate, and turns failures into `RunError`."""
        try:
            with self._gate:
                yield
        except RunError:
            raise
        except Exception as error:
            raise run_failure(error) from error

    def checked(self, arrays: Sequence[NDArray[Any]]) -> Tensors:
        """Names the arrays, which are in the order of `fetched_names`, and drops the alarms. Raises if one is set."""
        outputs = dict(zip(self.fetched_names, arrays, strict=True))
        for name in self._passed_through:  # ONNX Runtime returns a view of the input, and does not keep that alive
            outputs[name] = outputs[name].copy()
        if self._alarms:
            alarms.check_outputs({name: outputs.pop(name) for name in self._alarms})
        return outputs

    def for_stream(self) -> Runner:
        return provider_of(self.target).stream_runner(self)

    def new_binding(self) -> Any:
        return self._session.io_binding()

    def run_binding(self, binding: Any) -> list[NDArray[Any]]:
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu())

    def run_uncaptured(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """An ordinary run of a session that has `FastPath.REPLAY`."""
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("gpu_graph_id", "-1")
        return list(self._session.run(self.fetched_names, {name: inputs[name] for name in self.input_names}, options))

    def run_bound(self, inputs: Mapping[str, Buffer], device_type: str, device_id: int) -> list[tuple[Any, bool]]:
        """Copies only the alarms to the host. Returns each output as a DLPack object, and whether it holds booleans."""
        binding = self.new_binding()  # a binding has state, so each call has its own
        with self.running():
            for name in self.input_names:
                buffer = inputs[name]
                dtype = np.dtype(buffer.dtype).type
                binding.bind_input(
                    name, buffer.device_type, buffer.device_id, dtype, list(buffer.shape), buffer.address
                )
            for name in self.output_names:
                binding.bind_output(name, device_type, device_id)
            for name in self._alarms:
                binding.bind_output(name, "cpu")
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        values = dict(zip(self.output_names + self._alarms, binding.get_outputs(), strict=True))
        alarms.check_outputs({name: values.pop(name).numpy() for name in self._alarms})
        return [(dlpack_object(value), value.data_type() == "tensor(bool)") for value in values.values()]

    def _inspect(self) -> Execution:
        names = {provider.ort_name: provider.name for provider in PROVIDERS.values()}
        nodes: Counter[str] = Counter()
        partitions = 0
        for subgraph in self._session.get_provider_graph_assignment_info():
            name = names.get(subgraph.ep_name, subgraph.ep_name)
            nodes[name] += len(subgraph.get_nodes())
            partitions += name in PROVIDERS and PROVIDERS[name].compiles_partitions
        # If the requested provider took no nodes, the graph runs on ORT's CPU provider, and is reported as such.
        live = (
            self.target if nodes[self.target.provider] or not nodes else replace(CPU, precision=self.target.precision)
        )
        return Execution(
            live.provider, live.backend, live.precision, dict(nodes), partitions, device_of(live).is_software
        )


def run_failure(error: Exception, reason: str | None = None) -> RunError:
    kind = OutOfMemoryError if _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}") else RunError
    return kind(f"the model failed on this input: {reason or _reason(error)}")


def _reason(error: Exception) -> str:
    """The error's message, without the source paths and C++ signatures that precede it."""
    if guard := re.search(f"'({GUARD_NODE}[^']*)'", str(error)):
        return guard[1]
    return " ".join(re.sub(r"\S*/\S+", "", str(error).rpartition("Status Message: ")[2]).split())[-300:]

"""What the rest of ortserve knows of an execution provider."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ortserve.errors import ConversionError
from ortserve.graph.attention import Kernels
from ortserve.runtime.cpu import processor_identity, usable_cores
from ortserve.runtime.freeing import Gate
from ortserve.runtime.types import FastPath, Resources, Runner, SharedSession, Target, title_of

if TYPE_CHECKING:
    from ortserve.graph.files import GraphModel

__all__ = ["Device", "FastPath", "Layout", "Provider", "Resources", "Target"]


@dataclass(frozen=True)
class Device:
    provider: str
    backend: str
    problem: str | None = None  # why it cannot be used here, and the fix
    is_software: bool = False  # a driver that does a GPU's work on the CPU


class Layout(NamedTuple):
    """One way to divide a device between batches."""

    streams: int
    threads: int  # for each stream


class Provider(ABC):
    """Methods that rewrite a graph import their rewrites when called: the onnx package would slow every warm start."""

    name: str  # in a config
    ort_name: str
    device_kinds: tuple[str, ...]  # the first is the default
    automatic = True  # a candidate for `provider: auto`
    runs_original = False  # runs the PyTorch model itself, so nothing is converted
    narrows_numbers = False  # see ortserve.graph.openvino
    compiles_partitions = False  # takes a graph in pieces, and leaves the rest to the CPU provider
    reads_cuda_memory = False
    memory_type = "cpu"  # ONNX Runtime's name for where its tensors lie
    gate: Gate | None = None  # entered around all use of its devices, freeing included
    has_arena = False  # a device arena keeps the memory of the largest run; see ortserve.runtime.trimming
    saves_optimised = False  # see `save_graph`
    advice = ""  # appended to the error about a graph that the provider cannot run

    # Devices

    @abstractmethod
    def devices(self) -> list[Device]:
        """Every kind of device that this provider can drive, present or not."""

    @abstractmethod
    def precisions(self, device_kind: str) -> tuple[str, ...]: ...

    def default_precision(self, device_kind: str) -> str:
        return "fp32"

    def has_tf32(self, target: Target) -> bool:
        return False

    def device_memory(self, target: Target) -> tuple[int, int] | None:
        """The device's used and total bytes, or None unless it has its own memory and can report on it."""
        return None

    def identity(self, target: Target) -> list[str]:
        """Identifies the device's model and driver. Timings and rewritten graphs are cached under this identity."""
        return processor_identity()

    # Rewrites

    def make_safe(self, model: "GraphModel", target: Target) -> None:
        """Brings an FP32 graph to the target's precision, and makes it fail where it would give a wrong answer."""
        from ortserve.graph.alarms import guard_integer_division, watch_indices
        from ortserve.graph.gpu import guard_for_gpu
        from ortserve.graph.half import to_half

        guard_for_gpu(model, floats_are_half=target.precision == "fp16")
        if target.precision == "fp16":
            to_half(model)
        guard_integer_division(model)
        watch_indices(model)

    def make_safe_to_train(self, model: "GraphModel", target: Target) -> None:
        self.make_safe(model, target)

    def attention_kernels(self, target: Target) -> Kernels | None:
        """The attention kernels to use. None leaves attention as the bundle has it, except with `FastPath.FUSED`."""
        return None

    def finish_fusing(self, model: "GraphModel", target: Target) -> None:
        """The last rewrites for `FastPath.FUSED`.

        ONNX Runtime itself fuses layer norms and GELUs with the additions before them.
        """
        from ortserve.graph.attention.lowering import bound_attention_masks
        from ortserve.graph.half import to_half

        # Both bounds stay finite: FP16's when a score is added to it, and FP32's when CUDA's kernel scales it up.
        bound_attention_masks(model, -30_000 if target.precision == "fp16" else -1e30)
        if target.precision == "fp16":
            to_half(model, throughout=True)

    def decoder_target(self, target: Target) -> Target:
        """The target for a decoder whose encoder runs on `target`. Many decoders overflow in FP16."""
        return replace(target, precision="fp32") if target.precision == "fp16" else target

    def packs_tokens(self, target: Target) -> bool:
        """Whether it always skips padding, and not only with `FastPath.PACKED`."""
        return False

    def quantize_matrices(self, model: "GraphModel") -> None:
        """INT8 for a graph that is not convolutional."""
        title = title_of(self.name)
        raise ConversionError(f"{title} runs INT8 only for convolutional networks; `provider: cpu` can for others")

    def save_graph(self, model: "GraphModel", file: Path) -> None:
        """With `saves_optimised`, the file is already optimised for this machine, and sessions do not repeat that."""
        from ortserve.graph.files import save_graph

        save_graph(model, file)

    # Running

    def fast_paths(self, target: Target) -> tuple[FastPath, ...]:
        """The fast paths to try, in order. Each is tried on top of the earlier ones that were kept."""
        return ()

    def layouts(self, target: Target, thorough: bool) -> list[Layout]:
        """The layouts worth timing, with the likeliest winner first."""
        if target.device_kind != "CPU":
            return [Layout(2, 1), *([Layout(4, 1)] if thorough else []), Layout(1, 1)]
        cores = usable_cores()
        widths = (1, 2, 4, 8, 16, cores) if thorough else (1, 4, cores)
        return list(dict.fromkeys(Layout(cores // threads, threads) for threads in widths if threads <= cores))

    @abstractmethod
    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any] | None:
        """Adjusts ORT's `SessionOptions`, and returns the session's `providers` argument."""

    def stream_runner(self, session: SharedSession) -> Runner:
        """What one stream runs its batches on. Only one thread uses it at a time, so it may own buffers."""
        return session

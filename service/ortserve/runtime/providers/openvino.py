"""OpenVINO on the CPU, Intel GPUs and Intel NPUs, through onnxruntime-openvino or the plugin."""

import json
import platform
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortserve.errors import DeviceError
from ortserve.graph.alarm_outputs import USE_CPU
from ortserve.runtime.cpu import has_bfloat16
from ortserve.runtime.ort import OPENVINO_PLUGIN, installed_wheels, onnxruntime, openvino_device_ids
from ortserve.runtime.plugins import plugin_devices
from ortserve.runtime.providers.base import Device, Provider, Resources, Target

if TYPE_CHECKING:
    from ortserve.graph.files import GraphModel

_ORT_NAME = "OpenVINOExecutionProvider"
_PRECISIONS = {"CPU": ("fp32", "int8"), "GPU": ("fp32", "fp16"), "NPU": ("fp16",)}
_HINTS = {"fp16": "f16", "bf16": "bf16"}
_TWIN = "OpenVINO's plugin cannot tell it from an identical GPU; use Python 3.13 or older, or one GPU in each container"
_FIXES = {
    "CPU": "OpenVINO's plugin runs only on Intel processors; on others, use `provider: cpu`, or Python 3.13 or older",
    "GPU": "OpenVINO finds no Intel GPU; install intel-opencl-icd, and give this user or container /dev/dri",
    "NPU": (
        "OpenVINO finds no Intel NPU; it needs a Core Ultra processor, Intel's NPU driver and access to /dev/accel "
        "(Myriad sticks are no longer supported by OpenVINO)"
    ),
}


def _plugin_devices() -> dict[str, Any]:
    """The plugin's devices, by backend. If several share a name, the first is kept."""
    return {each.ep_metadata["ov_device"]: each for each in reversed(plugin_devices(OPENVINO_PLUGIN, _ORT_NAME))}


def _hidden_twins() -> list[str]:
    """The GPUs that cannot be used because the plugin gives identical GPUs one name, and runs them all on the first."""
    names = [each.ep_metadata["ov_device"] for each in plugin_devices(OPENVINO_PLUGIN, _ORT_NAME)]
    gpus = [name for name in names if name.startswith("GPU.")]
    return [f"GPU.{number}" for number in range(len(gpus)) if f"GPU.{number}" not in gpus][: len(gpus) - len(set(gpus))]


@cache
def _wheel_devices() -> list[str]:
    if "onnxruntime-openvino" not in installed_wheels():
        return []
    return openvino_device_ids()


class OpenVINOProvider(Provider):
    name = "openvino"
    ort_name = _ORT_NAME
    device_kinds = tuple(_PRECISIONS)
    narrows_numbers = compiles_partitions = True
    advice = f"; {USE_CPU}"

    def devices(self) -> list[Device]:
        try:
            present = sorted({*_plugin_devices(), *_wheel_devices()})
        except DeviceError as error:
            return [Device(self.name, kind, str(error)) for kind in _PRECISIONS]
        installed = {OPENVINO_PLUGIN, "onnxruntime-openvino"} & installed_wheels().keys()
        missing = [kind for kind in _PRECISIONS if not any(backend.startswith(kind) for backend in present)]
        not_installed = "OpenVINO is not installed; install ortserve with the [openvino] extra (x86-64 only)"
        return [
            *(Device(self.name, backend) for backend in present),
            *(Device(self.name, backend, _TWIN) for backend in _hidden_twins() if backend not in present),
            *(Device(self.name, kind, _FIXES[kind] if installed else not_installed) for kind in missing),
        ]

    def precisions(self, device_kind: str) -> tuple[str, ...]:
        return _PRECISIONS[device_kind] + (("bf16",) if device_kind == "CPU" and has_bfloat16() else ())

    def default_precision(self, device_kind: str) -> str:
        return "fp32" if device_kind == "CPU" else "fp16"

    def identity(self, target: Target) -> list[str]:
        return super().identity(target) + ([] if target.device_kind == "CPU" else _accelerator_identity())

    def make_safe(self, model: "GraphModel", target: Target) -> None:
        """The graph stays in FP32: the precision is a setting of the session."""
        from ortserve.graph.alarms import guard_integer_division, watch_indices
        from ortserve.graph.openvino import guard_for_openvino, remove_unused_inputs

        guard_for_openvino(model, floats_are_half=target.precision in _HINTS)
        guard_integer_division(model)
        watch_indices(model)
        remove_unused_inputs(model)

    def decoder_target(self, target: Target) -> Target:
        """Always the `cpu` provider: OpenVINO would copy the cache at each step, and an NPU needs static shapes."""
        return Target("cpu")

    def configure(self, options: Any, target: Target, resources: Resources) -> list[Any] | None:
        # OpenVINO has its own thread pool and optimiser, and does not know ORT's fused operators.
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
        if target.device_kind == "NPU":
            # Otherwise a graph that fails to compile for the NPU moves to OpenVINO's CPU, and nothing shows it.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        properties = _properties(target, resources)
        if device := _plugin_devices().get(target.backend):
            # The plugin matches "GPU.1" exactly; the wheel wants it under "GPU".
            options.add_provider_for_devices([device], {"load_config": json.dumps({target.backend: properties})})
            return None
        settings = {
            "device_type": target.backend,
            "precision": "FP16" if target.precision == "fp16" else "FP32",  # of all that is not quantized
            "load_config": json.dumps({target.device_kind: properties}),
        }
        return [(self.ort_name, settings)]


def _accelerator_identity() -> list[str]:
    """The PCI ids, the kernel, and the names and sizes of Intel's drivers, since ONNX Runtime reports no identity."""
    ids = [file.read_text() for kind in ("drm", "accel") for file in Path("/sys/class", kind).glob("*/device/device")]
    libraries = [file for name in ("libze_intel_*", "*/libigdrcl.so") for file in Path("/usr/lib").glob(f"*/{name}")]
    return [platform.version(), *sorted(ids), *sorted(f"{each.name} {each.lstat().st_size}" for each in libraries)]


def _properties(target: Target, resources: Resources) -> dict[str, str]:
    # Without the hint, OpenVINO silently uses bfloat16 on a CPU that has it.
    properties = {"INFERENCE_PRECISION_HINT": _HINTS.get(target.precision, "f32")}
    if target.device_kind != "NPU":
        properties["NUM_STREAMS"] = str(resources.streams)
    if target.device_kind == "CPU":
        properties["INFERENCE_NUM_THREADS"] = str(resources.threads * resources.streams)
        properties["ENABLE_CPU_PINNING"] = "NO"
    if resources.cache_dir:
        properties["CACHE_DIR"] = str(resources.cache_dir)
    return properties
